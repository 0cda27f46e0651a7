"""Primitives that measure, rearrange and make tensors."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import Layout, PadMode, Source
from onnx2mnn.schema.lazy import Array, Joined, Lazy, Sliced
from onnx2mnn.transforms.ir import dims, dtypes
from onnx2mnn.transforms.ir.dims import Dim
from onnx2mnn.transforms.ir.graph import Op, Value
from onnx2mnn.transforms.ir.ops.primitive import LayoutNeed, MnnOp, Primitive, broadcast_shapes, union_bounds
from onnx2mnn.transforms.ir.refusal import require


class Shape(Primitive):
    @property
    def layout(self) -> LayoutNeed:
        return "either"

    def infer(self, x: Value) -> Value:
        result = Value(dtypes.INT64, (dims.unknown(0, 9) if x.shape is None else x.rank,), (0, dtypes.INT32_MAX))
        if x.shape is not None:
            result.entries = np.array(x.shape, object)
        return result

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("Shape")


class Sized(Primitive):
    """A rearrangement whose operands after the first decide its shape, which the builder has worked out."""

    moves: ClassVar[slice | None] = slice(1)
    shape: dims.Shape | None

    @property
    def shape_operands(self) -> tuple[int, ...]:
        return 1, 2, 3, 4

    def infer(self, x: Value, *sizes: Value) -> Value:
        return Value(x.dtype, self.shape, x.bounds)


class View(Sized):
    """The same elements in the same order."""

    def fold(self, x: Array, *sizes: Array) -> Array | None:
        shape = dims.static(self.shape)
        return None if shape is None else x.reshape(shape)

    def defer(self, result: Value, x: Lazy, *sizes: Lazy) -> Lazy | None:
        return x.reshape(dims.static(self.shape) or ())


class Reshape(View):
    """In the target, -1 is the rest. A 0 copies the operand's size only if `zero_copies`."""

    zero_copies: bool = False

    def emit(self, op: Op) -> MnnOp:
        x, target = op.inputs
        if self.zero_copies and target.const:
            return MnnOp("Reshape", params.Reshape(dims=target.ints(), layout=Layout.NCHW), [x])
        return MnnOp("Reshape", params.Reshape(layout=Layout.NCHW))


class Squeeze(View):
    axes: tuple[int, ...]

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("Squeeze", params.Squeeze(axes=self.axes or None))


class Unsqueeze(View):
    axes: tuple[int, ...]

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("Unsqueeze", params.Squeeze(axes=self.axes))


class Slice(Sized):
    """Operands: x, start, stop, axis, step. No bound is negative, and a step above 1 selects something."""

    def fold(self, x: Array, start: Array, stop: Array, axis: Array, step: Array) -> Array:
        return np.take(x, np.arange(start.item(), min(stop.item(), x.shape[axis.item()]), step.item()), axis.item())

    def defer(self, result: Value, x: Lazy, *operands: Lazy) -> Lazy | None:
        start, _, axis, step = (operand.read().item() for operand in operands)
        return Sliced(x, axis, start, start + result.length(axis)) if step == 1 else None

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("StridedSlice", params.StridedSlice(from_type=1))


class Expand(Sized):
    def fold(self, x: Array, shape: Array) -> Array:
        return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape)))

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("BroadcastTo")


class Tile(Sized):
    def fold(self, x: Array, repeats: Array) -> Array:
        return np.tile(x, repeats)

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("Tile")


class Pad(Sized):
    """Operands: x, a (before, after) pair per axis, none negative, and for `constant` a filling other than 0."""

    moves: ClassVar[slice | None] = slice(0, None, 2)
    mode: str

    @property
    def shape_operands(self) -> tuple[int, ...]:
        return (1,)

    def infer(self, x: Value, pads: Value, *filling: Value) -> Value:  # type: ignore[override]
        low, high = union_bounds([x, *filling])
        zeros = self.mode == "constant" and not filling
        return Value(x.dtype, self.shape, (min(low, 0), max(high, 0)) if zeros else (low, high))

    def fold(self, x: Array, pads: Array, *filling: Array) -> Array | None:
        if self.mode == "constant":
            return np.pad(x, pads.reshape(-1, 2), constant_values=filling[0].item() if filling else 0)
        return np.pad(x, pads.reshape(-1, 2), "edge" if self.mode == "edge" else "reflect") if x.size else None

    def trace(self, *entries: Array) -> None:
        return None

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("Padding", params.Pad(mode=PadMode[self.mode.upper()]))


class Transpose(Primitive):
    moves: ClassVar[slice | None] = slice(1)
    perm: tuple[int, ...]

    def infer(self, x: Value) -> Value:
        return Value(x.dtype, tuple(x.dims[axis] for axis in self.perm), x.bounds)

    def fold(self, x: Array) -> Array:
        return x.transpose(self.perm)

    def defer(self, result: Value, x: Lazy) -> Lazy:
        return x.transpose(self.perm)

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("Permute", params.Permute(dims=self.perm))


class Concat(Primitive):
    moves: ClassVar[slice | None] = slice(None)
    axis: int

    @property
    def layout(self) -> LayoutNeed:
        return "either"

    def infer(self, *parts: Value) -> Value:
        if any(part.shape is None for part in parts):
            return Value(parts[0].dtype, None, union_bounds(parts))
        require(all(part.rank == parts[0].rank for part in parts), "the parts differ in rank")
        columns = enumerate(zip(*(part.dims for part in parts)))
        shape = tuple(sum(sizes) if axis == self.axis else common_size(*sizes) for axis, sizes in columns)
        return Value(parts[0].dtype, shape, union_bounds(parts))

    def fold(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def defer(self, result: Value, *parts: Lazy) -> Lazy:
        return Joined(parts, self.axis)

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("Concat", params.Axis(axis=self.axis))


def common_size(*sizes: Dim) -> Dim:
    """The one size that a valid model gives all of `sizes`. The last wins: a cache comes before what is new."""
    known = {size for size in sizes if isinstance(size, int)}
    require(len(known) <= 1, f"the sizes {sorted(known)} must be equal")
    return known.pop() if known else sizes[-1]


class Stack(Primitive):
    """Equal shapes along a new first axis."""

    moves: ClassVar[slice | None] = slice(None)

    def infer(self, *parts: Value) -> Value:
        shape = broadcast_shapes(*(part.shape for part in parts))
        return Value(parts[0].dtype, None if shape is None else (len(parts), *shape), union_bounds(parts))

    def fold(self, *parts: Array) -> Array:
        return np.stack(parts)

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("Pack", params.Pack())


class Split(Primitive):
    """Two or more parts of known, positive sizes."""

    axis: int
    sizes: tuple[int, ...]

    @property
    def layout(self) -> LayoutNeed:
        return "either"

    def infer(self, x: Value) -> list[Value]:
        return [Value(x.dtype, (*x.dims[: self.axis], n, *x.dims[self.axis + 1 :]), x.bounds) for n in self.sizes]

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("Slice", params.Split(axis=self.axis, points=self.sizes, source=Source.ONNX))


class Iota(Primitive):
    """0, 1, ... up to the operand."""

    length: Dim

    @property
    def shape_operands(self) -> tuple[int, ...]:
        return 0, 1, 2

    def infer(self, zero: Value, count: Value, one: Value) -> Value:
        return Value(dtypes.INT64, (self.length,), (0, max(min(count.bounds[1], dtypes.INT32_MAX) - 1, 0)))

    def fold(self, zero: Array, count: Array, one: Array) -> Array:
        return np.arange(count.item())

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("Range")


class Relayout(Primitive):
    """Changes the layout tag, and with it the order in memory."""

    to: Layout

    def infer(self, x: Value) -> Value:
        result = Value(x.dtype, x.shape, x.bounds)
        result.packed = self.to == Layout.NC4HW4
        return result

    def emit(self, op: Op) -> MnnOp:
        source = Layout.NC4HW4 if op.inputs[0].packed else Layout.NCHW
        return MnnOp("ConvertTensor", params.ConvertLayout(source=source, target=self.to))
