"""Converts Resize and Upsample, by working out the new size and the scale of each axis."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Size, Value, dtypes, require, require_supported, resizing
from onnx2mnn.transforms.ir.dtypes import FLOAT32
from onnx2mnn.transforms.ir.ops import Concat, Filter, Resize
from onnx2mnn.transforms.ir.resizing import OLD_ROUNDING, AxisResize

_COORDINATES = (
    *("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


@rule("Upsample", 7)
@rule("Resize", 10, 10)
def upsample(b: Builder, x: Value, scales: Value, *, mode: str) -> Value:
    x = x if scales.size is None else b.with_rank(x, scales.size)
    how = Filter("linear" if mode == "bilinear" else mode, "asymmetric", OLD_ROUNDING)
    return _resize_axes(b, x, dict(enumerate(_read_scales(b, b.dims(x), scales))), how)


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
    coordinates = coordinate_transformation_mode
    require_supported("coordinate_transformation_mode", coordinates, _COORDINATES)
    require_supported("nearest_mode", nearest_mode, _ROUNDINGS)
    targets = [target for target in (sizes, scales) if target is not None and target.size != 0]
    require(targets, "either scales or sizes must be given")
    x = x if axes or targets[0].size is None else b.with_rank(x, targets[0].size)
    chosen = [x.axis(axis) for axis in axes or range(x.rank)]
    require(len(set(chosen)) == len(chosen), "an axis is listed twice")
    old = [b.dim(x, axis) for axis in chosen]
    policy = keep_aspect_ratio_policy
    stretches = _read_sizes(b, old, sizes, policy) if targets[0] is sizes else _read_scales(b, old, targets[0])
    if coordinates == "tf_crop_and_resize" and roi is not None and roi.size != 0:
        box = _split_scalars(b, roi, 2 * len(chosen))
        stretches = [s._replace(start=start, end=end) for s, start, end in zip(stretches, box, box[len(chosen) :])]
    how = Filter(mode, coordinates, nearest_mode, cubic_coeff_a, exclude_outside, antialias, extrapolation_value)
    return _resize_axes(b, x, dict(zip(chosen, stretches)), how)


def _split_scalars(b: Builder, vector: Value, count: int) -> list[Value]:
    """Return the entries of a float vector. Those that were joined from constants are constants."""
    require(vector.size in (count, None), f"an operand must have {count} entries")
    if isinstance(vector.prim, Concat) and all(part.size for part in vector.args):
        return [entry for part in vector.args for entry in _split_scalars(b, part, part.size or 0)]
    vector = b.cast(b.reshape(vector, [count]), FLOAT32)
    return [b.gather(vector, i) for i in range(count)]


def _make_stretch(b: Builder, size: Size, new_size: Size, scale: Value) -> AxisResize:
    return AxisResize(size, new_size, scale, b.const(0.0), b.const(1.0))


def _read_scales(b: Builder, sizes: Sequence[Size], scales: Value) -> list[AxisResize]:
    stretches = []
    for size, scale in zip(sizes, _split_scalars(b, scales, len(sizes))):
        require(not scale.const or 0 < scale.scalar < 2**31, "a scale is out of range")
        whole = scale.const and scale.scalar.is_integer()
        new_size = size * int(scale.scalar) if whole else resizing.floor_to_size(b, resizing.to_float(b, size) * scale)
        stretches.append(_make_stretch(b, size, new_size, scale))
    return stretches


def _read_sizes(b: Builder, sizes: Sequence[Size], target: Value, policy: str) -> list[AxisResize]:
    wanted = b.sizes(target, len(sizes))
    require(len(wanted) == len(sizes), "sizes must have one entry for each axis")
    require(all(isinstance(new, Value) or 0 <= new < 2**31 for new in wanted), "a size is out of range")
    scales = [resizing.size_ratio(b, new, old) for new, old in zip(wanted, sizes)]
    if policy == "stretch":
        return [_make_stretch(b, *row) for row in zip(sizes, wanted, scales)]
    require_supported("keep_aspect_ratio_policy", policy, ("not_larger", "not_smaller"))
    scale = functools.reduce(b.minimum if policy == "not_larger" else b.maximum, scales)
    return [
        _make_stretch(b, size, resizing.floor_to_size(b, resizing.to_float(b, size) * scale + 0.5), scale)
        for size in sizes
    ]


def _resize_axes(b: Builder, x: Value, stretches: dict[int, AxisResize], how: Filter) -> Value:
    require_supported("mode", how.mode, ("nearest", "linear", "cubic"))
    stretches = {axis: stretch for axis, stretch in stretches.items() if not stretch.is_idle}
    sizes = [stretches[axis].new_size if axis in stretches else size for axis, size in enumerate(b.dims(x))]
    if 0 in sizes:
        return b.fill(sizes, 0, x.dtype)
    require(x.size != 0, "an empty tensor cannot be resized to one that is not")
    y = x if x.is_float or how.mode == "nearest" else b.cast(x, FLOAT32)
    how = how if x.is_float else how._replace(extrapolation=float(np.trunc(how.extrapolation)))
    if y.const or not stretches:
        y = resizing.resize_by_gathering(b, y, stretches, how)
    else:
        operands = [b.value(field) for stretch in stretches.values() for field in stretch[1:]]
        y = b.apply(Resize(filter=how, axes=tuple(stretches), shape=tuple(map(b.symbol, sizes))), y, *operands)
    return y if y.is_float == x.is_float else b.cast(b.clip(b.round(y), *dtypes.interface_limits(x.dtype)), x.dtype)
