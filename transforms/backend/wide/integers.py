"""Computes with 64-bit integers, as two int32 limbs that wrap. It uses no floats, so it holds in half precision."""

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


def _cast_to_word(flags: Value) -> Value:
    return builder().cast(flags, INT32)


def _is_below(x: Value, other: Value) -> Value:
    """Compare two words as unsigned numbers."""
    return x + INT32_MIN < other + INT32_MIN


def _shift_in_zeros(x: Value, count: Value) -> Value:
    return (x >> count) & ~((_word(INT32_MIN) >> count) << 1)


def _split_word(x: Value) -> tuple[Value, Value]:
    return (x >> 16) & 0xFFFF, x & 0xFFFF


def _multiply(x: Value, other: Value) -> Value:
    return _word(0) if 0 in (x.scalar, other.scalar) else x * other


@dataclass(frozen=True, eq=False)
class Limbs(Pair):
    """A 64-bit integer, as the int32 tensors of its `high` and its `low` word."""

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
        return whole.replace_where(x < 0, -whole)

    def split_into_floats(self) -> tuple[list[Value], Value]:
        """Return three exact floats, the largest first, whose sum is the magnitude, and the sign as 1 or -1."""
        b, size = builder(), abs(self)
        words = (size >> 46).low & 0x3FFFF, (size >> 15).low & 0x7FFFFF80, size.low & 0x3FFFFF
        # Half precision may make the first scale infinite, and 0 times that would spoil even a small number.
        floats = [b.where(word > 0, b.cast(word, FLOAT32) * 2.0**shift, 0) for word, shift in zip(words, (46, 15, 0))]
        return floats, b.where(self.is_negative(), -1.0, 1.0)

    def to_float(self) -> Value:
        (top, middle, bottom), sign = self.split_into_floats()
        return (top + (middle + bottom)) * sign

    def fits_int32(self) -> Value:
        b = builder()
        return b.equal(self.high, self.low >> 31) if self.is_signed else b.equal(self.high | (self.low >> 31), 0)

    def keys(self) -> tuple[Value, Value]:
        return self.high if self.is_signed else self.high + INT32_MIN, self.low + INT32_MIN

    def from_keys(self, major: Value, minor: Value) -> Self:
        return self.with_parts(*self.with_parts(major, minor).keys())

    def is_negative(self) -> Value:
        return self.high < 0 if self.is_signed else builder().const(False)

    def __add__(self, other: Self) -> Self:
        low = self.low + other.low
        return self.with_parts(self.high + other.high + _cast_to_word(_is_below(low, other.low)), low)

    def __sub__(self, other: Self) -> Self:
        high = self.high - other.high - _cast_to_word(_is_below(self.low, other.low))
        return self.with_parts(high, self.low - other.low)

    def __neg__(self) -> Self:
        return self.with_parts(-self.high - _cast_to_word(builder().not_equal(self.low, 0)), -self.low)

    def __mul__(self, other: Self) -> Self:
        (a, c), (d, e) = _split_word(self.low), _split_word(other.low)
        first = _multiply(a, e) + _split_word(c * e)[0]
        second = _multiply(c, d) + _split_word(first)[1]
        carried = _multiply(a, d) + _split_word(first)[0] + _split_word(second)[0]
        high = carried + _multiply(self.high, other.low) + _multiply(self.low, other.high)
        return self.with_parts(high, self.low * other.low)

    def bitwise(self, kind: type[ops.Binary], other: Self) -> Self:
        b = builder()
        return self.with_parts(b.binary(kind, self.high, other.high), b.binary(kind, self.low, other.low))

    def __lshift__(self, count: Value | int) -> Self:
        count = builder().value(count, INT32)
        within, low = count & 31, self.low << (count & 31)
        spilled = _shift_in_zeros(_shift_in_zeros(self.low, _word(1)), 31 - within)
        near = self.with_parts((self.high << within) | spilled, low)
        return near.replace_where(_crosses_words(count), self.with_parts(low, _word(0)))

    def __rshift__(self, count: Value | int) -> Self:
        count = builder().value(count, INT32)
        within = count & 31
        high = self.high >> within if self.is_signed else _shift_in_zeros(self.high, within)
        low = _shift_in_zeros(self.low, within) | ((self.high << 1) << (31 - within))
        far = self.with_parts(self.high >> 31 if self.is_signed else _word(0), high)
        return self.with_parts(high, low).replace_where(_crosses_words(count), far)

    def divide(self, divisor: Self, largest: int, sizes: Bounds) -> tuple[Self, Self]:
        """Return the truncated quotient and its remainder. `largest` and `sizes` bound the operands' magnitudes."""
        dividend, by = (replace(abs(x), is_signed=False) for x in (self, divisor))
        quotient, rest = (self.with_parts(x.high, x.low) for x in _divide_unsigned(dividend, by, largest, sizes))
        signs_differ = self.is_negative() ^ divisor.is_negative()
        return quotient.replace_where(signs_differ, -quotient), rest.replace_where(self.is_negative(), -rest)

    def sum(self, axis: int) -> Self:
        """Sum along an axis, which is kept. A long axis is summed in two steps."""
        b, x = builder(), self.broadcast()
        if dims.high(x.low.dims[axis]) <= _LONGEST_SUM:
            return x._sum_short_axis(axis)
        runs = x.map(lambda part: cut_into_runs(b, part, axis, _LONGEST_SUM - 1)[0])
        return runs._sum_short_axis(axis + 1)._sum_short_axis(axis).map(lambda part: b.squeeze(part, axis + 1))

    def _sum_short_axis(self, axis: int) -> Self:
        x = self.broadcast()
        high, upper, lower = (builder().reduce("sum", part, axis, keep=True) for part in (x.high, *_split_word(x.low)))
        return self.with_parts(high, lower) + (self.with_parts(_word(0), upper) << 16)

    def cumsum(self, axis: int, reverse: bool) -> Self:
        """Compute the running sums. That of the low words has carried wherever it is less than its last term."""
        b, x = builder(), self.broadcast()
        low = b.cumsum(x.low, axis, reverse=reverse)
        return self.with_parts(b.cumsum(x.high + _cast_to_word(_is_below(low, x.low)), axis, reverse=reverse), low)


def _crosses_words(count: Value) -> Value:
    return count >= 32 if count.bounds[1] >= 32 else builder().const(False)


def _divide_unsigned(rest: Limbs, divisor: Limbs, largest: int, sizes: Bounds) -> tuple[Limbs, Limbs]:
    """Divide unsigned numbers a digit at a time.

    Each digit is the quotient of the leading bits, with those of the divisor rounded up. So it is never too large, and
    what it falls short by is less than the next digit can make up for.
    """
    b = builder()
    dropped = b.maximum(_bit_length(divisor) - _DIVISOR_BITS, 0) if sizes[1] >> _DIVISOR_BITS else _word(0)
    dropped = b.assume(dropped, bounds=(0, max(int(sizes[1]).bit_length() - _DIVISOR_BITS, 0)))
    leading = b.assume((divisor >> dropped).low + _cast_to_word(dropped > 0), bounds=(0, 1 << _DIVISOR_BITS))
    quotient = rest.with_parts(_word(0), _word(0))
    for place in reversed(range(0, (int(largest) // max(int(sizes[0]), 1)).bit_length(), _DIGIT_BITS)):
        digit = b.assume(((rest >> place) >> dropped).low, bounds=(0, 2**31 - 1)) / leading
        step = rest.with_parts(_word(0), b.assume(digit, bounds=(0, 0xFFFF)))
        rest, quotient = rest - ((divisor * step) << place), quotient + (step << place)
    is_short = ~(rest < divisor)
    return quotient + rest.with_parts(_word(0), _cast_to_word(is_short)), rest.replace_where(is_short, rest - divisor)


def _bit_length(x: Limbs) -> Value:
    """Count the bits of an unsigned number by bisection."""
    b = builder()
    is_long = b.not_equal(x.high, 0)
    word, length = b.where(is_long, x.high, x.low), _cast_to_word(is_long) << 5
    for bits in 16, 8, 4, 2, 1:
        upper = _shift_in_zeros(word, _word(bits))
        word, length = b.where(upper > 0, upper, word), length + _cast_to_word(upper > 0) * bits
    return length + word
