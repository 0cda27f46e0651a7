"""Pooling over regions of interest."""

from __future__ import annotations

from collections.abc import Callable

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.frontend.rules.resizing import clamped_index, counting, real
from onnx2mnn.transforms.ir import Builder, Value, require, unsupported, windows
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT64
from onnx2mnn.transforms.ir.ops import RoiAlign, Sign, common_size

Taps = Callable[[int, Value], tuple[Value, Value]]
"""From a side (0 for x, 1 for y) and the image's length along it: places and their weights, as [taps, boxes, bins]."""


@rule("MaxRoiPool")
def max_roi_pool(b: Builder, x: Value, rois: Value, *, pooled_shape: list[int], spatial_scale: float) -> Value:
    bins = windows.listed("pooled_shape", pooled_shape, 2, 1)[::-1]
    common_size(b.ranked(rois, 2).dims[1], 5)
    corners = b.take(rois, 1, 1, 4) * spatial_scale
    corners = b.floor(b.abs(corners) + 0.5) * b.unary(Sign, corners)

    def taps(side: int, length: Value) -> tuple[Value, Value]:
        first, last = b.take(corners, 1, side, 1), b.take(corners, 1, side + 2, 1)
        index, step = counting(b, bins[side]), b.maximum(last - first + 1, 1) / bins[side]
        start = b.clip(first + b.floor(index * step), 0.0, length)
        counts = b.clip(first + b.ceil((index + 1) * step), 0.0, length) - start
        return start + _steps(b, counts), b.cast(b.unsqueeze(counts, 0) > 0, FLOAT32)

    return _maxima(b, b.ranked(x, 4), b.cast(b.gather(rois, 0, 1), INT64), taps)


@rule("RoiAlign", 10)
def roi_align(
    b: Builder,
    x: Value,
    rois: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "output_half_pixel",
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
) -> Value:
    if coordinate_transformation_mode not in ("half_pixel", "output_half_pixel"):
        raise unsupported("coordinate_transformation_mode", coordinate_transformation_mode)
    if mode not in ("avg", "max"):
        raise unsupported("mode", mode)
    bins = windows.listed("the output size", [output_width, output_height], 2, 1)
    windows.listed("sampling_ratio", [sampling_ratio], 1, 0)
    x, boxes, images = b.ranked(x, 4), b.ranked(rois, 2) * spatial_scale, b.ranked(images, 1)
    common_size(boxes.dims[1], 4)
    aligned = coordinate_transformation_mode == "half_pixel"
    if mode == "avg":
        prim = RoiAlign(height=output_height, width=output_width, sampling_ratio=sampling_ratio, aligned=aligned)
        return b.apply(prim, x, boxes, images)
    starts, ends = b.split(boxes - 0.5 * aligned, 1, [2, 2])
    extents = ends - starts if aligned else b.maximum(ends - starts, 1)

    def taps(side: int, length: Value) -> tuple[Value, Value]:
        """The standard's maximum is of a sample's four weighted neighbours, not of their sum."""
        step = b.take(extents, 1, side, 1) / bins[side]
        counts = b.const(float(sampling_ratio)) if sampling_ratio else b.ceil(step)
        at = b.take(starts, 1, side, 1) + counting(b, bins[side]) * step
        at = at + (_steps(b, counts) + 0.5) * step / b.maximum(counts, 1)
        inside, at = (at >= -1) & (at <= length) & (counts > 0), b.clip(at, 0.0, length - 1)
        places = b.along(counting(b, 2), 0, 4) + b.floor(at)
        return b.flatten(places, 2, 3), b.flatten(b.where(inside, 1 - b.abs(places - at), 0), 2, 3)

    return _maxima(b, x, images, taps)


def _steps(b: Builder, counts: Value) -> Value:
    """0, 1, ... along the first of three axes, up to the greatest of `counts`. A smaller count repeats its last."""
    most = b.reduce("max", b.concat([b.flatten(counts), b.const([1.0])], 0))
    require(not most.const or most.scalar < 2**31, "a box is too large")
    return b.minimum(b.along(counting(b, b.size(b.cast(most, INT64))), 0, 3), counts - 1)


def _maxima(b: Builder, x: Value, images: Value, taps: Taps) -> Value:
    """The greatest weighted tap of each bin. No weight is negative, so the rows can go first and then the columns."""
    y = b.transpose(x, (0, 2, 1, 3))
    for side, owners in (1, b.cast(images, INT64)), (0, b.iota(b.dim(images, 0))):
        length = b.dim(y, 1)
        places, weights = taps(side, real(b, length))
        rows = windows.indices(b, b.unsqueeze(owners * length, 1) + clamped_index(b, places, length))
        weighted = b.gather(b.flatten(y, 2, 3), rows) * b.unsqueeze(weights, 3, 4)
        y = b.transpose(b.reduce("max", weighted, 0), (0, 3, 2, 1))
    return b.transpose(y, (0, 2, 1, 3))
