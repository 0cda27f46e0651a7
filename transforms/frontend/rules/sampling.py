"""Operators that read an image at computed, fractional positions."""

from __future__ import annotations

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.frontend.rules.convolution import filtered, operands
from onnx2mnn.transforms.frontend.rules.resizing import clamped_index, counting, cubic_weight, real
from onnx2mnn.transforms.ir import Builder, Size, Value, dtypes, require, unsupported, windows
from onnx2mnn.transforms.ir.convolutions import biased
from onnx2mnn.transforms.ir.dtypes import FLOAT32
from onnx2mnn.transforms.ir.ops import GridSample, common_size
from onnx2mnn.transforms.ir.windows import Ints

_TAPS = {"nearest": [0.0], "linear": [0.0, 1.0], "cubic": [-1.0, 0.0, 1.0, 2.0]}


@rule("GridSample", 16)
def grid_sample(b: Builder, x: Value, grid: Value, *, align_corners: int, mode: str, padding_mode: str) -> Value:
    if mode.removeprefix("bi") not in _TAPS:
        raise unsupported("mode", mode)
    if padding_mode not in ("zeros", "border", "reflection"):
        raise unsupported("padding_mode", padding_mode)
    mode, rank = mode.removeprefix("bi"), grid.rank if x.shape is None else x.rank
    x, grid = b.ranked(x, rank), b.ranked(grid, rank)
    common_size(len(windows.spatial(b, x)), grid.dims[-1])
    sizes = [*b.dims(x)[:2], *b.dims(grid)[1:-1]]
    if x.size == 0 or grid.size == 0:
        return b.fill(sizes, 0, x.dtype)
    if mode == "linear" and rank in (4, 5):
        y = _by_kernel(b, x if x.is_float else b.cast(x, FLOAT32), grid, padding_mode, bool(align_corners))
    else:
        points = b.reshape(grid, [sizes[0], b.count(sizes[2:]), rank - 2])
        y = b.reshape(_by_gathering(b, x, points, mode, padding_mode, bool(align_corners)), sizes)
    return b.cast(y, x.dtype)


def _by_kernel(b: Builder, x: Value, grid: Value, padding: str, align_corners: bool) -> Value:
    """Linear sampling by the primitive, which does not reflect."""
    if padding == "reflection":
        grid = 1 - b.abs(_wrapped(b, grid + 1, 4.0) - 2)
    return b.apply(GridSample(zeros=padding == "zeros", align_corners=align_corners), x, grid)


def _wrapped(b: Builder, x: Value, period: Value | float) -> Value:
    return x - b.floor(x / period) * period


def _by_gathering(b: Builder, x: Value, points: Value, mode: str, padding: str, align_corners: bool) -> Value:
    """[N, C, P] from `points` [N, P, axes]. Indices and weights are [neighbours, N, P]."""
    rows, weights = b.unsqueeze(b.iota(b.dim(x, 0)), 0, 2), b.const([[[1.0]]])
    for axis, size in enumerate(windows.spatial(b, x)):
        point = b.cast(b.gather(points, x.rank - 3 - axis, 2), FLOAT32) + 1
        at = point / 2 * real(b, size - 1) if align_corners else (point * real(b, size) - 1) / 2
        index, weight = _neighbours(b, at, size, mode, padding, align_corners)
        rows = b.flatten(b.unsqueeze(rows * size, 1) + index, 2, 3)
        weights = b.flatten(b.unsqueeze(weights, 1) * weight, 2, 3)
    pixels = b.flatten(b.move_axis(b.flatten(x, 1, 2), 1, 2), 2)
    taps = b.gather(pixels, windows.indices(b, rows))
    if mode == "nearest":
        return b.move_axis(b.squeeze(b.where(b.unsqueeze(weights, 3) > 0, taps, 0), 0), 2, 1)
    return b.move_axis(b.reduce("sum", b.cast(taps, FLOAT32) * b.unsqueeze(weights, 3), 0), 2, 1)


def _neighbours(b: Builder, at: Value, size: Size, mode: str, padding: str, align_corners: bool) -> tuple[Value, Value]:
    """The indices and weights that interpolate one axis, along a new first axis."""
    length = real(b, size)
    places = b.along(b.const(_TAPS[mode]), 0, 3) + (b.round(at) if mode == "nearest" else b.floor(at))
    distance = b.abs(places - at)
    weights = cubic_weight(b, distance, -0.75) if mode == "cubic" else 1 - distance
    if padding == "zeros":
        weights = b.where((places >= 0) & (places < length), weights, 0)
    elif padding == "reflection":
        first, span = (0.0, b.maximum(length - 1, 1)) if align_corners else (-0.5, length)
        places = span - b.abs(_wrapped(b, places - first, span * 2) - span) + first
    return clamped_index(b, places, size), weights


@rule("AffineGrid", 20)
def affine_grid(b: Builder, theta: Value, size: Value, *, align_corners: int) -> Value:
    theta = b.ranked(theta, 3)
    sizes = b.sizes(size, theta.length(1) + 2 if size.size is None else None)[2:]
    common_size(theta.dims[1], len(sizes))
    common_size(theta.dims[2], len(sizes) + 1)
    require(sizes, "size must have at least three entries")

    def column(index: int) -> Value:
        return b.unsqueeze(b.gather(theta, index, 2), *range(1, len(sizes) + 1))

    grid = column(len(sizes))
    for axis, count in enumerate(sizes):
        steps = counting(b, count) * 2
        line = steps / real(b, b.greatest(count - 1, 1)) if align_corners else (steps + 1) / real(b, count)
        grid = grid + column(len(sizes) - 1 - axis) * b.along(line - 1, axis + 1, grid.rank)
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
    x, w = operands(b, x, w, group, kernel_shape)
    require(0 < offset_group <= dtypes.INT32_MAX, "offset_group is out of range")
    b.needs_float32("coordinates that are computed in floats")
    sizes, kernel = windows.spatial(b, x), b.dims(w)[2:]
    slides = windows.windows_over(b, sizes, kernel, "", dilations, pads, strides)
    counts, images = windows.positions(b, x, slides), b.dim(x, 0) * offset_group
    elements, spots = b.count(kernel), b.count(counts)
    offset = b.reshape(offset, [images, elements, len(sizes), spots])
    grid = []
    for axis, (size, slide) in enumerate(zip(sizes, slides)):
        taps = b.gather(slide.taps(b, size) - slide.before, _digits(b, kernel, axis))
        at = b.gather(b.cast(taps, FLOAT32), _digits(b, counts, axis), 1) + b.gather(offset, axis, 2)
        grid.append((at * 2 + 1) / real(b, size) - 1)
    points = b.reshape(b.stack(grid[::-1], 3), [images, *[1] * (len(sizes) - 1), elements * spots, len(sizes)])
    parts = b.reshape(x, [images, b.dim(x, 1) // offset_group, *sizes])
    columns = grid_sample(b, parts, points, align_corners=0, mode="linear", padding_mode="zeros")
    if mask is not None:
        columns = columns * b.reshape(mask, [images, 1, *b.dims(columns)[2:]])
    y = filtered(b, b.reshape(columns, [*b.dims(x)[:2], elements, spots]), w, group)
    return biased(b, b.reshape(y, [b.dim(x, 0), b.dim(w, 0), *counts]), bias)


def _digits(b: Builder, sizes: list[Size], axis: int) -> Value:
    """For each element of a flattened tensor of `sizes`, its index along `axis`."""
    return windows.indices(b, b.iota(b.count(sizes)) // b.count(sizes[axis + 1 :]) % sizes[axis])
