"""Sorts along the last axis."""

from __future__ import annotations

import math

from onnx2mnn.transforms.ir import Builder, Size, Value, dims
from onnx2mnn.transforms.ir.dtypes import INT32_MAX, INT64
from onnx2mnn.transforms.ir.ops import Repeats, Sort

_THREE_DIGITS = 2**23
"""The longest row whose indices are three digits that each fit into int32 beside a position in the row."""


def sort(
    b: Builder, x: Value, count: Size | None = None, largest: bool = False, is_stable: bool = False
) -> tuple[Value, Value]:
    """Return the first `count` values in order along the last axis, and their indices. See `Sort` for ties."""
    count = b.dim(x, -1) if count is None else count
    if 0 in (*x.dims[:-1], b.symbol(count)):
        nothing = [*b.dims(x)[:-1], count]
        return b.fill(nothing, 0, x.dtype), b.fill(nothing, 0, INT64)
    values, indices = b.apply_all(Sort(largest=largest, is_stable=is_stable, length=b.symbol(count)), x, b.value(count))
    return values, indices


def mark_changes(b: Builder, x: Value) -> Value:
    """Return whether each entry along the last axis differs from the one before it. The first does not."""
    before = b.relu(b.iota(b.dim(x, -1)) - 1)
    return b.not_equal(x, b.gather(x, before, -1))


def count_running(b: Builder, flags: Value) -> Value:
    """Count how many of `flags` are true up to each entry of the last axis. The first flag must be false."""
    most = min(dims.high(flags.dims[-1]), INT32_MAX)
    return b.assume(b.cumsum(b.cast(flags, INT64), -1), bounds=(0, max(most - 1, 0)))


def take_along(b: Builder, x: Value, indices: Value) -> Value:
    """Return the entries of each row of `x` that the same row of `indices` names. None of them is negative."""
    *outer, length = b.dims(x)
    starts = b.reshape(b.iota(b.count(outer)) * length, [*outer, 1]) if b.symbol(b.count(outer)) != 1 else 0
    return b.gather(b.flatten(x), b.assume(indices + starts, shape=indices.shape, bounds=(0, INT32_MAX)))


def argsort_stable(b: Builder, x: Value, largest: bool = False) -> Value:
    """Return the indices that sort the last axis, with ties in index order.

    Each run of equal values gets a number, and is sorted again by that number joined with a digit of the index.
    """
    length, most = b.dim(x, -1), dims.high(x.dims[-1])
    radix: Size
    if most <= _THREE_DIGITS or isinstance(length, int):
        bits = max(most - 1, 1).bit_length()
        width = max(min(bits, 31 - bits), 1)
        radix, digits = 1 << width, math.ceil(bits / width)
    else:
        radix, digits = b.greatest(b.least(INT32_MAX // b.greatest(length, 1), length), 1), 3
    keys, order = sort(b, x, largest=largest)
    for place in reversed(range(digits)):
        digit = order // b.count([radix] * place) % radix
        keys, moved = sort(b, b.as_index(count_running(b, mark_changes(b, keys)) * radix + digit))
        order = take_along(b, order, moved)
    return order


def place_at(b: Builder, positions: Value, values: Value, length: Size, repeats: Repeats = "never") -> Value:
    """Return a vector of zeros with `values` at `positions`. The last write wins."""
    column = b.scatter_rows(b.fill([length, 1], 0, values.dtype), positions, b.unsqueeze(values, 1), repeats=repeats)
    return b.squeeze(column, 1)
