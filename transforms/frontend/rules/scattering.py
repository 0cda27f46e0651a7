"""Converts the operators that write at computed positions. Each comes down to combining rows of a matrix."""

from __future__ import annotations

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.frontend.rules.gathering import TUPLE_LIMIT, locate_tuples, wrap_element_indices, wrap_indices
from onnx2mnn.transforms.ir import Builder, Value, dtypes, require, require_supported
from onnx2mnn.transforms.ir.dtypes import BOOL, INT32, INT64
from onnx2mnn.transforms.ir.offsets import assume_inside, element_offsets
from onnx2mnn.transforms.ir.ops import common_size

_ON_BOOL = {"add": "max", "mul": "min"}


def scatter(b: Builder, data: Value, rows: Value, updates: Value, reduction: str) -> Value:
    """Combine `updates` [N, S] into the `rows` [N] of `data` [M, S], as ONNX's `reduction` attribute says."""
    require_supported("reduction", reduction, ("none", "add", "mul", "max", "min", "mean"))
    data, updates = b.alike(data, updates)
    if 0 in updates.dims or 0 in data.dims:
        return data
    reduction = _ON_BOOL.get(reduction, reduction) if data.dtype == BOOL else reduction
    if reduction != "mean" and not (dtypes.is_narrow(data.dtype) and reduction in ("add", "mul")):
        return b.scatter_rows(data, rows, updates, "assign" if reduction == "none" else reduction)
    require(data.dtype != BOOL, "bool has no mean")
    if dtypes.is_narrow(data.dtype):
        return b.cast(scatter(b, b.cast(data, INT32), rows, b.cast(updates, INT32), reduction), data.dtype)
    return _scatter_mean(b, data, rows, updates)


def _scatter_mean(b: Builder, data: Value, rows: Value, updates: Value) -> Value:
    """Average each row with its updates.

    Each term is divided before the sum, which therefore cannot overflow. Integers round down.
    """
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
    rows = b.flatten(element_offsets(b, x, wrap_element_indices(b, x, indices, axis), x.axis(axis)))
    column = b.reshape(updates, [b.dim(rows, 0), 1])
    return b.reshape_like(scatter(b, b.flatten(x, x.rank), rows, column, reduction), x)


@rule("ScatterND", 11, limits=TUPLE_LIMIT)
def scatter_nd(b: Builder, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    rows, depth = locate_tuples(b, x, indices)
    rows, data = b.flatten(rows), b.flatten(x, depth)
    return b.reshape_like(scatter(b, data, rows, b.reshape(updates, [b.dim(rows, 0), b.dim(data, 1)]), reduction), x)


@rule("TensorScatter", 24)
def tensor_scatter(
    b: Builder, cache: Value, update: Value, starts: Value | None = None, *, axis: int, mode: str
) -> Value:
    require_supported("mode", mode, ("linear", "circular"))
    axis, update = cache.axis(axis), b.with_rank(update, cache.rank)
    require(axis > 0, "the sequence axis must not be the batch axis")
    sizes, steps = b.dims(cache), b.iota(b.dim(update, axis))
    if starts is not None:
        common_size(b.with_rank(starts, 1).dims[0], cache.dims[0])
        steps = b.along(b.cast(b.with_rank(starts, 1), INT64), 0, 3) + steps
    steps = b.as_index(steps)
    steps = steps % b.greatest(sizes[axis], 1) if mode == "circular" else wrap_indices(b, steps, sizes[axis])
    sequences = b.reshape(b.iota(b.count(sizes[:axis])), [sizes[0], b.count(sizes[1:axis]), 1])
    rows = assume_inside(b, b.flatten(sequences * sizes[axis] + steps), b.count(sizes[: axis + 1]))
    return b.reshape_like(scatter(b, b.flatten(cache, axis + 1), rows, b.flatten(update, axis + 1), "none"), cache)
