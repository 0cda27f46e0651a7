"""Converts elementwise mathematics, comparisons and logic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from onnx2mnn.transforms.frontend.lib.wide_inputs import require_feedable
from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Value, covers, dtypes, ops, require, require_supported
from onnx2mnn.transforms.ir.dtypes import FLOAT64, INT64


def _unary_rule(kind: type[ops.Unary]) -> Callable[[Builder, Value], Value]:
    return lambda b, x: b.unary(kind, x)


def _binary_rule(kind: type[ops.Binary], swapped: bool = False) -> Callable[[Builder, Value, Value], Value]:
    return lambda b, x, y: _combine(b, kind, y, x) if swapped else _combine(b, kind, x, y)


def _variadic_rule(kind: type[ops.Binary]) -> Callable[..., Value]:
    return lambda b, *inputs: functools.reduce(functools.partial(_combine, b, kind), inputs)


def _combine(b: Builder, kind: type[ops.Binary], x: Value, y: Value) -> Value:
    if not x.is_float:
        require_feedable(kind, x, y)
        if kind in (ops.Div, ops.Mod, ops.Fmod) and y.bounds[0] <= 0 <= y.bounds[1]:
            b.check(b.equal(y, 0), "an integer is divided by 0")
    return b.binary(kind, x, y)


_UNARY_SINCE = {
    6: (ops.Abs, ops.Ceil, ops.Floor, ops.Exp, ops.Log, ops.Neg, ops.Reciprocal, ops.Sigmoid, ops.Sqrt, ops.Tanh),
    7: (ops.Acos, ops.Asin, ops.Atan, ops.Cos, ops.Sin, ops.Tan),
    9: (ops.Acosh, ops.Asinh, ops.Atanh, ops.Cosh, ops.Erf, ops.Sign, ops.Sinh),
    11: (ops.Round,),
    29: (ops.Expm1, ops.Log1p),
}
_BINARY = ops.Add, ops.Sub, ops.Mul, ops.Div, ops.And, ops.Or, ops.Xor, ops.Equal, ops.Less
TABLE = [
    *(rule(kind.__name__, since)(_unary_rule(kind)) for since, kinds in _UNARY_SINCE.items() for kind in kinds),
    *(rule(kind.__name__, 7)(_binary_rule(kind)) for kind in _BINARY),
    *(rule(f"Bitwise{kind.__name__}", 18)(_binary_rule(kind)) for kind in (ops.And, ops.Or, ops.Xor)),
    rule("Greater", 7)(_binary_rule(ops.Less, swapped=True)),
    rule("LessOrEqual", 12)(_binary_rule(ops.LessEqual)),
    rule("GreaterOrEqual", 12)(_binary_rule(ops.LessEqual, swapped=True)),
    rule("Sum", 6)(_variadic_rule(ops.Add)),
    rule("Min", 6)(_variadic_rule(ops.Minimum)),
    rule("Max", 6)(_variadic_rule(ops.Maximum)),
]


@rule("Not")
@rule("BitwiseNot", 18)
def invert(b: Builder, x: Value) -> Value:
    return ~x


@rule("Mean", 6)
def mean(b: Builder, first: Value, *others: Value) -> Value:
    return sum(others, first) / (1 + len(others))


@rule("Mod", 10)
def mod(b: Builder, x: Value, y: Value, *, fmod: int) -> Value:
    return _combine(b, ops.Fmod if fmod else ops.Mod, x, y)


@rule("Pow", 7)
def power(b: Builder, x: Value, y: Value) -> Value:
    exponent = y.scalar if y.const and covers(x, y) else None
    if exponent in (2, 3, 4):
        square = b.square(x)
        return square if exponent == 2 else square * x if exponent == 3 else b.square(square)
    if x.is_float:
        simple = {0.5: ops.Sqrt, -0.5: ops.Rsqrt, -1: ops.Reciprocal}.get(exponent or 0)
        return b.unary(simple, x) if simple else x ** b.cast(y, x.dtype)
    if y.is_float:
        return b.cast(b.cast(x, FLOAT64) ** b.cast(y, FLOAT64), x.dtype)
    if x.const and y.const and not dtypes.is_narrow(x.dtype) and (folded := x ** b.cast(y, x.dtype)).const:
        return folded
    return _raise_integer(b, x, b.cast(y, INT64))


def _raise_integer(b: Builder, x: Value, y: Value) -> Value:
    """Raise integers to a power by squaring, which is exact.

    Past the type's width, only a base of 0, 1 or -1 still fits.
    """
    most = 63 if x.dtype.itemsize == 8 else 31
    steps = b.assume(b.where(b.abs(y) > most, most - 1 + (y & 1), b.abs(y)), bounds=(0, most))
    result = b.where(b.equal(steps & 1, 1), x, 1)
    for bit in range(1, int(min(dtypes.magnitude(y.bounds), most)).bit_length()):
        x = b.where(steps >= 1 << bit, x * x, x) if bit > 1 else x * x
        result = result * b.where(b.not_equal(steps & 1 << bit, 0), x, 1)
    return b.where((y < 0) & b.not_equal(b.abs(result), 1), 0, result) if y.bounds[0] < 0 else result


@rule("BitShift", 11)
def bit_shift(b: Builder, x: Value, y: Value, *, direction: str) -> Value:
    require_supported("direction", direction, ("LEFT", "RIGHT"))
    if dtypes.within(y.bounds, (0, 8 * x.dtype.itemsize - 1)):
        return x << y if direction == "LEFT" else x >> y
    return b.apply(ops.BitShift(is_left=direction == "LEFT"), x, y)


@rule("IsNaN", 9)
def is_nan(b: Builder, x: Value) -> Value:
    return b.not_equal(x, x)


@rule("IsInf", 10)
def is_inf(b: Builder, x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    below = x <= -math.inf if detect_negative else x < -math.inf
    return below | (x >= math.inf) if detect_positive else below


@rule("Where", 9)
def where(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    return b.where(condition, x, y)


@rule("Clip", 6)
def clip(b: Builder, x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    require(all(limit is None or limit.size in (1, None) for limit in (min, max)), "a limit must be a scalar")
    low, high = (None if limit is None else b.cast(b.reshape(limit, []), x.dtype) for limit in (min, max))
    return b.clip(x, low, high)
