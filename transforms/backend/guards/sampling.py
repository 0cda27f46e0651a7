"""Guards for the kernels that read an image at computed, fractional positions."""

from __future__ import annotations

from dataclasses import replace

from onnx2mnn.transforms.backend.guarding import apply_guarded, guard, shown_by
from onnx2mnn.transforms.backend.quirk import Quirk
from onnx2mnn.transforms.ir import Builder, Size, Value, ops, windows
from onnx2mnn.transforms.ir.dtypes import FLOAT32
from onnx2mnn.transforms.ir.regions import count_steps, max_pool_bins
from onnx2mnn.transforms.ir.resizing import clamp_index, cubic_weight, float_iota, to_float

_TAPS = {"nearest": [0.0], "linear": [0.0, 1.0], "cubic": [-1.0, 0.0, 1.0, 2.0]}


@guard(
    ops.GridSample,
    Quirk("grid-sample-modes", "`GridSample` rounds ties up, and has no reflection and no cubic filter."),
    "first",
)
@shown_by(
    '(float[1,1,2,2] x, float[1,1,1,2] g) => (y) { y = GridSample<padding_mode="reflection">(x, g) }',
    {"g": [[[[1.9, 1.9]]]]},
)
def sample_linearly_or_gather(b: Builder, y: Value) -> Value | None:
    """Fold a reflected grid first. Gather the neighbours unless the filter is linear, in two or three dimensions."""
    prim, (x, grid) = y.prim_as(ops.GridSample), y.args
    if prim.mode != "linear" or x.rank not in (4, 5):
        sizes = [*b.dims(x)[:2], *b.dims(grid)[1:-1]]
        points = b.reshape(grid, [sizes[0], b.count(sizes[2:]), x.rank - 2])
        return b.cast(b.reshape(_sample_by_gathering(b, x, points, prim), sizes), y.dtype)
    if prim.padding != "reflection":
        return None
    return b.apply(replace(prim, padding="border"), x, 1 - b.abs(_wrap(b, grid + 1, 4.0) - 2))


def _wrap(b: Builder, x: Value, period: Value | float) -> Value:
    return x - b.floor(x / period) * period


def _sample_by_gathering(b: Builder, x: Value, points: Value, prim: ops.GridSample) -> Value:
    """Sample `x` at `points` [N, P, axes], which gives [N, C, P]. Indices and weights are [neighbours, N, P]."""
    rows, weights = b.unsqueeze(b.iota(b.dim(x, 0)), 0, 2), b.const([[[1.0]]])
    for axis, size in enumerate(windows.spatial(b, x)):
        point = b.cast(b.gather(points, x.rank - 3 - axis, 2), FLOAT32) + 1
        at = point / 2 * to_float(b, size - 1) if prim.align_corners else (point * to_float(b, size) - 1) / 2
        index, weight = _find_neighbours(b, at, size, prim)
        rows = b.flatten(b.unsqueeze(rows * size, 1) + index, 2, 3)
        weights = b.flatten(b.unsqueeze(weights, 1) * weight, 2, 3)
    pixels = b.flatten(b.move_axis(b.flatten(x, 1, 2), 1, 2), 2)
    taps = b.gather(pixels, windows.indices(b, rows))
    if prim.mode == "nearest":
        return b.move_axis(b.squeeze(b.where(b.unsqueeze(weights, 3) > 0, taps, 0), 0), 2, 1)
    return b.move_axis(b.reduce("sum", b.cast(taps, FLOAT32) * b.unsqueeze(weights, 3), 0), 2, 1)


def _find_neighbours(b: Builder, at: Value, size: Size, prim: ops.GridSample) -> tuple[Value, Value]:
    """Return the indices and weights that interpolate one axis, along a new first axis."""
    length = to_float(b, size)
    places = b.along(b.const(_TAPS[prim.mode]), 0, 3) + (b.round(at) if prim.mode == "nearest" else b.floor(at))
    distance = b.abs(places - at)
    weights = cubic_weight(b, distance, -0.75) if prim.mode == "cubic" else 1 - distance
    if prim.padding == "zeros":
        weights = b.where((places >= 0) & (places < length), weights, 0)
    elif prim.padding == "reflection":
        first, span = (0.0, b.maximum(length - 1, 1)) if prim.align_corners else (-0.5, length)
        places = span - b.abs(_wrap(b, places - first, span * 2) - span) + first
    return clamp_index(b, places, size), weights


_OUTSIDE = [-4.0, -4.0, -3.0, -3.0]


@guard(
    ops.GridSample,
    Quirk("grid-sample-far-points", "`GridSample` takes the wrong edge for a position beyond int32."),
    "early",
)
@shown_by(
    '(float[1,1,2,2] x, float[1,1,1,2] g) => (y) { y = GridSample<padding_mode="border">(x, g) }',
    {"g": [[[[1e10, 1e10]]]]},
)
def clip_grid(b: Builder, y: Value) -> Value:
    """Clip the grid."""
    return apply_guarded(b, y.prim, y.args[0], b.clip(y.args[1], -1e6, 1e6))[0]


@guard(ops.RoiAlign, Quirk("roi-align-empty-box", "`ROIAlign` crashes on a box without samples."), "early")
@shown_by(
    "(float[1,1,4,4] x, float[1,4] boxes, int64[1] i) => (y) { y = RoiAlign(x, boxes, i) }",
    {"boxes": [[1, 1, 1, 1]], "i": [0]},
)
def move_empty_boxes(b: Builder, y: Value) -> Value | None:
    """Move such a box off the image."""
    prim, (x, boxes, images) = y.prim_as(ops.RoiAlign), y.args
    if prim.sampling_ratio or not prim.aligned:
        return None
    starts, ends = b.split(boxes - 0.5, 1, [2, 2])
    has_samples = b.reduce("min", ends - starts, 1, keep=True) > 0
    return apply_guarded(b, prim, x, b.where(has_samples, boxes, b.const(_OUTSIDE)), images)[0]


@guard(
    ops.RoiAlign,
    Quirk("roi-maxima", "`ROIAlign` has another maximum, and `ROIPooling` moves the edges of bins."),
    "first",
)
@shown_by(
    '(float[1,1,4,4] x, float[1,4] boxes, int64[1] i) => (y) { y = RoiAlign<mode="max">(x, boxes, i) }',
    {"boxes": [[0.3, 0.3, 2.9, 2.9]], "i": [0]},
)
def gather_region_taps(b: Builder, y: Value) -> Value | None:
    """Gather the taps."""
    prim, (x, boxes, images) = y.prim_as(ops.RoiAlign), y.args
    if not prim.is_max:
        return None
    aligned, sampling_ratio, bins = prim.aligned, prim.sampling_ratio, (prim.width, prim.height)
    starts, ends = b.split(boxes - 0.5 * aligned, 1, [2, 2])
    extents = ends - starts if aligned else b.maximum(ends - starts, 1)

    def taps(side: int, length: Value) -> tuple[Value, Value]:
        """Return the positions and weights of the samples along one side of each box.

        The standard's maximum is of a sample's four weighted neighbours, not of their sum.
        """
        step = b.take(extents, 1, side, 1) / bins[side]
        counts = b.const(float(sampling_ratio)) if sampling_ratio else b.ceil(step)
        at = b.take(starts, 1, side, 1) + float_iota(b, bins[side]) * step
        at = at + (count_steps(b, counts) + 0.5) * step / b.maximum(counts, 1)
        inside, at = (at >= -1) & (at <= length) & (counts > 0), b.clip(at, 0.0, length - 1)
        places = b.along(float_iota(b, 2), 0, 4) + b.floor(at)
        return b.flatten(places, 2, 3), b.flatten(b.where(inside, 1 - b.abs(places - at), 0), 2, 3)

    return max_pool_bins(b, x, images, taps)
