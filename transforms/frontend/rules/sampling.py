"""Converts the operators that read an image at computed, fractional positions."""

from __future__ import annotations

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.frontend.rules.convolution import check_operands
from onnx2mnn.transforms.ir import Builder, Size, Value, dtypes, require, require_supported, windows
from onnx2mnn.transforms.ir.convolutions import add_bias, multiply_windows
from onnx2mnn.transforms.ir.dtypes import FLOAT32
from onnx2mnn.transforms.ir.ops import GridSample, common_size
from onnx2mnn.transforms.ir.resizing import float_iota, to_float
from onnx2mnn.transforms.ir.windows import Ints


@rule("GridSample", 16)
def grid_sample(b: Builder, x: Value, grid: Value, *, align_corners: int, mode: str, padding_mode: str) -> Value:
    require_supported("mode", mode, ("nearest", "linear", "cubic", "binearest", "bilinear", "bicubic"))
    require_supported("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    mode, rank = mode.removeprefix("bi"), grid.rank if x.shape is None else x.rank
    x, grid = b.with_rank(x, rank), b.with_rank(grid, rank)
    common_size(len(windows.spatial(b, x)), grid.dims[-1])
    sizes = [*b.dims(x)[:2], *b.dims(grid)[1:-1]]
    if x.size == 0 or grid.size == 0:
        return b.fill(sizes, 0, x.dtype)
    image = x if x.is_float or mode == "nearest" else b.cast(x, FLOAT32)
    y = b.apply(GridSample(mode=mode, padding=padding_mode, align_corners=bool(align_corners)), image, grid)
    return b.cast(y, x.dtype)


@rule("AffineGrid", 20)
def affine_grid(b: Builder, theta: Value, size: Value, *, align_corners: int) -> Value:
    theta = b.with_rank(theta, 3)
    sizes = b.sizes(size, theta.length(1) + 2 if size.size is None else None)[2:]
    common_size(theta.dims[1], len(sizes))
    common_size(theta.dims[2], len(sizes) + 1)
    require(sizes, "size must have at least three entries")

    def take_column(index: int) -> Value:
        return b.unsqueeze(b.gather(theta, index, 2), *range(1, len(sizes) + 1))

    grid = take_column(len(sizes))
    for axis, count in enumerate(sizes):
        steps = float_iota(b, count) * 2
        line = steps / to_float(b, b.greatest(count - 1, 1)) if align_corners else (steps + 1) / to_float(b, count)
        grid = grid + take_column(len(sizes) - 1 - axis) * b.along(line - 1, axis + 1, grid.rank)
    return grid


@rule("DeformConv", 19)
def deform_conv(
    b: Builder,
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints,
    group: int,
    kernel_shape: Ints,
    offset_group: int,
    pads: Ints,
    strides: Ints,
) -> Value:
    x, w = check_operands(b, x, w, group, kernel_shape)
    require(0 < offset_group <= dtypes.INT32_MAX, "offset_group is out of range")
    b.needs_float32("coordinates that are computed in floats")
    sizes, kernel = windows.spatial(b, x), b.dims(w)[2:]
    slides = windows.place_windows(b, sizes, kernel, "", dilations, pads, strides)
    counts, images = windows.count_positions(b, x, slides), b.dim(x, 0) * offset_group
    elements, spots = b.count(kernel), b.count(counts)
    offset = b.reshape(offset, [images, elements, len(sizes), spots])
    grid = []
    for axis, (size, slide) in enumerate(zip(sizes, slides)):
        taps = b.gather(slide.taps(b, size) - slide.before, _unravel(b, kernel, axis))
        at = b.gather(b.cast(taps, FLOAT32), _unravel(b, counts, axis), 1) + b.gather(offset, axis, 2)
        grid.append((at * 2 + 1) / to_float(b, size) - 1)
    points = b.reshape(b.stack(grid[::-1], 3), [images, *[1] * (len(sizes) - 1), elements * spots, len(sizes)])
    parts = b.reshape(x, [images, b.dim(x, 1) // offset_group, *sizes])
    columns = grid_sample(b, parts, points, align_corners=0, mode="linear", padding_mode="zeros")
    if mask is not None:
        columns = columns * b.reshape(mask, [images, 1, *b.dims(columns)[2:]])
    y = multiply_windows(b, b.reshape(columns, [*b.dims(x)[:2], elements, spots]), w, group)
    return add_bias(b, b.reshape(y, [b.dim(x, 0), b.dim(w, 0), *counts]), bias)


def _unravel(b: Builder, sizes: list[Size], axis: int) -> Value:
    """Return, for each element of a flattened tensor of `sizes`, its index along `axis`."""
    return b.as_count(b.iota(b.count(sizes)) // b.count(sizes[axis + 1 :]) % sizes[axis])
