"""Converts the operators that read at computed positions. Each comes down to a gather of rows."""

from __future__ import annotations

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Size, Value, dims, require
from onnx2mnn.transforms.ir.dtypes import BOOL, INT32_MAX, INT64
from onnx2mnn.transforms.ir.offsets import assume_inside, axis_positions, find_true, row_major_offsets
from onnx2mnn.transforms.ir.ops import GatherElements, Mod, common_size

TUPLE_LIMIT = "the last size of the indices must be known"


def wrap_indices(b: Builder, indices: Value, length: Size) -> Value:
    """Check the model's indices, and count them from the front. Even a faulty one stays inside, so a write is safe."""
    indices = b.wrap(b.check_indices(indices, length), length)
    if not indices.const and indices.bounds[1] >= b.value(length).bounds[0] and not isinstance(indices.prim, Mod):
        indices = indices % b.greatest(length, 1)
    return assume_inside(b, indices, length)


def wrap_element_indices(b: Builder, x: Value, indices: Value, axis: int) -> Value:
    """Check indices that each replace their own coordinate along `axis`, and count them from the front."""
    axis, indices = x.axis(axis), b.with_rank(indices, x.rank)
    fits = all(dims.low(m) <= dims.high(n) for i, (m, n) in enumerate(zip(indices.dims, x.dims)) if i != axis)
    require(fits, "the indices are larger than the data")
    return b.assume(wrap_indices(b, indices, b.dim(x, axis)), shape=indices.shape)


def locate_tuples(b: Builder, x: Value, indices: Value, batch: int = 0) -> tuple[Value, int]:
    """Return the row that each tuple along the last axis of `indices` names, and how many axes of `x` form the rows."""
    depth, rank = batch + indices.length(-1), indices.rank - 1
    require(0 <= batch <= rank and depth <= x.rank, "the index tuples do not fit the rank of the data")
    sizes = b.dims(x)[:depth]
    coordinates = [axis_positions(b, indices, axis, rank) for axis in range(batch)]
    for axis, size in enumerate(sizes[batch:]):
        coordinates.append(wrap_indices(b, b.gather(indices, axis, -1), size))
    rows = row_major_offsets(b, coordinates, sizes, range(batch, depth))
    return b.assume(rows, shape=indices.dims[:-1]) if depth > batch else b.expand(rows, b.dims(indices)[:-1]), depth


@rule("Gather")
def gather(b: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return b.gather(x, b.check_indices(indices, b.dim(x, axis)), axis)


@rule("GatherElements", 11)
def gather_elements(b: Builder, x: Value, indices: Value, *, axis: int) -> Value:
    x = x if indices.shape is None else b.with_rank(x, indices.rank)
    return b.apply(GatherElements(axis=x.axis(axis)), x, wrap_element_indices(b, x, indices, axis))


@rule("GatherND", 11, limits=TUPLE_LIMIT)
def gather_nd(b: Builder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    rows, depth = locate_tuples(b, x, indices, batch_dims)
    sizes = b.dims(x)
    return b.gather(b.reshape(x, [b.count(sizes[:depth]), *sizes[depth:]]), rows)


@rule("OneHot", 9)
def one_hot(b: Builder, indices: Value, depth: Value, values: Value, *, axis: int) -> Value:
    require(values.size in (2, None), "values must hold an off and an on value")
    axis, indices, count = indices.axis(axis, 1), b.cast(indices, INT64), b.size(b.as_index(depth))
    require(dims.high(b.symbol(count)) >= 0, "the depth must not be negative")
    low, high = indices.bounds
    indices = b.assume(b.where(indices < 0, indices + count, indices), bounds=(min(low, 0), max(high, INT32_MAX)))
    hot = b.equal(b.unsqueeze(indices, axis), b.along(b.iota(count), axis, indices.rank + 1))
    return b.where(hot, b.gather(b.flatten(values), 1), b.gather(b.flatten(values), 0))


@rule("NonZero", 9)
def non_zero(b: Builder, x: Value) -> Value:
    mask = b.cast(x, BOOL)
    return b.transpose(find_true(b, mask if mask.rank else b.unsqueeze(mask, 0)), (1, 0))


@rule("Compress", 9)
def compress(b: Builder, x: Value, condition: Value, *, axis: int | None) -> Value:
    x, axis = (b.flatten(x), 0) if axis is None else (x, axis)
    condition = b.slice(b.with_rank(condition, 1), 0, stop=b.dim(x, axis))
    return b.gather(x, b.squeeze(find_true(b, condition), 1), axis)


@rule("ReverseSequence", 10)
def reverse_sequence(b: Builder, x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    require({batch_axis, time_axis} == {0, 1} and x.rank > 1, "batch_axis and time_axis must be the first two axes")
    lengths = b.as_index(b.with_rank(lengths, 1))
    b.check((lengths < 0) | (lengths > b.dim(x, time_axis)), "a length is out of range")
    lengths = b.as_count(lengths)
    common_size(lengths.dims[0], x.dims[batch_axis])
    sizes, lengths = b.dims(x), b.along(lengths, batch_axis, 2)
    coordinates = [axis_positions(b, x, axis, 2) for axis in (0, 1)]
    time = coordinates[time_axis]
    coordinates[time_axis] = assume_inside(b, b.where(time < lengths, lengths - 1 - time, time), sizes[time_axis])
    rows = b.assume(row_major_offsets(b, coordinates, sizes[:2], [time_axis]), shape=x.dims[:2])
    return b.gather(b.reshape(x, [b.count(sizes[:2]), *sizes[2:]]), rows)
