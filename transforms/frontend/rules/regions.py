"""Converts pooling over regions of interest."""

from __future__ import annotations

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Value, require_supported, windows
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT64
from onnx2mnn.transforms.ir.ops import RoiAlign, Sign, common_size
from onnx2mnn.transforms.ir.regions import count_steps, max_pool_bins
from onnx2mnn.transforms.ir.resizing import float_iota

_COORDINATES = "half_pixel", "output_half_pixel"


@rule("MaxRoiPool")
def max_roi_pool(b: Builder, x: Value, rois: Value, *, pooled_shape: list[int], spatial_scale: float) -> Value:
    bins = windows.read_ints("pooled_shape", pooled_shape, 2, 1)[::-1]
    common_size(b.with_rank(rois, 2).dims[1], 5)
    corners = b.take(rois, 1, 1, 4) * spatial_scale
    corners = b.floor(b.abs(corners) + 0.5) * b.unary(Sign, corners)

    def taps(side: int, length: Value) -> tuple[Value, Value]:
        first, last = b.take(corners, 1, side, 1), b.take(corners, 1, side + 2, 1)
        index, step = float_iota(b, bins[side]), b.maximum(last - first + 1, 1) / bins[side]
        start = b.clip(first + b.floor(index * step), 0.0, length)
        counts = b.clip(first + b.ceil((index + 1) * step), 0.0, length) - start
        return start + count_steps(b, counts), b.cast(b.unsqueeze(counts, 0) > 0, FLOAT32)

    return max_pool_bins(b, b.with_rank(x, 4), b.cast(b.gather(rois, 0, 1), INT64), taps)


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
    require_supported("coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATES)
    require_supported("mode", mode, ("avg", "max"))
    bins = windows.read_ints("the output size", [output_width, output_height], 2, 1)
    windows.read_ints("sampling_ratio", [sampling_ratio], 1, 0)
    x, boxes, images = b.with_rank(x, 4), b.with_rank(rois, 2) * spatial_scale, b.with_rank(images, 1)
    common_size(boxes.dims[1], 4)
    aligned = coordinate_transformation_mode == "half_pixel"
    prim = RoiAlign(height=bins[1], width=bins[0], sampling_ratio=sampling_ratio, aligned=aligned, is_max=mode == "max")
    return b.apply(prim, x, boxes, images)
