"""Builds the roundings to integer grids and to narrow floats from plain ops, once no pass would simplify them."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from onnx2mnn.transforms.backend.compilation import compilation_of
from onnx2mnn.transforms.backend.guards.quotients import divide_by_scale
from onnx2mnn.transforms.ir import Builder, Value, ops, rewrite
from onnx2mnn.transforms.ir.analysis import is_from_image_op
from onnx2mnn.transforms.ir.dtypes import FLOAT16, magnitude
from onnx2mnn.transforms.ir.facts import may
from onnx2mnn.transforms.ir.graph import May

_LAST_FINITE_IN_FLOAT16 = float(np.nextafter(np.float32(65520), np.float32(0)))


@rewrite(ops.FakeQuantize)
def spell_fake_quantize(b: Builder, y: Value) -> Value:
    (x,), prim = y.args, y.prim_as(ops.FakeQuantize)
    scale, zero, low, high = prim.grid
    if prim.exact:
        return x
    if compilation_of(b).uses_int8_kernels and not b.parent and is_from_image_op(x):
        return b.apply(ops.FromInt8(), b.apply(ops.ToInt8(grid=prim.grid), x))
    ratio = x * (1 / scale) if May.ROUNDED in may(x) else divide_by_scale(b, x, scale)
    return b.round(b.clip(ratio, low - zero, high - zero)) * float(scale)


@rewrite(ops.CentredCodes)
def spell_centred_codes(b: Builder, y: Value) -> Value:
    (ratio, zero), prim = y.args, y.prim_as(ops.CentredCodes)
    return b.round(b.assume(b.clip(ratio, prim.low - zero, prim.high - zero), bounds=y.bounds))


@rewrite(ops.ToInt8)
def same_codes(b: Builder, y: Value) -> Value | None:
    """Reuse the codes where a tensor is dequantised and then quantised to the same grid."""
    match y.args[0]:
        case Value(ops.FromInt8(), [Value(ops.Int8Result(grid=grid)) as codes]) if grid == y.prim_as(ops.ToInt8).grid:
            return codes
    return None


@rewrite(ops.RoundToFloat)
def spell_float_rounding(b: Builder, y: Value) -> Value:
    (x,), prim = y.args, y.prim_as(ops.RoundToFloat)
    if prim.to == FLOAT16:
        return _round_to_float16(b, x)
    b.needs_float32("exact rounding")
    info = ml_dtypes.finfo(prim.to)  # type: ignore[no-untyped-call]
    largest, smallest = float(info.max), float(info.smallest_normal)
    if prim.to.name == ops.POWERS_OF_TWO:
        return b.where(b.not_equal(x, x), x, _round_to_power_of_two(b, b.abs(x), prim, smallest, largest))
    size, rounder = b.abs(x), 1.5 * 2.0 ** (23 - info.nmant) * smallest
    size = b.where(size < smallest, (size + rounder) - rounder, _round_to_digits(b, size, info.nmant))
    beyond = largest if prim.saturate else float(np.array(np.inf).astype(prim.to))
    size = b.where(size <= largest, size, beyond)
    return b.where(b.abs(x) > 0, b.where(x < 0, size * -1, size), x)


def _round_to_float16(b: Builder, x: Value) -> Value:
    """Round by Veltkamp's splitting, in a form that changes nothing where the runtime itself uses half precision.

    There the splitting overflows, so its result is taken only if it is near `x`.
    """
    size, spread = b.abs(x), x * (2.0**13 + 1)
    rounded = b.where(size < 2.0**-14, ((size + 0.75) - 0.75) * b.unary(ops.Sign, x), spread - (spread - x))
    is_near = b.square(rounded - x) < b.square(size * 2.0**-10 + 2.0**-24)
    is_near &= size > 0  # which keeps the sign of a zero
    rounded = b.where(is_near, rounded, x)
    if magnitude(x.bounds) <= _LAST_FINITE_IN_FLOAT16:
        return rounded
    return b.where(size > _LAST_FINITE_IN_FLOAT16, x * np.inf, rounded)


def _round_to_digits(b: Builder, size: Value, digits: int) -> Value:
    """Round to `digits` bits after the first, halves to even, by Veltkamp's splitting. Large numbers shrink first."""
    unit = b.where(size > 1, 2.0**-32, 2.0**32)
    scaled = size * unit
    spread = scaled * (2.0 ** (23 - digits) + 1)
    return (spread - (spread - scaled)) / unit


def _round_to_power_of_two(b: Builder, size: Value, prim: ops.RoundToFloat, smallest: float, largest: float) -> Value:
    inside = b.clip(size, smallest, largest)
    near = _round_to_digits(b, inside, 0)
    below = b.where(near > inside, near * 0.5, near)
    rises = inside > below if prim.mode == "up" else inside >= below * 1.5
    result = below if prim.mode == "down" else b.where(rises, below * 2, below)
    return result if prim.saturate else b.where((size < smallest) | (size > largest), float("nan"), result)
