"""Every rewrite has a model in which it fires, and a near miss in which it must not. Both give the right values.

The guards of wrong values have their models in the table of quirks.
"""

import re

import numpy as np
import pytest

from onnx2mnn.converter.convert import convert_model
from onnx2mnn.transforms.backend.guarding import Guard
from onnx2mnn.transforms.backend.quirk import Effect
from onnx2mnn.transforms.options import Options
from onnx2mnn.transforms.pipeline import PASSES, Pipeline
from tests.support import assert_converts, model_of

NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "four": 4, "five": 5, "six": 6, "eps": 1e-5}
NUMBERS |= {"root16": 1.4140625, "tiny": 1e-30, "step": 0.125, "minus_inf": -np.inf}
VECTORS = {"last": [-1], "second": [1], "image": [2, 3], "flat": [2, 16, 16], "rim": [0, 0, 1, 1, 0, 0, 1, 1]}
VECTORS |= {
    "classes": range(4),
    "shuffled": [0, 1, 3, 2],
    "far": [9],
    "first": [0],
    "one_signal": [1, 1, -1],
    "channels96": [1, 96, -1],
    "steps": [2, -1, 16],
    "fourth": [4],
    "double": [2],
}
VECTORS |= {"thrice": [2, 16, 3, 4, 4], "heads": [2, 48, 4, 4], "mixed": [2, 24, 8, 4]}
VECTORS |= {"times12": [1, 1, 12, 12], "times6": [1, 1, 6, 6], "times5": [1, 1, 5, 5], "times46": [1, 1, 46, 46]}
VECTORS |= {"signal": [2, 1, 256]}
VECTORS |= {"inner": [1, 2], "times130": [1, 1, 130, 1], "edges": [0, 1, 0, 0, 0, 0, 2, 0]}
WEIGHTS = {
    "smoothing": (1, 1, 32),
    "mixing": (128, 96, 1),
    "many_taps": (128, 128, 11),
    "to_one": (1, 128, 1),
    "w4": (8, 4, 1, 1),
    "halves": (16, 8, 1, 1),
    "singles": (16, 1, 2, 2),
    **{name: np.float32(number) for name, number in NUMBERS.items()},
    **{name: np.int64(entries) for name, entries in VECTORS.items()},
    "w": (16, 16, 3, 3),
    "w2": (16, 16, 2, 2),
    "w32": (32, 16, 1, 1),
    "w1": (2, 16, 1, 1),
    "gates_in": (1, 1024, 16),
    "gates_back": (1, 1024, 256),
    "words": (4096, 64),
    "head": (4100, 64),
    "from32": (8, 32, 1, 1),
    "c": (16, 1, 1),
    "row": (4,),
    "column": (4, 1),
    "m": (4, 4),
    "wide": (256, 16400),
    "narrow": (256, 4096),
    "hops": (4, 1, 64),
    "table": (80, 64),
    "gru_w": (1, 12, 16),
    "gru_r": (1, 12, 4),
    "rnn_w": (1, 4, 16),
    "rnn_r": (1, 4, 4),
    "twice": np.float32([1, 1, 2, 2]),
    "angles": (2, 4, 2),
    "z8": np.int8(0),
    "three8": np.int8(3),
    "w8": np.random.default_rng(0).integers(-3, 4, (16, 16, 1, 1), np.int8),
    "m8": np.random.default_rng(0).integers(-3, 4, (64, 80), np.int8),
}
CONV = "a = Conv<pads=[1,1,1,1]>(x, w)"
GATE = "q = Div(x, root16) e = Erf(q) p = Add(e, {}) y = Mul(x, p)"
NORM = "s = Mul(x, x) d = ReduceMean(s, {}) e = Add(d, eps) r = Sqrt(e) y = Div(x, r)"
ONE_HOT = "i = ArgMax<axis=-1>(x) e = Equal(i, {}) h = Cast<to=1>(e) y = MatMul(h, m)"
SCORES = "q = MatMul(x, m) s = MatMul(q, x) y = Mul(s, {})"
ON_GRID = "{1}8 = QuantizeLinear({0}, {2}, z8) {1} = DequantizeLinear({1}8, {2}, z8) "
INT8 = "r = Round(x) " + ON_GRID.format("r", "q", "one") + "k = DequantizeLinear(w8, one) a = Conv(q, k) "
CODES = "f = Flatten<axis=2>(x) g = Concat<axis=1>(f, f, f, f) u, s, z = DynamicQuantizeLinear(g) "
STEPS = "t = Reshape(x, flat) y = {}<hidden_size=4>(t, {})"
MASKED = "k = Less(x, two) h = Where(k, x, minus_inf) "
DROP_NAN = "p = Softmax<axis={}>(x) n = IsNaN(p) y = Where(n, zero, p)"
LIFTED = MASKED + "p = Softmax(h) n = IsNaN(p) d = Where(n, zero, p) "
LAST = f"{CONV} t = Transpose<perm=[0,2,3,1]>(a) "
REPEATED = "u = Unsqueeze(x, double) e = Expand(u, thrice) k = Reshape(e, {}) "
SWISH = "t = Tile(x, {}) a = Conv(t, w32) y = HardSwish(a)"
LONG = (
    "t = Tile(x, times130) k = Transpose<perm=[0,1,3,2]>(t) s = MatMul(t, k) p = Softmax<axis={}>(s) y = MatMul(p, t)"
)

# fmt: off
SIGNAL = "t = Tile(x, times6) s = Reshape(t, one_signal) "
SEQUENCE = "t = Tile(x, times12) s = Reshape(t, channels96) m_ = Conv(s, mixing) h = Tanh(m_) a = Conv(h, many_taps) "
SNAKE = "t = Tile(x, times6) a = Conv(t, w) m_ = Mul(a, c) s = Sin(m_) q = Pow(s, two) z = Add(a, q) "
GPU = {"target": "gpu"}
SHIFT = 'u = Cast<to=2>(ids) n = Cast<to=2>({}) y = BitShift<direction="RIGHT">(u, n)'
BLOCKS = """a = Abs(v) u = Cast<to=2>(a) step_ = Constant<value_ints=[{0}]>() stop = Constant<value_ints=[99]>()
    o = Sub(second, second) s = Slice(v, o, stop, o, step_) y = DequantizeLinear<axis=0, block_size={0}>(u, s)"""
CASES = {
    "activation": ("s = Sigmoid(x) y = Mul(x, s)", "n = Neg(x) s = Sigmoid(n) y = Mul(x, s)"),
    "stretched-gelu": (GATE.format("one"), GATE.format("two")),
    "mean-from-sum": ("s = ReduceSum(x, last) y = Div(s, four)", "s = ReduceSum(x, last) y = Div(s, five)"),
    "keep-reduced-axes": ("s = ReduceMax<keepdims=0>(x, last) y = Unsqueeze(s, last)",
                          "s = ReduceMax<keepdims=0>(x, last) y = Unsqueeze(s, second)"),
    "normalisation": (NORM.format("last"), NORM.format("second")),
    "same-float": ("d = Cast<to=11>(x) y = Neg(d)", "y = Cast<to=6>(x)"),
    "unfilled-operand": ("s = Shape(v) f = Expand(two, s) y = Sub(f, v)",
                         "s = Shape(v) f = Expand(two, s) n = Neg(x) r = ReduceMax(n) y = Sub(f, r)"),
    "square": ("y = Mul(x, x)", "i = Cast<to=6>(x) y = Mul(i, i)"),
    "reciprocal-root": ("a = Abs(x) r = Sqrt(a) y = Div(one, r)", "a = Abs(x) r = Sqrt(a) y = Div(two, r)"),
    "add-instead": ("y = Sub(x, two)", "y = Sub(two, x)"),
    "merge-factors": ("a = Mul(x, two) y = Mul(a, five)", "a = Mul(x, tiny) y = Mul(a, five)"),
    "clip": (f"{CONV} y = Max(a, zero)", f"{CONV} y = Max(a, one)"),
    "undone-view": ("a = Reshape(x, flat) d = Cast<to=11>(a) s = Shape(x) y = Reshape(d, s)", "y = Reshape(x, flat)"),
    "merge-transposes": ("a = Transpose(x) d = Cast<to=11>(a) y = Transpose(d)",
                         "a = Transpose(x) d = Neg(a) y = Transpose(d)"),
    "merge-gated-residual": (f"{CONV} t = GlobalMaxPool(a) g = Sigmoid(t) p = Mul(a, g) y = Add(a, p)",
                             f"{CONV} t = GlobalMaxPool(a) g = Sigmoid(t) p = Mul(a, g) y = Add(x, p)"),
    "compute-channels-first": (LAST + "y = Tanh(t)", LAST + "i = Transpose<perm=[0,3,2,1]>(x) y = Add(t, i)"),
    "cut-channels-first": (LAST + "y = Pad(t, edges)", "t = Transpose<perm=[0,2,3,1]>(x) y = Pad(t, edges)"),
    "average-channels-first": (LAST + "y = ReduceMean(t, inner)", LAST + "y = ReduceMean(t, image)"),
    "scale-queries-only": ("q = Mul(x, half) k = Mul(x, step) y = MatMul(q, k)",
                           "q = Mul(x, half) k = Mul(x, row) y = MatMul(q, k)"),
    "group-queries": (REPEATED.format("heads") + "q = Concat<axis=1>(x, x, x) y = MatMul(q, k)",
                      REPEATED.format("mixed") + "t = Transpose<perm=[0,1,3,2]>(k) y = MatMul(t, k)"),
    "weights-leave-cache": ("f = Flatten(x) y = MatMul(f, wide)", "f = Flatten(x) y = MatMul(f, narrow)"),
    "slow-single-channel": ("s = Reshape(x, signal) y = Conv<strides=[32]>(s, hops)",
                            "s = Reshape(x, signal) y = Conv<strides=[48]>(s, hops)"),
    "slow-few-channels": (SIGNAL + "y = Conv(s, smoothing)", SIGNAL + "y = Conv<dilations=[2]>(s, smoothing)"),
    "merge-pointwise-layers": (f"{CONV} r = Relu(a) m_ = Conv(r, w32) y = Conv(m_, from32)",
                               f"{CONV} r = Relu(a) m_ = Conv(r, w32) h = Relu(m_) y = Conv(h, from32)"),
    "constants-copied-at-load": tuple(
        f"s = Reshape(x, steps) {results} = LSTM<hidden_size=256>(s, gates_in, gates_back)"
        for results in ("y", "a, h, y")
    ),
    "packs-tied-table": (*(f"e = Gather(words, ids) y = Gemm<transB=1>(e, {head})" for head in ("words", "head")),
                         {"optimize_for": "startup"}),
    "no-1d-winograd": (SEQUENCE + "r = Relu(a) y = Conv(r, to_one)", SEQUENCE + "y = Relu(a)"),
    "slow-winograd-setup": (f"{CONV} r = Relu(a) y = Conv(r, w1)", "y = Conv(x, w1)", {"optimize_for": "startup"}),
    "gelu-leaves-cache": ("t = Tile(x, times46) a = Conv(t, w32) y = Gelu(a)", f"{CONV} y = Gelu(a)"),
    "slow-sine": (SNAKE + "y = Conv(z, w1)", SNAKE + "y = Neg(z)"),
    "slow-nearest": tuple(
        f"{CONV} s = Slice(a, first, {count}, first) r = Resize(s, , twice) y = Conv(r, w1)"
        for count in ("second", "double")
    ),
    "fold-into-table": ("r = Gather(table, ids) y = Gelu(r)", "r = Gather(table, ids) y = Add(r, column)"),
    "reduce-before-interleaving": tuple(
        f"n = Neg(x) j = Concat<axis=2>(x, n) t = Transpose<perm={perm}>(j) y = ReduceMax(t, image)"
        for perm in ([0, 1, 3, 2], [0, 2, 1, 3])
    ),
    "scores-leave-cache": (LONG.format(3), LONG.format(2)),
    "hardswish-after-avx": (SWISH.format("times6"), SWISH.format("times5")),
    "one-hot-as-lookup": (ONE_HOT.format("classes"), ONE_HOT.format("shuffled")),
    "affine-after-convolution": (f"{CONV} y = Mul(a, c)", f"{CONV} y = Mul(a, row)"),
    "activation-after-convolution": (f"{CONV} y = Clip(a, zero, six)", f"{CONV} y = Clip(a, zero, five)"),
    "pad-before-convolution": ("p = Pad(x, rim) y = Conv(p, w)", "p = Pad(x, rim, one) y = Conv(p, w)"),
    "channel-order-before-convolution": tuple(
        f"t = Slice(x, first, fourth, second) {source} g = Gather<axis=1>(p, shuffled) y = Conv(g, w4)"
        for source in ("k = Greater(t, zero) p = Cast<to=1>(k)", "p = Neg(t)")
    ),
    "scale-before-convolution": ("p = Mul(x, c) y = Conv(p, w)", "p = Mul(x, row) y = Conv(p, w)"),
    "shift-before-convolution": ("p = Add(x, c) y = Conv(p, w)", "p = Add(x, c) y = Conv<pads=[1,1,1,1]>(p, w)"),
    "affine-after-normalisation": ("y = LayerNormalization(x, row)",
                                   "s = Mul(x, x) d = ReduceMean(s, last) r = Add(d, eps) e = Sqrt(r) n = Div(x, e) "
                                   "y = Mul(n, column)"),
    "sink-scale": (SCORES.format("half"), SCORES.format("five")),
    "sink-reshape": (f"{CONV} r = Reshape(a, flat) y = Tanh(r)", "r = Reshape(x, flat) y = Tanh(r)"),
    "slow-division": ("y = Div(x, four)", "q = Div(x, five) y = Floor(q)"),
    "matmul-repacks": ("y = MatMul(x, m)", "y = MatMul(x, x)"),
    "slow-deconvolution": ("y = ConvTranspose<strides=[2,2]>(x, w2)", "y = ConvTranspose<strides=[2,2]>(x, w)"),
    "slow-gelu": ("y = Gelu(x)", "y = Erf(x)"),
    "coarse-gelu": ('y = Gelu<approximate="tanh">(x)', "y = Gelu(x)"),
    "no-silu": ("s = Sigmoid(x) y = Mul(x, s)", "y = Sigmoid(x)", {"target_version": "3.0"}),
    "mean-as-pooling": (f"{CONV} y = ReduceMean(a, image)", f"{CONV} y = ReduceMean(a, last)"),
    "rectified-sum": (f"{CONV} t = Tanh(x) s = Add(a, t) y = Relu(s)", f"{CONV} s = Add(a, x) y = Relu(s)"),
    "channel-affine": (f"{CONV} t = Tanh(a) p = Mul(t, c) y = Add(p, c)",
                       f"{CONV} t = Tanh(a) p = Mul(t, row) y = Add(p, c)"),
    "softmax-denormals": (MASKED + "p = Softmax(h) y = MatMul(p, x)", "p = Softmax(x) y = MatMul(p, x)"),
    "int8-convolution": (INT8 + ON_GRID.format("a", "y", "one"), INT8 + "y = Neg(a)"),
    "same-codes": (INT8 + ON_GRID.format("a", "t", "one") + "e = Conv(t, k) " + ON_GRID.format("e", "y", "five"),
                   INT8 + ON_GRID.format("a", "y", "one")),
    "int8-product": (CODES + "p = MatMulInteger(u, m8, z) y = Cast<to=1>(p)",
                     CODES + "y = MatMulInteger(u, m8, z, three8)"),
    "spell-fake-quantize": (ON_GRID.format("x", "y", "step"), "y = QuantizeLinear(x, step, z8)"),
    "spell-centred-codes": ("y = QuantizeLinear(x, step, z8)", ON_GRID.format("x", "y", "step")),
    "spell-float-rounding": ("h = Cast<to=16>(x) y = Cast<to=1>(h)", "h = Cast<to=11>(x) y = Cast<to=1>(h)"),
    "small-kernel": ("y = Conv(x, w)", "y = Conv(x, w1)", {"fp16": True, "atol": 0.02}),
    "small-table": ("y = Gather(table, ids)", "y = Gather<axis=1>(table, ids)",
                    {"weight_bits": 8, "atol": 0.02}),
    "spell-attention": ("y = Attention(x, x, x)", "y = MatMul(x, x)", {"opset": 23}),
    "spell-rotary": ("y = RotaryEmbedding(x, angles, angles)", "y = Neg(x)", {"opset": 23}),
    "transpose-copies": (
        "t = Transpose<perm=[0,1,3,2]>(x) y = MatMul(x, t)",
        "t = Transpose<perm=[0,1,3,2]>(x) p = MatMul(x, t) y = Add(p, t)",
    ),
    "spell-stride": ("y = Slice(x, second, far, last, double)", "y = Slice(x, last, second, last, last)"),
    "estimated-floor-quotient": (BLOCKS.format(3), BLOCKS.format(4)),
    "gpu-no-shifts": (SHIFT.format("double"), SHIFT.format("ids"), GPU),
    "gpu-no-bitwise": ("small = Less(ids, second) y = Not(small)", "y = BitwiseAnd(ids, far)", GPU),
    "gpu-no-asin": ("t = Sin(x) h = Mul(t, half) y = Asin(h)", "y = Atan(x)", GPU),
    "gpu-no-erf": ("y = Erf(x)", "y = Tanh(x)", GPU),
    "gpu-no-gru": (STEPS.format("GRU", "gru_w, gru_r"), STEPS.format("RNN", "rnn_w, rnn_r"), GPU),
    "choose-resize-kernel": ('y = Resize<mode="linear">(x, , twice)', 'y = Resize<mode="cubic">(x, , twice)'),
    "gpu-no-groups": ("y = Conv<group=2>(x, halves)", "y = Conv<group=16>(x, singles)", GPU),
    "gpu-no-depthwise-deconvolution": ("y = ConvTranspose<group=16>(x, singles)", "y = ConvTranspose(x, w)", GPU),
    "pad-no-wrap": ('y = Pad<mode="wrap">(x, rim)', 'y = Pad<mode="edge">(x, rim)'),
    "spell-reinterpret": ("y = BitCast<to=6>(x)", "y = Cast<to=6>(x)", {"opset": 26}),
    "activate-extremes": (
        "g = Gelu(x) y = GlobalMaxPool(g)",
        "g = Gelu(x) y = GlobalAveragePool(g)",
    ),
    "slow-last-axis-concat": (
        "t = Transpose<perm=[1,0,2]>(v) n = Neg(t) y = Concat<axis=2>(t, n, t)",
        "n = Neg(x) y = Concat<axis=3>(x, n)",
    ),
    "slice-before-transposing": (
        "t = Transpose<perm=[0,2,3,1]>(x) s = Slice(t, second, fourth, double) y = Transpose<perm=[3,0,1,2]>(s)",
        "t = Transpose<perm=[0,2,3,1]>(x) y = Slice(t, second, fourth, double)",
    ),
    "masked-rows-are-zero": (DROP_NAN.format(-1), DROP_NAN.format(1)),
    "zero-rows-after-product": (LIFTED + "y = MatMul(d, x)", LIFTED + "e = MatMul(d, x) y = Add(e, d)"),
}
# fmt: on


def fired(body, tmp_path, opset=21, atol=None, **options):
    text = f"g (float[2,16,4,4] x, float[N,1,1] v, int64[4] ids) => (y) {{ {body} }}"
    weights = {name: data for name, data in WEIGHTS.items() if name in re.findall(r"\w+", body)}
    assert_converts(text, {"N": 16}, opset=opset, weights=weights, atol=atol, **options)
    pipeline = Pipeline()
    convert_model(model_of(text, opset, weights), tmp_path / "model.mnn", Options(**options), pipeline=pipeline)
    return pipeline.fired


@pytest.mark.parametrize("name", CASES)
def test_it_fires(name, tmp_path):
    body, _, *settings = CASES[name]
    assert name in fired(body, tmp_path, **dict(*settings))


@pytest.mark.parametrize("name", CASES)
def test_it_must_not_fire(name, tmp_path):
    _, body, *settings = CASES[name]
    assert name not in fired(body, tmp_path, **dict(*settings))


def test_every_rewrite_has_its_models():
    rewrites = [item for step in PASSES for item in step.rewrites]
    in_the_table = {
        item.name for item in rewrites if isinstance(item, Guard) and item.quirk.effect is Effect.WRONG_VALUE
    }
    assert {item.name for item in rewrites} - in_the_table == set(CASES)
