"""`--target arm-fp16` repairs what does not fit, says what it did, and warns only if it cannot."""

import copy
import functools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnx2mnn
from onnx2mnn.converter.cli import main
from onnx2mnn.schema.file import read_model
from onnx2mnn.schema.net import is_pin
from onnx2mnn.schema.writer import Encoded
from tests.converter.optimize.half.models import PINNED, SATURATED_GRU, SCALED, UNPINNABLE, Model, convert, normal, said
from tests.harness.arm import needs_arm
from tests.harness.half import holds, on_arm, simulate
from tests.harness.runtime import run_on_runtime
from tests.support import assert_runs_close, model_of, run_onnxruntime

REPAIRED = SCALED | PINNED | {"a saturated GRU": SATURATED_GRU}


def pins_of(path):
    net = read_model(path).net
    return [info for graph in (net, *net.subgraphs) for info in graph.tensor_infos if is_pin(info)]


def without_each_pin(path):
    for number in range(len(pins_of(path))):
        net = copy.copy(read_model(path).net)
        dropped = [info for graph in (net, *net.subgraphs) for info in graph.tensor_infos if is_pin(info)][number]
        for graph in (net, *net.subgraphs):
            graph.tensor_infos = [info for info in graph.tensor_infos if info is not dropped]
        (weaker := path.with_name("weaker.mnn")).write_bytes(b"".join(Encoded(net).chunks()))
        yield weaker


@pytest.mark.parametrize("name", REPAIRED)
def test_the_repaired_file_holds_in_both_precisions_and_the_default_one_does_not(name, tmp_path):
    model, calls, expected = REPAIRED[name].build()
    assert not holds(simulate, onnx2mnn.convert(model, tmp_path / "default.mnn").path, calls, expected)
    done = convert(model, tmp_path / "model.mnn", calls)
    assert holds(simulate, done.path, calls, expected) and "Precision_High" not in str(done.notes)
    assert_runs_close(run_on_runtime(done.path, calls), expected, "MNN runtime")
    assert "scaled" in said(done) and not pins_of(done.path) if name in SCALED else pins_of(done.path)


@needs_arm
def test_on_arm_the_repaired_files_hold_and_no_pin_can_be_spared(tmp_path):
    """One test for all models, so that only one worker of the suite starts the emulator for them."""
    wrong, spare = [], []
    for name, case in REPAIRED.items():
        model, calls, expected = case.build()
        path, right = convert(model, tmp_path / "model.mnn", calls).path, functools.partial(holds, on_arm)
        wrong += [name] * (not right(path, calls, expected))
        spare += [name for weaker in without_each_pin(path) if right(weaker, calls, expected)]
    assert (wrong, spare) == ([], [])


@pytest.mark.parametrize("name", SCALED)
def test_scaling_changes_no_bit_in_float32_and_leaves_headroom(name, tmp_path):
    model, calls, _ = SCALED[name].build()
    scaled, plain = (
        convert(model, tmp_path / "scaled.mnn", calls).path,
        onnx2mnn.convert(model, tmp_path / "a.mnn").path,
    )
    assert_runs_close(run_on_runtime(scaled, calls), run_on_runtime(plain, calls), "scaled", rtol=0, atol=0)
    larger = [{name: 1.9 * x for name, x in feeds.items()} for feeds in calls]
    assert holds(simulate, scaled, larger, run_onnxruntime(model, larger))


def test_scaling_between_convolutions_adds_no_op(tmp_path):
    model, calls, _ = SCALED["between convolutions"].build()
    assert convert(model, tmp_path / "a.mnn", calls).ops == onnx2mnn.convert(model, tmp_path / "b.mnn").ops


def test_a_value_that_barely_fits_is_repaired_for_unseen_inputs(tmp_path):
    case = Model("(float[2] x) => (y) { e = Exp(x) y = Sqrt(e) }", [{"x": [10.5, 1]}, {"x": [11.8, 1]}])
    model, calls, expected = case.build()
    assert holds(simulate, convert(model, tmp_path / "model.mnn", calls[:1]).path, calls, expected)


def test_every_sample_counts(tmp_path):
    text = "(float[2] a, float[2] b) => (y, z) { y = Log(a) z = Sqrt(b) }"
    model, calls, expected = Model(text, [{"a": [1e6, 1], "b": [1, 2]}, {"a": [1, 2], "b": [1e8, 1]}]).build()
    assert holds(simulate, convert(model, tmp_path / "model.mnn", calls).path, calls, expected)


def test_a_model_that_fits_gets_no_repair_and_loses_its_note(tmp_path):
    text = "(float[3] x) => (y) <float low = {-9}, float high = {9}> { c = Clip(x, low, high) y = Round(c) }"
    model, calls, _ = Model(text, [{"x": [0.2, 2.5, -7.7]}]).build()
    assert "Precision_High" in said(onnx2mnn.convert(model, tmp_path / "default.mnn"), "fp32-only")
    done = convert(model, tmp_path / "model.mnn", calls)
    assert (
        not pins_of(done.path)
        and [note.text for note in done.notes] == [said(done), "read 1 sample"]
        and "holds" in said(done)
    )


def test_what_cannot_be_made_to_hold_gets_a_warning_that_names_the_node(tmp_path):
    model, calls, expected = UNPINNABLE.build()
    done = convert(model, tmp_path / "model.mnn", calls)
    (warning,) = [note for note in done.notes if "Precision_High" in note.text]
    assert (warning.topic, warning.nodes) == ("fp32-only", ("bend",)) and "holds" not in said(done)
    assert not holds(simulate, done.path, calls, expected)
    assert_runs_close(run_on_runtime(done.path, calls), expected, "MNN runtime", atol=2e-3)


@pytest.mark.parametrize(
    "case", [SCALED["l2 norm"], SCALED["norm over channels"], PINNED["a constant that does not fit"]]
)
def test_without_samples_it_goes_by_bounds(case, tmp_path):
    model, calls, expected = case.build()
    done = convert(model, tmp_path / "model.mnn")
    assert "--inputs" in said(done) and holds(simulate, done.path, calls, expected)
    assert_runs_close(run_on_runtime(done.path, calls), expected, "MNN runtime")


def test_a_branch_that_no_sample_takes_goes_by_bounds_and_is_named(tmp_path):
    text = """(bool c, float[64] x) => (y) { y = If(c) <else_branch = e () => (q) { q = ReduceMax(x) },
        then_branch = t () => (p) { [length] p = ReduceL2(x) }> }"""
    model, calls, expected = Model(text, [{"c": False}, {"c": True, "x": normal(64, deviation=100)}]).build()
    done = convert(model, tmp_path / "model.mnn", calls[:1])
    assert [note.nodes for note in done.notes if "no sample runs" in note.text] == [("length",)]
    assert holds(simulate, done.path, calls, expected)


def test_the_same_samples_give_the_same_file_and_other_commands_read_it(tmp_path):
    for case in SCALED["between convolutions"], PINNED["a constant that does not fit"]:
        model, calls, expected = case.build()
        first, second = (convert(model, tmp_path / name, calls).path for name in ("a.mnn", "b.mnn"))
        assert first.read_bytes() == second.read_bytes()
        assert onnx2mnn.verify(model, first, inputs=calls).ok
        assert onnx2mnn.verify(model, first, inputs=calls, precision="fp16").ok
        onnx2mnn.to_onnx(first, tmp_path / "back.onnx")
        assert_runs_close(run_onnxruntime(onnx.load(tmp_path / "back.onnx"), calls), expected, "to-onnx")


def test_verify_still_compares_the_weights_of_a_scaled_file(tmp_path):
    model, calls, _ = SCALED["between convolutions"].build()
    path = convert(model, tmp_path / "model.mnn", calls).path
    (stored,) = [tensor for tensor in model.graph.initializer if tensor.name == "up"]
    weight = numpy_helper.to_array(stored).copy()
    weight[:, 0] *= 2
    stored.CopyFrom(numpy_helper.from_array(weight, "up"))
    calls[0]["x"][:, 0] = 0
    assert [check.against for check in onnx2mnn.verify(model, path, inputs=calls).checks if check.problem] == [
        "weights"
    ]


def test_a_deep_model_is_judged_by_its_relative_error(tmp_path):
    layers = " ".join(f"p{n} = MatMul(x{n}, w) x{n + 1} = Tanh(p{n})" for n in range(20))
    model = model_of(f"g (float[8,32] x0) => (x20) {{ {layers} }}", weights={"w": normal(32, 32, deviation=0.2)})
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("x20", onnx.TensorProto.FLOAT, None))
    calls = [{"x0": normal(8, 32)}]
    done = convert(model, tmp_path / "model.mnn", calls)
    assert "relative L2 error of 0.03" in said(done)
    assert onnx2mnn.verify(model, done.path, inputs=calls, precision="fp16", rel_l2=0.03).ok


def test_verify_applies_the_criterion_that_the_search_has_met(tmp_path):
    layers = " ".join(f"p{n} = MatMul(x{n}, w) x{n + 1} = Tanh(p{n})" for n in range(24))
    model = model_of(f"g (float[256,32] x0) => (x24) {{ {layers} }}", weights={"w": normal(32, 32, deviation=0.26)})
    calls = [{"x0": normal(256, 32)}]
    done = convert(model, tmp_path / "model.mnn", calls)
    assert "it holds" in said(done)
    assert onnx2mnn.verify(model, done.path, inputs=calls, precision="fp16", strict=True).ok
    assert not onnx2mnn.verify(model, done.path, inputs=calls, precision="fp16", strict=True, rtol=2e-2).ok


def test_the_command_and_a_manifest_use_the_samples(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, calls, _ = PINNED["an input that does not fit"].build()
    onnx.save(model, "model.onnx")
    np.savez("data.npz", **calls[0])
    assert main(["convert", "model.onnx", "--target", "arm-fp16", "--inputs", "data.npz"]) == 0
    assert "pinned 1 of" in (output := "".join(capsys.readouterr())) and "did not change" not in output
    (tmp_path / "all.toml").write_text(
        'format = 1\n[[models]]\npath = "model.onnx"\ntarget = "arm-fp16"\ninputs = "data.npz"'
    )
    assert main(["batch", "all.toml", "-o", "out"]) == 0
    assert (tmp_path / "out/model.mnn").read_bytes() == (tmp_path / "model.mnn").read_bytes()
    np.savez("data.npz", x=np.float32([1, 2]))
    assert main(["batch", "all.toml", "-o", "out"]) == 0 and not pins_of(tmp_path / "out/model.mnn")
