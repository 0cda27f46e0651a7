"""Operators on a value whose rank is known only at run time, with several ranks on one loaded model."""

import numpy as np
import pytest

from tests.support import assert_converts

WEIGHTS = {
    "last": np.array([-1]),
    "one": np.array([1]),
    "three": np.array([3]),
    "minus_one": np.array(-1),
    "picks": np.array([[0, -1]]),
    "v": (4,),
    "w": (4, 5),
    "two": np.float32([2]),
}
ANY_RANK = [(2, 3, 4), (4,), (3, 4), (1, 1, 2, 4)]


def _runs(shapes):
    return [{"x": np.random.default_rng(0).normal(size=shape)} for shape in shapes]


@pytest.mark.parametrize(
    "body",
    [
        "y = Flatten(x)",
        "y = Flatten<axis=0>(x)",
        "y = Flatten<axis=-1>(x)",
        "y = ReduceSum(x)",
        "y = ArgMax<axis=-1>(x)",
        "y = ArgMin<axis=0, keepdims=0, select_last_index=1>(x)",
        "y = CumSum(x, minus_one)",
        "y = Hardmax(x)",
        "y = Gather<axis=-1>(x, picks)",
        "y = Gather<axis=-1>(x, minus_one)",
        "y = Slice(x, one, three, last)",
        "y = Slice(x, three, one, last, last)",
        "z, y = Split<axis=-1, num_outputs=2>(x)",
        "y = MatMul(x, v)",
        "y = MatMul(x, w)",
        "y = Pow(two, x)",
        "v2, y = TopK(x, three)",
        "y, i = TopK(x, three)",
    ],
)
def test_operators_along_one_axis(body):
    assert_converts(f"g (float[] x) => (y) {{ {body} }}", *_runs(ANY_RANK), weights=WEIGHTS)


@pytest.mark.parametrize(
    "body",
    [
        "y = BatchNormalization(x, c, c, c, c)",
        "y = InstanceNormalization(x, c, c)",
        "y = GlobalAveragePool(x)",
        "y = GlobalMaxPool(x)",
        "y = Softmax(x)",
    ],
)
def test_operators_on_channels(body):
    runs = _runs([(2, 3, 4), (1, 3, 2, 5)])
    assert_converts(f"g (float[] x) => (y) {{ {body} }}", *runs, opset=11, weights={"c": np.float32([1, 2, 3])})


def test_a_squeeze_without_axes_hides_the_rank():
    text = "g (float[n,1,4] x) => (y) { s = Squeeze(x) y = ArgMax<axis=-1, keepdims=0>(s) }"
    assert_converts(text, {"n": 3}, {"n": 1}, {"n": 2})


@pytest.mark.parametrize("body", ["ReduceMax(x, last)", "ReduceMin<keepdims=0>(x, ends)", "ReduceSum(x, ends)"])
def test_reductions_over_an_empty_axis(body):
    runs = _runs([(2, 3), (2, 0), (3, 2, 0), (3, 2, 4)])
    weights = {"last": np.array([-1]), "ends": np.array([0, -1])}
    assert_converts(f"g (float[] x) => (y) {{ y = {body} }}", *runs, weights=weights)


def test_a_constant_of_higher_rank_is_not_absorbed_by_an_activation():
    text = "g (float[] x) => (y) { s = Sigmoid(x) g = Mul(s, two) y = Mul(g, x) }"
    assert_converts(text, {"x": 2.0}, weights=WEIGHTS)
