"""Defines what wide integers and doubles share: two tensors of one shape, which are moved and ordered together."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from onnx2mnn.transforms.ir import Builder, Value
from onnx2mnn.transforms.ir.graph import active_builder
from onnx2mnn.transforms.ir.ordering import argsort_stable, sort, take_along


def builder() -> Builder:
    """Return the builder that Python's operators on values use."""
    return active_builder.get()


@dataclass(frozen=True, eq=False)
class Pair:
    """A number in two parts. Either may be a single 0 that is yet to be broadcast."""

    high: Value
    low: Value

    def with_parts(self, high: Value, low: Value) -> Self:
        """Return another number of the same kind."""
        return replace(self, high=high, low=low)

    def map(self, function: Callable[[Value], Value]) -> Self:
        whole = self.broadcast()
        return self.with_parts(function(whole.high), function(whole.low))

    def broadcast(self) -> Self:
        """Return the same number, with both parts at their common shape."""
        b = builder()
        return self.with_parts(b.expand_like(self.high, self.low), b.expand_like(self.low, self.high))

    def keys(self) -> tuple[Value, Value]:
        """Return the major and the minor key by which the numbers are ordered."""
        return self.high, self.low

    def from_keys(self, major: Value, minor: Value) -> Self:
        return self.with_parts(major, minor)

    def __add__(self, other: Self) -> Self:
        raise NotImplementedError

    def __mul__(self, other: Self) -> Self:
        raise NotImplementedError

    def __neg__(self) -> Self:
        raise NotImplementedError

    def __sub__(self, other: Self) -> Self:
        return self + -other

    def __lt__(self, other: Self) -> Value:
        (major, minor), (other_major, other_minor) = self.keys(), other.keys()
        return builder().where(builder().not_equal(major, other_major), major < other_major, minor < other_minor)

    def differs(self, other: Self) -> Value:
        return builder().not_equal(self.high, other.high) | builder().not_equal(self.low, other.low)

    def is_negative(self) -> Value:
        return self.high < 0

    def replace_where(self, condition: Value, other: Self) -> Self:
        """Return `other` where the condition holds, and else this number."""
        b = builder()
        return self.with_parts(b.where(condition, other.high, self.high), b.where(condition, other.low, self.low))

    def __abs__(self) -> Self:
        return self.replace_where(self.is_negative(), -self)

    def reduce_extreme(self, axes: tuple[int, ...], largest: bool, worst: float) -> Self:
        """Take the maximum or minimum over `axes`, which are kept. `worst` is the minor key that never wins."""
        b, (major, minor) = builder(), self.broadcast().keys()
        best = b.reduce("max" if largest else "min", major, axes, keep=True)
        candidates = b.where(b.not_equal(major, best), worst, minor)
        return self.from_keys(best, b.reduce("max" if largest else "min", candidates, axes, keep=True))

    def reduce_product(self, axis: int, one: Self) -> Self:
        """Multiply along an axis of known length, which is kept. Each step multiplies its two halves."""
        b, x = builder(), self.broadcast()
        while (length := x.high.length(axis)) != 1:
            half = max((length + 1) // 2, 1)
            pads = [(0, 2 * half - length if at == axis else 0) for at in range(x.high.rank)]
            high, low = (b.pad(part, pads, filling=unit) for part, unit in ((x.high, one.high), (x.low, one.low)))
            left = self.with_parts(b.take(high, axis, 0, half), b.take(low, axis, 0, half))
            right = self.with_parts(b.take(high, axis, half, half), b.take(low, axis, half, half))
            x = (left * right).broadcast()
        return x

    def argsort(self, largest: bool) -> Value:
        """Return the indices that sort the last axis."""
        b, (major, minor) = builder(), self.broadcast().keys()
        by_minor = sort(b, minor, largest=largest)[1]
        return take_along(b, by_minor, argsort_stable(b, take_along(b, major, by_minor), largest))

    def reduce_along(self, axis: int, reduce: Callable[[Self, int], Self]) -> Self:
        """Apply a reduction that keeps its axis, whether or not the rank is known."""
        b, whole, results = builder(), self.broadcast(), []
        if whole.high.shape is not None:
            return reduce(whole, axis)

        def on_rows(high: Value) -> Value:
            results.append(reduce(self.with_parts(high, b.reshape_like(whole.low, high)), 1).broadcast())
            return results[0].high

        high = b.around(whole.high, axis, on_rows)
        return self.with_parts(high, b.reshape_like(results[0].low, high))
