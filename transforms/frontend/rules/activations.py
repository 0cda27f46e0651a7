"""Converts the activation functions."""

from __future__ import annotations

import math

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Value, require, require_supported
from onnx2mnn.transforms.ir.ops import ChannelRelu, Elu, Expm1, Gelu, GeluTanh, HardSwish, Silu


@rule("Relu", 6)
def relu(b: Builder, x: Value) -> Value:
    return b.relu(x)


@rule("LeakyRelu", 6)
def leaky_relu(b: Builder, x: Value, *, alpha: float) -> Value:
    return b.relu(x, alpha)


def _align_slope(b: Builder, x: Value, slope: Value) -> Value:
    """Reshape a vector with a slope for each channel, as MXNet writes it, so that it broadcasts along the channels.

    It is read so only if it does not fit the last axis.
    """
    if x.shape is None or x.rank < 3 or slope.shape != x.shape[1:2] or slope.size in (1, None):
        return slope
    count = slope.length(0)
    last = b.size(b.where(b.equal(b.dim(x, -1), count), count, 1))
    return slope if b.symbol(last) == count else b.reshape(slope, [count // last, *[1] * (x.rank - 3), last])


@rule("PRelu", 7)
def prelu(b: Builder, x: Value, slope: Value) -> Value:
    slope = _align_slope(b, x, slope)
    if x.is_float and slope.scalar is not None:
        return b.relu(x, slope.scalar)
    image = x.is_float and not x.const and x.shape is not None and x.rank == 4
    if image and slope.const and slope.dims[-3:] == (slope.size, 1, 1) and slope.size == x.dims[1]:
        return b.apply(ChannelRelu(), x, b.flatten(slope))
    return b.where(x < 0, x * slope, x)


@rule("ThresholdedRelu", 1, 9, overridable=True)
@rule("ThresholdedRelu", 10)
def thresholded_relu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.where(x > alpha, x, 0)


@rule("Elu", 6)
def elu(b: Builder, x: Value, *, alpha: float) -> Value:
    if x.const:
        return b.where(x < 0, b.unary(Expm1, x) * alpha, x)
    return b.apply(Elu(alpha=alpha), x)


@rule("Selu", 6)
def selu(b: Builder, x: Value, *, alpha: float, gamma: float) -> Value:
    return elu(b, x, alpha=alpha) * gamma


@rule("Celu", 12)
def celu(b: Builder, x: Value, *, alpha: float) -> Value:
    require(alpha, "alpha must not be 0")
    return b.maximum(x, 0) + b.minimum((b.exp(x / alpha) - 1) * alpha, 0)


@rule("HardSigmoid", 6)
def hard_sigmoid(b: Builder, x: Value, *, alpha: float, beta: float) -> Value:
    return b.clip(x * alpha + beta, 0, 1)


@rule("HardSwish", 14)
def hard_swish(b: Builder, x: Value) -> Value:
    return b.unary(HardSwish, x)


@rule("Softplus")
def softplus(b: Builder, x: Value) -> Value:
    """Compute `max(x, 0) + log(1 + t)` with t = exp(-|x|), by a series where the logarithm would round to 0."""
    t = b.exp(-b.abs(x))
    return b.maximum(x, 0) + b.where(t < 2e-3, t - t * t / 2, b.log(t + 1))


@rule("Softsign")
def softsign(b: Builder, x: Value) -> Value:
    return x / (b.abs(x) + 1)


@rule("Mish", 18)
def mish(b: Builder, x: Value) -> Value:
    """Compute tanh(softplus(x)) as e / (e + 2 / (e + 2)), with e = exp(x).

    At 9.5 that is 1, and e fits half precision.
    """
    e = b.exp(b.minimum(x, 9.5))
    return x * (e / (e + 2 / (e + 2)))


@rule("Shrink", 9)
def shrink(b: Builder, x: Value, *, bias: float, lambd: float) -> Value:
    real = x if x.is_float else b.cast(x, "float32")
    return b.cast(b.where(real < -lambd, real + bias, b.where(real > lambd, real - bias, 0)), x.dtype)


@rule("Gelu", 20)
def gelu(b: Builder, x: Value, *, approximate: str) -> Value:
    require_supported("approximate", approximate, ("none", "tanh"))
    return b.unary(Gelu if approximate == "none" else GeluTanh, x)


@rule("Swish", 24)
def swish(b: Builder, x: Value, *, alpha: float) -> Value:
    return b.unary(Silu, x) if math.isclose(alpha, 1) else x * b.sigmoid(x * alpha)


@rule("GeGLU", 29)
def geglu(b: Builder, x: Value, y: Value, *, approximate: str) -> Value:
    return gelu(b, x, approximate=approximate) * y


@rule("SwiGLU", 28)
def swiglu(b: Builder, x: Value, y: Value, *, alpha: float) -> Value:
    return swish(b, x, alpha=alpha) * y
