"""The faults that need two ops, a subgraph or a particular size, at their true extent."""

import itertools

import numpy as np
import pytest

from onnx2mnn.converter.convert import convert_model
from onnx2mnn.transforms.options import Options
from tests.harness.runtime import run_on_runtime
from tests.harness.session import run_on_session
from tests.support import assert_converts, assert_refused, model_of, op_counts


def ints(**lists):
    return {name: np.int64(entries) for name, entries in lists.items()}


@pytest.mark.parametrize("op", ["Less", "GreaterOrEqual", "Equal"])
def test_a_comparison_whose_broadcasting_changes_between_calls(op):
    sizes = [(2, 3, 2, 3), (1, 3, 2, 3), (2, 3, 1, 3), (2, 1, 1, 3), (1, 1, 2, 3)]
    runs = [
        {"a": -np.arange(i * j).reshape(i, j) * 1.0, "b": 1.0 - np.arange(k * m).reshape(k, m)} for i, j, k, m in sizes
    ]
    for first in range(len(runs)):
        assert_converts(f"g (float[I,J] a, float[K,M] b) => (y) {{ y = {op}(a, b) }}", *runs[first:], *runs[:first])


@pytest.mark.parametrize("perm", list(itertools.permutations(range(4))))
def test_every_transposition_beside_a_convolution_at_sizes_that_coincide(perm):
    runs = [dict(zip("NHW", sizes)) for sizes in itertools.product([1, 2, 4], repeat=3)]
    inverse, turn = [perm.index(axis) for axis in range(4)], "Transpose<perm=[{},{},{},{}]>".format
    assert_converts(
        f"g (float[N,2,H,W] x) => (y) {{ c = Conv(x, w) y = {turn(*perm)}(c) }}", *runs, weights={"w": (2, 2, 1, 1)}
    )
    shape = ",".join("N2HW"[axis] for axis in inverse)
    assert_converts(
        f"g (float[{shape}] x) => (y) {{ t = {turn(*perm)}(x) y = Conv(t, w) }}", *runs, weights={"w": (2, 2, 1, 1)}
    )


@pytest.mark.parametrize(
    "body", ["c = Conv(x, w) y = Transpose<perm=[0,2,3,1]>(c)", "t = Transpose<perm=[0,3,1,2]>(z) y = Conv(t, w)"]
)
def test_a_true_change_of_layout_needs_no_guard(body):
    text = f"g (float[N,4,H,W] x, float[N,H,W,4] z) => (y) {{ {body} }}"
    assert not op_counts(
        assert_converts(text, {"H": 4, "W": 1}, {"N": 4, "H": 2, "W": 2}, weights={"w": (4, 4, 1, 1)})
    )["Cast"]


@pytest.mark.parametrize(
    "reader",
    [
        "r = Reshape(p, frames) y = Transpose(r)",
        "r = Reshape(p, frames) y = Concat<axis=1>(r, r)",
        "r = Reshape(p, frames) y = Slice(r, one, far, one)",
        'r = Reshape(p, frames) y = Pad<mode="edge">(r, around)',
        "y = Slice(p, zero, far, zero, two)",
    ],
)
def test_zero_padding_before_a_strided_copy(reader):
    weights = ints(rows=[1, 0, 1, 0], frames=[-1, 6], around=[0, 1, 0, 1], zero=[0], one=[1], two=[2], far=[99])
    assert_converts(f"g (float[N,3] x) => (y) {{ p = Pad(x, rows) {reader} }}", {"N": 4}, {"N": 2}, weights=weights)


@pytest.mark.parametrize("length", [1, 2, 7, 15, 16])
def test_softmax_of_large_logits_along_any_axis(length):
    x = np.arange(length * 20).reshape(1, length, 20) % 7 * 10.0 + 100
    assert_converts("g (float[1,C,T] x) => (y) { y = Softmax<axis=1>(x) }", {"x": x}, {"x": -x})


@pytest.mark.parametrize("pads", ["0,3", "3,0", "4,4", "1,1"])
def test_a_depthwise_transposed_convolution_that_crops(pads):
    text = f"g (float[1,2,L] x) => (y) {{ y = ConvTranspose<group=2, pads=[{pads}], strides=[2]>(x, w) }}"
    assert_converts(text, {"L": 8}, weights={"w": (2, 1, 2)})


@pytest.mark.parametrize("op", ["ReduceMean(x, axes)", "ReduceSum(x, axes)", "GlobalAveragePool(x)"])
@pytest.mark.parametrize("shape", [(1, 1, 700, 701), (1, 2, 1, 300_001), (1, 2, 3, 5)])
def test_a_long_sum_does_not_drift(op, shape, tmp_path):
    text = f"g (float[1,C,H,W] x) => (y) {{ t = {op} y = Div(t, first) }}"
    first = np.float32(0.7 * (np.prod(shape[2:]) if "Sum" in op else 1))
    model = model_of(text, weights={"first": first, **ints(axes=[2, 3])})
    path = convert_model(model, tmp_path / "model.mnn", Options()).path
    (result,) = run_on_runtime(path, [{"x": np.full(shape, 0.7, np.float32)}])
    np.testing.assert_allclose(result["y"], 1, rtol=1e-4)


@pytest.mark.parametrize(
    "x", [[1_700_000_000, 1_700_000_002], [2**31 - 1] * 3, [-(2**31) + 1, -7, -(2**30)], [5, -2], [-5, 2], [7, -6, -6]]
)
def test_an_integer_mean_is_truncated_and_does_not_overflow(x):
    assert_converts("g (int64[N] x) => (y) { y = ReduceMean(x) }", {"x": x})


@pytest.mark.parametrize(("op", "neutral"), [("ReduceSum", 0), ("ReduceProd", 1)])
@pytest.mark.parametrize("dtype", ["float", "int32"])
def test_an_empty_sum_on_the_session_api(op, neutral, dtype, tmp_path):
    model = model_of(f"g ({dtype}[2,N] x) => (y) {{ y = {op}<keepdims=0>(x, axes) }}", weights=ints(axes=[1]))
    path = convert_model(model, tmp_path / "model.mnn", Options()).path
    feeds = {"x": np.zeros((2, 0), dtype.replace("float", "float32"))}
    assert run_on_session(path, feeds, {"y": feeds["x"]})["y"].tolist() == [neutral] * 2


BODY = """body = b (int64 i, bool c, float[3] s) => (bool d, float[3] t, float[3] row) {
    d = Identity(c) e = Gather(x, five) t = Add(s, e) row = Neg(t) }"""


@pytest.mark.parametrize("trips", ["zero", "n"])
def test_a_loop_that_never_runs_may_have_an_invalid_body(trips):
    text = f"""g (float[3] x, bool flag, int64 n) => (y, z) {{ y, z = If(flag) <
        then_branch = p () => (u, rows) {{ u, rows = Loop({trips}, "", x) <{BODY}> }},
        else_branch = q () => (v, two) {{ v = Neg(x) two = Unsqueeze(x, front) }}> }}"""
    assert_converts(text, {"flag": True, "n": 0}, {"flag": False}, weights=ints(zero=0, five=5, front=[0]))


def test_a_loop_that_must_run_may_not():
    assert_refused(
        f'g (float[3] x) => (y, z) {{ y, z = Loop(five, "", x) <{BODY}> }}', "out of range", weights=ints(five=5)
    )


@pytest.mark.parametrize("trips", ["n", "zero"])
def test_the_stack_of_an_idle_loop_has_the_declared_sizes(trips):
    text = """g (float[3] x, int64 n) => (y) {
        y = Loop(TRIPS, "") <body = b (int64 i, bool c) => (bool d, int64[1,3] row) {
            d = Identity(c) row = NonZero(x) }> }"""
    assert_converts(text.replace("TRIPS", trips), {"n": 0}, {"n": 2}, weights=ints(zero=0))


def test_a_long_softmax_does_not_drift():
    assert_converts("g (float[1,262144] x) => (y) { y = Softmax(x) }", {"x": np.eye(1, 262144)}, atol=0)
