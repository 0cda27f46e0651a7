"""Chooses the kernels that work on packed images, or that do two things at once."""

from __future__ import annotations

from onnx2mnn.transforms.ir import Builder, Value, has_one_use, rewrite
from onnx2mnn.transforms.ir.analysis import as_channel_vector, is_from_image_op
from onnx2mnn.transforms.ir.facts import last_bit_matters, may
from onnx2mnn.transforms.ir.graph import May, Need
from onnx2mnn.transforms.ir.ops import Add, AddRelu, ChannelAffine, Mul, Pool, ReduceMean, Relu


@rewrite(ReduceMean)
def mean_as_pooling(b: Builder, y: Value) -> Value | None:
    """Average an image by `Pooling`, since a reduction would unpack it first."""
    (x,) = y.args
    prim = y.prim_as(ReduceMean)
    if prim.axes != (2, 3) or not is_from_image_op(x):
        return None
    pooled = b.apply(Pool(name="average"), x)
    return pooled if prim.keep else b.squeeze(pooled, 2, 3)


@rewrite(Relu)
def rectified_sum(b: Builder, y: Value) -> Value | None:
    """Fuse the ReLU of a residual block into its sum, so that it is applied while the sum is in the cache."""
    match y.args[0]:
        case Value(Add(), [x, z]) as total if has_one_use(total) and not y.prim_as(Relu).slope and x.shape == z.shape:
            plain = not may(total) & (May.MASKED | May.RAW | May.NAN_FILLED) and Need.NAN not in y.needs
            return b.apply(AddRelu(), x, z) if plain else None
    return None


@rewrite(Add)
def channel_affine(b: Builder, y: Value) -> Value | None:
    """Scale and shift the channels of a packed tensor in one pass in place of two, and without broadcasting."""
    match y:
        case Value(Add(), [Value(Mul(), [x, scale]) as product, shift]) if has_one_use(product) and is_from_image_op(x):
            if x.dims[2:] == (1, 1) and scale.size == shift.size == 1:  # it would be called for every 8 elements
                return None
            factors, terms = as_channel_vector(b, scale, x), as_channel_vector(b, shift, x)
            if factors is not None and terms is not None and y.is_float and not last_bit_matters(y, Need.EXACT):
                return b.apply(ChannelAffine(), x, factors, terms)
    return None
