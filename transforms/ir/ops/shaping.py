"""Defines the primitives that measure, rearrange and make tensors."""

from __future__ import annotations

from typing import ClassVar, Literal

import numpy as np

from onnx2mnn.schema.enums import Layout
from onnx2mnn.schema.lazy import Array, Joined, Lazy, Sliced, Taken
from onnx2mnn.transforms.ir import dims, dtypes
from onnx2mnn.transforms.ir.dims import Dim
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.ops.inference import broadcast_shapes, common_size, union_bounds
from onnx2mnn.transforms.ir.primitive import Primitive
from onnx2mnn.transforms.ir.refusal import require

PadMode = Literal["constant", "edge", "reflect", "wrap"]


class Shape(Primitive):
    layout = "either"

    def infer(self, x: Value) -> Value:
        result = Value(dtypes.INT64, (dims.unknown(0, 9) if x.shape is None else x.rank,), (0, dtypes.INT32_MAX))
        if x.shape is not None:
            result.entries = np.array(x.shape, object)
        return result


class Rearrangement(Primitive):
    """Rearranges its first operand. The others decide the result's shape, which the builder has worked out."""

    moves = slice(1)
    shape: dims.Shape | None
    shape_operands: ClassVar[tuple[int, ...]] = 1, 2, 3, 4

    def infer(self, x: Value, *sizes: Value) -> Value:
        return Value(x.dtype, self.shape, x.bounds)


class View(Rearrangement):
    """Gives the same elements in the same order, in another shape."""

    def fold(self, x: Array, *sizes: Array) -> Array | None:
        shape = dims.static(self.shape)
        return None if shape is None else x.reshape(shape)

    def defer(self, result: Value, x: Lazy, *sizes: Lazy) -> Lazy | None:
        return x.reshape(dims.static(self.shape) or ())


class Reshape(View):
    """Reshapes to its second operand, in which -1 is the rest. A 0 copies the first's size only if `zero_copies`."""

    zero_copies: bool = False


class Squeeze(View):
    axes: tuple[int, ...]


class Unsqueeze(View):
    axes: tuple[int, ...]


class Slice(Rearrangement):
    """Takes a range along one axis.

    Operands: x, start, stop, axis, step. No bound is negative. Only the back end gives it a step other than 1.
    """

    is_covered: bool = False
    """Whether what it leaves out is taken by other slices, which are then joined with it."""

    def fold(self, x: Array, start: Array, stop: Array, axis: Array, step: Array) -> Array:
        return np.take(x, np.arange(start.item(), min(stop.item(), x.shape[axis.item()]), step.item()), axis.item())

    def defer(self, result: Value, x: Lazy, *operands: Lazy) -> Lazy | None:
        start, _, axis, step = (operand.read().item() for operand in operands)
        return Sliced(x, axis, start, start + result.length(axis)) if step == 1 else None


class Stride(Primitive):
    """Takes `count` entries along `axis`, `step` apart. Operands: x, and the scalars start and count."""

    moves = slice(1)
    axis: int
    step: int
    shape: dims.Shape | None

    def infer(self, x: Value, start: Value, count: Value) -> Value:
        return Value(x.dtype, self.shape, x.bounds)

    def fold(self, x: Array, start: Array, count: Array) -> Array:
        return np.asarray(x.take(np.arange(count.item()) * self.step + start.item(), self.axis))

    def defer(self, result: Value, x: Lazy, start: Lazy, count: Lazy) -> Lazy:
        return Taken(x, self.axis, np.arange(count.read().item()) * self.step + start.read().item())


class Expand(Rearrangement):
    def fold(self, x: Array, shape: Array) -> Array:
        return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape)))


class Tile(Rearrangement):
    def fold(self, x: Array, repeats: Array) -> Array:
        return np.tile(x, repeats)


class Pad(Rearrangement):
    """Pads each axis. Operands: x, a (before, after) pair per axis, and for `constant` a filling other than 0."""

    moves = slice(0, None, 2)
    mode: PadMode
    shape_operands = (1,)

    def infer(self, x: Value, pads: Value, *filling: Value) -> Value:  # type: ignore[override]
        low, high = union_bounds([x, *filling])
        zeros = self.mode == "constant" and not filling
        return Value(x.dtype, self.shape, (min(low, 0), max(high, 0)) if zeros else (low, high))

    def fold(self, x: Array, pads: Array, *filling: Array) -> Array | None:
        if self.mode == "constant":
            return np.pad(x, pads.reshape(-1, 2), constant_values=filling[0].item() if filling else 0)
        return np.pad(x, pads.reshape(-1, 2), self.mode) if x.size else None

    def trace(self, *entries: Array) -> None:
        return None


class Transpose(Primitive):
    moves = slice(1)
    perm: tuple[int, ...]

    def infer(self, x: Value) -> Value:
        return Value(x.dtype, tuple(x.dims[axis] for axis in self.perm), x.bounds)

    def fold(self, x: Array) -> Array:
        return x.transpose(self.perm)

    def defer(self, result: Value, x: Lazy) -> Lazy:
        return x.transpose(self.perm)


class Concat(Primitive):
    moves = slice(None)
    axis: int
    layout = "either"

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


class Stack(Primitive):
    """Joins tensors of equal shapes along a new first axis."""

    moves = slice(None)

    def infer(self, *parts: Value) -> Value:
        shape = broadcast_shapes(*(part.shape for part in parts))
        return Value(parts[0].dtype, None if shape is None else (len(parts), *shape), union_bounds(parts))

    def fold(self, *parts: Array) -> Array:
        return np.stack(parts)


class Split(Primitive):
    """Splits a tensor into two or more parts of known, positive sizes."""

    axis: int
    sizes: tuple[int, ...]
    layout = "either"

    def infer(self, x: Value) -> list[Value]:
        return [Value(x.dtype, (*x.dims[: self.axis], n, *x.dims[self.axis + 1 :]), x.bounds) for n in self.sizes]


class Iota(Primitive):
    """Gives 0, 1, ... up to a count. Operands: the scalars 0, the count and 1."""

    length: Dim
    shape_operands = 0, 1, 2

    def infer(self, zero: Value, count: Value, one: Value) -> Value:
        return Value(dtypes.INT64, (self.length,), (0, max(min(count.bounds[1], dtypes.INT32_MAX) - 1, 0)))

    def fold(self, zero: Array, count: Array, one: Array) -> Array:
        return np.arange(count.item())


class Relayout(Primitive):
    """Changes the layout tag, and with it the order in memory."""

    to: Layout

    def infer(self, x: Value) -> Value:
        result = Value(x.dtype, x.shape, x.bounds)
        result.packed = self.to == Layout.NC4HW4
        return result
