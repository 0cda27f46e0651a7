"""Defines the primitives that read or write at computed positions."""

from __future__ import annotations

from typing import Literal

import numpy as np

from onnx2mnn.schema.lazy import Array, Lazy, Taken
from onnx2mnn.transforms.ir import dims
from onnx2mnn.transforms.ir.dims import Dim
from onnx2mnn.transforms.ir.dtypes import INT32_MAX, INT64
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.ops import ranges
from onnx2mnn.transforms.ir.ops.inference import union_bounds
from onnx2mnn.transforms.ir.primitive import Primitive
from onnx2mnn.transforms.ir.refusal import require

_COMBINING: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _check_range(indices: Array, length: int) -> None:
    require(not indices.size or (indices.min() >= 0 and indices.max() < length), "a constant index is out of range")


class Gather(Primitive):
    """Takes entries along an axis, as `np.take` does.

    Operands: x, indices and the axis. If it `wraps`, negative indices count from the end; if not, there are none.
    """

    moves = slice(1)
    wraps: bool = False

    def infer(self, x: Value, indices: Value, axis: Value) -> Value:
        if x.shape is None or indices.shape is None:
            return Value(x.dtype, None, x.bounds)
        return Value(x.dtype, (*x.shape[: axis.scalar], *indices.shape, *x.shape[axis.scalar + 1 :]), x.bounds)

    def fold(self, x: Array, indices: Array, axis: Array) -> Array:
        _check_range(indices, x.shape[axis.item()])
        return np.asarray(np.take(x, indices, axis.item()), x.dtype)

    def defer(self, result: Value, x: Lazy, indices: Lazy, axis: Lazy) -> Lazy | None:
        at, positions = axis.read().item(), indices.read()
        _check_range(positions, x.shape[at])
        return Taken(x, at, positions.ravel()).reshape([*x.shape[:at], *positions.shape, *x.shape[at + 1 :]])


Repeats = Literal["never", "adjacent", "anywhere"]


class ScatterRows(Primitive):
    """Writes or combines updates into rows of a matrix.

    Operands: rows [N, 1] that are not negative, updates [N, S], the shape of data, and data [M, S].

    `combine` is `assign`, where the last write wins, or `add`, `mul`, `max` or `min`.
    """

    combine: str
    repeats: Repeats = "never"
    """Where the same row may be assigned again. ONNX gives a model's own repeated rows no meaning."""
    shape_operands = (2,)

    def infer(self, rows: Value, updates: Value, shape: Value, data: Value) -> Value:
        if self.combine == "add" and not data.is_float:
            least, most = dims.product_bounds(updates.bounds, (0, dims.high(rows.dims[0])))
            bounds = ranges.fit_to_type((data.bounds[0] + least, data.bounds[1] + most), data.dtype)
            return Value(data.dtype, data.shape, bounds)
        return Value(data.dtype, data.shape, None if self.combine in ("add", "mul") else union_bounds([data, updates]))

    def fold(self, rows: Array, updates: Array, shape: Array, data: Array) -> Array:
        _check_range(rows, len(data))
        result = data.copy()
        if self.combine == "assign":
            result[rows.ravel()] = updates
        else:
            _COMBINING[self.combine].at(result, rows.ravel(), updates)
        return result


class Sort(Primitive):
    """Gives the first values in order along the last axis, and their indices. Operands: x and their count."""

    shape_operands = (1,)
    largest: bool
    is_stable: bool = False
    """Whether ties are in the order of their indices, and not in any order."""
    length: Dim

    def infer(self, x: Value, count: Value) -> list[Value]:
        shape, last = (*x.dims[:-1], self.length), max(min(dims.high(x.dims[-1]), INT32_MAX) - 1, 0)
        return [Value(x.dtype, shape, x.bounds), Value(INT64, shape, (0, last))]


class PackedSort(Sort):
    """Sorts a matrix of one row that is tagged as packed, which changes no element's place."""

    layout = "packed"


class NonMaxSuppression(Primitive):
    """Computes ONNX's NonMaxSuppression, with all its operands, on boxes given by their corners."""

    shape_operands = None

    def infer(self, *operands: Value) -> Value:
        return Value(INT64, (dims.unknown(), 3), (0, INT32_MAX))


class NonZero(Primitive):
    """Gives the coordinates of a mask's true entries, as [count, rank]."""

    shape_operands = None

    def infer(self, mask: Value) -> Value:
        count = dims.unknown(0, min(dims.high(dims.product(mask.dims)), INT32_MAX))
        return Value(INT64, (count, mask.rank), (0, min(max(map(dims.high, mask.dims)), INT32_MAX) - 1))


class GatherElements(Primitive):
    """Computes `np.take_along_axis`, where the indices may be smaller than x.

    Operands: x, and indices that are in range.
    """

    moves = slice(1)
    axis: int

    def infer(self, x: Value, indices: Value) -> Value:
        return Value(x.dtype, indices.shape, x.bounds)

    def fold(self, x: Array, indices: Array) -> Array:
        _check_range(indices, x.shape[self.axis])
        corner = tuple(slice(None if axis == self.axis else size) for axis, size in enumerate(indices.shape))
        return np.take_along_axis(x[corner], indices, self.axis)
