"""Choosing the runtime's fastest way to compute a primitive."""

from __future__ import annotations

import math

from onnx2mnn.transforms.builder import Builder
from onnx2mnn.transforms.graph import Value
from onnx2mnn.transforms.ops.linear import ChannelAffine
from onnx2mnn.transforms.passes.fusion import per_channel
from onnx2mnn.transforms.passes.rewriting import rewrite, sole
from onnx2mnn.transforms.passes.sinking import from_image_op


@rewrite("gelu")
def vectorised_gelu(b: Builder, y: Value) -> Value:
    """The runtime's exact GELU calls erf once per element. This minimax fit is within 3.1e-6 of it everywhere.

    Both factors are positive and of order 1, so it also holds up in half precision.
    """
    (x,) = y.args
    if b.options.fast_math:
        return b.unary("gelu_tanh", x)
    u = x * 0.2356197648166172
    first = b.binary("squared_difference", b.square(u), -0.980617310311427) + 0.34894851976008595
    second = b.binary("squared_difference", b.square(u), 1.7391615517129728) + 2.1427055261039514
    return x * b.sigmoid(u * first * second)


@rewrite("gelu_tanh")
def exact_tanh_gelu(b: Builder, y: Value) -> Value | None:
    """The runtime's own kernel is off by 2e-4."""
    (x,) = y.args
    slope = math.sqrt(8 / math.pi)
    return None if b.options.fast_math else x * b.sigmoid(x * (b.square(x) * (0.044715 * slope) + slope))


@rewrite("add")
def channel_affine(b: Builder, y: Value) -> Value | None:
    """One pass over a packed tensor in place of two, neither of which has to broadcast."""
    match y:
        case Value("add", [Value("mul", [x, scale]) as product, shift]) if sole(product) and from_image_op(x):
            factors, terms = per_channel(b, scale, x), per_channel(b, shift, x)
            if factors is not None and terms is not None and y.is_float:
                return b.apply(ChannelAffine(), x, factors, terms)
    return None
