"""These kernels compute Interp, GridSample and ROIAlign. Positions are computed in float32, as the runtime's are."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from onnx2mnn.runtime_ref.mnn.call import OpCall, is_shuffled, kernel, lay_along, read_ints
from onnx2mnn.runtime_ref.mnn.faults import KernelFault, Unreproduced, check_shape, require
from onnx2mnn.schema import params
from onnx2mnn.schema.enums import BorderMode, Coordinates, PoolKind, SampleMode, member_name
from onnx2mnn.schema.lazy import Array

_FLOOR, _LINEAR, _CUBIC, _ROUND = range(1, 5)  # the values of `Interp.resize_type`
_HALF = np.float32(0.5)


def _source_positions(table: params.Interp, dim: int, size: int, factor: np.float32 | None, depth: bool) -> Array:
    """Return where each of `size` outputs lies among `dim` inputs.

    `factor` is the scale, if the op was given scales.
    """
    mode = table.coordinates
    scale = np.float32(dim) / np.float32(size) if factor is None else 1 / factor
    offset = np.float32(0)
    if mode == Coordinates.NOT_SET:
        if table.half_pixel_centers and table.resize_type != _FLOOR:
            mode = Coordinates.HALF_PIXEL
        else:
            mode = Coordinates.ALIGN_CORNERS if table.align_corners and factor is None else Coordinates.ASYMMETRIC
    match mode:
        case Coordinates.ALIGN_CORNERS:
            scale = np.float32(dim - 1) / np.float32(max(size - 1, 1))
        case Coordinates.PYTORCH_HALF_PIXEL if depth:
            scale = _HALF * scale - _HALF  # the runtime stores this axis's offset in place of its scale
        case Coordinates.HALF_PIXEL | Coordinates.PYTORCH_HALF_PIXEL:
            offset = _HALF * scale - _HALF if size > 1 or mode == Coordinates.HALF_PIXEL else offset
        case Coordinates.TF_HALF_PIXEL:
            offset = _HALF * scale
        case _:
            require(mode == Coordinates.ASYMMETRIC, f"it has no coordinate mode {member_name(mode)}")
    return np.arange(size, dtype=np.float32) * scale + offset


def _cubic_weights(fraction: Array) -> list[Array]:
    """Return the four weights of Keys' cubic kernel with a = -0.75, whatever the op's table says."""
    near = [(1.25 * t - 2.25) * t * t + 1 for t in (fraction, 1 - fraction)]
    far = [((-0.75 * t + 3.75) * t - 6) * t + 3 for t in (1 + fraction, 2 - fraction)]
    return [far[0], *near, far[1]]


def _resample_axis(x: Array, axis: int, positions: Array, kind: int) -> Array:
    check_shape((*x.shape[:axis], len(positions), *x.shape[axis + 1 :]))
    whole = np.floor(positions + np.float32(0.499) if kind == _ROUND else positions)
    if kind in (_FLOOR, _ROUND):
        return x.take(whole.astype(np.intp), axis, mode="clip")
    fraction = lay_along(positions - whole, axis, x.ndim)
    if kind == _LINEAR:
        first, weights = whole.astype(np.intp), [1 - fraction, fraction]
    else:  # truncating, which is wrong for the negative positions at the start of an upsampled axis
        first, weights = positions.astype(np.intp) - 1, _cubic_weights(fraction)
    return np.asarray(sum(x.take(first + tap, axis, mode="clip") * weight for tap, weight in enumerate(weights)))


def _output_shape(table: params.Interp, x: Array, given: Array | None) -> list[int]:
    if given is None:
        sizes = [table.output_depth, table.output_height, table.output_width][-max(x.ndim - 2, 2) :]
        scales = [table.depth_scale, table.height_scale, table.width_scale][-len(sizes) :]
        if 0 in sizes:
            sizes = [int(np.float32(dim) * np.float32(scale)) for dim, scale in zip(x.shape[2:], scales)]
        return [*x.shape[:2], *sizes][: x.ndim]
    if len(given) == x.ndim:
        return read_ints(given) if given.dtype != np.float32 else list(map(int, given * np.array(x.shape, np.float32)))
    require(len(given) == 2 and x.ndim == 4 and given.dtype == np.int32, "its sizes do not match its input's rank")
    return [*x.shape[:2], *read_ints(given)]


@kernel("Interp", accepts="image", floats=True)
def interp(call: OpCall, x: Array, given: Array | None = None) -> Array:
    table = call.table(params.Interp)
    if (info := call.node.described) and info.blob:  # a static file has the map of positions in the table
        sides = (3, table.width_scale, table.width_offset), (2, table.height_scale, table.height_offset)
        for axis, scale, offset in sides:
            steps = np.arange(check_shape(info.blob.dims or ())[axis], dtype=np.float32)
            x = _resample_axis(x, axis, steps * np.float32(scale) + np.float32(offset), table.resize_type)
        return x
    shape = check_shape(_output_shape(table, x, given))
    first = next((axis for axis in range(min(x.ndim, 2)) if shape[axis] != x.shape[axis]), 2)
    axes, kind = range(first, x.ndim), table.resize_type
    has_mode = kind in (_FLOOR, _ROUND) or (kind in (_LINEAR, _CUBIC) and len(axes) < 3)
    require(has_mode, f"it has no such {len(axes)}-D mode")
    require(len(axes) <= 3, "it cannot resize more than three axes")
    if 0 in shape:
        return np.zeros(shape, np.float32)
    for axis in reversed(axes):
        factor = given[axis] if given is not None and given.dtype == np.float32 else None
        positions = _source_positions(table, x.shape[axis], shape[axis], factor, len(axes) == 3 and axis == first)
        x = _resample_axis(x, axis, positions, kind)
    return x


def _sample(x: Array, places: Sequence[Array], zeros: bool) -> Array:
    """Return the values at whole-numbered `places`, one array of [batch, points] for each spatial axis."""
    flat, inside = np.zeros(places[0].shape, np.intp), np.ones(places[0].shape, bool)
    for place, dim in zip(places, x.shape[2:], strict=True):
        flat = flat * dim + np.fmin(np.fmax(place, 0), dim - 1).astype(np.intp)
        inside &= (place >= 0) & (place < dim)
    values = np.stack([image.reshape(len(image), -1).take(row, 1) for image, row in zip(x, flat, strict=True)])
    return np.where(inside[:, None], values, 0) if zeros else values


@kernel("GridSample", accepts="packed", floats=True)
def grid_sample(call: OpCall, x: Array, grid: Array) -> Array:
    """Sample an image at a grid of points. Reflection acts as clamping, and every mode but nearest as linear."""
    table, shape = call.table(params.GridSample), check_shape((*x.shape[:2], *grid.shape[1:-1]))
    require(x.ndim in (4, 5) and not is_shuffled(call.inputs[1]), "it takes a 2-D or 3-D image and an NCHW grid")
    if 0 in shape:
        return np.zeros(shape, np.float32)
    zeros, points = table.border == BorderMode.ZEROS, grid.reshape(len(grid), -1, x.ndim - 2)
    narrow, aligned = call.arithmetic.round, table.align_corners
    doubled = [narrow(narrow(1 + points[..., -1 - axis]) * (dim - aligned)) for axis, dim in enumerate(x.shape[2:])]
    places = [narrow(place * _HALF - _HALF * (not aligned)) for place in doubled]
    if not zeros and any((place >= 2.0**31).any() for place in places):
        raise Unreproduced("grid-sample-far-points", "a position lies beyond int32, and gets the wrong edge")
    if table.mode == SampleMode.NEAREST:
        return _sample(x, [np.floor(place + _HALF) for place in places], zeros).reshape(shape)
    sides = [[(np.floor(p), np.ceil(p) - p), (np.ceil(p), 1 - (np.ceil(p) - p))] for p in places]
    corners = (zip(*corner) for corner in itertools.product(*sides))
    terms = (_sample(x, at, zeros) * np.prod(weights, 0)[:, None] for at, weights in corners)
    return np.asarray(sum(terms)).reshape(shape)


def _sample_roi_axis(
    x: Array, axis: int, start: np.float32, stop: np.float32, bins: int, table: params.Roi
) -> tuple[Array, int]:
    """Return `x` sampled linearly along one axis of a box, and the number of samples in a bin."""
    extent, dim = stop - start if table.aligned else max(stop - start, np.float32(1)), x.shape[axis]
    samples = table.sampling_ratio if table.sampling_ratio > 0 else math.ceil(extent / bins)
    if samples <= 0:
        raise KernelFault("a box has no samples to average")
    check_shape((*x.shape[:axis], bins * samples, *x.shape[axis + 1 :]))
    positions = start + (np.arange(bins * samples, dtype=np.float32) + _HALF) * (extent / bins / samples)
    inside = lay_along((positions >= -1) & (positions <= dim), axis, x.ndim)
    return _resample_axis(x, axis, np.clip(positions, 0, dim - 1), _LINEAR) * inside, samples


@kernel("ROIAlign", accepts="packed", floats=True)
def roi_align(call: OpCall, x: Array, boxes: Array, images: Array | None = None) -> Array:
    """Pool each box into bins. The maximum is over interpolated samples, where ONNX takes it over their four terms."""
    table = call.table(params.Roi)
    y = np.empty(check_shape((len(boxes), x.shape[1], table.height, table.width)), np.float32)
    boxes = boxes.reshape(len(boxes), 5 if images is None else 4)
    corners = boxes[:, -4:] * np.float32(table.spatial_scale) - _HALF * table.aligned
    owners = boxes[:, 0].astype(np.int32) if images is None else images
    for box, (owner, (left, top, right, bottom)) in enumerate(zip(read_ints(owners), corners, strict=True)):
        require(0 <= owner < len(x), f"a box belongs to image {owner} of {len(x)}")
        rows, down = _sample_roi_axis(x[owner], 1, top, bottom, table.height, table)
        samples, across = _sample_roi_axis(rows, 2, left, right, table.width, table)
        bins = samples.reshape(-1, table.height, down, table.width, across)
        y[box] = bins.max((2, 4)) if table.kind == PoolKind.MAX else bins.mean((2, 4))
    return y
