"""Resizes by gathering neighbours. Coordinates are float32, as in ONNX Runtime, since their rounding breaks ties."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from onnx2mnn.transforms.ir import Builder, Operand, Size, Value, dims, require
from onnx2mnn.transforms.ir.dtypes import FLOAT32, FLOAT64, INT64
from onnx2mnn.transforms.ir.ops import Filter

_TIE = 1e-6  # a coordinate this close to a half is a half that float32 has missed
_ROUNDS_UP_ABOVE = {"round_prefer_floor": 0.5 + _TIE, "round_prefer_ceil": 0.5 - _TIE, "ceil": 0.0}
OLD_ROUNDING = "floor, or ceil when shrinking"


class AxisResize(NamedTuple):
    """Says how one axis is resized. `scale`, `start` and `end` are float scalars."""

    size: Size
    new_size: Size
    scale: Value
    start: Value
    end: Value

    @property
    def is_idle(self) -> bool:
        return (self.scale.scalar, self.start.scalar, self.end.scalar) == (1, 0, 1)


def to_float(b: Builder, size: Size) -> Value:
    return b.cast(size, FLOAT32)


def float_iota(b: Builder, count: Size) -> Value:
    """Return 0, 1, ... `count` - 1 as floats."""
    return b.cast(b.iota(count), FLOAT32)


def floor_to_size(b: Builder, length: Value) -> Size:
    require(not length.const or 0 <= length.scalar < 2**31, "a size of the result is out of range")
    return b.as_size(b.cast(length, INT64))


def size_ratio(b: Builder, new: Size, old: Size) -> Value:
    times = 1 if b.symbol(new) == b.symbol(old) else dims.exact_quotient(b.symbol(new), b.symbol(old))
    return to_float(b, times) if isinstance(times, int) else to_float(b, new) / to_float(b, b.greatest(old, 1))


def _map_coordinates(b: Builder, stretch: AxisResize, mode: str) -> Value:
    """Return the coordinate in the input of each position of the output."""
    size, count, scale, start, end = stretch
    i, last, steps = float_iota(b, count), to_float(b, size - 1), to_float(b, b.greatest(count - 1, 1))
    match mode:
        case "asymmetric":
            return i / scale
        case "align_corners":
            return i * last / steps
        case "tf_half_pixel_for_nn":
            return (i + 0.5) / scale
        case "tf_crop_and_resize":
            return b.where(count > 1, start * last + i * (end - start) * last / steps, i + (start + end) * 0.5 * last)
        case "pytorch_half_pixel":
            return b.where(count > 1, (i + 0.5) / scale - 0.5, i)
        case "half_pixel_symmetric":
            offset = to_float(b, size) / 2 * (1 - to_float(b, count) / (to_float(b, size) * scale))
            i, scale, offset = (b.cast(x, FLOAT64) for x in (i, scale, offset))  # as ONNX Runtime, which decides ties
            return b.cast(offset + (i + 0.5) / scale - 0.5, FLOAT32)
    return (i + 0.5) / scale - 0.5


def clamp_index(b: Builder, place: Value, size: Size) -> Value:
    """Turn whole floats into indices, clamped to `size` entries."""
    if not place.const:
        b.needs_float32("coordinates that are computed in floats")
    index = b.cast(b.clip(place, 0.0, 2.0**30), INT64)
    return b.minimum(index, b.greatest(size - 1, 0))


def _find_nearest(b: Builder, at: Value, stretch: AxisResize, how: Filter) -> Value:
    below = b.floor(at)
    threshold: Operand = _ROUNDS_UP_ABOVE.get(how.rounding, 1.0)
    if how.rounding == OLD_ROUNDING:
        threshold = b.cast(stretch.scale >= 1, FLOAT32)
    return clamp_index(b, below + b.cast(at - below > threshold, FLOAT32), stretch.size)


def cubic_weight(b: Builder, distance: Value, a: float) -> Value:
    """Compute Keys' cubic kernel, for distances that are not negative."""
    d = b.minimum(distance, 2)
    return b.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a)


def _interpolate(b: Builder, x: Value, axis: int, at: Value, stretch: AxisResize, how: Filter) -> Value:
    """Apply a linear or cubic filter along `axis`. With `antialias` it is widened when the axis shrinks."""
    shrink = b.minimum(stretch.scale, 1) if how.antialias else b.const(1.0)
    radius = floor_to_size(b, b.ceil((2 if how.mode == "cubic" else 1) / b.maximum(shrink, 1e-9)))
    places = b.unsqueeze(b.cast(b.iota(2 * radius) + (1 - radius), FLOAT32), 1) + b.floor(at)
    distance = b.abs(places - at) * shrink
    weights = cubic_weight(b, distance, how.cubic_a) if how.mode == "cubic" else b.relu(1 - distance)
    if how.exclude_outside:
        weights = b.where((places >= 0) & (places < to_float(b, stretch.size)), weights, 0)
    if how.exclude_outside or how.antialias:
        total = b.reduce("sum", weights, 0)
        weights = weights / b.where(b.not_equal(total, 0), total, 1)
    taps = b.gather(x, clamp_index(b, places, stretch.size), axis)
    return b.reduce("sum", taps * b.unsqueeze(weights, *range(2, x.rank - axis + 1)), axis)


def resize_by_gathering(b: Builder, x: Value, stretches: Mapping[int, AxisResize], how: Filter) -> Value:
    """Resize one axis at a time, starting with those that shrink."""
    outside = b.const(False)
    for axis, stretch in sorted(stretches.items(), key=lambda item: item[1].scale.scalar or 1):
        at = _map_coordinates(b, stretch, how.coordinates)
        if how.mode == "nearest":
            x = b.gather(x, _find_nearest(b, at, stretch, how), axis)
        else:
            x = _interpolate(b, x, axis, at, stretch, how)
        if how.coordinates == "tf_crop_and_resize":
            outside = outside | b.along((at < 0) | (at > to_float(b, stretch.size - 1)), axis, x.rank)
    return b.where(outside, b.cast(b.const(how.extrapolation), x.dtype), x)
