"""Doubles keep the digits that a later op can tell, and a cast to float16 rounds."""

import numpy as np
import pytest

from tests.harness.arm import needs_arm, run_on_arm
from tests.support import assert_converts, assert_refused, convert_text, op_counts

NUMBERS = {"share": np.float64(np.pi / 10), "last": np.int64([-1]), "axis": np.int64(-1), "far": np.float64(1e6 + 1e-3)}
X = np.random.default_rng(0).uniform(0.3, 9, (3, 40))


def digits_of(body, x=X, shape="3,40", atol=1e-11, **settings):
    """`body` makes `r` from the double `a`. What float32 would drop of `r` must be right too."""
    text = f"""g (float[{shape}] x) => (y) {{ d = Cast<to=11>(x) a = Mul(d, share) {body}
        f = Cast<to=1>(r) g = Cast<to=11>(f) rest = Sub(r, g) y = Cast<to=1>(rest) }}"""
    weights = NUMBERS | {"w": np.random.default_rng(1).normal(size=(40, 5)), "ones": np.ones(40)}
    return assert_converts(text, {"x": x}, weights=weights, atol=atol, **settings)


@pytest.mark.parametrize(
    "body",
    [
        *(f"r = {op}(a, d)" for op in ("Add", "Sub", "Mul", "Div", "Min", "Max", "Mod<fmod=1>")),
        *(f"r = {op}(a)" for op in ("Neg", "Abs", "Sqrt", "Reciprocal", "Exp", "Log", "Sin", "Tanh", "Sigmoid")),
        *(f"r = {op}(a)" for op in ("Relu", "Softmax", "Transpose")),
        "r = Pow(d, share)",
        "r = Clip(a, share)",
        "r = LayerNormalization(a, ones)",
        "n = Constant<value_ints=[3]>() r, i = TopK(a, n)",
    ],
)
def test_functions(body):
    digits_of(body)


@pytest.mark.parametrize("shape", ["3,40", "N,40"])
@pytest.mark.parametrize(
    "body",
    [
        *(f"r = Reduce{name}(a, last)" for name in ("Sum", "Mean", "Max", "Min")),
        "r = ReduceSum(a)",
        "r = CumSum(a, axis)",
        "r = CumSum<exclusive=1, reverse=1>(a, axis)",
        "r = MatMul(a, w)",
        "t = Transpose(a) r = MatMul(a, t)",
    ],
)
def test_sums_and_products(body, shape):
    digits_of(body, shape=shape, atol=2e-9)


@pytest.mark.parametrize(
    "step",
    [
        "r = Floor(s)",
        "r = Ceil(s)",
        "r = Round(s)",
        "r = Cast<to=7>(s)",
        "r = Less(s, far)",
        "r = ArgMax<axis=1>(s)",
    ],
)
def test_steps_see_differences_that_float32_loses(step):
    text = f"g (float[1,6] x) => (y) {{ d = Cast<to=11>(x) s = Add(d, far) {step} y = Cast<to=6>(r) }}"
    assert_converts(text, {"x": [[-2e-3, 1e-4, -1e-4, 0.498, 0.5, 0.501]]}, weights=NUMBERS)


def test_a_variance_and_a_phase():
    variance = """g (float[64] x) => (y) { d = Cast<to=11>(x) q = Mul(d, d) a = ReduceMean(q) m = ReduceMean(d)
        b = Mul(m, m) v = Sub(a, b) y = Cast<to=1>(v) }"""
    assert_converts(variance, {"x": np.linspace(9999, 10001, 64)})
    phase = """g (float[N] hertz) => (y) { d = Cast<to=11>(hertz) step = Mul(d, turn) p = CumSum(step, axis)
        s = Sin(p) y = Cast<to=1>(s) }"""
    assert_converts(phase, {"hertz": [440] * 48000}, weights=NUMBERS | {"turn": np.float64(2 * np.pi / 24000)})


def test_infinities_and_nan_survive():
    text = "g (float[6] x) => (y) { d = Cast<to=11>(x) p = Mul(d, share) s = Add(p, far) y = Cast<to=1>(s) }"
    assert_converts(text, {"x": [np.inf, -np.inf, np.nan, 0, 3e38, 1]}, weights=NUMBERS)


def test_a_tie_stays_a_tie():
    text = "g (float[3] x) => (y) <double tenth = {0.1}> { d = Cast<to=11>(x) p = Mul(d, tenth) y = Floor(p) }"
    assert_converts(text, {"x": [30, 70, 100]})
    assert_converts("g (double[2] x) => (y) <double ten = {10}> { p = Mul(x, ten) y = Floor(p) }", {"x": [0.7, 0.3]})


def test_doubles_that_nothing_can_tell_from_floats_cost_nothing():
    text = "g (float[4] x) => (y) { d = Cast<to=11>(x) p = Mul(d, share) e = Tanh(p) y = Cast<to=1>(e) }"
    assert op_counts(assert_converts(text, weights=NUMBERS))["MUL"] == 1


def test_a_constant_beyond_the_range_of_float32_is_refused():
    assert_refused("g (double[2] x) => (y) <double k = {1e300}> { y = Mul(x, k) }", "1e+300", "float32")


ROUNDED = "g (float[N] x) => (y) { h = Cast<to=10>(x) t = Concat<axis=0>(h, h) y = Cast<to=1>(t) }"


def test_every_cast_to_float16_rounds():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[1:] + halves[:-1]) / 2
    x = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), [65519.996, 65520, 3e38, np.nan]])
    assert_converts(ROUNDED, {"x": np.concatenate([x, -x])}, rtol=0, atol=0)


@needs_arm
def test_rounding_to_float16_changes_nothing_in_half_precision(tmp_path):
    x = np.float16([0, 1e-3, -0.3, 7.99, 9, 1234, -60000, 65504]).astype(np.float32)
    (outputs,) = run_on_arm(convert_text(ROUNDED, tmp_path), [{"x": x}], "fp16")
    np.testing.assert_array_equal(outputs["y"], np.tile(x, 2))


@pytest.mark.parametrize("end", ["y = ArgMax<axis=0>(s)", "y = Greater(s, large)"])
def test_doubles_that_differ_in_their_42nd_bit_are_no_tie(end):
    text = f"g (float[2] x) => (y) <double large = {{268435456}}> {{ d = Cast<to=11>(x) s = Add(d, large) {end} }}"
    assert_converts(text, {"x": [0, 2.0**-14]})
