"""Adds elementwise arithmetic to the builder. Python's numbers take the type of the value beside them."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from onnx2mnn.transforms.ir import dims, dtypes, ops
from onnx2mnn.transforms.ir.builder.scope import BaseBuilder
from onnx2mnn.transforms.ir.dtypes import BOOL, INT32, INT64, Bounds, DType
from onnx2mnn.transforms.ir.graph import Operand, Value
from onnx2mnn.transforms.ir.refusal import invalid, require

_COMMUTATIVE = {ops.Add, ops.Mul, ops.Minimum, ops.Maximum, ops.Equal, ops.NotEqual, ops.And, ops.Or, ops.Xor}
_NEVER_WRAP = ops.Comparison, ops.Minimum, ops.Maximum, ops.And, ops.Or, ops.Xor, ops.ShiftRight, ops.Mod, ops.Fmod
_KEPT_BY_ZERO = ops.Add, ops.Sub, ops.Or, ops.Xor, ops.ShiftLeft, ops.ShiftRight
_NEUTRAL = dict.fromkeys(_KEPT_BY_ZERO, 0) | dict.fromkeys((ops.Mul, ops.Div, ops.Pow), 1)
"""For each op, the second operand that leaves the first as it is."""


class ArithmeticMethods(BaseBuilder):
    def value(self, x: Operand, dtype: DTypeLike = INT64) -> Value:
        """Return `x` itself, or a constant of `dtype` if it is a number."""
        return x if isinstance(x, Value) else self.const(x, dtype)

    def alike(self, *operands: Operand) -> list[Value]:
        """Return the operands as values of one type, and refuse types that cannot be mixed."""
        dtype = next((x.dtype for x in operands if isinstance(x, Value)), None)
        if dtype is None:
            dtype = dtypes.FLOAT32 if any(isinstance(x, float) for x in operands) else INT64
        values = [self.value(x, dtype) for x in operands]
        for x in values:
            if x.dtype != dtype and not _is_interchangeable(x.dtype, dtype):
                raise invalid(f"operands of types {dtypes.onnx_name(dtype)} and {dtypes.onnx_name(x.dtype)} are mixed")
        return values

    def unary(self, name: type[ops.Unary] | Literal["sin", "cos", "erf"], x: Value) -> Value:
        """Apply a function of `ops.unary`. On an integer, a real function's result is truncated."""
        kind = ops.UNARY_BY_NAME[name] if isinstance(name, str) else name
        if x.is_float:
            return self.apply(kind(), x)
        if kind in (ops.Floor, ops.Ceil, ops.Round) or (kind is ops.Abs and x.bounds[0] >= 0):
            return x
        if kind is ops.Square:
            return x * x
        has_integer_form = kind in (ops.Abs, ops.Neg, ops.Sign)
        wide = INT32 if dtypes.is_narrow(x.dtype) else x.dtype if has_integer_form else dtypes.FLOAT32
        if wide == x.dtype:
            return self.apply(kind(), x)
        return self.cast(self.unary(kind, self.cast(x, wide)), x.dtype)

    def binary(self, kind: type[ops.Binary], first: Operand, second: Operand) -> Value:
        """Apply a function of `ops.binary`, with NumPy's broadcasting."""
        a, b = self.alike(first, second)
        if a.const and not b.const and kind in _COMMUTATIVE:
            a, b = b, a
        if (same := self._find_identity(kind, a, b)) is not None:
            return same
        if dtypes.is_narrow(a.dtype) and not issubclass(kind, _NEVER_WRAP):
            return self.cast(self.binary(kind, self.cast(a, INT32), self.cast(b, INT32)), a.dtype)
        return self.apply(kind(), a, b)

    def operator(self, name: str, a: Operand, b: Operand) -> Value:
        """Build the binary primitive of this name, for Python's operators on values."""
        return self.binary(getattr(ops, name), a, b)

    def negative(self, x: Value) -> Value:
        return self.unary(ops.Neg, x)

    def _find_identity(self, kind: type[ops.Binary], a: Value, b: Value) -> Value | None:
        """Return the operand that is itself the result, as in `x * 1`, or in `min(x, y)` when bounds decide it."""
        if kind in (ops.Minimum, ops.Maximum):
            for x, y in ((a, b), (b, a)):
                lower, upper = (x, y) if kind is ops.Minimum else (y, x)
                if lower.bounds[1] <= upper.bounds[0] and (y.const or not y.is_float) and covers(x, y):
                    return x
        elif b.const and b.const.size <= 4096:
            neutral = 1 if (kind is ops.And and a.dtype == BOOL) or (kind is ops.FloorDiv and not a.is_float) else None
            neutral = _NEUTRAL.get(kind, neutral)
            if b.bounds == (neutral, neutral) and covers(a, b):
                return a
        return None

    def equal(self, a: Operand, b: Operand) -> Value:
        return self.binary(ops.Equal, a, b)

    def not_equal(self, a: Operand, b: Operand) -> Value:
        return self.binary(ops.NotEqual, a, b)

    def minimum(self, a: Operand, b: Operand) -> Value:
        return self.binary(ops.Minimum, a, b)

    def maximum(self, a: Operand, b: Operand) -> Value:
        return self.binary(ops.Maximum, a, b)

    def abs(self, x: Value) -> Value:
        return self.unary(ops.Abs, x)

    def exp(self, x: Value) -> Value:
        return self.unary(ops.Exp, x)

    def log(self, x: Value) -> Value:
        return self.unary(ops.Log, x)

    def sqrt(self, x: Value) -> Value:
        return self.unary(ops.Sqrt, x)

    def square(self, x: Value) -> Value:
        return self.unary(ops.Square, x)

    def tanh(self, x: Value) -> Value:
        return self.unary(ops.Tanh, x)

    def sigmoid(self, x: Value) -> Value:
        return self.unary(ops.Sigmoid, x)

    def floor(self, x: Value) -> Value:
        return self.unary(ops.Floor, x)

    def ceil(self, x: Value) -> Value:
        return self.unary(ops.Ceil, x)

    def round(self, x: Value) -> Value:
        """Round to the nearest whole number, with halves to even."""
        return self.unary(ops.Round, x)

    def relu(self, x: Value, slope: float = 0.0) -> Value:
        if x.bounds[0] >= 0:
            return x
        return self.apply(ops.Relu(slope=slope), x) if x.is_float else self.maximum(x, 0)

    def clip(self, x: Value, low: Operand | None, high: Operand | None) -> Value:
        """Return `min(max(x, low), high)`. A limit of None does not apply."""
        least, most = _read_limit(low, -math.inf), _read_limit(high, math.inf)
        if x.is_float and least is not None and most is not None and least <= most:
            if dtypes.within(x.bounds, (least, most)):
                return x
            if max(-least, most) <= dtypes.FLOAT32_MAX:
                return self.apply(ops.Clip(low=least, high=most), x)
        x = x if low is None else self.maximum(x, low)
        return x if high is None else self.minimum(x, high)

    def where(self, condition: Value | bool, if_true: Operand, if_false: Operand) -> Value:
        a, b = self.alike(if_true, if_false)
        condition = self.value(condition, BOOL)
        require(condition.dtype == BOOL, "a condition must be bool")
        if condition.bounds[0] == condition.bounds[1]:
            chosen, other = (a, b) if condition.bounds[0] else (b, a)
            if covers(chosen, other) and covers(chosen, condition):
                return chosen
        return self.apply(ops.Where(), condition, a, b)

    def cast(self, operand: Operand, to: DTypeLike) -> Value:
        """Convert to the type `to`. Integers wrap, floats truncate, and anything but zero is true."""
        dtype = np.dtype(to)
        x = self.value(operand, dtype)
        if x.dtype == dtype:
            return x
        if dtype == BOOL and (x.is_float or not dtypes.within(x.bounds, (0, 1))):
            return self.not_equal(x, 0)
        if isinstance(x.prim, ops.Cast) and _is_lossless(x.args[0], x.dtype):
            return self.cast(x.args[0], dtype)
        return self.apply(ops.Cast(to=dtype), x)

    def assume(self, x: Value, *, shape: dims.Shape | None = None, bounds: Bounds | None = None) -> Value:
        """Return `x`, with a shape or bounds that hold in every valid run. A false claim makes a wrong model."""
        low, high = bounds or x.bounds
        bounds = max(low, x.bounds[0]), min(high, x.bounds[1])
        if x.const or (bounds == x.bounds and shape in (None, x.shape)):
            return x
        return self.apply(ops.Assume(shape=x.shape if shape is None else shape, bounds=bounds), x)

    def as_count(self, x: Value) -> Value:
        """Return `x`, assumed to be a size or an index: from 0 to the greatest int32."""
        return self.assume(x, bounds=(0, dtypes.INT32_MAX))

    def with_rank(self, x: Value, rank: int) -> Value:
        """Return `x` with the rank that the operator's definition fixes, and refuse it if it has another."""
        if x.shape is None:
            return self.assume(x, shape=dims.unknown_shape(rank))
        require(x.rank == rank, f"an operand has rank {x.rank}, where rank {rank} is needed")
        return x


def covers(x: Value, other: Value) -> bool:
    """Return whether broadcasting with `other` certainly leaves the shape of `x` as it is."""
    return other.shape == () or (x.shape is not None and ops.broadcast_shapes(x.shape, other.shape) == x.shape)


def _read_limit(limit: Operand | None, absent: float) -> float | None:
    """Return a limit of `clip` as a number, or None if it is not a constant scalar."""
    if isinstance(limit, Value):
        return limit.scalar if limit.shape == () else None
    return absent if limit is None else limit


def _is_interchangeable(a: DType, b: DType) -> bool:
    """Return whether values of the two types are held and computed alike."""
    return not (dtypes.is_float(a) ^ dtypes.is_float(b) or dtypes.is_narrow(a) or dtypes.is_narrow(b))


def _is_lossless(x: Value, to: DType) -> bool:
    """Return whether a cast of `x` to the type `to` keeps every element as it is."""
    if dtypes.is_float(to):
        if x.is_float:
            return x.dtype != dtypes.FLOAT64 or to == dtypes.FLOAT64
        return bool(dtypes.magnitude(x.bounds) <= (2**53 if to == dtypes.FLOAT64 else dtypes.EXACT_IN_FLOAT))
    return not x.is_float and dtypes.within(x.bounds, dtypes.limits_of(to))
