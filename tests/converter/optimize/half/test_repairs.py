"""A plan holds the float32 nodes and the rescaling, which a user can save, edit and replay."""

import tomllib

import pytest

import onnx2mnn
from onnx2mnn.converter.optimize.half import search
from onnx2mnn.schema.file import read_model
from tests.converter.optimize.bit_widths.models import images, network
from tests.converter.optimize.half.models import PINNED, SCALED, convert, said

CASES = SCALED | PINNED


@pytest.mark.parametrize("name", CASES)
def test_a_replay_gives_the_same_bytes_with_no_search(name, tmp_path, monkeypatch):
    model, calls, _ = CASES[name].build()
    first = convert(model, tmp_path / "a.mnn", calls, save_plan=tmp_path / "plan.toml")
    monkeypatch.delattr(search._HalfSearch, "run")
    second = onnx2mnn.convert(model, tmp_path / "b.mnn", inputs=calls, plan=tmp_path / "plan.toml")
    assert first.path.read_bytes() == second.path.read_bytes()


def test_a_plan_has_both_the_widths_and_the_repairs(tmp_path):
    plan = tmp_path / "plan.toml"
    first = convert(network(), tmp_path / "a.mnn", images(8), max_error=0.05, save_plan=plan)
    assert tomllib.loads(plan.read_text()).keys() == {"format", "model", "max_error", "layers", "half"}
    second = onnx2mnn.convert(network(), tmp_path / "b.mnn", inputs=images(8), plan=plan)
    assert first.path.read_bytes() == second.path.read_bytes()


def replay(half, model, calls, folder):
    (folder / "plan.toml").write_text(f"format = 2\n[half]\n{half}")
    return onnx2mnn.convert(model, folder / "m.mnn", inputs=calls, plan=folder / "plan.toml")


@pytest.mark.parametrize("row", ['{ node = "strong" }', '{ node = "strong", results = [99] }'])
def test_a_node_is_pinned_whole_by_its_name(row, tmp_path):
    net = read_model(replay(f"float32 = [{row}]", network(), images(2), tmp_path).path).net
    pinned = {info.index for info in net.tensor_infos if info.quant}
    assert {op.name for op in net.ops if pinned.intersection(op.outputs)} == {"strong"}


def test_a_plan_that_does_not_hold_gets_the_advice_to_run_in_float32(tmp_path):
    model, calls, _ = SCALED["l2 norm"].build()
    assert "Precision_High" in said(replay("", model, calls, tmp_path), "fp32-only")


@pytest.mark.parametrize(
    ("half", "cause"),
    [
        ('float32 = [{ node = "nobody" }]', "names the node nobody"),
        ('float32 = ["strong"]', "each entry of float32"),
        ('float32 = [{ node = "strong", results = ["a"] }]', "must hold integers"),
        ('scaled = [{ node = "strong", value = 0, exponent = 999 }]', "exponent of strong must be from 1"),
        ('scaled = [{ node = "strong" }]', "needs a node, a value and an exponent"),
        ("pins = []", "'pins' of half is unknown"),
    ],
)
def test_a_bad_edit_is_named(half, cause, tmp_path):
    with pytest.raises(onnx2mnn.UsageError, match=cause):
        replay(half, network(), images(2), tmp_path)


def test_the_arithmetic_is_held_to_a_budget(tmp_path):
    done = convert(network(), tmp_path / "m.mnn", images(8), max_error=0.001)
    assert "pinned" in said(done) and not said(done, "fp32-only")
