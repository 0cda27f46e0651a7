"""Puts equal values in the order of their indices, as ONNX wants."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx2mnn.transforms.backend.guarding import apply_guarded, guard, shown_by
from onnx2mnn.transforms.backend.quirk import Quirk
from onnx2mnn.transforms.ir import Builder, Size, Value, ops
from onnx2mnn.transforms.ir.dtypes import FLOAT32
from onnx2mnn.transforms.ir.offsets import find_true
from onnx2mnn.transforms.ir.ordering import argsort_stable, place_at, sort, take_along


@guard(
    (ops.Sort, ops.NonMaxSuppression),
    Quirk("topk-ties", "`TopKV2` and `NonMaxSuppressionV2` leave ties in the order of a heap."),
    "first",
)
@shown_by("(float[8] x) => (y) <int64[1] k = {5}> { v, y = TopK(x, k) }", {"x": [1] * 8})
def sort_ties_again(b: Builder, y: Value) -> Sequence[Value] | None:
    """Sort the ties again, or give the boxes scores without ties."""
    if isinstance(y.prim, ops.Sort):
        x, count, largest = y.args[0], b.size(y.args[1]), y.prim.largest
        return (sort(b, x, count, largest)[0], _find_top_indices(b, x, count, largest)) if y.prim.is_stable else None
    boxes, scores, most, overlap, least = y.args
    ranks = _rank_scores(b, scores, None if least.scalar == -math.inf else least)
    return apply_guarded(b, y.prim, boxes, ranks, most, overlap, b.const(0.0))


def _find_top_indices(b: Builder, x: Value, count: Size, largest: bool) -> Value:
    """Find the indices of the `count` best entries along the last axis, with ties in the order of their indices."""
    length = b.dim(x, -1)
    if b.symbol(count) == 1:
        return b.unsqueeze(b.argmax(x, -1, smallest=not largest), -1)
    if b.symbol(count) == x.dims[-1]:
        return argsort_stable(b, x, largest)
    # All that beat the last value are taken, then the first of those that equal it.
    edge = b.reduce("min" if largest else "max", sort(b, x, count, largest)[0], -1, keep=True)
    beats, loses = (x > edge, x < edge) if largest else (x < edge, x > edge)
    position = b.iota(length)
    _, chosen = sort(b, b.where(beats, position - length, b.where(loses, length, position)), count)
    return take_along(b, chosen, argsort_stable(b, take_along(b, x, chosen), largest))


def _rank_scores(b: Builder, scores: Value, threshold: Value | None) -> Value:
    """Return scores in the same order but without ties: positive above the threshold, and 0 elsewhere."""
    b.needs_float32("the ranks of boxes, which are carried in floats")
    flat = b.flatten(scores)
    candidates = b.iota(b.dim(flat, 0))
    if threshold is not None:
        candidates = b.squeeze(find_true(b, flat > threshold), 1)
    order = b.gather(candidates, argsort_stable(b, b.gather(flat, candidates), largest=True))
    ranks = b.cast(b.dim(order, 0) - b.iota(b.dim(order, 0)), FLOAT32)
    return b.reshape_like(place_at(b, order, ranks, b.dim(flat, 0)), scores)
