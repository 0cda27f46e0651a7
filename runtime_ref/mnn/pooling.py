"""These kernels compute max and average pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnx2mnn.runtime_ref.mnn.arithmetic import sum_in_order
from onnx2mnn.runtime_ref.mnn.call import COPIES, PACKED, BackendMath, OpCall, kernel, lay_along
from onnx2mnn.runtime_ref.mnn.faults import check_shape, require
from onnx2mnn.schema import params
from onnx2mnn.schema.enums import AutoPad, PoolCount, PoolKind
from onnx2mnn.schema.lazy import Array, cut
from onnx2mnn.schema.net import QuantInfo

_MAX_FLOOR = -(2.0**24)


class PoolAxis(NamedTuple):
    """Describes how `windows` windows slide along an axis of `size` values. The first starts `pad` before it."""

    size: int
    kernel: int
    stride: int
    pad: int
    windows: int

    def starts(self) -> Array:
        return np.arange(self.windows) * self.stride - self.pad

    def inside(self) -> tuple[Array, Array]:
        """Return the start and the stop of the part of each window that holds values, and not padding."""
        return np.clip(self.starts(), 0, self.size), np.clip(self.starts() + self.kernel, 0, self.size)


def sum_windows(x: Array, axis: int, slide: PoolAxis) -> Array:
    if slide.windows == 1 and not slide.pad and slide.kernel >= slide.size:
        return np.asarray(x.sum(axis, keepdims=True))
    first, stop = slide.inside()
    total = np.zeros(check_shape((*x.shape[:axis], slide.windows, *x.shape[axis + 1 :])), np.float32)
    for tap in range((stop - first).max()):
        np.add(total, x.take(first + tap, axis, mode="clip"), total, where=lay_along(first + tap < stop, axis, x.ndim))
    return total


def _count_values(slide: PoolAxis, count_padding: bool) -> Array:
    """Return what each window's sum is divided by.

    The padding after the values is taken to be as wide as that before them.
    """
    first, stop = slide.inside()
    if count_padding:
        first = slide.starts()
        stop = np.minimum(first + slide.kernel, slide.size + slide.pad)
    return np.asarray(np.maximum(stop - first, 1), np.float32)


def _average_pool(x: Array, slides: Sequence[PoolAxis], count_padding: Sequence[bool]) -> Array:
    """Average each window by the reciprocal of its count.

    A window that meets no padding scales each term before adding.
    """
    counts = functools.reduce(np.multiply.outer, map(_count_values, slides, count_padding))
    shape = check_shape((*x.shape[:2], *counts.shape))
    if all(slide.windows == 1 and not slide.pad and slide.kernel == slide.size for slide in slides):
        terms = (x * (1 / counts)).reshape(math.prod(shape), math.prod(x.shape[2:])).T[None]
        return sum_in_order(terms).reshape(shape)
    inner = [np.flatnonzero((slide.starts() >= 0) & (slide.starts() + slide.kernel <= slide.size)) for slide in slides]
    y = np.zeros(shape, np.float32)
    if tuple(map(len, inner)) != counts.shape:
        sums = x
        for axis, slide in enumerate(slides, 2):
            sums = sum_windows(sums, axis, slide)
        np.multiply(sums, 1 / counts, out=y)
    if all(map(len, inner)):
        kernel = [slide.kernel for slide in slides]
        scaled = x * (1 / np.float32(math.prod(kernel)))
        target, windows = y, np.lib.stride_tricks.sliding_window_view(scaled, kernel, tuple(range(2, x.ndim)))
        for axis, (slide, at) in enumerate(zip(slides, inner), 2):
            target = cut(target, axis, at[0], at[-1] + 1)
            windows = windows[(slice(None),) * axis + (slice(slide.starts()[at[0]], None, slide.stride),)]
            windows = cut(windows, axis, 0, len(at))
        target[...] = 0
        for tap in np.ndindex(*kernel):
            target += windows[(..., *tap)]
    return y


def _average_halves(arithmetic: BackendMath, x: Array, rows: PoolAxis, columns: PoolAxis, count_padding: bool) -> Array:
    """Average each window with a sum in half precision, which stops growing in a large window."""
    narrow, slides = arithmetic.round, (rows, columns)
    shares = narrow(1 / np.multiply.outer(_count_values(rows, count_padding), _count_values(columns, count_padding)))
    inner = np.multiply.outer(*((s.starts() >= 0) & (s.starts() + s.kernel <= s.size) for s in slides))
    x = np.pad(x, [(0, 0), (0, 0), *((s.pad, max(s.starts()[-1] + s.kernel - s.size, 0)) for s in slides)])
    windows = np.lib.stride_tricks.sliding_window_view(x, (rows.kernel, columns.kernel), (2, 3))
    windows = windows[:, :, :: rows.stride, :: columns.stride][:, :, : rows.windows, : columns.windows]
    total, before = np.zeros(check_shape(windows.shape[:4]), np.float32), np.where(inner, shares, 1)
    for tap in np.ndindex(rows.kernel, columns.kernel):
        total = narrow(total + windows[(..., *tap)] * before)
    return np.asarray(total * np.where(inner, 1, shares))


def _max_pool_axis(x: Array, axis: int, slide: PoolAxis) -> Array:
    """Take the maximum of each window along one axis.

    The padding repeats the nearest value, even for a window that lies wholly outside.
    """
    check_shape((*x.shape[:axis], slide.windows, *x.shape[axis + 1 :]))
    first, last = (np.clip(slide.starts() + reach, 0, slide.size - 1) for reach in (0, slide.kernel - 1))
    if slide.windows == 1:
        return np.asarray(x.take(range(first[0], last[0] + 1), axis).max(axis, keepdims=True))
    best: Array = x.take(first, axis)
    for tap in range(1, (last - first).max() + 1):
        np.maximum(best, x.take(np.minimum(first + tap, last), axis), out=best)
    return best


def _pool(x: Array, slides: Sequence[PoolAxis], kind: PoolKind, count_padding: Sequence[bool]) -> Array:
    if kind != PoolKind.MAX:
        return _average_pool(x, slides, count_padding)
    for axis, slide in enumerate(slides, 2):
        x = _max_pool_axis(x, axis, slide)
    return np.asarray(np.maximum(x, _MAX_FLOOR))


def _max_pool_int8(x: Array, slides: Sequence[PoolAxis], grid: QuantInfo) -> Array:
    """Take the maximum of each window in int8.

    The x86 kernel compares the bytes, which hold the value plus 128, as signed, so negatives win.
    """
    steps = np.rint(x / grid.scale + grid.zero)
    best = _pool((steps + 256) % 256, slides, PoolKind.MAX, [False, False])
    return np.asarray(((best + 128) % 256 - 128 - grid.zero) * grid.scale)


def _max_pool_with_indices(x: Array, rows: PoolAxis, columns: PoolAxis) -> list[Array]:
    """Return each window's maximum and its index. Nothing is seen of a window that starts in the padding."""
    best = np.full(check_shape((*x.shape[:2], rows.windows, columns.windows)), _MAX_FLOOR, np.float32)
    indices = np.zeros(best.shape, np.int32)
    top, left, planes = rows.starts()[:, None], columns.starts(), x.reshape(*x.shape[:2], -1)
    for down, across in np.ndindex(min(rows.kernel, rows.size), min(columns.kernel, columns.size)):
        places = (top + down) * columns.size + left + across
        values = planes.take(places, 2, mode="clip")
        better = (values > best) & (top >= 0) & (left >= 0) & (top + down < rows.size) & (left + across < columns.size)
        best, indices = np.where(better, values, best), np.where(better, places.astype(np.int32), indices)
    return [best, indices]


def _place_windows(size: int, kernel: int, stride: int, pad: int, added: int, mode: AutoPad, ceil: bool) -> PoolAxis:
    require(stride > 0 and kernel > 0, "a stride or a kernel of 0 crashes the runtime")
    padded = size + added
    room = padded - min(kernel, padded)
    if mode == AutoPad.SAME:
        windows = -(-padded // stride)
        pad = max((windows - 1) * stride + kernel - size, 0) // 2
    else:
        windows = (-(-room // stride) if ceil and mode == AutoPad.EXPLICIT else room // stride) + 1
    check_shape([windows])
    return PoolAxis(size, kernel, stride, 0 if mode == AutoPad.VALID else pad, windows)


def _global_windows(x: Array) -> list[PoolAxis]:
    return [PoolAxis(size, size, 1, 0, 1) for size in x.shape[2:]]


def _read_windows(table: params.Pool, x: Array) -> list[PoolAxis]:
    before, added = [table.pad_y, table.pad_x], [2 * table.pad_y, 2 * table.pad_x]
    require(table.auto_pad == AutoPad.EXPLICIT or not any(before), "it has two kinds of padding")
    if (pads := table.pads) is not None:
        added = [pads[0] + pads[2], pads[1] + pads[3]] if len(pads) == 4 else [sum(pads) * (len(pads) == 2), 0]
        before = list(pads[:2]) if len(pads) == 4 else before
    rows = zip(x.shape[2:], (table.kernel_y, table.kernel_x), (table.stride_y, table.stride_x), before, added)
    return [_place_windows(*row, table.auto_pad, table.ceil) for row in rows]


@kernel("Pooling", accepts="image", floats=True)
def pooling(call: OpCall, x: Array) -> list[Array]:
    table, rank = call.table(params.Pool), x.ndim
    if rank == 4 and not (len(x) or table.is_global) and call.output_count == 1:  # only the shape is worked out
        return [np.zeros((0, x.shape[1], *(slide.windows for slide in _read_windows(table, x))), x.dtype)]
    require(rank in (3, 4) and all(x.shape[2:]), f"it cannot pool a tensor of shape {list(x.shape)}")
    x = x.reshape(*x.shape[:3], x.shape[3] if rank == 4 else 1)
    slides = _global_windows(x) if table.is_global else _read_windows(table, x)
    if call.output_count == 2:
        require(table.kind == PoolKind.MAX, "only max pooling has indices")
        require(call.inputs[0].layout == PACKED, "it would write NC4HW4 indices into a tensor that is not")
        results = _max_pool_with_indices(x, *slides)
    elif call.node.grids and table.kind == PoolKind.MAX:
        results = [_max_pool_int8(x, slides, call.node.grids.output)]
    else:
        by_default = table.count == PoolCount.DEFAULT and table.auto_pad == AutoPad.EXPLICIT and table.pads is None
        count_padding = by_default or table.count == PoolCount.INCLUDE_PADDING
        if call.arithmetic.half and table.kind != PoolKind.MAX:
            results = [_average_halves(call.arithmetic, x, slides[0], slides[1], count_padding)]
        else:
            results = [_pool(x, slides, table.kind, [count_padding] * 2)]
    return [result.reshape(result.shape[:rank]) for result in results]


@kernel("Pooling3D", floats=True)
def pooling_3d(call: OpCall, x: Array) -> Array:
    """Pool three axes. An average counts the padding of rows and columns, and not that of the depth."""
    table = call.table(params.Pool3D)
    require(x.ndim < 5 or len(x) == 1, "every image of a batch would get the first one's values")
    if call.inputs[0].layout != PACKED:
        readers = {node.op.type for node in call.node.graph.nodes if call.node.outputs[0] in node.inputs}
        require(readers <= COPIES and x.ndim == 5, "it works in NC4HW4 whatever its input is, so its readers go wrong")
    if table.is_global:
        return _pool(x, _global_windows(x), table.kind, [False] * x.ndim)
    require(x.ndim == 5, f"it cannot pool a tensor of rank {x.ndim}")
    explicit = table.auto_pad == AutoPad.EXPLICIT
    geometry = zip(x.shape[2:], table.kernels or (), table.strides or (), (table.pads or ())[:3], strict=True)
    slides = [_place_windows(*row, 2 * row[-1] * explicit, table.auto_pad, False) for row in geometry]
    fits = all(slide.kernel <= slide.size + 2 * slide.pad for slide in slides)
    require(fits or table.auto_pad == AutoPad.SAME, "its kernel is larger than its input")
    return _pool(x, slides, table.kind, [False, explicit, explicit])
