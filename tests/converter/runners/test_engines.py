import importlib.util
import json
import random
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import settings

import onnx2mnn
from onnx2mnn.converter.inspection.description import inspect
from onnx2mnn.converter.runners import real
from tests.converter.verify.models import BUNDLED, REAL, alter_weight, as_foreign, converted, op_named, rewrite, stack
from tests.support import model_of

TWO = "g (float[2,4] x) => (float[2,4] y) { [first] a = Sin (x) [second] y = Cos (a) }"


def names(report):
    return [engine.name for engine in report.engines.values()]


def test_the_real_engines_run_by_default_and_print_nothing(tmp_path, capfd):
    _, file = converted(tmp_path, *stack(2))
    text, weights = stack(2)
    report = onnx2mnn.verify(model_of(text, weights=weights), file)
    assert report.ok
    assert names(report) == ["onnxruntime", "mnn"]
    assert report.engines["mnn"].version == "3.6.1"
    assert capfd.readouterr() == ("", "")


def test_without_the_real_engines(tmp_path, monkeypatch):
    files = converted(tmp_path, TWO)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert names(onnx2mnn.verify(*files)) == ["reference", "reference"]
    assert "pip install MNN" in onnx2mnn.verify(*files, mnn_engine="mnn").obstacle


def test_the_bundled_executor_takes_what_onnxruntime_cannot_load(tmp_path):
    files = converted(tmp_path, "g (int16[4] x) => (int16[4] y) { y = Relu (x) }")
    report = onnx2mnn.verify(*files, mnn_engine="reference")
    assert (report.ok, names(report)) == (True, ["reference", "reference"])
    assert "cannot load" in report.notes[0]
    assert onnx2mnn.verify(*files, mnn_engine="reference", onnx_engine="onnxruntime").exit_status == 3


def fake_runtime(tmp_path, monkeypatch, misbehaviour):
    """A runtime that computes sin(x) as `a`, and misbehaves when it is asked for `y`."""
    script = f"""
import os, time, numpy
class Mnn:
    def start(self): return "0"
    def load(self, path, settings): pass
    def run(self, feeds, names):
        if "y" in names:
            print("last words", flush=True)
            {misbehaviour}
        return [numpy.sin(feeds["x"])]
"""
    (tmp_path / "mnn_runtime.py").write_text(script)
    monkeypatch.setattr(real, "SERVERS", tmp_path)


def test_a_runtime_that_does_not_start_is_not_the_models_fault(tmp_path, monkeypatch):
    monkeypatch.setattr(real, "SERVERS", tmp_path / "absent")
    files = converted(tmp_path, TWO)
    report = onnx2mnn.verify(*files)
    assert (report.exit_status, names(report), len(report.notes)) == (3, ["reference", "reference"], 2)
    assert "does not start" in report.summary
    assert onnx2mnn.verify(model_of(TWO.replace("Cos", "Sin")), files[1]).exit_status == 1
    assert onnx2mnn.verify(*files, mnn_engine="mnn").exit_status == 3


def test_a_damaged_file_gives_only_our_own_errors(tmp_path):
    model, file = converted(tmp_path, *stack(2, 2), weight_bits=8)
    whole, rng, passed = file.read_bytes(), random.Random(0), 0
    for _ in range(examples := 10 * settings().max_examples):
        data = bytearray(whole)
        data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 255, rng.randrange(256)])
        file.write_bytes(data)
        with suppress(onnx2mnn.BadFileError, onnx2mnn.UsageError):
            json.dumps(inspect(file), allow_nan=False)
            passed += onnx2mnn.verify(model, file, runs=1, **BUNDLED).ok
    assert 0 < passed < examples


def test_a_crash_is_a_finding_with_a_node(tmp_path, monkeypatch):
    fake_runtime(tmp_path, monkeypatch, "os._exit(139)")
    report = onnx2mnn.verify(*converted(tmp_path, TWO), onnx_engine="reference")
    assert (report.exit_status, report.first_divergence.kind, report.first_divergence.node) == (1, "crash", "second")
    assert "crashed with status 139 (it printed: last words)" in report.summary


def test_a_hang_is_a_finding(tmp_path, monkeypatch):
    fake_runtime(tmp_path, monkeypatch, "time.sleep(600)")
    report = onnx2mnn.verify(*converted(tmp_path, TWO), onnx_engine="reference", timeout=0.2)
    assert report.exit_status == 1
    assert "no answer in 0.2 s" in report.summary


def test_an_op_that_the_bundled_executor_lacks_never_passes(tmp_path):
    model, file = converted(tmp_path, TWO)
    rewrite(file, lambda net: setattr(op_named(net, "second", "UnaryOp"), "type", "DetectionOutput"))
    report = onnx2mnn.verify(model, file, **BUNDLED)
    assert (report.ok, report.exit_status) == (False, 3)
    assert "pip install MNN" in report.summary


@pytest.mark.parametrize(("lost", "message"), [("y", "no such output"), ("x", "which the ONNX model does not have")])
def test_a_missing_output_or_another_input_fails(tmp_path, lost, message):
    model, file = converted(tmp_path, TWO)

    def change(net):
        as_foreign(net, rename=[lost])
        net.output_names = net.tensors[-1:]

    rewrite(file, change)
    report = onnx2mnn.verify(model, file, **BUNDLED)
    assert report.exit_status == 1
    assert message in report.summary


def test_the_outputs_that_the_conversion_kept_are_compared(tmp_path):
    report = onnx2mnn.verify(*converted(tmp_path, TWO, outputs=["a"]), mnn_engine="reference", runs=1)
    assert (report.ok, names(report)[0], [check.name for check in report.checks]) == (True, "onnxruntime", ["a"])


@pytest.mark.parametrize(("x", "state"), [([1, 1], "constant"), ([-1, -2], "all NaN")])
def test_outputs_that_prove_little_get_a_warning(tmp_path, x, state):
    files = converted(tmp_path, "g (float[2] x) => (float[2] y) { y = Sqrt (x) }")
    report = onnx2mnn.verify(*files, inputs={"x": np.float32(x)}, **BUNDLED)
    assert report.ok
    assert state in report.warnings[0]


@pytest.mark.parametrize(("options", "cause"), [({"fp16": True}, "16-bit"), ({"weight_bits": 8}, "8-bit")])
def test_the_tolerance_follows_the_compression_in_anyones_file(tmp_path, options, cause):
    model, file = converted(tmp_path, *stack(4, 32), **options)
    for _ in ("ours", "foreign"):
        report = onnx2mnn.verify(model, file, **BUNDLED)
        assert report.ok
        assert cause in report.notes[0]
        rewrite(file, as_foreign)
    assert not onnx2mnn.verify(model, file, rtol=0, atol=1e-5, **BUNDLED).ok


@pytest.mark.parametrize(("name", "look_alike"), [("模型/m", "__/m"), ("Łódź/m", "Lódz/m"), ("Łódź", "Lódz")])
def test_the_runtime_runs_the_file_that_was_named(name, look_alike, tmp_path, monkeypatch):
    """On Windows MNN spells a path in the ANSI code page, as nearly as it can."""
    monkeypatch.chdir(tmp_path)
    model, _ = converted(tmp_path, *stack(1))
    right, wrong = (
        onnx2mnn.convert(model, f"{stem}.mnn", external_weights=stem == name).path for stem in (name, look_alike)
    )
    alter_weight(wrong, "layer0")
    assert onnx2mnn.verify(model, right, runs=1, **REAL).ok
    wrong.replace(right)
    onnx2mnn.convert(model, wrong)
    assert onnx2mnn.verify(model, right, runs=1, **REAL).status == "fail"
