"""Elementwise mathematics, comparisons and logic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import dtypes
from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.builder.arithmetic import covers
from onnx2mnn.transforms.ir.dtypes import FLOAT64, INT32
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.refusal import Refusal, require, unsupported


def _unary(name: str) -> Callable[[Builder, Value], Value]:
    return lambda b, x: b.unary(name, x)


def _binary(name: str, swapped: bool = False) -> Callable[[Builder, Value, Value], Value]:
    return lambda b, x, y: b.binary(name, y, x) if swapped else b.binary(name, x, y)


def _variadic(name: str) -> Callable[..., Value]:
    return lambda b, *inputs: functools.reduce(functools.partial(b.binary, name), inputs)


_UNARY_SINCE = {
    6: "Abs Ceil Floor Log Neg Reciprocal Sigmoid Sqrt Tanh",
    7: "Acos Asin Atan Cos Sin Tan",
    9: "Acosh Asinh Atanh Cosh Erf Sign Sinh",
    11: "Round",
}
TABLE = [
    *(rule(op, since)(_unary(op.lower())) for since, ops in _UNARY_SINCE.items() for op in ops.split()),
    *(rule(op, 7)(_binary(op.lower())) for op in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor", "Equal", "Less")),
    *(rule(f"Bitwise{op}", 18)(_binary(op.lower())) for op in ("And", "Or", "Xor")),
    rule("Greater", 7)(_binary("less", swapped=True)),
    rule("LessOrEqual", 12)(_binary("less_equal")),
    rule("GreaterOrEqual", 12)(_binary("less_equal", swapped=True)),
    rule("Sum", 6)(_variadic("add")),
    rule("Min", 6)(_variadic("minimum")),
    rule("Max", 6)(_variadic("maximum")),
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
    if fmod or not x.is_float:
        return b.binary("fmod" if fmod else "mod", x, y)
    rest = b.binary("fmod", x, y)  # the runtime's flooring remainder loses the low bits of a large quotient
    return b.where(b.not_equal(rest, 0) & ((rest < 0) ^ (y < 0)), rest + y, rest)


@rule("Pow", 7)
def power(b: Builder, x: Value, y: Value) -> Value:
    exponent = y.scalar if y.const and covers(x, y) else None
    if exponent in (2, 3, 4):
        square = b.square(x)
        return square if exponent == 2 else square * x if exponent == 3 else b.square(square)
    if x.is_float:
        simple = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}.get(exponent or 0)
        return b.unary(simple, x) if simple else x ** b.cast(y, x.dtype)
    if y.is_float:
        return b.cast(b.cast(x, FLOAT64) ** b.cast(y, FLOAT64), x.dtype)
    if x.const and y.const and not dtypes.is_narrow(x.dtype) and (folded := x ** b.cast(y, x.dtype)).const:
        return folded
    return _integer_power(b, x, b.cast(y, INT32))


def _integer_power(b: Builder, x: Value, y: Value) -> Value:
    """By squaring, which is exact. Past five bits only a base of 0, 1 or -1 still fits."""
    steps = b.where(y > 31, 30 + (y & 1), b.abs(y))
    result = b.where(b.equal(steps & 1, 1), x, 1)
    for bit in range(1, int(min(dtypes.magnitude(y.bounds), 31)).bit_length()):
        x = b.where(steps >= 1 << bit, x * x, x) if bit > 1 else x * x
        result = result * b.where(b.not_equal(steps & 1 << bit, 0), x, 1)
    return b.where((y < 0) & b.not_equal(b.abs(result), 1), 0, result) if y.bounds[0] < 0 else result


@rule("BitShift", 11)
def bit_shift(b: Builder, x: Value, y: Value, *, direction: str) -> Value:
    if direction not in ("LEFT", "RIGHT"):
        raise unsupported("direction", direction)
    # The runtime shifts by the count modulo 32. A count outside the type's width shifts every bit out.
    width = min(8 * x.dtype.itemsize, 64 if x.const and y.const else 32)
    if direction == "LEFT" and y.const and width <= y.bounds[1] < 8 * x.dtype.itemsize:
        raise Refusal("limit", f"a shift by {y.bounds[1]} does not fit int32", "keep the model's integers within int32")
    inside, count = (y >= 0) & (y < width), y & max(width, 32) - 1
    shifted, emptied = (x << count, 0) if direction == "LEFT" else (x >> count, x >> (width - 1))
    return b.where(inside, shifted, emptied if x.dtype.kind == "i" else 0)


@rule("IsNaN", 9)
def is_nan(b: Builder, x: Value) -> Value:
    if x.kind == "softmax":  # the runtime's softmax gives numbers for the rows that ONNX makes NaN
        top = b.reduce("max", x.args[0], x.prim.axis, keep=True)
        spoilt = b.reduce("max", b.not_equal(x.args[0], x.args[0]), x.prim.axis, keep=True)
        return b.expand_like(spoilt | b.equal(b.abs(top), math.inf), x)
    return b.not_equal(x, x)


@rule("IsInf", 10)
def is_inf(b: Builder, x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    below = x <= -math.inf if detect_negative else x < -math.inf
    return below | (x >= math.inf) if detect_positive else below


@rule("Where", 9)
def where(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    match condition, y:
        case Value("expand" | "or"), Value("softmax") if x.scalar == 0 and condition is is_nan(b, y):
            if y.prim.axis in (-1, len(y.shape or ()) - 1) and not b.options.old_runtime:
                return y  # along the last axis, zeros are what the runtime gives for a row that is masked out
    return b.where(condition, x, y)


@rule("Clip", 6)
def clip(b: Builder, x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    require(all(limit is None or limit.size in (1, None) for limit in (min, max)), "a limit must be a scalar")
    low, high = (None if limit is None else b.cast(b.reshape(limit, []), x.dtype) for limit in (min, max))
    return b.clip(x, low, high)


@rule("Exp", 6)
def exp(b: Builder, x: Value) -> Value:
    """The runtime clamps its exponential to e^-87..e^87. A square overflows and underflows as it should."""
    return b.exp(x) if x.const or dtypes.magnitude(x.bounds) < 87 else b.square(b.exp(x * 0.5))


@rule("Expm1", 29)
def expm1(b: Builder, x: Value) -> Value:
    """The runtime's own kernel subtracts 1 from the exponential, which loses small results."""
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120))))
    return b.where(b.abs(x) >= 0.1, exp(b, x) - 1, series)


@rule("Log1p", 29)
def log1p(b: Builder, x: Value) -> Value:
    series = x - x * x * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5))))
    return b.where(b.abs(x) >= 0.05, b.log(x + 1), series)
