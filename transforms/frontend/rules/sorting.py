"""Operators that order their operand: TopK, Unique and NonMaxSuppression.

The primitives leave ties in any order, where ONNX wants the order of the indices.
"""

from __future__ import annotations

from onnx2mnn.transforms.frontend.lowering import Node
from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.frontend.rules.gathering import inside, true_positions
from onnx2mnn.transforms.ir import Builder, Size, Value, dims, require
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT64
from onnx2mnn.transforms.ir.ops import NonMaxSuppression, common_size
from onnx2mnn.transforms.ir.ordering import changes, running_count, sort, stable_order, take_along


def _top_indices(b: Builder, x: Value, count: Size, largest: bool) -> Value:
    length = b.dim(x, -1)
    if b.symbol(count) == 1:
        return b.unsqueeze(b.argmax(x, -1, smallest=not largest), -1)
    if b.symbol(count) == x.dims[-1]:
        return stable_order(b, x, largest)
    # All that beat the last value are taken, then the first of those that equal it.
    edge = b.reduce("min" if largest else "max", sort(b, x, count, largest)[0], -1, keep=True)
    beats, loses = (x > edge, x < edge) if largest else (x < edge, x > edge)
    position = b.iota(length)
    _, chosen = sort(b, b.where(beats, position - length, b.where(loses, length, position)), count)
    return take_along(b, chosen, stable_order(b, take_along(b, x, chosen), largest))


def _top(b: Builder, x: Value, k: Value, axis: int, largest: bool, indices: bool) -> Value:
    if x.shape is None:
        return b.around(x, axis, lambda rows: _top(b, rows, k, 1, largest, indices))
    rows, count = b.move_axis(x, axis, -1), b.size(k)
    require(isinstance(count, Value) or 0 <= count <= dims.high(rows.dims[-1]), f"k={count} does not fit the axis")
    b.check((b.value(count) < 0) | (b.value(count) > b.dim(rows, -1)), "k does not fit the axis")
    count = b.least(b.greatest(count, 0), b.dim(rows, -1)) if isinstance(count, Value) else count
    return b.move_axis(_top_indices(b, rows, count, largest) if indices else sort(b, rows, count, largest)[0], -1, axis)


@rule("TopK", limits="ties are in index order up to k = 2^23, if k is known only at run time")
def top_k(b: Builder, x: Value, k: Value, *, axis: int, largest: int = 1, sorted: int = 1, node: Node) -> list[Value]:
    return [_top(b, x, k, axis, bool(largest), indices) for indices in (False, True)[: 1 + node.wants(1)]]


def _ranks(b: Builder, x: Value) -> Value:
    """For each entry of a vector, the number of distinct smaller ones."""
    values, order = sort(b, x)
    return _placed(b, order, running_count(b, changes(b, values)), b.dim(x, 0))


def _placed(b: Builder, positions: Value, values: Value, length: Size) -> Value:
    """A vector of zeros with `values` at `positions`. The last write wins."""
    column = b.scatter_rows(b.fill([length, 1], 0, values.dtype), positions, b.unsqueeze(values, 1))
    return b.squeeze(column, 1)


def _row_ranks(b: Builder, rows: Value) -> Value:
    """`_ranks` for the rows of a matrix, which are compared from the left."""
    count = b.dim(rows, 0)
    if rows.dims[1] == 1:
        return _ranks(b, b.squeeze(rows, 1))

    def refine(b: Builder, column: Value, going: Value, ranks: list[Value]) -> tuple[None, list[Value], list[Value]]:
        minor = b.gather(rows, column, 1)
        order = sort(b, minor)[1]
        order = b.gather(order, stable_order(b, b.gather(ranks[0], order)))
        differs = changes(b, b.gather(ranks[0], order)) | changes(b, b.gather(minor, order))
        return None, [_placed(b, order, running_count(b, differs), count)], []

    (ranks,), _ = b.loop(b.dim(rows, 1), None, [b.fill([count], 0, INT64)], refine)
    return inside(b, b.assume(ranks, shape=rows.dims[:1]), count)


@rule("Unique", 11)
def unique(b: Builder, x: Value, *, axis: int | None, sorted: int) -> tuple[Value, Value, Value, Value]:
    x, axis = (b.flatten(x), 0) if axis is None else (x, axis)
    ranks = _row_ranks(b, b.flatten(b.move_axis(x, axis, 0), 1))
    length = b.dim(ranks, 0)
    position = b.iota(length)
    earliest = b.gather(_placed(b, b.flip(ranks, 0), b.flip(position, 0), length), ranks)
    first = b.squeeze(true_positions(b, b.equal(earliest, position)), 1)
    count = b.dim(first, 0)
    if sorted:
        first, inverse = _placed(b, b.gather(ranks, first), first, count), ranks
    else:
        inverse = b.gather(_placed(b, first, b.iota(count), length), earliest)
    ordered = sort(b, inverse)[0]
    ends = _placed(b, ordered, position + 1, count)
    return b.gather(x, first, axis), first, inverse, ends - _placed(b, b.flip(ordered, 0), b.flip(position, 0), count)


def _distinct_scores(b: Builder, scores: Value, threshold: Value | None) -> Value:
    """Scores in the same order but without ties: positive above the threshold, and 0 elsewhere."""
    b.needs_float32("the ranks of boxes, which are carried in floats")
    flat = b.flatten(scores)
    candidates = b.iota(b.dim(flat, 0))
    if threshold is not None:
        candidates = b.squeeze(true_positions(b, flat > b.reshape(threshold, [])), 1)
    order = b.gather(candidates, stable_order(b, b.gather(flat, candidates), largest=True))
    ranks = b.cast(b.dim(order, 0) - b.iota(b.dim(order, 0)), FLOAT32)
    return b.reshape_like(_placed(b, order, ranks, b.dim(flat, 0)), scores)


@rule("NonMaxSuppression", 10)
def non_max_suppression(
    b: Builder,
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    overlap: Value | None = None,
    threshold: Value | None = None,
    *,
    center_point_box: int,
) -> Value:
    boxes, scores = b.ranked(boxes, 3), b.ranked(scores, 3)
    for sizes in zip(boxes.dims, (scores.dims[0], scores.dims[2], 4)):
        common_size(*sizes)
    require(center_point_box in (0, 1), "center_point_box must be 0 or 1")
    most = 0 if limit is None else b.greatest(b.least(b.size(limit), b.dim(scores, 2)), 0)
    if b.symbol(most) == 0 or 0 in scores.dims:
        return b.fill([0, 3], 0, INT64)
    if center_point_box:
        center, extent = b.split(boxes, 2, [2, 2])
        half = b.relu(extent) * 0.5  # a box of negative size overlaps nothing
        boxes = b.concat([center - half, center + half], 2)
    overlap = b.const(0.0) if overlap is None else b.reshape(overlap, [])
    return b.apply(
        NonMaxSuppression(), boxes, _distinct_scores(b, scores, threshold), b.value(most), overlap, b.const(0.0)
    )
