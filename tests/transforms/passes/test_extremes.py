"""Numbers at the edges of what the runtime holds: integers past int32, doubles past float32, and infinite masks."""

import numpy as np
import pytest

from tests.support import assert_converts, assert_refused, op_counts

NUMBERS = {"k20": 2**20, "k30": 2**30, "k": 40503, "prime": 1000003, "k256": 256, "two": 2, "k40": 40}
LARGE = {"x": [2_000_000_000, -77777, 5, 1]}


def test_a_product_that_always_leaves_int32_is_carried():
    text = "g (int64[n] x) => (y) { a = Mul(x, k20) b = Mul(a, k20) y = Div(b, k30) }"
    assert_converts(text, {"x": [2_000_000, -77777, 5, 0]}, weights=NUMBERS)


def test_a_shift_that_always_leaves_int32_is_carried():
    text = 'g (uint64[n] x) => (y) { a = BitShift<direction="LEFT">(x, s) y = BitShift<direction="RIGHT">(a, s) }'
    assert_converts(text, {"x": [2**30 + 5, 77777, 0]}, weights={"s": np.uint64(40)})


@pytest.mark.parametrize(
    "body",
    [
        "a = Mul(x, k) b = Add(a, two) y = Mod(b, prime)",
        "a = Mul(x, x) y = Cast<to=1>(a)",
        "u = Cast<to=12>(x) s = Cast<to=12>(two) y = Div(u, s)",
        "s = Size(x) r = Range(two, s, two) a = Mul(r, prime) y = Mod(a, k)",
    ],
)
def test_a_value_that_may_leave_int32_is_right(body):
    assert_converts(f"g (int64[n] x) => (y) {{ {body} }}", {"x": LARGE["x"] * 2000}, weights=NUMBERS)


@pytest.mark.parametrize(
    "body",
    [
        "a = Mul(x, prime) y = Mod(a, k256)",
        "a = Mul(x, prime) b = BitwiseAnd(a, k) y = Div(b, two)",
        "a = Mul(x, k20) b = Mul(a, k20) c = Add(b, x) d = Cast<to=6>(c) y = Abs(d)",
        "a = Mod(x, k256) b = Mul(a, k) y = Div(b, prime)",
        "s = Size(x) r = Range(two, s, two) a = Mul(r, two) y = Cast<to=1>(a)",
    ],
)
def test_wrapping_that_ends_on_the_right_number_needs_no_second_limb(body):
    net = assert_converts(f"g (int64[n] x) => (y) {{ {body} }}", LARGE, weights=NUMBERS)
    assert op_counts(net)["BinaryOp"] < 12


@pytest.mark.parametrize(
    "body",
    [
        "p = Pow(two, k40) q = Div(p, k30)",
        'u = Cast<to=13>(k40) p = BitShift<direction="LEFT">(u, u) w = Cast<to=7>(p) q = Div(w, k30)',
        "three = Constant<value_float=3.0>() p = Pow(k, three) q = Mod(p, prime)",
    ],
)
def test_constants_are_folded_in_64_bits(body):
    assert_converts(f"g (int64[3] x) => (y) {{ {body} y = Add(x, q) }}", weights=NUMBERS)


def test_a_double_beyond_float32_may_bound_but_not_multiply():
    weights = {"huge": np.finfo(np.float64).min}
    assert_converts("g (double[3] x) => (y) { y = Max(x, huge) }", weights=weights)
    assert_refused("g (double[3] x) => (y) { y = Mul(x, huge) }", "does not fit float32", weights=weights)


@pytest.mark.parametrize(
    "body",
    [
        "m = Where(keep, x, mask)",
        "m = Add(x, given)",
        "p = MatMul(x, w) m = Add(p, given)",
        "e = Cast<to=1>(keep) m = Log(e)",
    ],
)
def test_relu_of_a_masked_entry_is_zero(body):
    text = f"g (float[2,9] x, bool[2,9] keep, float[2,9] given) => (y) {{ {body} y = Relu(m) }}"
    weights = {"mask": np.float32(-np.inf), "w": (9, 9)}
    assert_converts(text, {"given": np.where(np.eye(2, 9), -np.inf, 0)}, weights=weights)


def test_relu_of_an_unmasked_value_keeps_its_kernel():
    assert op_counts(assert_converts("g (float[3,3] x) => (y) { p = MatMul(x, x) y = Relu(p) }"))["ReLU"] == 1


@pytest.mark.parametrize(("low", "high", "op"), [(2, 3, "Max"), (-3, -2, "Min")])
def test_padding_with_zeros_widens_the_bounds(low, high, op):
    text = f"g (float[4] x) => (y) {{ c = Clip(x, low, high) p = Pad(c, pads) y = {op}(p, limit) }}"
    numbers = {"low": np.float32(low), "high": np.float32(high), "limit": np.float32(np.sign(low))}
    assert_converts(text, weights={**numbers, "pads": [1, 1]})


def test_an_integer_survives_a_trip_through_double():
    assert_converts("g (int64[2] x) => (y) { d = Cast<to=11>(x) y = Cast<to=7>(d) }", {"x": [16777217, 1 - 2**31]})
