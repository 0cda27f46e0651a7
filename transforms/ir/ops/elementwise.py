"""Defines the primitives that work element by element, apart from the functions in `unary` and `binary`."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from onnx2mnn.schema.lazy import Array, Lazy, Mapped
from onnx2mnn.transforms.ir import dims, dtypes
from onnx2mnn.transforms.ir.dtypes import Bounds, DType
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.ops import ranges
from onnx2mnn.transforms.ir.ops.inference import SameShape, broadcast_shapes, union_bounds
from onnx2mnn.transforms.ir.primitive import LayoutNeed, Primitive


class Elementwise(Primitive):
    layout: ClassVar[LayoutNeed] = "either"

    def defer(self, result: Value, *sources: Lazy) -> Lazy | None:
        return Mapped(repr(self), self.fold, sources, dtypes.working_type(result.dtype))


class Cast(Elementwise):
    """Converts to the type `to`.

    Integers wrap and floats truncate. Nothing is rounded to under 32 bits: those floats compute as float32.
    """

    to: DType

    def infer(self, x: Value) -> Value:
        return Value(self.to, x.shape, ranges.cast_bounds(x, self.to))

    def fold(self, x: Array) -> Array:
        if dtypes.is_narrow(self.to):
            low, high = dtypes.limits_of(self.to)
            x = (x.astype(np.int64) - low) % (high - low + 1) + low
        return np.asarray(x).astype(dtypes.working_type(self.to))

    def defer(self, result: Value, *sources: Lazy) -> Lazy | None:
        (x,) = sources
        return super().defer(result, x) if dtypes.is_narrow(self.to) else x.astype(dtypes.working_type(self.to))

    def trace(self, x: Array) -> Array | None:
        return x if self.to in (dtypes.INT32, dtypes.INT64) and dims.high(max(x.flat, key=dims.high)) < 2**63 else None


class LowWord(Cast):
    """Casts to int32 a number that may not fit, so that what is known of the number says nothing of the result."""

    def trace(self, x: Array) -> None:
        return None


class Reinterpret(Primitive):
    """Reads the bits of a float32 as an int32, or the reverse."""

    to: DType

    def infer(self, x: Value) -> Value:
        return Value(self.to, x.shape)


class Where(Elementwise):
    moves = slice(1, None)
    layout = "plain"

    def infer(self, condition: Value, a: Value, b: Value) -> Value:
        return Value(a.dtype, broadcast_shapes(condition.shape, a.shape, b.shape), union_bounds([a, b]))

    def fold(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)


class Relu(Elementwise):
    """Computes a ReLU of floats. A slope makes it leaky."""

    slope: float = 0.0

    def infer(self, x: Value) -> Value:
        return Value(x.dtype, x.shape, None if self.slope else (0, max(x.bounds[1], 0)))

    def fold(self, x: Array) -> Array:
        return np.where(x < 0, x * self.slope if self.slope else 0, x)


class AddRelu(SameShape):
    """Computes `relu(x + z)`, for a `z` that has the shape of `x` or is a scalar."""

    layout = "either"


class Elu(SameShape):
    alpha: float


class Clip(Elementwise):
    """Clamps floats between finite limits."""

    low: float
    high: float

    def infer(self, x: Value) -> Value:
        low, high = (min(max(bound, self.low), self.high) for bound in x.bounds)
        return Value(x.dtype, x.shape, (low, high))

    def fold(self, x: Array) -> Array:
        return np.asarray(np.clip(x, self.low, self.high))


class Assume(Elementwise):
    """Gives its operand a shape or bounds that an operator's definition guarantees and inference cannot see."""

    moves = slice(1)
    shape: dims.Shape | None
    bounds: Bounds

    def infer(self, x: Value) -> Value:
        return Value(x.dtype, self.shape, self.bounds)

    def fold(self, x: Array) -> Array:
        return x


class Opaque(SameShape):
    """Copies a constant, so that passes take it for a computed value."""


class Materialize(Primitive):
    """Makes a plain copy that is stored in memory, and so is not fused with the copies around it."""

    def infer(self, x: Value) -> Value:
        return Value(x.dtype, x.shape, x.bounds)


class OnCpu(Materialize):
    """Makes a copy by an op that no GPU backend has. A float must have two or more axes."""


class BitShift(Elementwise):
    """Shifts by any count. `ShiftLeft` and `ShiftRight` take only counts within the width of the type."""

    is_left: bool

    def infer(self, x: Value, count: Value) -> Value:
        return Value(x.dtype, broadcast_shapes(x.shape, count.shape))

    def fold(self, x: Array, count: Array) -> Array:
        return np.asarray(x << count if self.is_left else x >> count)
