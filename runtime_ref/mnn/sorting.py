"""These kernels compute TopK, Unique and non-maximum suppression."""

from __future__ import annotations

import heapq

import numpy as np

from onnx2mnn.runtime_ref.mnn.call import OpCall, Tensor, kernel, read_int
from onnx2mnn.runtime_ref.mnn.faults import require
from onnx2mnn.schema import params
from onnx2mnn.schema.lazy import Array


class _HeapEntry(float):
    """Holds a position in a `heapq` heap, which compares the keys alone and has the largest on top.

    `heapq` sifts as the runtime's C++ heap does, so ties and NaN come out in the same order.
    """

    position: int

    def __new__(cls, key: float, position: int) -> _HeapEntry:
        entry = super().__new__(cls, -key)
        entry.position = position
        return entry


def _drain(heap: list[_HeapEntry]) -> list[int]:
    return [heapq.heappop(heap).position for _ in range(len(heap))]


def _find_smallest(keys: Array, count: int) -> Array:
    """Return the positions of each row's smallest keys.

    Only a row in which ties or NaN matter goes through the heap.
    """
    order = np.argsort(keys, 1)[:, : count + 1]
    best = np.take_along_axis(keys, order, 1)
    for row in np.flatnonzero((best[:, 1:] == best[:, :-1]).any(1) | np.isnan(keys).any(1)) if count else ():
        heap = list(map(_HeapEntry, keys[row].tolist(), range(count)))
        heapq.heapify(heap)
        for position, key in enumerate(keys[row, count:].tolist(), count):
            if key < -heap[0]:
                heapq.heapreplace(heap, _HeapEntry(key, position))
        order[row, :count] = _drain(heap)[::-1]
    return order[:, :count]


@kernel("TopKV2", accepts="plain")
def top_k(call: OpCall, x: Array, k: Array, given: Array | None = None) -> list[Tensor]:
    axis, count = -1 if given is None else read_int(given), read_int(k)
    rows, largest = np.moveaxis(x, axis, -1), call.optional_table(params.TopK).largest
    require(x.itemsize == 4 and call.output_count == 2, "it takes float32 or int32, and has two outputs")
    require(0 <= count <= rows.shape[-1], f"it cannot take {count} of {rows.shape[-1]} values")
    keys = rows.reshape(-1, max(rows.shape[-1], 1)).astype(np.float64) * (-1 if largest else 1)
    order = keys.argmin(1) if count == 1 and largest else _find_smallest(keys, count)
    indices = np.moveaxis(order.reshape(*rows.shape[:-1], count), -1, axis)
    values = np.take_along_axis(x, indices, axis)
    return [Tensor(values, call.inputs[0].layout), Tensor(indices.astype(np.int32), call.inputs[1].layout)]


@kernel("Unique", accepts="plain")
def unique(call: OpCall, x: Array) -> list[Array]:
    require(x.itemsize == 4, f"it would read a {x.dtype} input as int32")
    bits, *rest = np.unique(x.reshape(-1).view(np.int32), return_index=True, return_inverse=True, return_counts=True)
    first, inverse, counts = (array.astype(np.int32) for array in rest)
    return [bits.view(x.dtype), *([inverse] if call.output_count <= 2 else [first, inverse, counts])]


def _sort_by_score(scores: Array, floor: np.float32) -> Array:
    candidates = np.flatnonzero(scores > floor)
    order = candidates[np.argsort(-scores[candidates])]
    if (scores[order[1:]] != scores[order[:-1]]).all():
        return order
    heap: list[_HeapEntry] = []
    for entry in map(_HeapEntry, scores[candidates].tolist(), candidates.tolist()):
        heapq.heappush(heap, entry)
    return np.array(_drain(heap))


def _select_boxes(boxes: Array, order: Array, limit: int, overlap: np.float32) -> list[int]:
    low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
    areas = (high - low).prod(1)
    kept: list[int] = []
    while order.size and len(kept) != limit:  # a negative limit is no limit
        best, order = order[0], order[1:]
        kept.append(int(best))
        shared = np.maximum(np.minimum(high[best], high[order]) - np.maximum(low[best], low[order]), 0).prod(1)
        order = order[~(shared / (areas[best] + areas[order] - shared) > max(overlap, np.float32(0)))]
    return kept


@kernel("NonMaxSuppressionV2", accepts="plain", floats=True)
def suppress(call: OpCall, boxes: Array, scores: Array, limit: Array, *thresholds: Array) -> Array:
    overlap = np.float32(thresholds[0].flat[0] if thresholds else 0)
    floor = np.float32(thresholds[1].flat[0] if len(thresholds) > 1 else np.finfo(np.float32).min)
    classes = scores if scores.ndim > 1 else scores[None, None]
    images = boxes.reshape(classes.shape[0], classes.shape[2], 4)
    rows = [
        (image, label, box)
        for image, label in (np.ndindex(classes.shape[:2]) if classes.size else ())
        for box in _select_boxes(images[image], _sort_by_score(classes[image, label], floor), read_int(limit), overlap)
    ]
    selected = np.array(rows, np.int32).reshape(-1, 3)
    return selected if scores.ndim > 1 else selected[:, 2]
