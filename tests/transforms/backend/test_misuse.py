"""A file that an app misuses fails loudly: the call gives no outputs, or outputs that cannot be taken for results."""

import shutil

import numpy as np
import pytest

from onnx2mnn.converter.inspection.description import inspect
from onnx2mnn.runtime_ref.mnn import MnnExecutor, RuntimeFault
from onnx2mnn.schema.file import read_model
from onnx2mnn.schema.naming import weights_of
from tests.harness.child import ChildFailed
from tests.harness.runtime import run_on_runtime
from tests.harness.session import run_on_session
from tests.support import assert_converts, convert_text

TABLE = {"table": (10, 4), "ids": np.arange(10)}


def assert_fails(path, feeds):
    with pytest.raises(ChildFailed, match="no outputs"):
        run_on_runtime(path, [feeds])


def outputs_of(path, feeds):
    """The runtime's outputs, which the bundled executor must give too."""
    feeds = {name: np.asarray(x) for name, x in feeds.items()}
    (outputs,) = run_on_runtime(path, [feeds])
    for name, y in MnnExecutor(read_model(path)).run(feeds).items():
        np.testing.assert_allclose(y, outputs[name], 1e-5)
    return outputs


@pytest.mark.parametrize("shape", [(1, 8, 3), (1, 3, 4), (4, 3), (1, 1, 4, 3), (12,), ()])
def test_an_input_of_another_size_or_rank(shape, tmp_path):
    path = convert_text("g (float[N,4,3] x) => (y) { y = Neg(x) }", tmp_path)
    assert_fails(path, {"x": np.ones(shape, np.float32)})
    with pytest.raises(RuntimeFault):
        MnnExecutor(read_model(path)).run({"x": np.ones(shape, np.float32)})
    assert any("x [?,4,3]" in op.name for op in read_model(path).net.ops)


def test_a_scalar_may_be_fed_as_a_vector_of_one(tmp_path):
    path = convert_text("g (float[2] x, float s) => (y) { y = Mul(x, s) }", tmp_path)
    assert outputs_of(path, {"x": [1.0, 2.0], "s": [3.0]})["y"].tolist() == [3, 6]
    assert_fails(path, {"x": np.float32([1, 2]), "s": np.float32([3, 3])})


@pytest.mark.parametrize("index", [10, -11, 2**31 - 1])
@pytest.mark.parametrize(
    "body",
    [
        "y = Gather(table, i)",
        "u = Unsqueeze(i, last) y = GatherND(table, u)",
        "u = Unsqueeze(i, last) y = GatherElements(table, u)",
        "u = Unsqueeze(i, last) z = Constant<value_ints=[0, 0]>() r = Gather(table, z) y = ScatterND(table, u, r)",
    ],
)
def test_an_index_out_of_range_gives_nan_and_keeps_the_session_api(body, index, tmp_path):
    text = f"g (int64[2] i) => (y) <int64[1] last = {{-1}}> {{ {body} }}"
    assert_converts(text, {"i": [9, -10]}, weights=TABLE)
    path = convert_text(text, tmp_path, weights=TABLE)
    assert np.isnan(outputs_of(path, {"i": [1, index]})["y"]).all() and not inspect(path)["needs_module_api"]


def test_an_integer_output_has_no_nan_and_gets_the_lowest_number(tmp_path):
    path = convert_text("g (int64[2] a, int64[2] b) => (y) { y = Div(a, b) }", tmp_path)
    assert outputs_of(path, {"a": [6, -7], "b": [3, 2]})["y"].tolist() == [2, -3]
    assert outputs_of(path, {"a": [6, 6], "b": [3, 0]})["y"].tolist() == [-(2**31)] * 2


def test_an_output_that_does_not_fit_int32(tmp_path):
    path = convert_text("g (int64[1] a) => (y) { y = Mul(a, a) }", tmp_path)
    assert [outputs_of(path, {"a": [a]})["y"].item() for a in (46340, 65536)] == [46340**2, -(2**31)]


def test_a_position_that_follows_from_shapes_fails_the_call(tmp_path):
    text = """g (float[N] x) => (y) <int64 zero = {0}, int64 one = {1}> {
        n = Size(x) at = Range(zero, n, one) y = Gather(ids, at) }"""
    path = convert_text(text, tmp_path, weights=TABLE)
    assert outputs_of(path, {"x": np.ones(10)})["y"].tolist() == list(range(10))
    assert_fails(path, {"x": np.ones(11, np.float32)})


def test_a_fault_counts_only_in_the_branch_or_iteration_that_runs(tmp_path):
    text = """g (int64 n, bool c) => (y) <bool yes = {1}, int64 zero = {0}> {
        y = If(c) <else_branch = e () => (v) { v = Neg(n) }, then_branch = t () => (u) {
            u = Loop(n, yes, zero) <body = b (int64 i, bool go, int64 sum) => (bool on, int64 next) {
                on = Identity(go) id = Gather(ids, i) next = Add(sum, id) }> }> }"""
    assert_converts(text, {"n": 10, "c": True}, {"n": 12, "c": False}, weights=TABLE)
    assert_fails(convert_text(text, tmp_path, weights=TABLE), {"n": np.array(12), "c": np.array(True)})


def test_a_branch_that_is_not_valid(tmp_path):
    text = """g (float[4] x, bool c) => (float[4] y) { y = If(c) <then_branch = t () => (a) { a = Add(x, five) },
        else_branch = e () => (b) { b = Neg(x) }> }"""
    path = convert_text(text, tmp_path, weights={"five": (5,)})
    assert outputs_of(path, {"x": np.ones(4), "c": False})["y"].tolist() == [-1] * 4
    assert np.isnan(outputs_of(path, {"x": np.ones(4), "c": True})["y"]).all()


@pytest.mark.parametrize("declared", ["float[2,64]", "float[]"])
@pytest.mark.parametrize("damage", ["missing", "short", "swapped"])
def test_a_weight_file_that_is_not_the_models_own(damage, declared, tmp_path):
    text, feeds = f"g ({declared} x) => (y) {{ y = MatMul(x, w) }}", {"x": np.ones((2, 64), np.float32)}
    w = np.ones((64, 32), np.float32)
    path = convert_text(text, tmp_path, weights={"w": w}, external_weights=True)
    assert outputs_of(path, feeds)["y"].tolist() == [[64] * 32] * 2
    w[20, 20] = 2
    other = convert_text(text, tmp_path, weights={"w": w}, name="other", external_weights=True)
    if damage == "missing":
        weights_of(path).unlink()
    elif damage == "short":
        weights_of(path).write_bytes(weights_of(path).read_bytes()[:-100])
    else:
        shutil.copy(weights_of(other), weights_of(path))
    assert_fails(path, feeds)


def test_a_session_does_not_run_a_file_that_needs_modules(tmp_path):
    text = """g (float[1,2,4] boxes, float[1,1,2] scores) => (y) <int64[1] most = {2}> {
        y = NonMaxSuppression(boxes, scores, most) }"""
    feeds = {"boxes": np.float32([[[0, 0, 1, 1], [5, 5, 6, 6]]]), "scores": np.float32([[[0.5, 0.9]]])}
    assert_converts(text, feeds)
    with pytest.raises(ChildFailed):
        run_on_session(convert_text(text, tmp_path), feeds, ["y"])


def test_a_model_that_ends_in_a_branch_has_no_op_after_it_and_still_shows_faults(tmp_path):
    text = """g (bool c, int64[N,2] i) => (y) { y = If(c) <then_branch = t () => (a) { a = Gather(table, i) },
        else_branch = e () => (b) { z = Mul(i, ids0) b = Gather(table, z) }> }"""
    weights = TABLE | {"ids0": np.int64(0)}
    assert_converts(text, {"c": True, "i": [[1, 9]]}, {"c": False, "i": [[1, 99]]}, weights=weights)
    path = convert_text(text, tmp_path, weights=weights)
    assert read_model(path).net.ops[-1].type == "If"
    assert np.isnan(outputs_of(path, {"c": True, "i": [[1, 10]]})["y"]).all()
    assert_fails(path, {"c": np.array(True), "i": np.zeros((1, 3), np.int32)})
