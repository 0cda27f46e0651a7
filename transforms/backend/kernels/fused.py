"""Choosing the kernels that work on packed images, or do two things at once."""

from __future__ import annotations

import math

import numpy as np

from onnx2mnn.transforms.backend.guarding import guard, shown_by
from onnx2mnn.transforms.backend.target import Quirk
from onnx2mnn.transforms.ir import Builder, Value, has_one_use, rewrite
from onnx2mnn.transforms.ir.analysis import channel_vector, from_image_op
from onnx2mnn.transforms.ir.dtypes import magnitude
from onnx2mnn.transforms.ir.ops import Add, AddRelu, ChannelAffine, Elementwise, Log, Mul, Pool, ReduceMean, Relu

_LARGEST_MASK = 1 << 20


@rewrite(ReduceMean)
def mean_as_pooling(b: Builder, y: Value) -> Value | None:
    """A reduction would unpack the image first."""
    (x,) = y.args
    prim = y.prim_as(ReduceMean)
    if prim.axes != (2, 3) or not from_image_op(x):
        return None
    pooled = b.apply(Pool(name="average"), x)
    return pooled if prim.keep else b.squeeze(pooled, 2, 3)


@guard(Relu, Quirk("relu-of-minus-infinity", "`ReLU` multiplies by its slope of 0, which makes -inf NaN."))
@shown_by("(float[8] x) => (y) { l = Log(x) y = Relu(l) }", {"x": [0] * 8})
def masked_relu(b: Builder, y: Value) -> Value | None:
    """Take the maximum with 0 where the operand may be -inf."""
    (x,) = y.args
    return b.maximum(x, 0) if not y.prim_as(Relu).slope and x.op and _is_masked(x, not from_image_op(x)) else None


def _is_masked(x: Value, by_inputs: bool, reach: int = 6) -> bool:
    """Whether `x` may hold -inf by design: from a constant, a logarithm or, if `by_inputs`, an input."""
    if x.const:
        return x.const.size <= _LARGEST_MASK and bool(np.isinf(x.array()).any())
    if math.isfinite(magnitude(x.bounds)):
        return False
    if x.op is None or isinstance(x.prim, Log):
        return by_inputs or isinstance(x.prim, Log)
    passes_on = reach > 0 and (x.prim.moves is not None or isinstance(x.prim, Elementwise))
    return passes_on and any(_is_masked(arg, by_inputs, reach - 1) for arg in x.args[:4] if arg.is_float)


@rewrite(Relu)
def rectified_sum(b: Builder, y: Value) -> Value | None:
    """The ReLU of a residual block, applied while the sum is still in the cache."""
    match y.args[0]:
        case Value(Add(), [x, z]) as total if has_one_use(total) and not y.prim_as(Relu).slope and x.shape == z.shape:
            return b.apply(AddRelu(), x, z)
    return None


@rewrite(Add)
def channel_affine(b: Builder, y: Value) -> Value | None:
    """One pass over a packed tensor in place of two, neither of which has to broadcast."""
    match y:
        case Value(Add(), [Value(Mul(), [x, scale]) as product, shift]) if has_one_use(product) and from_image_op(x):
            factors, terms = channel_vector(b, scale, x), channel_vector(b, shift, x)
            if factors is not None and terms is not None and y.is_float:
                return b.apply(ChannelAffine(), x, factors, terms)
    return None
