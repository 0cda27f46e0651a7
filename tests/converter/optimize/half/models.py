"""Small models that go wrong in half precision unless they are repaired, and the means to convert them."""

from typing import NamedTuple

import numpy as np

import onnx2mnn
from tests.support import feeds_for, model_of, run_onnxruntime

_RANDOM = np.random.default_rng(0)


def normal(*shape, deviation=1.0, mean=0.0):
    return _RANDOM.normal(mean, deviation, shape).astype(np.float32)


class Model(NamedTuple):
    text: str
    runs: list
    weights: dict | None = None

    def build(self):
        """The model, its calls and ONNX Runtime's outputs."""
        model = model_of(f"g {self.text}", weights=self.weights)
        calls = [feeds_for(model, given, seed) for seed, given in enumerate(self.runs)]
        return model, calls, run_onnxruntime(model, calls)


def convert(model, path, calls=None, **options):
    return onnx2mnn.convert(model, path, target="arm-fp16", inputs=calls, **options)


def said(done, topic="half-precision"):
    return " ".join(note.text for note in done.notes if note.topic == topic)


LAST = "int64[1] last = {-1}"
SCALED = {
    "l2 norm": Model(
        f"(float[2,768] x) => (y) <{LAST}> {{ n = ReduceL2(x, last) y = Div(x, n) }}",
        [{"x": normal(2, 768, deviation=15)}],
    ),
    "norm over channels": Model(
        """(float[1,32,4,4] x) => (y) <int64[1] axis = {1}, float eps = {1e-6}> {
            m = ReduceMean(x, axis) c = Sub(x, m) s = Mul(c, c) v = ReduceMean(s, axis)
            e = Add(v, eps) d = Sqrt(e) y = Div(c, d) }""",
        [{"x": normal(1, 32, 4, 4, deviation=200)}],
    ),
    "between convolutions": Model(
        """(float[1,8,6,6] x) => (y) {
            a = Conv(x, up, bias) r = Relu(a) p = MaxPool<kernel_shape=[2,2]>(r) y = Conv(p, down) }""",
        [{"x": normal(1, 8, 6, 6, deviation=100)}],
        {"up": normal(8, 8, 1, 1, deviation=300), "bias": normal(8, deviation=3e4), "down": normal(4, 8, 1, 1) / 500},
    ),
    "into a layer norm": Model(
        "(float[3,16] x) => (y) { p = MatMul(x, w) y = LayerNormalization(p, gamma) }",
        [{"x": normal(3, 16, deviation=200)}],
        {"w": normal(16, 16, deviation=200), "gamma": normal(16)},
    ),
    "a product of activations": Model(
        """(float[4,8] a, float[8,4] b) => (y, z) <float low = {-3e5}, float high = {2e5}, float far = {1e5}> {
            p = MatMul(a, b) c = Clip(p, low, high) t = Transpose(c) s = Add(c, t)
            y = Div(s, far) z = Greater(p, far) }""",
        [{"a": normal(4, 8, deviation=300), "b": normal(8, 4, deviation=300)}],
    ),
}
PINNED = {
    "an input that does not fit": Model("(float[N] x) => (y) { y = Log(x) }", [{"x": [1e6, 3.0]}, {"x": [9e7] * 3}]),
    "an output that does not fit, at changing sizes": Model(
        "(float[N] x) => (y) { y = Mul(x, x) }", [{"x": [1000, 3]}, {"x": [700, 800, 5]}, {"x": [900]}]
    ),
    "an infinity in an output": Model("(float[2] x) => (y) { y = Log(x) }", [{"x": [0, 2]}]),
    "a constant that does not fit": Model(
        "(float[3] x) => (y) <float far = {1e6}> { a = Add(x, far) s = Sin(x) b = Sub(a, far) y = Mul(b, s) }",
        [{"x": [1.5, 20, -7]}],
    ),
    "a large angle": Model(
        "(float[4] x) => (y) <float rate = {1234.5}> { a = Mul(x, rate) y = Sin(a) }", [{"x": [0.3, 1.7, 2.9, 7.1]}]
    ),
    "both operands broadcast": Model(
        "(float[3,1] a, float[1,2] b) => (y) { d = Sub(a, b) y = Tanh(d) }",
        [{"a": [[5000.1], [5000.7], [5001.2]], "b": [[5000.4, 5000.9]]}],
    ),
    "a sum over two axes of joined operands": Model(
        """(float[2,3] a, float[2,3] b) => (y) {
            j = Concat<axis=0>(a, b) s = ReduceSum<keepdims=0>(j) y = Tanh(s) }""",
        [{"a": [[3000.25] * 3] * 2, "b": [[-3000.125] * 3] * 2}],
    ),
    "a quantiser": Model(
        "(float[400] x) => (y) <float step = {0.013}, int8 zero = {0}> { y = QuantizeLinear(x, step, zero) }", [{}]
    ),
    "in a loop": Model(
        """(float[2] x, int64 n) => (y) <float step = {0.01}> {
            sum = Loop(n, "", x) <body = b (int64 i, bool c, float[2] v) => (bool go, float[2] next) {
                go = Identity(c) next = Add(v, step) }>
            y = Sub(sum, x) }""",
        [{"x": [100, 200], "n": 30}],
    ),
    "in a branch": Model(
        """(bool c, float[2] x) => (y) { y = If(c) <else_branch = e () => (q) { q = Neg(x) },
            then_branch = t () => (p) { e = Exp(x) p = Log(e) }> }""",
        [{"c": True, "x": [15, 3]}, {"c": False, "x": [1, 2]}],
    ),
    "a cast to bfloat16": Model(
        """(float[8] x) => (y) <float step = {0.25}> {
            h = Cast<to=16>(x) w = Cast<to=1>(h) d = Sub(x, w) y = Div(d, step) }""",
        [{"x": normal(8, deviation=30)}],
    ),
}
SATURATED_GRU = Model(
    "(float[3,1,2] x) => (y) { y = GRU<hidden_size=2>(x, w, r) }",
    [{"x": np.full((3, 1, 2), 3, np.float32)}],
    {"w": np.full((1, 6, 2), 1, np.float32), "r": np.full((1, 6, 2), 0.1, np.float32)},
)
UNPINNABLE = Model(
    "(float[4] x) => (y) <float rate = {3000}> { [bend] e = Elu(x) a = Mul(e, rate) y = Sin(a) }",
    [{"x": [-0.3, -1.7, -0.9, -0.5]}],
)
