"""Operators that write at computed positions. Each comes down to combining rows of a matrix.

`ScatterRows` can assign rows, the last write winning, and add or multiply floats. The rest is done by sorting.
"""

from __future__ import annotations

import math

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.frontend.rules.gathering import (
    TUPLE_LIMIT,
    element_offsets,
    inside,
    positions_in,
    tuple_offsets,
)
from onnx2mnn.transforms.ir import Builder, Value, dims, dtypes, require, unsupported
from onnx2mnn.transforms.ir.dtypes import BOOL, INT32, INT32_MAX, INT64
from onnx2mnn.transforms.ir.ops import common_size
from onnx2mnn.transforms.ir.ordering import sort

_ON_BOOL = {"add": "max", "mul": "min"}


def scatter(b: Builder, data: Value, rows: Value, updates: Value, reduction: str) -> Value:
    """Combine `updates` [N, S] into the `rows` [N] of `data` [M, S], as ONNX's `reduction` attribute says."""
    if reduction not in ("none", "add", "mul", "max", "min", "mean"):
        raise unsupported("reduction", reduction)
    data, updates = b.alike(data, updates)
    if 0 in updates.dims or 0 in data.dims:
        return data
    reduction = _ON_BOOL.get(reduction, reduction) if data.dtype == BOOL else reduction
    if reduction == "none" or (data.is_float and reduction in ("add", "mul")):
        return b.scatter_rows(
            data, rows, updates, "assign" if reduction == "none" else "add" if reduction == "add" else "mul"
        )
    if reduction in ("max", "min"):
        return _extreme(b, data, rows, updates, reduction == "max")
    require(data.dtype != BOOL, "bool has no mean")
    if dtypes.is_narrow(data.dtype):
        return b.cast(scatter(b, b.cast(data, INT32), rows, b.cast(updates, INT32), reduction), data.dtype)
    return {"add": _integer_sum, "mul": _integer_product, "mean": _mean}[reduction](b, data, rows, updates)


def _extreme(b: Builder, data: Value, rows: Value, updates: Value, greatest: bool) -> Value:
    """Write the elements in the order that leaves the winner last."""
    width, values = b.dim(data, 1), b.flatten(updates)
    positions = inside(b, b.flatten(b.unsqueeze(rows, 1) * width + b.iota(width)), b.count(b.dims(data)))
    last = math.inf if greatest else -math.inf
    _, order = sort(
        b, b.where(b.not_equal(values, values), last, values) if data.is_float else values, None, not greatest
    )
    column = b.unsqueeze(b.flatten(data), 1)
    written = b.scatter_rows(column, b.gather(positions, order), b.unsqueeze(b.gather(values, order), 1))
    beaten = column > written if greatest else column < written
    stays = beaten | b.not_equal(column, column) if data.is_float else beaten
    return b.reshape_like(b.where(stays, column, written), data)


def _integer_sum(b: Builder, data: Value, rows: Value, updates: Value) -> Value:
    """With equal rows side by side, each sum is the difference of two running totals."""
    rows, order = sort(b, rows)
    updates = b.gather(updates, order)
    totals, zeros = b.cumsum(updates, 0), b.fill(b.dims(data), 0, data.dtype)
    before = b.scatter_rows(zeros, b.flip(rows, 0), b.flip(totals - updates, 0))
    return data + (b.scatter_rows(zeros, rows, totals) - before)


def _integer_product(b: Builder, data: Value, rows: Value, updates: Value) -> Value:
    """With equal rows side by side, each step doubles the number of factors that an update has taken in."""
    rows, order = sort(b, rows)
    products, position = b.gather(updates, order), b.iota(b.dim(rows, 0))
    for step in range((min(dims.high(rows.dims[0]), INT32_MAX) - 1).bit_length()):
        earlier = b.relu(position - 2**step)
        same = b.equal(b.gather(rows, earlier), rows) & (position >= 2**step)
        products = products * b.where(b.unsqueeze(same, 1), b.gather(products, earlier), 1)
    return data * b.scatter_rows(b.fill(b.dims(data), 1, data.dtype), rows, products)


def _mean(b: Builder, data: Value, rows: Value, updates: Value) -> Value:
    """Each term is divided before the sum, which therefore cannot overflow. Integers round down."""
    ones = [b.fill([b.dim(x, 0), 1], 1, data.dtype) for x in (data, updates)]
    counts = scatter(b, ones[0], rows, ones[1], "add")
    shares = b.gather(counts, rows)
    if data.is_float:
        return scatter(b, data / counts, rows, updates / shares, "add")
    remainders = scatter(b, data % counts, rows, updates % shares, "add")
    return scatter(b, data // counts, rows, updates // shares, "add") + remainders // counts


@rule("Scatter", 9)
@rule("ScatterElements", 11)
def scatter_elements(
    b: Builder, x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none"
) -> Value:
    rows = b.flatten(element_offsets(b, x, indices, axis))
    column = b.reshape(updates, [b.dim(rows, 0), 1])
    return b.reshape_like(scatter(b, b.flatten(x, x.rank), rows, column, reduction), x)


@rule("ScatterND", 11, limits=TUPLE_LIMIT)
def scatter_nd(b: Builder, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    rows, depth = tuple_offsets(b, x, indices)
    rows, data = b.flatten(rows), b.flatten(x, depth)
    return b.reshape_like(scatter(b, data, rows, b.reshape(updates, [b.dim(rows, 0), b.dim(data, 1)]), reduction), x)


@rule("TensorScatter", 24)
def tensor_scatter(
    b: Builder, cache: Value, update: Value, starts: Value | None = None, *, axis: int, mode: str
) -> Value:
    if mode not in ("linear", "circular"):
        raise unsupported("mode", mode)
    axis, update = cache.axis(axis), b.ranked(update, cache.rank)
    require(axis > 0, "the sequence axis must not be the batch axis")
    sizes, steps = b.dims(cache), b.iota(b.dim(update, axis))
    if starts is not None:
        common_size(b.ranked(starts, 1).dims[0], cache.dims[0])
        steps = b.along(b.cast(b.ranked(starts, 1), INT64), 0, 3) + steps
    steps = b.as_index(steps)
    steps = steps % b.greatest(sizes[axis], 1) if mode == "circular" else positions_in(b, steps, sizes[axis])
    sequences = b.reshape(b.iota(b.count(sizes[:axis])), [sizes[0], b.count(sizes[1:axis]), 1])
    rows = inside(b, b.flatten(sequences * sizes[axis] + steps), b.count(sizes[: axis + 1]))
    return b.reshape_like(scatter(b, b.flatten(cache, axis + 1), rows, b.flatten(update, axis + 1), "none"), cache)
