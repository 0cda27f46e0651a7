"""The standard's operator tests and our field and file cases, on the real runtime and the bundled MNN executor.

`refusals.txt` lists every standard test that is refused, with the cause. After a deliberate change, write it anew with
ONNX2MNN_UPDATE_REFUSALS=1.
"""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

import onnx2mnn
from onnx2mnn.converter.cli import main
from onnx2mnn.runtime_ref.mnn import MnnExecutor
from onnx2mnn.schema.file import read_model
from tests import ROOT
from tests.harness.arm import ARM_PYTHON, needs_arm
from tests.harness.child import ChildFailed
from tests.harness.folders import cases_in, difference, read_tensors, settings_of
from tests.harness.old_release import OLD_PYTHON, needs_old
from tests.harness.runtime import run_on_runtime

REFUSALS = Path(__file__).with_name("refusals.txt")


def build(kind, folder):
    command = [sys.executable, "-m", f"tests.cases.{kind}", str(folder)]
    subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
    return folder


def fault_in(case, converted, python):
    settings = settings_of(case)
    data_sets = sorted(case.glob("test_data_set_*"))
    feeds = [dict(read_tensors(data_set, "input")) for data_set in data_sets]
    try:
        executor = MnnExecutor(read_model(converted))
        engines = {
            "runtime": run_on_runtime(converted, feeds, python=python),
            "executor": [executor.run(feed) for feed in feeds],
        }
    except (ChildFailed, onnx2mnn.Onnx2MnnError) as error:
        return str(error)
    try:  # in half precision a default file may fail, but the simulation must be able to say so
        MnnExecutor(read_model(converted), precision="fp16").run(feeds[0])
    except onnx2mnn.Onnx2MnnError as error:
        if "executor failed" in str(error):
            return str(error)
    for engine, runs in engines.items():
        for data_set, got in zip(data_sets, runs):
            for name, want in read_tensors(data_set, "output"):
                if fault := difference(got[name], want, settings):
                    return f"{engine}, {name}: {fault}"
    return None


def outcomes(cases, output, python=sys.executable, **options):
    """The refusals and the faults, each as a line."""
    refusals, faults = [], []
    for case in cases:
        label = f"{case.parent.name}/{case.name}"
        try:
            onnx2mnn.convert(case / "model.onnx", output, **options)
        except onnx2mnn.RefusedError as refused:
            refusals.append(f"{label}: {refused.problems[0].cause}")
        else:
            faults += [f"{label}: {fault}"] if (fault := fault_in(case, output, python)) else []
    return refusals, faults


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    return build("node", tmp_path_factory.mktemp("node"))


@pytest.mark.parametrize("form", ["live", "frozen"])
def test_the_standards_operator_tests(form, node, tmp_path):
    cases = cases_in([node / form])
    refusals, faults = outcomes(cases, tmp_path / "model.mnn")
    listed = REFUSALS.read_text(encoding="utf-8").splitlines()
    if os.environ.get("ONNX2MNN_UPDATE_REFUSALS"):
        listed = sorted([line for line in listed if not line.startswith(form)] + refusals)
        REFUSALS.write_text("\n".join(listed) + "\n", encoding="utf-8")
    assert len(cases) > 1000 and not faults
    assert sorted(refusals) == [line for line in listed if line.startswith(form)]


def test_models_of_the_kinds_that_converters_get_wrong(tmp_path):
    cases = cases_in([build("field", tmp_path)])
    assert len(cases) >= 65 and outcomes(cases, tmp_path / "model.mnn") == ([], [])


@needs_old
def test_files_for_an_old_runtime(tmp_path):
    cases = cases_in([build("field", tmp_path)])
    assert outcomes(cases, tmp_path / "model.mnn", OLD_PYTHON, target_version="3.0") == ([], [])


def test_files_for_a_gpu_are_right_on_the_cpu(tmp_path):
    cases = cases_in([build("field", tmp_path)])
    assert outcomes(cases, tmp_path / "model.mnn", target="gpu") == ([], [])


@needs_arm
def test_a_sample_on_arm(node, tmp_path):
    sample = random.Random(0).sample
    cases = sample(cases_in([node]), 150) + sample(cases_in([build("field", tmp_path)]), 20)
    refusals, faults = outcomes(cases, tmp_path / "model.mnn", ARM_PYTHON)
    assert not faults and set(refusals) <= set(REFUSALS.read_text(encoding="utf-8").splitlines())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return build("files", tmp_path_factory.mktemp("files"))


def test_unusual_but_valid_files(files, tmp_path):
    cases = cases_in([files / "ordinary"])
    assert len(cases) >= 24 and outcomes(cases, tmp_path / "model.mnn") == ([], [])


@pytest.mark.parametrize("command", ["convert", "check"])
def test_bad_files_are_refused_with_their_cause_and_nothing_is_lost(command, files, tmp_path, capsys):
    earlier = tmp_path / "out.mnn"
    earlier.write_bytes(b"earlier")
    expectations = sorted((files / "bad").rglob("expect.json"))
    assert len(expectations) >= 29
    for path in expectations:
        status = main([command, str(path.with_name("model.onnx")), *(["-o", str(earlier)] * (command == "convert"))])
        message = capsys.readouterr().err.replace(str(path.parent), "").lower()
        assert status == 1 and "bug" not in message, message
        assert any(word in message for word in json.loads(path.read_text())["says"]), message
        assert earlier.read_bytes() == b"earlier" and list(tmp_path.iterdir()) == [earlier]
