"""Masks, NaN and exactness are followed through any op, and cost nothing where they do not occur."""

import numpy as np
import pytest

from onnx2mnn.converter.convert import check_model
from onnx2mnn.transforms.options import Options
from tests.support import assert_converts, model_of, op_counts

INF, NAN = np.inf, np.nan
NUMBERS = {"zero": 0, "one": 1, "n": 41, "fifth": 0.2, "minus": -INF, "far": -1e9, "nan": NAN}
WEIGHTS = {
    **{name: np.float32(x) for name, x in NUMBERS.items()},
    "last": np.int64([-1]),
    "two": np.int64(2),
    "yes": np.bool_(True),
    "rim": np.int64([0, 0, 1, 1, 0, 0, 1, 1]),
    "ones": np.ones((82, 8), np.float32),
    "box": np.ones((1, 1, 5, 5), np.float32),
    "w": (8, 8),
}
KEEP = {"keep": np.arange(16).reshape(2, 8) < 5}
LOOP = "Loop(k, yes, {}) <body = b (int64 i, bool c, float[2,8] s) => (bool d, float[2,8] t) {{ d = Identity(c) {} }}>"
BRANCH = "If(flag) <then_branch = p () => (u) {{ u = {0} }}, else_branch = q () => (v) {{ v = {0} }}>"


def text_of(body):
    return f"g (float[2,8] x, bool[2,8] keep, int64 k, bool flag) => (y) {{ {body} }}"


def converts(body, *runs, **settings):
    weights = {name: data for name, data in WEIGHTS.items() if name in body}
    return assert_converts(
        text_of(body), *[{**KEEP, "k": 2, **run} for run in runs or [{}]], weights=weights, **settings
    )


@pytest.mark.parametrize(
    "way",
    [
        "r = ReduceMax(m, last)",
        "r = CumSum(m, last)",
        "a = Neg(m) e = Transpose(a) r = Neg(e)",
        "r, at = TopK(m, count)",
        "r = " + BRANCH.format("Add(m, one)"),
        "r = " + LOOP.format("z", "t = Add(s, m)"),
    ],
)
def test_minus_infinity_reaches_a_relu_by_any_way(way):
    converts(f"count = Constant<value_ints=[8]>() z = Tanh(x) m = Where(keep, z, minus) {way} y = Relu(r)")


@pytest.mark.parametrize("mask", ["minus", "far"])
@pytest.mark.parametrize("gate", ["Softmax", "Sigmoid"])
@pytest.mark.parametrize(
    "test", ["y = Greater(p, zero)", "y = Sign(p)", "y = Cast<to=9>(p)", "t = Transpose(p) y = Ceil(t)", "y = Neg(p)"]
)
def test_a_masked_entry_is_exactly_zero(mask, gate, test):
    converts(f"m = Where(keep, x, {mask}) p = {gate}(m) {test}", {"keep": np.eye(2, 8) + np.eye(2, 8, 3)}, atol=0)


def test_a_masked_entry_is_zero_to_a_test_inside_a_branch():
    converts("m = Add(x, x) p = Softmax(m) y = " + BRANCH.format("Greater(p, zero)"), {"x": [[0, -1e9] * 4] * 2})


@pytest.mark.parametrize(
    "op", ["Relu(s)", "Abs(s)", "Tanh(s)", "Sigmoid(s)", "Exp(s)", "Clip(s, zero, one)", "Softmax(s)"]
)
@pytest.mark.parametrize("ends", ["s = Sqrt(x) t = {} y = IsNaN(t)", "s = Where(keep, x, nan) y = {}"])
def test_nan_survives_where_the_model_tests_for_it_or_fills_with_it(op, ends):
    converts(ends.format(op), {"x": np.linspace(-1, 3, 16).reshape(2, 8)})


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("end", ["y = Identity(p)", "q = IsNaN(p) y = Where(q, zero, p)"])
def test_a_row_that_is_masked_throughout_is_nan_unless_the_model_says_otherwise(axis, end):
    converts(f"m = Where(keep, x, minus) p = Softmax<axis={axis}>(m) {end}")


@pytest.mark.parametrize("body", ["y = Softmax(h)", "p = Sigmoid(h) y = Greater(p, fifth)", "t = Tanh(h) y = Abs(t)"])
def test_an_activation_after_a_layer_gets_no_guard(body):
    assert not op_counts(converts(f"h = MatMul(x, w) {body}"))["Select"]


COUNTS = {"x": np.arange(82) < np.array([[41], [82]])}


@pytest.mark.parametrize("jump", ["y = Floor(q)", "y = Cast<to=6>(q)", "t = Transpose(q) y = Equal(t, one)"])
@pytest.mark.parametrize("way", ["q = Div(s, n)", "r = Relu(s) q = Div(r, n)", "q = " + BRANCH.format("Div(s, n)")])
def test_whole_numbers_are_divided_exactly(way, jump):
    text = f"g (float[2,82] x, bool flag) => (y) {{ s = MatMul(x, ones) {way} {jump} }}"
    assert_converts(text, COUNTS, weights=WEIGHTS, atol=0)


@pytest.mark.parametrize(
    "mean",
    [
        "s = Conv<pads=[2,2,2,2]>(x, box) f = Mul(s, fifth) m = Mul(f, fifth)",
        "f = Mul(x, n) s = Conv(f, box) m = Div(s, n)",
        "m = AveragePool<kernel_shape=[7,7], pads=[3,3,3,3]>(x)",
        "m = AveragePool<kernel_shape=[5,5], strides=[2,2], pads=[2,2,2,2], count_include_pad=1, ceil_mode=1>(x)",
        "m = GlobalAveragePool(x)",
    ],
)
def test_a_box_mean_of_ones_is_what_onnx_makes_it(mean):
    text = f"g (float[1,1,H,W] x) => (y) {{ {mean} y = Floor(m) }}"
    assert_converts(text, {"x": np.ones((1, 1, 41, 12))}, weights=WEIGHTS, atol=0)


def test_a_layer_with_real_weights_is_fused_though_a_jump_follows():
    counts = op_counts(converts("s = MatMul(x, w) q = Mul(s, fifth) y = ArgMax<axis=1>(q)"))
    assert not counts["REALDIV"] and not counts["MUL"]


def notes_of(text, **weights):
    return [(note.topic, note.nodes) for note in check_model(model_of(text, weights=weights), Options()).notes]


def test_a_mask_that_reaches_a_product_gives_its_infinities():
    converts("m = Where(keep, x, minus) y = MatMul(m, w)")


def test_a_mask_that_ends_in_a_softmax_gets_no_note():
    assert not notes_of(text_of("m = Where(keep, x, minus) p = Softmax(m) y = MatMul(p, w)"), **WEIGHTS)


def test_a_cast_to_float16_and_back_rounds():
    text = "g (float[5] x) => (y) { h = Cast<to=10>(x) y = Cast<to=1>(h) }"
    assert_converts(text, {"x": [1.0001, 2049, 7e4, 1e-8, -0.1]}, rtol=0, atol=0)
