"""These kernels cut, split and reverse tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from onnx2mnn.runtime_ref.mnn.call import OpCall, kernel, lay_along, read_int, read_ints, wrap_axis
from onnx2mnn.runtime_ref.mnn.faults import NotSimulated, require
from onnx2mnn.schema import params
from onnx2mnn.schema.enums import Source
from onnx2mnn.schema.lazy import Array, cut


def split_by_sizes(x: Array, axis: int, sizes: Sequence[int]) -> list[Array]:
    require(min(sizes, default=0) >= 0 and sum(sizes) <= x.shape[axis], f"{list(sizes)} does not fit {x.shape[axis]}")
    return [cut(x, axis, start, stop) for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


@kernel("Slice")
def split(call: OpCall, x: Array, given: Array | None = None) -> list[Array]:
    table = call.table(params.Split)
    axis = wrap_axis(table.axis, x.ndim)
    length, points = x.shape[axis], list(table.points or ())
    if table.source == Source.CAFFE:
        require(table.points is not None, "it has no split points")
        sizes = [stop - start for start, stop in itertools.pairwise([0, *points, length])]
    elif given is None and (table.points is None or len(points) == 1):
        size = length // (points[0] if points and table.source == Source.TENSORFLOW else call.output_count)
        sizes = [points[0] if points and table.source == Source.TORCH else size] * call.output_count
    else:
        sizes = (points if given is None else read_ints(given))[: call.output_count]
        sizes = [length - sum(sizes) - 1 if size == -1 else size for size in sizes]
    require(all(sizes) or not any(sizes) or not x.size, "with one empty output, the others are never written")
    return split_by_sizes(x, axis, sizes)


@kernel("Unpack")
def unpack(call: OpCall, x: Array) -> list[Array]:
    rows = np.moveaxis(x, call.table(params.Axis).axis, 0)
    return [rows[index, ...] for index in range(call.output_count)]


@kernel("SliceTf")
def slice_by_size(call: OpCall, x: Array, starts: Array, sizes: Array) -> Array:
    require(min(starts.size, sizes.size) >= x.ndim, "it has fewer bounds than axes")
    for axis, (dim, start, size) in enumerate(zip(x.shape, read_ints(starts), read_ints(sizes))):
        start += dim if start < 0 else 0
        stop = dim if size == -1 else start + size
        require(0 <= start <= stop <= dim, f"{start}:{stop} does not fit {dim}")
        x = cut(x, axis, start, stop)
    return x


def _wrap_position(position: int, dim: int, slack: int) -> int:
    position = max(min(position, dim - 1 + slack), -dim - slack)
    return position + dim if position < 0 else position


def _resolve_slice(dim: int, rank: int, start: int | None, stop: int | None, step: int) -> slice:
    """Return the slice that the runtime takes of one axis.

    It wraps a bound twice, and miscounts some ranges that should be empty.
    """
    require(step, "its step is 0")
    if step > 0:
        first = 0 if start is None else min(start, dim)
        last = dim if stop is None else _wrap_position(stop, dim, 1)
    else:
        first = dim - 1 if start is None else _wrap_position(start, dim, 0)
        last = -1 if stop is None else max(-1, min(stop, dim))
    if first < 0:
        require(dim, "a negative start on an empty axis kills the process")
        first %= dim
    distance, stride = (first - last, -step) if last < first and step < 0 else (max(last - first, 0), step)
    count = int((distance - 1) / stride) + 1
    if not count:
        return slice(0)
    # The copy is sized apart from the output, and clamps a backward stop to the rank where the size was meant.
    copied = int((last - first - 1) / step if step > 0 else (min(last, rank) - first + 1) / step) + 1
    require(copied == count, f"it would copy {copied} values into an axis of {count}")
    final = first + (count - 1) * step
    require(count > 0 and first < dim and 0 <= final < dim, f"it would read {count} values from {first} of {dim}")
    return slice(first, final + 1 if step > 0 else final - 1 if final else None, step)


def _read_onnx_bounds(x: Array, starts: Array, stops: Array, *rest: Array) -> tuple[slice, ...]:
    axes = read_ints(rest[0]) if rest else range(starts.size)
    steps = read_ints(rest[1]) if len(rest) > 1 else [1] * starts.size
    require(min(stops.size, len(axes), len(steps)) >= starts.size, "its bounds differ in length")
    index = [slice(None)] * x.ndim
    for start, stop, axis, step in zip(read_ints(starts), read_ints(stops), axes, steps):
        dim = x.shape[wrap_axis(axis, x.ndim)]
        start, stop = (bound + dim if bound < 0 else bound for bound in (start, stop))
        index[axis] = _resolve_slice(dim, x.ndim, start, stop, step)
    return tuple(index)


def _read_masks(table: params.StridedSlice, x: Array, bounds: Sequence[Array]) -> tuple[slice | int | None, ...]:
    if table.ellipsis_mask:
        raise NotSimulated("an ellipsis")
    index: list[slice | int | None] = []
    for position, (start, stop, step) in enumerate(zip(*map(read_ints, bounds), strict=True)):
        bit = 1 << position
        if table.new_axis_mask & bit:
            index.append(None)
            continue
        dim = x.shape[position - index.count(None)]
        if table.shrink_mask & bit:
            index.append(0 if table.begin_mask & bit else start % dim if start < 0 else start)
        else:
            first, last = None if table.begin_mask & bit else start, None if table.end_mask & bit else stop
            index.append(_resolve_slice(dim, x.ndim, first, last, step))
    return tuple(index)


@kernel("StridedSlice")
def strided_slice(call: OpCall, x: Array, *rest: Array) -> Array:
    table = call.table(params.StridedSlice)
    require(x.ndim, "it cannot slice a scalar")
    index = _read_onnx_bounds(x, *rest) if table.from_type == 1 else _read_masks(table, x, rest[:3])
    y = np.asarray(x[index])
    backward = [axis for axis, span in enumerate(index) if isinstance(span, slice) and (span.step or 1) < 0]
    if backward and y.size:
        safe = backward[-1] >= y.ndim - 3 and math.prod(y.shape[:-3]) == 1
        require(safe, "a backward step writes past the output, unless all but its last three axes have size 1")
    if table.from_type == 1 or len(rest) < 4:
        return y
    written = x.copy()
    written[index] = rest[3].view(x.dtype)
    return written


@kernel("Reverse")
def reverse(call: OpCall, x: Array, axis: Array) -> Array:
    require(read_int(axis) >= 0, "it does not wrap a negative axis")
    return np.flip(x, read_int(axis))


@kernel("ReverseSequence")
def reverse_sequence(call: OpCall, x: Array, lengths: Array) -> Array:
    table = call.table(params.ReverseSequence)
    axes = (table.batch_axis, table.time_axis)
    rows = np.moveaxis(x, axes, (0, 1))
    counts, time = lay_along(np.array(read_ints(lengths)), 0, x.ndim), lay_along(np.arange(rows.shape[1]), 1, x.ndim)
    require(((counts > 0) & (counts <= rows.shape[1])).all(), "a length is 0, or longer than the sequence")
    return np.moveaxis(np.take_along_axis(rows, np.where(time < counts, counts - 1 - time, time), 1), (0, 1), axes)
