"""Recognises, from the recipe of a float constant, that it can be stored in less space.

A recipe is the tree of lazy arrays that computes a constant from the model's tensors.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np

from onnx2mnn.schema.lazy import (
    Converted,
    Held,
    Joined,
    Lazy,
    Mapped,
    Reshaped,
    Sliced,
    Taken,
    Transposed,
)
from onnx2mnn.schema.quantized import Quantized
from onnx2mnn.transforms.ir import dtypes
from onnx2mnn.transforms.ir.dtypes import FLOAT16, INT8, UINT8, DType
from onnx2mnn.transforms.ir.ops import Mul

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

_Moved = Reshaped | Transposed | Sliced | Taken
_PRODUCT = repr(Mul())


def find_factors(data: Lazy) -> tuple[Lazy, Lazy] | None:
    """If `data` is a product, return the factor of its own shape and the smaller one."""
    if not isinstance(data, Mapped) or data.name != _PRODUCT:
        return None
    small, large = sorted(data.sources, key=lambda source: source.size)
    return (large, small) if small.size < large.size == data.size else None


def as_codes(data: Lazy) -> Quantized | None:
    """Return `data` as small integers with scales and zero points, if it comes from those."""
    if isinstance(data, Quantized):
        return data
    if not data.size or not data.shape:
        return None
    if isinstance(data, Converted):
        source = data.source
        if source.dtype in (INT8, UINT8):
            return Quantized.whole(source, 8, dtypes.limits_of(source.dtype)[0])
        return as_codes(source) if data.dtype.itemsize >= 4 and data.dtype.kind == "f" else None
    if isinstance(data, Joined):
        parts = [codes for source in data.sources if (codes := as_codes(source))]
        alike = len(parts) == len(data.sources) and len({(part.bits, part.low) for part in parts}) == 1
        return Quantized.joined(parts, data.axis) if alike else None
    if factors := find_factors(data):
        return _multiply_codes(codes, factors[1]) if (codes := as_codes(factors[0])) else None
    if not isinstance(data, _Moved) or (codes := as_codes(data.source)) is None:
        return None
    if isinstance(data, Taken):
        return codes.taken(data.axis, data.positions)
    if isinstance(data, Sliced):
        return codes.sliced(data.axis, data.start, data.stop)
    return codes.transpose(data.perm) if isinstance(data, Transposed) else codes.reshape(data.shape)


def half_type(data: Lazy) -> DType | None:
    """Return float16 or bfloat16, if every element of `data` comes unchanged from a type that it holds."""
    if dtypes.is_float(data.dtype) and data.dtype.itemsize <= 2:
        return BFLOAT16 if data.dtype.name in ("bfloat16", "float8_e8m0fnu") else FLOAT16
    if isinstance(data, Joined):
        types = {half_type(source) for source in data.sources}
        return types.pop() if len(types) == 1 else None
    return half_type(data.source) if isinstance(data, Converted | _Moved) else None


def append_zeros(data: Lazy, axis: int, count: int) -> Lazy:
    """Return `data` with `count` zeros after it along `axis`. Its halves or codes stay so, if one of those is 0."""
    shape = [count if at == axis else size for at, size in enumerate(data.shape)]
    if (codes := as_codes(data)) and codes.scale.shape[axis] == 1:
        zero = np.broadcast_to(codes.tiled([int(at != axis) for at in range(len(shape))]).zero.read(), shape)
        if np.isin(zero, np.arange(1 << codes.bits) + codes.low).all():
            longer = Joined([codes.codes, Held(zero.astype(codes.codes.dtype))], axis)
            return codes.with_fields(longer, codes.scale, codes.zero)
    return Joined([data, Held(np.zeros(shape, half_type(data) or data.dtype)).astype(data.dtype)], axis)


def is_narrow_in_model(data: Lazy) -> bool:
    """Return whether `data`, but for the factors folded into it, comes from 16-bit floats or from integers."""
    while factors := find_factors(data):
        data = factors[0]
    return half_type(data) is not None or as_codes(data) is not None


def is_generated(data: Lazy) -> bool:
    """Return whether a rule computed `data` from nothing in the model's file, as with tables of positions."""
    if isinstance(data, Joined | Mapped):
        return all(map(is_generated, data.sources))
    if isinstance(data, Converted | _Moved):
        return is_generated(data.source)
    return isinstance(data, Held)


def _multiply_codes(codes: Quantized, factor: Lazy) -> Quantized:
    """Multiply the scales. Those in float16 stay so under a power of two that keeps them in its range."""
    product = codes.times(factor)
    if codes.half_scales and factor.size == 1 and np.frexp(factor.read().item())[0] == 0.5:
        product.half_scales = suits_half_scales(magnitude(product.scale) * (1 << codes.bits - 1))
    return product


def magnitude(data: Lazy) -> float:
    """Return the largest magnitude, or NaN if there is one. It reads all of `data`."""
    return float(np.max([(window.max(), -window.min()) for window in data.windows()]))


def suits_half_scales(magnitude: float) -> bool:
    """Return whether float16 holds the scales of a weight of this magnitude finely enough, and without overflow."""
    return 1e-2 <= magnitude <= 1e4
