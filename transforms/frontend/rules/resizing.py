"""Resize and Upsample. Coordinates are float32, as in ONNX Runtime, since their rounding picks the nearest element."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from onnx2mnn.schema.enums import Coordinates
from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Operand, Size, Value, dims, dtypes, require, unsupported, windows
from onnx2mnn.transforms.ir.dtypes import FLOAT32, FLOAT64, INT64
from onnx2mnn.transforms.ir.ops import Concat, Interp

_TIE = 1e-6  # a coordinate this close to a half is a half that float32 has missed
_NATIVE = {
    "half_pixel": Coordinates.HALF_PIXEL,
    "pytorch_half_pixel": Coordinates.PYTORCH_HALF_PIXEL,
    "align_corners": Coordinates.ALIGN_CORNERS,
    "asymmetric": Coordinates.ASYMMETRIC,
}
_COORDINATES = (*_NATIVE, "half_pixel_symmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize")
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_OLD_ROUNDING = "floor, or ceil when shrinking"


class AxisResize(NamedTuple):
    """What becomes of one axis. `scale`, `start` and `end` are float scalars."""

    size: Size
    new_size: Size
    scale: Value
    start: Value
    end: Value

    @property
    def is_idle(self) -> bool:
        return (self.scale.scalar, self.start.scalar, self.end.scalar) == (1, 0, 1)


class Filter(NamedTuple):
    mode: str
    coordinates: str
    rounding: str
    cubic_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0
    extrapolation: float = 0.0


@rule("Upsample", 7)
@rule("Resize", 10, 10)
def upsample(b: Builder, x: Value, scales: Value, *, mode: str) -> Value:
    x = x if scales.size is None else b.ranked(x, scales.size)
    how = Filter("linear" if mode == "bilinear" else mode, "asymmetric", _OLD_ROUNDING)
    return _resized(b, x, dict(enumerate(_by_scales(b, b.dims(x), scales))), how)


@rule("Resize", 11)
def resize(
    b: Builder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None,
    coordinate_transformation_mode: str,
    cubic_coeff_a: float,
    exclude_outside: int,
    extrapolation_value: float,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str,
    nearest_mode: str,
) -> Value:
    if coordinate_transformation_mode not in _COORDINATES:
        raise unsupported("coordinate_transformation_mode", coordinate_transformation_mode)
    if nearest_mode not in _ROUNDINGS:
        raise unsupported("nearest_mode", nearest_mode)
    targets = [target for target in (sizes, scales) if target is not None and target.size != 0]
    require(targets, "either scales or sizes must be given")
    x = x if axes or targets[0].size is None else b.ranked(x, targets[0].size)
    chosen = [x.axis(axis) for axis in axes or range(x.rank)]
    require(len(set(chosen)) == len(chosen), "an axis is listed twice")
    old = [b.dim(x, axis) for axis in chosen]
    stretches = (
        _by_sizes(b, old, sizes, keep_aspect_ratio_policy) if targets[0] is sizes else _by_scales(b, old, targets[0])
    )
    if coordinate_transformation_mode == "tf_crop_and_resize" and roi is not None and roi.size != 0:
        box = _scalars(b, roi, 2 * len(chosen))
        stretches = [s._replace(start=start, end=end) for s, start, end in zip(stretches, box, box[len(chosen) :])]
    how = Filter(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        cubic_coeff_a,
        exclude_outside,
        antialias,
        extrapolation_value,
    )
    return _resized(b, x, dict(zip(chosen, stretches)), how)


def real(b: Builder, size: Size) -> Value:
    return b.cast(size, FLOAT32)


def counting(b: Builder, count: Size) -> Value:
    """0, 1, ... `count` - 1 as floats."""
    return b.cast(b.iota(count), FLOAT32)


def _scalars(b: Builder, vector: Value, count: int) -> list[Value]:
    """The entries of a float vector. Those that were joined from constants are constants."""
    require(vector.size in (count, None), f"an operand must have {count} entries")
    if isinstance(vector.prim, Concat) and all(part.size for part in vector.args):
        return [entry for part in vector.args for entry in _scalars(b, part, part.size or 0)]
    vector = b.cast(b.reshape(vector, [count]), FLOAT32)
    return [b.gather(vector, i) for i in range(count)]


def _stretch(b: Builder, size: Size, new_size: Size, scale: Value) -> AxisResize:
    return AxisResize(size, new_size, scale, b.const(0.0), b.const(1.0))


def _floored(b: Builder, length: Value) -> Size:
    require(not length.const or 0 <= length.scalar < 2**31, "a size of the result is out of range")
    return b.size(b.assume(b.cast(length, INT64), bounds=(0, dtypes.INT32_MAX)))


def _by_scales(b: Builder, sizes: Sequence[Size], scales: Value) -> list[AxisResize]:
    stretches = []
    for size, scale in zip(sizes, _scalars(b, scales, len(sizes))):
        require(not scale.const or 0 < scale.scalar < 2**31, "a scale is out of range")
        whole = scale.const and scale.scalar.is_integer()
        stretches.append(
            _stretch(b, size, size * int(scale.scalar) if whole else _floored(b, real(b, size) * scale), scale)
        )
    return stretches


def _by_sizes(b: Builder, sizes: Sequence[Size], target: Value, policy: str) -> list[AxisResize]:
    wanted = b.sizes(target, len(sizes))
    require(len(wanted) == len(sizes), "sizes must have one entry for each axis")
    require(all(isinstance(new, Value) or 0 <= new < 2**31 for new in wanted), "a size is out of range")
    scales = [_ratio(b, new, old) for new, old in zip(wanted, sizes)]
    if policy == "stretch":
        return [_stretch(b, *row) for row in zip(sizes, wanted, scales)]
    if policy not in ("not_larger", "not_smaller"):
        raise unsupported("keep_aspect_ratio_policy", policy)
    scale = functools.reduce(b.minimum if policy == "not_larger" else b.maximum, scales)
    return [_stretch(b, size, _floored(b, real(b, size) * scale + 0.5), scale) for size in sizes]


def _ratio(b: Builder, new: Size, old: Size) -> Value:
    times = 1 if b.symbol(new) == b.symbol(old) else dims.exact_quotient(b.symbol(new), b.symbol(old))
    return real(b, times) if isinstance(times, int) else real(b, new) / real(b, b.greatest(old, 1))


def _resized(b: Builder, x: Value, stretches: dict[int, AxisResize], how: Filter) -> Value:
    if how.mode not in ("nearest", "linear", "cubic"):
        raise unsupported("mode", how.mode)
    stretches = {axis: stretch for axis, stretch in stretches.items() if not stretch.is_idle}
    sizes = [stretches[axis].new_size if axis in stretches else size for axis, size in enumerate(b.dims(x))]
    if 0 in sizes:
        return b.fill(sizes, 0, x.dtype)
    require(x.size != 0, "an empty tensor cannot be resized to one that is not")
    y = x if x.is_float or how.mode == "nearest" else b.cast(x, FLOAT32)
    if stretches and (native := _by_kernel(b, y, stretches, how)) is not None:
        y, stretches = native, {}
    outside = b.const(False)
    for axis, stretch in sorted(stretches.items(), key=lambda item: item[1].scale.scalar or 1):  # shrink first
        at = _coordinates(b, stretch, how.coordinates)
        y = (
            b.gather(y, _nearest(b, at, stretch, how), axis)
            if how.mode == "nearest"
            else _filtered(b, y, axis, at, stretch, how)
        )
        if how.coordinates == "tf_crop_and_resize":
            outside = outside | b.along((at < 0) | (at > real(b, stretch.size - 1)), axis, x.rank)
    if y.is_float and not x.is_float:
        y = b.cast(b.clip(b.round(y), *dtypes.interface_limits(x.dtype)), x.dtype)
    return b.where(outside, b.cast(b.const(how.extrapolation), x.dtype), y)


def _coordinates(b: Builder, stretch: AxisResize, mode: str) -> Value:
    """Where each output lies in the input."""
    size, count, scale, start, end = stretch
    i, last, steps = counting(b, count), real(b, size - 1), real(b, b.greatest(count - 1, 1))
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
            offset = real(b, size) / 2 * (1 - real(b, count) / (real(b, size) * scale))
            i, scale, offset = (b.cast(x, FLOAT64) for x in (i, scale, offset))  # as ONNX Runtime, which decides ties
            return b.cast(offset + (i + 0.5) / scale - 0.5, FLOAT32)
    return (i + 0.5) / scale - 0.5


def clamped_index(b: Builder, place: Value, size: Size) -> Value:
    """A whole float as an index into `size` entries."""
    if not place.const:
        b.needs_float32("coordinates that are computed in floats")
    index = b.cast(b.clip(place, 0.0, 2.0**30), INT64)
    return b.minimum(index, b.greatest(size - 1, 0))


def _nearest(b: Builder, at: Value, stretch: AxisResize, how: Filter) -> Value:
    below = b.floor(at)
    threshold: Operand = {"round_prefer_floor": 0.5 + _TIE, "round_prefer_ceil": 0.5 - _TIE, "ceil": 0.0}.get(
        how.rounding, 1.0
    )
    if how.rounding == _OLD_ROUNDING:
        threshold = b.cast(stretch.scale >= 1, FLOAT32)
    return clamped_index(b, below + b.cast(at - below > threshold, FLOAT32), stretch.size)


def cubic_weight(b: Builder, distance: Value, a: float) -> Value:
    """Keys' kernel, for distances that are not negative."""
    d = b.minimum(distance, 2)
    return b.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a)


def _filtered(b: Builder, x: Value, axis: int, at: Value, stretch: AxisResize, how: Filter) -> Value:
    """A linear or cubic filter along `axis`, widened against aliasing when it shrinks."""
    shrink = b.minimum(stretch.scale, 1) if how.antialias else b.const(1.0)
    radius = _floored(b, b.ceil((2 if how.mode == "cubic" else 1) / b.maximum(shrink, 1e-9)))
    places = b.unsqueeze(b.cast(b.iota(2 * radius) + (1 - radius), FLOAT32), 1) + b.floor(at)
    distance = b.abs(places - at) * shrink
    weights = cubic_weight(b, distance, how.cubic_a) if how.mode == "cubic" else b.relu(1 - distance)
    if how.exclude_outside:
        weights = b.where((places >= 0) & (places < real(b, stretch.size)), weights, 0)
    if how.exclude_outside or how.antialias:
        total = b.reduce("sum", weights, 0)
        weights = weights / b.where(b.not_equal(total, 0), total, 1)
    taps = b.gather(x, clamped_index(b, places, stretch.size), axis)
    return b.reduce("sum", taps * b.unsqueeze(weights, *range(2, x.rank - axis + 1)), axis)


def _by_kernel(b: Builder, x: Value, stretches: dict[int, AxisResize], how: Filter) -> Value | None:
    """The result from `Interp`, where the filter is linear, or repeats each element a whole number of times."""
    if x.rank not in (3, 4) or min(stretches) < 2 or not x.is_float or x.const:
        return None
    scales = [stretches[axis].scale.scalar if axis in stretches else 1.0 for axis in range(x.rank)]
    sizes = [stretches[axis].new_size if axis in stretches else size for axis, size in enumerate(b.dims(x))]
    if how.mode == "nearest" and all(_repeats(stretch, how) for stretch in stretches.values()):
        # The middle of a step is safe from the rounding of 1 / scale.
        exact = all(int(scale).bit_count() == 1 for scale in scales)
        coordinates = Coordinates.ASYMMETRIC if exact else Coordinates.TF_HALF_PIXEL
    elif how.mode == "linear" and how.coordinates in _NATIVE and not how.antialias:
        coordinates = _NATIVE[how.coordinates]
    else:
        return None
    if x.rank == 3:
        scales.insert(windows.ROW_AXIS, 1.0)
        sizes.insert(windows.ROW_AXIS, 1)
    if all(s.scale is _ratio(b, s.new_size, s.size) for s in stretches.values()) and not _whole(scales):
        target = b.vector(sizes)
    elif None not in scales and all(_same_size(b, stretch) for stretch in stretches.values()):
        target = b.const(scales)
    else:
        return None
    prim = Interp(
        mode="nearest" if how.mode == "nearest" else "linear",
        coordinates=coordinates,
        sizes=tuple(map(b.symbol, sizes[2:])),
    )
    return windows.from_image(b, b.apply(prim, windows.as_image(b, x), target), x.rank)


def _whole(scales: Sequence[float | None]) -> bool:
    return all(scale is not None and scale.is_integer() for scale in scales)


def _same_size(b: Builder, stretch: AxisResize) -> bool:
    """Whether the new size is the one that the scale gives, rounded down."""
    return _whole([stretch.scale.scalar]) or b.symbol(stretch.new_size) == b.symbol(
        _floored(b, real(b, stretch.size) * stretch.scale)
    )


def _repeats(stretch: AxisResize, how: Filter) -> bool:
    """Whether the nearest elements are each element in turn, a whole number of times."""
    if not _whole([stretch.scale.scalar]) or how.coordinates == "tf_crop_and_resize":
        return False
    if how.coordinates in ("asymmetric", "tf_half_pixel_for_nn"):
        return how.rounding in ("floor", _OLD_ROUNDING) or (
            stretch.scale.scalar == 2 and (how.coordinates, how.rounding) == ("asymmetric", "round_prefer_floor")
        )
    return how.coordinates != "align_corners" and how.rounding.startswith("round")
