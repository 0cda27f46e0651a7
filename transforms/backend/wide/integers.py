"""Arithmetic on 64-bit integers, as two int32 limbs that wrap. It uses no floats, so it holds in half precision."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from onnx2mnn.transforms.backend.guards.sums import cut_into_runs
from onnx2mnn.transforms.backend.wide.pairs import Pair, builder
from onnx2mnn.transforms.ir import Value, dims, ops
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT32, INT32_MIN, Bounds

_LONGEST_SUM = 1 << 16
"""This many numbers of 16 bits sum to one of 32."""
_DIVISOR_BITS, _DIGIT_BITS = 17, 13
"""Long division finds a digit from the divisor's first bits. Together they leave int32 one bit to spare."""


def _word(number: int) -> Value:
    return builder().const((number - INT32_MIN) % 2**32 + INT32_MIN, INT32)


def _count(flags: Value) -> Value:
    return builder().cast(flags, INT32)


def _is_below(x: Value, other: Value) -> Value:
    """Compare two words as unsigned numbers."""
    return x + INT32_MIN < other + INT32_MIN


def _shift_in_zeros(x: Value, count: Value) -> Value:
    return (x >> count) & ~((_word(INT32_MIN) >> count) << 1)


def _halves(x: Value) -> tuple[Value, Value]:
    return (x >> 16) & 0xFFFF, x & 0xFFFF


def _times(x: Value, other: Value) -> Value:
    return _word(0) if 0 in (x.scalar, other.scalar) else x * other


@dataclass(frozen=True, eq=False)
class Limbs(Pair):
    is_signed: bool = True

    @classmethod
    def of_word(cls, word: Value, may_be_negative: bool = False) -> Self:
        return cls(word >> 31 if may_be_negative else _word(0), word)

    @classmethod
    def of_float(cls, x: Value) -> Self:
        """Truncate a float. Each step is exact, and in half precision the high word is 0."""
        b, size = builder(), builder().abs(x)
        high = b.floor(size * 2.0**-32)
        parts = high, b.where(high > 0, size - high * 2.0**32, size)
        high, low = (b.cast(b.where(part >= 2.0**31, part - 2.0**32, part), INT32) for part in parts)
        whole = cls(high, low)
        return whole.unless(x < 0, -whole)

    def digits(self) -> tuple[list[Value], Value]:
        """Three exact floats, the largest first, whose sum is the number's magnitude; and its sign, as 1 or -1."""
        b, size = builder(), abs(self)
        words = (size >> 46).low & 0x3FFFF, (size >> 15).low & 0x7FFFFF80, size.low & 0x3FFFFF
        # Half precision may make the first scale infinite, and 0 times that would spoil even a small number.
        floats = [b.where(word > 0, b.cast(word, FLOAT32) * 2.0**shift, 0) for word, shift in zip(words, (46, 15, 0))]
        return floats, b.where(self.is_negative(), -1.0, 1.0)

    def to_float(self) -> Value:
        (top, middle, bottom), sign = self.digits()
        return (top + (middle + bottom)) * sign

    def fits_int32(self) -> Value:
        b = builder()
        return b.equal(self.high, self.low >> 31) if self.is_signed else b.equal(self.high | (self.low >> 31), 0)

    def keys(self) -> tuple[Value, Value]:
        return self.high if self.is_signed else self.high + INT32_MIN, self.low + INT32_MIN

    def from_keys(self, major: Value, minor: Value) -> Self:
        return self.like(*self.like(major, minor).keys())

    def is_negative(self) -> Value:
        return self.high < 0 if self.is_signed else builder().const(False)

    def __add__(self, other: Self) -> Self:
        low = self.low + other.low
        return self.like(self.high + other.high + _count(_is_below(low, other.low)), low)

    def __sub__(self, other: Self) -> Self:
        return self.like(self.high - other.high - _count(_is_below(self.low, other.low)), self.low - other.low)

    def __neg__(self) -> Self:
        return self.like(-self.high - _count(builder().not_equal(self.low, 0)), -self.low)

    def __mul__(self, other: Self) -> Self:
        (a, c), (d, e) = _halves(self.low), _halves(other.low)
        first = _times(a, e) + _halves(c * e)[0]
        second = _times(c, d) + _halves(first)[1]
        carried = _times(a, d) + _halves(first)[0] + _halves(second)[0]
        return self.like(carried + _times(self.high, other.low) + _times(self.low, other.high), self.low * other.low)

    def bitwise(self, kind: type[ops.Binary], other: Self) -> Self:
        return self.like(builder().binary(kind, self.high, other.high), builder().binary(kind, self.low, other.low))

    def __lshift__(self, count: Value | int) -> Self:
        count = builder().value(count, INT32)
        within, low = count & 31, self.low << (count & 31)
        spilled = _shift_in_zeros(_shift_in_zeros(self.low, _word(1)), 31 - within)
        return self.like((self.high << within) | spilled, low).unless(_is_far(count), self.like(low, _word(0)))

    def __rshift__(self, count: Value | int) -> Self:
        count = builder().value(count, INT32)
        within = count & 31
        high = self.high >> within if self.is_signed else _shift_in_zeros(self.high, within)
        low = _shift_in_zeros(self.low, within) | ((self.high << 1) << (31 - within))
        far = self.like(self.high >> 31 if self.is_signed else _word(0), high)
        return self.like(high, low).unless(_is_far(count), far)

    def divided(self, divisor: Self, largest: int, sizes: Bounds) -> tuple[Self, Self]:
        """The truncated quotient and its remainder. `largest` and `sizes` bound the operands' magnitudes."""
        dividend, by = (replace(abs(x), is_signed=False) for x in (self, divisor))
        quotient, rest = (self.like(x.high, x.low) for x in _long_division(dividend, by, largest, sizes))
        signs_differ = self.is_negative() ^ divisor.is_negative()
        return quotient.unless(signs_differ, -quotient), rest.unless(self.is_negative(), -rest)

    def sum(self, axis: int) -> Self:
        """The sum along an axis, which is kept. A long axis is summed in two steps."""
        b, x = builder(), self.broadcast()
        if dims.high(x.low.dims[axis]) <= _LONGEST_SUM:
            return x._short_sum(axis)
        runs = x.map(lambda part: cut_into_runs(b, part, axis, _LONGEST_SUM - 1)[0])
        return runs._short_sum(axis + 1)._short_sum(axis).map(lambda part: b.squeeze(part, axis + 1))

    def _short_sum(self, axis: int) -> Self:
        x = self.broadcast()
        high, upper, lower = (builder().reduce("sum", part, axis, keep=True) for part in (x.high, *_halves(x.low)))
        return self.like(high, lower) + (self.like(_word(0), upper) << 16)

    def cumsum(self, axis: int, reverse: bool) -> Self:
        """The running sums. That of the low words has carried wherever it is less than its last term."""
        b, x = builder(), self.broadcast()
        low = b.cumsum(x.low, axis, reverse=reverse)
        return self.like(b.cumsum(x.high + _count(_is_below(low, x.low)), axis, reverse=reverse), low)


def _is_far(count: Value) -> Value:
    return count >= 32 if count.bounds[1] >= 32 else builder().const(False)


def _long_division(rest: Limbs, divisor: Limbs, largest: int, sizes: Bounds) -> tuple[Limbs, Limbs]:
    """Divide unsigned numbers a digit at a time.

    Each digit is the quotient of the leading bits, with those of the divisor rounded up. So it is never too large, and
    what it falls short by is less than the next digit can make up for.
    """
    b = builder()
    dropped = b.maximum(_bit_length(divisor) - _DIVISOR_BITS, 0) if sizes[1] >> _DIVISOR_BITS else _word(0)
    dropped = b.assume(dropped, bounds=(0, max(int(sizes[1]).bit_length() - _DIVISOR_BITS, 0)))
    leading = b.assume((divisor >> dropped).low + _count(dropped > 0), bounds=(0, 1 << _DIVISOR_BITS))
    quotient = rest.like(_word(0), _word(0))
    for place in reversed(range(0, (int(largest) // max(int(sizes[0]), 1)).bit_length(), _DIGIT_BITS)):
        digit = b.assume(((rest >> place) >> dropped).low, bounds=(0, 2**31 - 1)) / leading
        step = rest.like(_word(0), b.assume(digit, bounds=(0, 0xFFFF)))
        rest, quotient = rest - ((divisor * step) << place), quotient + (step << place)
    is_short = ~(rest < divisor)
    return quotient + rest.like(_word(0), _count(is_short)), rest.unless(is_short, rest - divisor)


def _bit_length(x: Limbs) -> Value:
    """Count the bits of an unsigned number by bisection."""
    b = builder()
    is_long = b.not_equal(x.high, 0)
    word, length = b.where(is_long, x.high, x.low), _count(is_long) << 5
    for bits in 16, 8, 4, 2, 1:
        upper = _shift_in_zeros(word, _word(bits))
        word, length = b.where(upper > 0, upper, word), length + _count(upper > 0) * bits
    return length + word
