"""Choosing the runtime's fastest way to compute a primitive."""

from __future__ import annotations

import math

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import BinaryKind
from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.dtypes import magnitude
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.ops.elementwise import Elementwise
from onnx2mnn.transforms.ir.ops.images import Pool
from onnx2mnn.transforms.ir.ops.linear import ChannelAffine
from onnx2mnn.transforms.ir.ops.primitive import Result
from onnx2mnn.transforms.ir.rewriting import rewrite, sole
from onnx2mnn.transforms.passes.simplify.fusion import per_channel
from onnx2mnn.transforms.passes.simplify.sinking import from_image_op

# A minimax fit of GELU(x) = x (1 + tanh(u P(u^2))) / 2 with u = scale x, within 7e-8 everywhere. P is a product of
# factors (u^2 - centre)^2 + floor, which are positive and of order 1, so that it also holds in half precision.
_GELU_SCALE = 0.212536125
_GELU_REACH = 1.5  # the gate is saturated there, and further out it would overflow half precision
_GELU_FACTORS = (1.788125434, 0.551144860), (0.444715653, 1.918868950), (-0.563607107, 0.155496183)
_LARGEST_MASK = 1 << 20


@rewrite("gelu")
def vectorised_gelu(b: Builder, y: Value) -> Value:
    """The runtime's exact GELU calls erf once per element, which is ten times slower than this."""
    (x,) = y.args
    if b.options.fast_math:
        return b.unary("gelu_tanh", x)
    gate = u = b.clip(x * _GELU_SCALE, -_GELU_REACH, _GELU_REACH)
    for centre, floor in _GELU_FACTORS:
        gate = gate * (b.binary("squared_difference", b.square(u), centre) + floor)
    return _gated(b, x, gate)


@rewrite("gelu_tanh")
def exact_tanh_gelu(b: Builder, y: Value) -> Value | None:
    """The runtime's own kernel is off by 2e-4."""
    (x,) = y.args
    slope = math.sqrt(2 / math.pi)
    return None if b.options.fast_math else _gated(b, x, x * (b.square(x) * (0.044715 * slope) + slope))


def _gated(b: Builder, x: Value, gate: Value) -> Value:
    """Not a sigmoid, which never reaches 0: its denormal tail makes the next convolution three times slower."""
    return x * (b.tanh(gate) * 0.5 + 0.5)


@rewrite("reduce_mean")
def mean_as_pooling(b: Builder, y: Value) -> Value | None:
    """A reduction would unpack the image first."""
    (x,) = y.args
    if y.prim.axes != (2, 3) or not from_image_op(x):
        return None
    pooled = b.apply(Pool(name="average"), x)
    return pooled if y.prim.keep else b.squeeze(pooled, 2, 3)


@rewrite("relu")
def masked_relu(b: Builder, y: Value) -> Value | None:
    """The runtime's ReLU multiplies by its slope of 0, which makes -inf NaN."""
    (x,) = y.args
    return b.maximum(x, 0) if not y.prim.slope and x.op and _is_masked(x, not from_image_op(x)) else None


def _is_masked(x: Value, by_inputs: bool, reach: int = 6) -> bool:
    """Whether `x` may hold -inf by design: from a constant, a logarithm or, if `by_inputs`, an input."""
    if x.const:
        return x.const.size <= _LARGEST_MASK and bool(np.isinf(x.array()).any())
    if math.isfinite(magnitude(x.bounds)):
        return False
    if x.op is None or x.kind == "log":
        return by_inputs or x.kind == "log"
    passes_on = reach > 0 and (x.prim.moves is not None or isinstance(x.prim, Elementwise))
    return passes_on and any(_is_masked(arg, by_inputs, reach - 1) for arg in x.args[:4] if arg.is_float)


@rewrite("relu")
def rectified_sum(b: Builder, y: Value) -> Value | None:
    """The ReLU of a residual block, applied while the sum is still in the cache."""
    match y.args[0]:
        case Value("add", [x, z]) as total if sole(total) and not y.prim.slope and x.shape == z.shape:
            return rectified(b, x, z)
    return None


def rectified(b: Builder, x: Value, z: Value) -> Value:
    """`relu(x + z)` as one op, for a `z` of the same shape or a scalar."""
    table = params.Binary(kind=BinaryKind.ADD, activation=1)
    return b.native("BinaryOp", table, [x, z], Result(x.dtype, x.shape), layout="either")[0]


@rewrite("add")
def channel_affine(b: Builder, y: Value) -> Value | None:
    """One pass over a packed tensor in place of two, neither of which has to broadcast."""
    match y:
        case Value("add", [Value("mul", [x, scale]) as product, shift]) if sole(product) and from_image_op(x):
            factors, terms = per_channel(b, scale, x), per_channel(b, shift, x)
            if factors is not None and terms is not None and y.is_float:
                return b.apply(ChannelAffine(), x, factors, terms)
    return None
