"""Norms and activations are recognised in each spelling, and only when they are what they seem."""

import numpy as np
import pytest

from tests.support import assert_converts, op_counts

WIDE = {"x": np.linspace(-12, 12, 48).reshape(2, 3, 8)}


def graph(constants, body, outputs="float[N,3,8] y"):
    scalars = ", ".join(f"float {name} = {{{value}}}" for name, value in constants.items())
    return f"g (float[N,3,8] x) => ({outputs}) <{scalars}> {{ {body} }}"


GELU_ERF = [
    "a = Div(x, root) e = Erf(a) p = Add(e, one) m = Mul(x, p) y = Mul(m, half)",
    "a = Div(x, root) e = Erf(a) p = Add(one, e) h = Mul(half, x) y = Mul(h, p)",
    "a = Div(x, root) e = Erf(a) h = Mul(x, half) m = Mul(h, e) y = Add(h, m)",
]


@pytest.mark.parametrize("body", GELU_ERF)
def test_erf_gelu_is_recognised_and_exact_to_rounding(body):
    net = assert_converts(graph({"root": 1.41421356, "one": 1, "half": 0.5}, body), WIDE, rtol=1e-6, atol=1e-6)
    assert not op_counts(net)["ERF"] and not op_counts(net)["GELU"]


def test_an_erf_gate_with_another_constant_is_not_gelu():
    assert op_counts(assert_converts(graph({"root": 1.4143, "one": 1, "half": 0.5}, GELU_ERF[0]), WIDE))["ERF"] == 1


def test_gelu_of_huge_values_is_finite_and_has_no_denormal_tail():
    x = [-3e38, -1e20, -100, -20, 0, 20, 1e20, 3e38]
    assert_converts("g (float[8] x) => (float[8] y) { y = Gelu(x) }", {"x": x}, rtol=1e-6, atol=0)


TANH_GELU = "c = Pow(x, three) k = Mul(c, cubic) s = Add(x, k) z = Mul(s, slope) t = Tanh(z) p = Add(t, one) "
TANH_CONSTANTS = {"three": 3, "cubic": 0.044715, "slope": 0.7978845608, "one": 1, "half": 0.5}


@pytest.mark.parametrize("fast_math", [False, True])
def test_only_fast_math_uses_the_coarse_gelu(fast_math):
    text = graph(TANH_CONSTANTS, TANH_GELU + "h = Mul(x, half) y = Mul(h, p)")
    net = assert_converts(text, WIDE, fast_math=fast_math, atol=5e-4 if fast_math else 2e-6, rtol=1e-6)
    assert op_counts(net)["GELU"] == fast_math


def test_silu():
    text = graph({"one": 1}, "h = MatMul(x, w) s = Sigmoid(h) y = Mul(s, h)")
    assert op_counts(assert_converts(text, WIDE, weights={"w": (8, 8)}))["SILU"] == 1


def test_a_gate_on_another_value_is_not_silu():
    assert not op_counts(assert_converts(graph({"one": 1}, "n = Neg(x) s = Sigmoid(n) y = Mul(s, x)"), WIDE))["SILU"]


@pytest.mark.parametrize(("top", "fused"), [(6, 1), (7, 0), (1000, 0)])
def test_hard_swish(top, fused):
    body = "a = Add(x, three) c = Clip(a, zero, top) m = Mul(x, c) y = Div(m, six)"
    net = assert_converts(graph({"three": 3, "zero": 0, "top": top, "six": 6}, body), WIDE)
    assert op_counts(net)["HARDSWISH"] == fused


def norm(axis=-1, centre="m = ReduceMean<axes=[{axis}]>(x) d = Sub(x, m)", finish="n = Div(d, r)"):
    body = f"{centre} q = Pow(d, two) v = ReduceMean<axes=[{{axis}}]>(q) e = Add(v, eps) r = Sqrt(e) {finish}"
    return graph({"two": 2, "eps": 1e-5}, body.format(axis=axis) + " s = Mul(n, gamma) y = Add(s, beta)")


@pytest.mark.parametrize("finish", ["n = Div(d, r)", "i = Reciprocal(r) n = Mul(i, d)"])
@pytest.mark.parametrize("centre", ["m = ReduceMean<axes=[{axis}]>(x) d = Sub(x, m)", "d = Identity(x)"])
def test_layer_and_rms_norm_become_one_op(centre, finish):
    net = assert_converts(norm(-1, centre, finish), opset=13, weights={"gamma": (8,), "beta": (8,)})
    counts = op_counts(net)
    assert counts["LayerNorm"] == 1 and not counts["Reduction"]
    assert counts["BinaryOp"] == ("Sub" in centre)  # which takes the offset out of the model's input


def test_a_norm_over_a_middle_axis_stays_arithmetic():
    assert not op_counts(assert_converts(norm(1), opset=13, weights={"gamma": (8,), "beta": (8,)}))["LayerNorm"]


def test_a_scale_along_another_axis_stays_outside_the_norm():
    assert op_counts(assert_converts(norm(), opset=13, weights={"gamma": (3, 1), "beta": (8,)}))["MUL"] == 1


def test_an_exact_quotient_is_not_made_a_product():
    text = "g (float[3] x) => (float[3] y) <float d = {41}> { q = Div(x, d) y = Floor(q) }"
    assert_converts(text, {"x": [41, 82, 164]}, atol=0)
