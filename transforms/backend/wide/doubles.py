"""Computes with doubles, each held as the sum of a float32 and a much smaller one. That gives about 46 bits.

The exact sum is Knuth's and the exact product Dekker's. Where a result is not finite, its small part is 0.
"""

from __future__ import annotations

import math
from typing import Self

import numpy as np

from onnx2mnn.limits import MAX_RANK
from onnx2mnn.transforms.backend.guards.sums import cut_into_runs
from onnx2mnn.transforms.backend.wide.pairs import Pair, builder
from onnx2mnn.transforms.ir import Value, dims, ops
from onnx2mnn.transforms.ir.dtypes import FLOAT32
from onnx2mnn.transforms.ir.scanning import shift_along

_NOISE = 2.0**-44
"""A difference below this share of a number may be the rounding of the pairs, where a double has none."""
_SUM_ROUNDS = 3
_LONGEST_PRODUCT = 1024


def _zero_non_finite(x: Value) -> Value:
    return x if x.scalar == 0 else builder().where(builder().not_equal(x - x, 0), 0, x)


def _add_exactly(x: Value, y: Value) -> tuple[Value, Value]:
    """Return the rounded sum, and its rounding error."""
    total = x + y
    share = total - x
    return total, (x - (total - share)) + (y - share)


def _split(x: Value) -> tuple[Value, Value]:
    """Split `x` into two floats of 12 bits each, whose sum it is."""
    spread = x * 4097
    head = spread - (spread - x)
    return head, x - head


def _multiply(x: Value, y: Value) -> Value:
    return builder().const(0.0) if 0 in (x.scalar, y.scalar) else x * y


class Double(Pair):
    """A double, as the sum of the float32 tensor `high` and the much smaller `low`."""

    @classmethod
    def of(cls, x: Value | float) -> Self:
        """Make a pair from a float32 tensor, or from a Python number with all its digits."""
        b = builder()
        if isinstance(x, Value):
            return cls(x, b.const(0.0))
        return cls(b.const(float(x)), b.const(x - float(np.float32(x))))

    @classmethod
    def of_sum(cls, large: Value, small: Value) -> Self:
        small = _zero_non_finite(small)
        high = large + small
        return cls(high, _zero_non_finite(small - (high - large)))

    def __add__(self, other: Self) -> Self:
        total, error = _add_exactly(self.high, other.high)
        return self.of_sum(total, error + (self.low + other.low))

    def __neg__(self) -> Self:
        return self.with_parts(-self.high, -self.low)

    def __mul__(self, other: Self) -> Self:
        (a, c), (d, e), product = _split(self.high), _split(other.high), self.high * other.high
        error = ((a * d - product) + a * e + c * d) + c * e
        return self.of_sum(product, error + (_multiply(self.high, other.low) + _multiply(self.low, other.high)))

    def __truediv__(self, other: Self) -> Self:
        first = self.high / other.high
        return self.of_sum(first, (self - other * self.of(first)).high / other.high)

    def scale(self, power_of_two: Value | float) -> Self:
        return self.with_parts(self.high * power_of_two, self.low * power_of_two)

    def sqrt(self) -> Self:
        root = self.of(builder().sqrt(self.high))
        return self.of_sum(root.high, (self - root * root).high / (root.high * 2))

    def _tolerance(self) -> Value:
        """Return the largest difference that counts as none. Whole numbers always differ."""
        return builder().minimum(builder().abs(self.high) * _NOISE, 0.25)

    def __lt__(self, other: Self) -> Value:
        highs_differ = builder().not_equal(self.high, other.high)
        return builder().where(highs_differ, self.high < other.high, self._tolerance() < other.low - self.low)

    def differs(self, other: Self) -> Value:
        return builder().not_equal(self.high, other.high) | (self._tolerance() < builder().abs(other.low - self.low))

    def floor(self) -> Self:
        b = builder()
        whole = b.floor(self.high)
        return self.of_sum(whole, b.where(b.not_equal(whole, self.high), 0, b.floor(self.low + self._tolerance())))

    def truncate(self) -> Self:
        whole = self.replace_where(self.is_negative(), -self).floor()
        return whole.replace_where(self.is_negative(), -whole)

    def rounded(self) -> Self:
        """Round to the nearest whole number, with halves to even."""
        raised = self + self.of(0.5)
        nearest = raised.floor()
        is_odd_tie = ~nearest.differs(raised) & nearest.is_odd()
        return nearest - self.of(builder().cast(is_odd_tie, FLOAT32))

    def is_odd(self) -> Value:
        """Return whether this whole number is odd."""
        b = builder()
        return b.not_equal(b.binary(ops.Fmod, self.high, 2), 0) ^ b.not_equal(b.binary(ops.Fmod, self.low, 2), 0)

    def remainder(self, divisor: Self, floors: bool) -> Self:
        """Return the remainder of a quotient that is floored, or else truncated."""
        b, quotient = builder(), self / divisor
        whole = quotient.floor() if floors else quotient.truncate()
        rest = (self - divisor * whole).replace_where(~whole.differs(quotient), self.of(0))
        plain = self.of(b.binary(ops.Mod if floors else ops.Fmod, self.high, divisor.high))
        return plain.replace_where((b.abs(quotient.high) < 2.0**44) & (b.abs(divisor.high) < math.inf), rest)

    def cumsum(self, axis: int, reverse: bool) -> Self:
        """Compute the running sums. Each round sums what the steps of the one before have missed of their terms."""
        b, terms = builder(), self.broadcast()
        total = self.of(0)
        for _ in range(_SUM_ROUNDS):
            sums = b.cumsum(terms.high, axis, reverse=reverse)
            total += self.of(sums)
            missed = terms + self.of(shift_along(b, sums, axis, 1, reverse, 0)) - self.of(sums)
            terms = missed.map(_zero_non_finite)
        return total

    def sum(self, axis: int) -> Self:
        """Sum along an axis, which is kept."""
        b = builder()
        pads = [(0, int(at == axis)) for at in range(self.broadcast().high.rank)]
        return self.map(lambda part: b.pad(part, pads)).cumsum(axis, True).map(lambda part: b.take(part, axis, 0, 1))

    def matmul(self, other: Self, prim: ops.MatMul) -> Self:
        """Multiply two matrices. A long inner axis is cut into runs, whose products are then summed."""
        b = builder()
        turned = ((self, prim.transpose_a), (other, prim.transpose_b))
        left, right = (x.map(lambda part: b.move_axis(part, -1, -2)) if turn else x for x, turn in turned)
        rank = max(left.high.rank, right.high.rank)
        if min(dims.high(left.high.dims[-1]), dims.high(right.high.dims[-2])) <= _LONGEST_PRODUCT or rank == MAX_RANK:
            return left._multiply_short(right)
        left = left.map(lambda part: b.move_axis(cut_into_runs(b, part, part.rank - 1, _LONGEST_PRODUCT)[0], -2, -3))
        right = right.map(lambda part: cut_into_runs(b, part, part.rank - 2, _LONGEST_PRODUCT)[0])
        return left._multiply_short(right).sum(rank - 2).map(lambda part: b.squeeze(part, rank - 2))

    def _multiply_short(self, other: Self) -> Self:
        """Multiply two matrices, after cutting both into slices of so few bits that the leading products are exact."""
        b, prim = builder(), ops.MatMul()
        headroom = b.sqrt(b.cast(b.dim(self.high, -1), FLOAT32)) * 2.0**14
        left, right = self._cut_into_slices(-1, headroom), other._cut_into_slices(-2, headroom)
        exact = [self.of(b.apply(prim, left[i], right[j])) for i, j in ((0, 0), (0, 1), (1, 0))]
        rests = (left[0], right[2]), (left[1], right[1] + right[2]), (left[2], other.high)
        first, second, third = (b.apply(prim, *operands) for operands in rests)
        return exact[0] + (exact[1] + exact[2] + self.of(first + second + third))

    def _cut_into_slices(self, axis: int, headroom: Value) -> list[Value]:
        """Return three floats whose sum is the number.

        The first two lie on coarse grids, one for each row along `axis`.
        """
        b, rest, slices = builder(), self.broadcast(), []
        for _ in range(2):
            rounder = _zero_non_finite(b.reduce("max", b.abs(rest.high), axis, keep=True) * headroom)
            slices.append((rest.high + rounder) - rounder)
            rest -= self.of(slices[-1])
        return [*slices, rest.high]
