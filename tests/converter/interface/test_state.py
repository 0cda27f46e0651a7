"""`--state`: which pairs it names, how the state starts, and that an error which builds up is seen."""

import numpy as np
import onnx
import pytest

import onnx2mnn
from onnx2mnn.converter.cli import main
from tests.converter.interface.models import CACHE, frames, run_in_sequence, running_sum, stream
from tests.converter.verify.models import BUNDLED, rewrite
from tests.support import model_of

PAIR = {"after": "state"}


def state_of(model, folder, **options):
    return onnx2mnn.inspect(onnx2mnn.convert(model, folder / "m.mnn", **options).path)["state"]


def test_a_pattern_names_every_layer_and_a_cache_starts_empty(tmp_path):
    onnx.save(model_of(CACHE), source := tmp_path / "m.onnx")
    assert main(["convert", str(source), "--state", "present_*=past_*", "--verify"]) == 0
    assert onnx2mnn.inspect(tmp_path / "m.mnn")["state"] == [
        {"output": f"present_{k}", "input": f"past_{k}", "start": [1, 0, 4]} for k in (0, 1)
    ]


@pytest.mark.parametrize(
    ("x", "state", "start"),
    [
        ("N,4", "N,4", [["x", 0], 4]),
        ("?,?", "2,?,4", [2, ["x", 0], 4]),
        ("?,4", "?,2,?", [["x", 0], 2, 0]),
        ("batch,seq", "batch,seq", [["x", 0], 0]),
        ("4", "?,4", [1, 4]),
    ],
)
def test_the_first_shape_of_a_state(tmp_path, x, state, start):
    text = f"g (float[{x}] x, float[{state}] state) => (y, after) {{ y = Neg(x) after = Abs(state) }}"
    assert state_of(model_of(text), tmp_path, state=PAIR)[0]["start"] == start


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"afer": "state"}, "did you mean 'after'"),
        ({"after": "stat"}, "did you mean 'state'"),
        ({"y": "state"}, "types or shapes differ"),
        ({"after": "state", "y": "state"}, "two outputs"),
        ({"a*": "state"}, "as many"),
        (["after"], "must map"),
    ],
)
def test_a_wrong_pair_is_named(tmp_path, state, words):
    with pytest.raises(onnx2mnn.UsageError, match=words):
        state_of(stream(), tmp_path, state=state)


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (stream(), "--state after=state"),
        (model_of(CACHE), "--state 'present_*=past_*'"),
        (
            model_of(
                "g (float[2] x, float[2] h0, float[2] c0) => (y, cn, hn) { y = Neg(x) hn = Abs(h0) cn = Abs(c0) }"
            ),
            "--state hn=h0 --state cn=c0",
        ),
        (model_of("g (float[2] a, float[2] b) => (y, z) { y = Neg(a) z = Abs(b) }"), None),
    ],
)
def test_the_pairs_that_show_are_suggested(model, flags):
    notes = [note.text.rpartition(": ")[2] for note in onnx2mnn.check(model).notes if note.topic == "state"]
    assert notes == ([flags] if flags else [])


@pytest.mark.parametrize(
    "inputs", [None, [{"x": x} for x in frames(5, 2, 8)], [{"x": x, "state": x} for x in frames(2, 1, 8)]]
)
def test_verify_runs_a_sequence(tmp_path, inputs):
    path = onnx2mnn.convert(stream(), tmp_path / "m.mnn", state=PAIR).path
    report = onnx2mnn.verify(stream(), path, inputs=inputs, **BUNDLED)
    assert report.ok and not any("sequence" in line for line in report.unexercised)
    assert len(report.runs) == 5 if inputs and len(inputs) == 5 else report.runs[-1].name == "step 32"


def test_verify_sees_an_error_that_no_single_step_shows(tmp_path):
    def add_drift(net):
        table = next(op.main for op in net.ops if op.type == "Convolution")
        table.bias = np.array(table.bias) + 5e-5

    samples, paths = [{"x": x} for x in frames(100, 1, 64)], [tmp_path / "single.mnn", tmp_path / "carried.mnn"]
    for path, state in zip(paths, [None, PAIR]):
        rewrite(onnx2mnn.convert(running_sum(), path, state=state).path, add_drift)
    whole = [sample | {"state": sample["x"]} for sample in samples]
    single = onnx2mnn.verify(running_sum(), paths[0], inputs=whole, **BUNDLED)
    assert all(check.status == "pass" for check in single.checks if check.against == "onnx")
    report = onnx2mnn.verify(running_sum(), paths[1], inputs=samples, **BUNDLED)
    assert report.status == "fail" and "built up through the state" in report.summary


def test_verify_says_so_if_the_samples_make_no_sequence(tmp_path):
    text = """g (float[T] x, float[total] mask, float[past] past) => (y, present) {
        present = Concat<axis=0>(past, x) y = Mul(present, mask) }"""
    path = onnx2mnn.convert(model_of(text), tmp_path / "m.mnn", state={"present": "past"}).path
    sample = {"x": np.float32([1, 2]), "mask": np.ones(5, np.float32), "past": np.float32([3, 4, 5])}
    report = onnx2mnn.verify(model_of(text), path, inputs=sample, **BUNDLED)
    assert report.ok and any("a sequence of calls" in line for line in report.unexercised)


def test_a_budget_holds_over_the_whole_sequence(tmp_path):
    calls, zeros = [{"x": x + 1} for x in frames(48, 1, 64)], np.zeros((1, 64), np.float32)
    want = np.concatenate(run_in_sequence(running_sum(), calls, state=zeros))

    def measure(name, samples, **options):
        path = onnx2mnn.convert(running_sum(), tmp_path / name, inputs=samples, max_error=0.03, **options).path
        session, state, got = onnx2mnn.InferenceSession(path), zeros, []
        for feeds in calls:
            y, state = session.run(None, feeds | {"state": state})
            got.append(y)
        return np.linalg.norm(np.concatenate(got) - want) / np.linalg.norm(want)

    assert measure("single.mnn", [feeds | {"state": feeds["x"]} for feeds in calls]) > 0.03
    assert measure("carried.mnn", calls, state=PAIR) <= 0.03


@pytest.mark.parametrize(("gain", "precision"), [(0.5, "fp16"), (1, "fp32")])
def test_half_precision_is_promised_only_if_its_error_does_not_build_up(tmp_path, gain, precision):
    text = "g (float[8] x, float[8] state) => (after) { kept = Mul(state, gain) after = Add(kept, x) }"
    model = model_of(text, weights={"gain": np.full(8, gain, np.float32)})
    calls = [
        {"x": np.full(8, 0.4 if step else 1024, np.float32)} for step in range(100)
    ]  # half precision drops each 0.4
    path = onnx2mnn.convert(model, tmp_path / "m.mnn", inputs=calls, target="arm-fp16", state=PAIR).path
    assert onnx2mnn.inspect(path)["precision"] == precision
    assert onnx2mnn.verify(model, path, inputs=calls, precision="fp16", **BUNDLED).ok == (precision == "fp16")
