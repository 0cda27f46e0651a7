"""Primitives that read or write at computed positions."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import BinaryKind
from onnx2mnn.schema.lazy import Array, Lazy, Taken
from onnx2mnn.schema.net import Extra
from onnx2mnn.transforms.ir import dims
from onnx2mnn.transforms.ir.dtypes import INT32_MAX, INT64
from onnx2mnn.transforms.ir.graph import Op, Value
from onnx2mnn.transforms.ir.ops.primitive import MnnOp, Primitive, union_bounds
from onnx2mnn.transforms.ir.refusal import require


def _check(indices: Array, length: int) -> None:
    require(not indices.size or (indices.min() >= 0 and indices.max() < length), "a constant index is out of range")


class Gather(Primitive):
    """Operands: x, indices that are not negative, and the axis."""

    moves: ClassVar[slice | None] = slice(1)
    reads_bytes: ClassVar[bool] = True

    def infer(self, x: Value, indices: Value, axis: Value) -> Value:
        if x.shape is None or indices.shape is None:
            return Value(x.dtype, None, x.bounds)
        return Value(x.dtype, (*x.shape[: axis.scalar], *indices.shape, *x.shape[axis.scalar + 1 :]), x.bounds)

    def fold(self, x: Array, indices: Array, axis: Array) -> Array:
        _check(indices, x.shape[axis.item()])
        return np.asarray(np.take(x, indices, axis.item()), x.dtype)

    def defer(self, result: Value, x: Lazy, indices: Lazy, axis: Lazy) -> Lazy | None:
        at, positions = axis.read().item(), indices.read()
        _check(positions, x.shape[at])
        return Taken(x, at, positions.ravel()).reshape([*x.shape[:at], *positions.shape, *x.shape[at + 1 :]])

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("GatherV2")


class ScatterRows(Primitive):
    """Operands: rows [N, 1] that are not negative, updates [N, S], the shape of data, and data [M, S].

    `combine` is `assign`, where the last write wins, or on floats `add` or `mul`.
    """

    combine: str

    @property
    def shape_operands(self) -> tuple[int, ...]:
        return (2,)

    def infer(self, rows: Value, updates: Value, shape: Value, data: Value) -> Value:
        return Value(data.dtype, data.shape, union_bounds([data, updates]) if self.combine == "assign" else None)

    def fold(self, rows: Array, updates: Array, shape: Array, data: Array) -> Array:
        _check(rows, len(data))
        result = data.copy()
        if self.combine == "assign":
            result[rows.ravel()] = updates
        else:
            (np.add if self.combine == "add" else np.multiply).at(result, rows.ravel(), updates)
        return result

    @property
    def table(self) -> params.Binary | None:
        return None if self.combine == "assign" else params.Binary(kind=BinaryKind[self.combine.upper()])

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("ScatterNd", self.table)


class TruePositions(Primitive):
    """The coordinates of a mask's true entries, as [count, rank]."""

    @property
    def shape_operands(self) -> None:
        return None

    def infer(self, mask: Value) -> Value:
        count = dims.unknown(0, min(dims.high(dims.product(mask.dims)), INT32_MAX))
        return Value(INT64, (count, mask.rank), (0, min(max(map(dims.high, mask.dims)), INT32_MAX) - 1))

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("Where", Extra())  # without a table, the result is padded to the mask's size
