"""Builds the exact remainder of floats from sums and products, for kernels that round the quotient."""

from __future__ import annotations

import math

from onnx2mnn.transforms.ir import Builder, Value, ops
from onnx2mnn.transforms.ir.dtypes import FLOAT32_MAX

_STEPS, _BITS = 4, 40
"""So many steps take at least so many bits off a quotient."""
_SMALLEST = 2.0**-149


def subtract_multiples(b: Builder, x: Value, period: Value, most: float, least: float) -> Value:
    """Subtract whole periods from `x` exactly, until less than one is left, of either sign.

    Neither operand is negative. `x` is at most `most`, and `period` at least `least`. Each round works on a multiple of
    the period that leaves it a quotient of 40 bits. In half precision `x` is returned as it is.
    """
    bits = math.log2(max(min(most, FLOAT32_MAX), _SMALLEST)) - math.log2(min(max(_SMALLEST, least), FLOAT32_MAX))
    multiples = [period]
    while len(multiples) * _BITS < bits:
        multiples.append(b.apply(ops.Mul(), multiples[-1], b.const(2.0**_BITS, period.dtype)))
    for multiple in reversed(multiples):
        is_large = multiple > 1  # both are scaled towards 1, so that no step overflows or underflows
        scale, back = (b.where(is_large, 2.0**-bits, b.const(2.0**bits, x.dtype)) for bits in (_BITS, -_BITS))
        rest = _subtract_in_steps(b, x * scale, multiple * scale) * back
        holds = b.abs(rest) < multiple * (scale * back)  # not in half precision, where one of the factors is 0
        x = b.where((multiple <= b.abs(x)) & holds, rest, x)
    return x


def _subtract_in_steps(b: Builder, x: Value, period: Value) -> Value:
    """Subtract the period times 12 bits of the quotient at a time. Their products by its two halves are exact."""
    high, reciprocal = _take_high_bits(period), b.unary(ops.Reciprocal, period)
    for _ in range(_STEPS):
        count = b.apply(ops.Round(guarded=("round-half-away",)), _take_high_bits(x * reciprocal))
        x = (x - count * high) - count * (period - high)
    return x


def _take_high_bits(x: Value) -> Value:
    """Round to 12 bits, by Veltkamp's split."""
    scaled = x * 4097.0
    return scaled - (scaled - x)
