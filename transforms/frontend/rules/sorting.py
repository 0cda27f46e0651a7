"""Converts the operators that order their operand: TopK, Unique and NonMaxSuppression."""

from __future__ import annotations

import math

from onnx2mnn.transforms.frontend.lowering import NodeInfo
from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Value, dims, require
from onnx2mnn.transforms.ir.dtypes import INT64
from onnx2mnn.transforms.ir.offsets import assume_inside, find_true
from onnx2mnn.transforms.ir.ops import NonMaxSuppression, common_size
from onnx2mnn.transforms.ir.ordering import argsort_stable, count_running, mark_changes, place_at, sort


def _take_top(b: Builder, x: Value, k: Value, axis: int, largest: bool, indices: bool) -> Value:
    if x.shape is None:
        return b.around(x, axis, lambda rows: _take_top(b, rows, k, 1, largest, indices))
    rows, count = b.move_axis(x, axis, -1), b.size(k)
    require(isinstance(count, Value) or 0 <= count <= dims.high(rows.dims[-1]), f"k={count} does not fit the axis")
    b.check((b.value(count) < 0) | (b.value(count) > b.dim(rows, -1)), "k does not fit the axis")
    count = b.least(b.greatest(count, 0), b.dim(rows, -1)) if isinstance(count, Value) else count
    return b.move_axis(sort(b, rows, count, largest, is_stable=indices)[indices], -1, axis)


@rule("TopK", limits="ties are in index order up to k = 2^23, if k is known only at run time")
def top_k(
    b: Builder, x: Value, k: Value, *, axis: int, largest: int = 1, sorted: int = 1, node: NodeInfo
) -> list[Value]:
    return [_take_top(b, x, k, axis, bool(largest), indices) for indices in (False, True)[: 1 + node.wants(1)]]


def _rank_entries(b: Builder, x: Value) -> Value:
    """Return, for each entry of a vector, the number of distinct smaller ones."""
    values, order = sort(b, x)
    return place_at(b, order, count_running(b, mark_changes(b, values)), b.dim(x, 0))


def _rank_rows(b: Builder, rows: Value) -> Value:
    """Return, for each row of a matrix, the number of distinct smaller ones. Rows are compared from the left."""
    count = b.dim(rows, 0)
    if rows.dims[1] == 1:
        return _rank_entries(b, b.squeeze(rows, 1))

    def refine(b: Builder, column: Value, ranks: list[Value]) -> tuple[None, list[Value], list[Value]]:
        minor = b.gather(rows, column, 1)
        order = sort(b, minor)[1]
        order = b.gather(order, argsort_stable(b, b.gather(ranks[0], order)))
        differs = mark_changes(b, b.gather(ranks[0], order)) | mark_changes(b, b.gather(minor, order))
        return None, [place_at(b, order, count_running(b, differs), count)], []

    (ranks,), _ = b.loop(b.dim(rows, 1), None, [b.fill([count], 0, INT64)], refine)
    return assume_inside(b, b.assume(ranks, shape=rows.dims[:1]), count)


@rule("Unique", 11)
def unique(b: Builder, x: Value, *, axis: int | None, sorted: int) -> tuple[Value, Value, Value, Value]:
    x, axis = (b.flatten(x), 0) if axis is None else (x, axis)
    ranks = _rank_rows(b, b.flatten(b.move_axis(x, axis, 0), 1))
    length = b.dim(ranks, 0)
    position = b.iota(length)
    earliest = b.gather(place_at(b, b.flip(ranks, 0), b.flip(position, 0), length, "anywhere"), ranks)
    first = b.squeeze(find_true(b, b.equal(earliest, position)), 1)
    count = b.dim(first, 0)
    if sorted:
        first, inverse = place_at(b, b.gather(ranks, first), first, count), ranks
    else:
        inverse = b.gather(place_at(b, first, b.iota(count), length), earliest)
    ordered = sort(b, inverse)[0]
    ends = place_at(b, ordered, position + 1, count, "adjacent")
    starts = place_at(b, b.flip(ordered, 0), b.flip(position, 0), count, "adjacent")
    return b.gather(x, first, axis), first, inverse, ends - starts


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
    boxes, scores = b.with_rank(boxes, 3), b.with_rank(scores, 3)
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
    least = b.const(-math.inf) if threshold is None else b.reshape(threshold, [])
    return b.apply(NonMaxSuppression(), boxes, scores, b.value(most), overlap, least)
