"""Computes the elementary functions of doubles that are held as pairs."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx2mnn.transforms.backend.wide.doubles import Double
from onnx2mnn.transforms.backend.wide.pairs import builder
from onnx2mnn.transforms.ir import Value, ops

_LARGEST_EXPONENT = 80
"""Beyond this, the small part of an exponential would leave float32's range."""
_LEADING_TERMS = 7
"""The later terms of both series are so small that float32 holds enough of them."""


def _evaluate_polynomial(x: Double, coefficients: Sequence[float]) -> Double:
    tail = builder().const(0.0)
    for coefficient in reversed(coefficients[_LEADING_TERMS:]):
        tail = tail * x.high + coefficient
    total = Double.of(tail)
    for coefficient in reversed(coefficients[:_LEADING_TERMS]):
        total = total * x + Double.of(coefficient)
    return total


def _select_in_range(precise: Double, is_in_range: Value, plain: Value) -> Double:
    return Double.of(plain).replace_where(is_in_range, precise)


def exp(x: Double) -> Double:
    b = builder()
    doublings = b.floor(x.high * (1 / math.log(2)) + 0.5)
    rest = x - Double.of(doublings) * Double.of(math.log(2))
    series = _evaluate_polynomial(rest, [1 / math.factorial(n) for n in range(13)])
    return _select_in_range(series.scale(b.const(2.0) ** doublings), b.abs(x.high) < _LARGEST_EXPONENT, b.exp(x.high))


def log(x: Double) -> Double:
    """Correct the logarithm of the large part by a step of Newton's method."""
    b = builder()
    first = Double.of(b.log(x.high))
    miss = x * exp(-first) - Double.of(1)
    better = first + (miss - Double.of(b.square(miss.high) * 0.5))
    return _select_in_range(better, b.abs(first.high) < _LARGEST_EXPONENT, first.high)


def power(x: Double, exponent: Double) -> Double:
    """Raise `x` to a power. The float32 power supplies the sign, and every result that is 0 or not finite."""
    b, plain = builder(), x.high**exponent.high
    logarithm = exponent * log(abs(x))
    is_in_range = (b.abs(logarithm.high) < _LARGEST_EXPONENT) & (b.abs(plain) > 0)
    return _select_in_range(exp(logarithm).scale(b.unary(ops.Sign, plain)), is_in_range, plain)


def sine(x: Double, quarter_turns: int, is_precise: bool) -> Double:
    """Compute the sine of `x` plus some quarter turns. Unless it `is_precise`, only the angle is reduced in pairs."""
    halves = x * Double.of(1 / math.pi) + Double.of(quarter_turns / 2)
    whole = (halves + Double.of(0.5)).floor()
    angle = ((halves - whole) * Double.of(math.pi)).scale(builder().where(whole.is_odd(), -1.0, 1.0))
    if not is_precise:
        return Double.of(builder().unary(ops.Sin, angle.high))
    return angle * _evaluate_polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in range(11)])


def sigmoid(x: Double) -> Double:
    return Double.of(1) / (Double.of(1) + exp(-x))


def tanh(x: Double) -> Double:
    """Compute tanh from the sigmoid, or near 0, where that would lose digits, from two terms of its series."""
    b = builder()
    series = x - Double.of(x.high * b.square(x.high) * (1 / 3))
    return (sigmoid(x.scale(2)).scale(2) - Double.of(1)).replace_where(b.abs(x.high) < 2.0**-9, series)
