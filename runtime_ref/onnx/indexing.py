"""These kernels take or put elements by index, or find indices."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, check_size, lay_along, slice_axis, wrap_axis
from onnx2mnn.runtime_ref.onnx.halves import has_unrounded, narrow, wide
from onnx2mnn.runtime_ref.onnx.registry import kernel


@kernel("Gather")
def gather(x: Array, indices: Array, *, axis: int) -> Array:
    axis = wrap_axis(x, axis)
    check_size((*x.shape[:axis], indices.size, *x.shape[axis + 1 :]), x.dtype)
    if has_unrounded(x):  # a table of weights has not, and is too large to widen
        return narrow(wide(x).take(indices, axis), x)
    return np.asarray(x.take(indices, axis), x.dtype)


def _element_index(indices: Array, axis: int) -> tuple[Array, ...]:
    index = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return tuple(index)


@kernel("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int) -> Array:
    return x[_element_index(indices, axis)]


@kernel("GatherND")
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    outer = indices.shape[:-1]
    shape = (*outer, *x.shape[batch_dims + indices.shape[-1] :])
    check_size(shape, x.dtype)
    batches = np.indices(outer, sparse=True)[:batch_dims]
    return np.broadcast_to(np.asarray(x[(*batches, *np.moveaxis(indices, -1, 0))], x.dtype), shape)


def _scatter(x: Array, index: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    y = x.copy()
    if reduction == "none":
        y[index] = updates
    elif reduction == "mean":
        exact = object if x.dtype.kind in "iu" else np.float64  # a sum of integers may overflow though their mean fits
        total, count = x.astype(exact), np.ones(x.shape, exact)
        np.add.at(total, index, updates.astype(exact))
        np.add.at(count, index, 1)
        y = (total // count if x.dtype.kind in "iu" else total / count).astype(x.dtype)
    else:
        functions: dict[str, Any] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
        functions[reduction].at(y, index, updates)
    return y


@kernel("Scatter", "ScatterElements")
def scatter_elements(x: Array, indices: Array, updates: Array, *, axis: int, reduction: str = "none") -> Array:
    return _scatter(x, _element_index(indices, axis), updates, reduction)


@kernel("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    index = (np.zeros(indices.shape[:-1], np.intp), *np.moveaxis(indices, -1, 0))  # the new axis lets a tuple be empty
    return _scatter(x[None], index, updates, reduction)[0]


@kernel("OneHot")
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int) -> Array:
    count = int(depth.item())
    check_size((indices.size, count), values.dtype)
    check_size([count], np.int64)
    hot = np.expand_dims(indices.astype(np.int64), axis)
    chosen = np.where(hot < 0, hot + count, hot) == lay_along(np.arange(count), axis, hot.ndim)
    return np.where(chosen, values[1:], values[:1])


@kernel("NonZero")
def non_zero(x: Array) -> Array:
    return np.argwhere(x).T.astype(np.int64)


@kernel("TopK", widen=True)
def top_k(x: Array, k: Array, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    count, length = np.asarray(k).item(), x.shape[axis]
    if not 0 <= count <= length:
        raise ValueError(f"k is {count}, but the axis has {length} elements")
    if largest:  # reversed twice, so that the lower index wins a tie
        order = length - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    indices = slice_axis(order, axis, slice(count)).astype(np.int64)
    return np.take_along_axis(x, indices, axis), indices


@kernel("Unique", widen=True)
def unique(x: Array, *, axis: int | None = None, sorted: int) -> tuple[Array, ...]:
    if axis is None:
        x, axis = x.reshape(-1), 0
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)  # rows of integers compare, whatever the type
    rows = np.moveaxis(ranks, axis, 0)
    rows = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    _, first, inverse, counts = np.unique(rows[:, 0] if rows.shape[1] == 1 else rows, True, True, True, axis=0)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return x.take(first, axis), *(y.reshape(-1).astype(np.int64) for y in (first, inverse, counts))
