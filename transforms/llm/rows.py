"""Views a tensor as one row for each position, whatever axes the exporter gave it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir import Builder, Size, Value
from onnx2mnn.transforms.llm.decoder import Decoder, Lengths, Unrecognised


@dataclass(frozen=True)
class Rows:
    """A view of `value`, which holds [outer, positions, inner], with a row of `outer * inner` entries per position."""

    decoder: Decoder
    value: Value
    outer: int
    inner: int

    @staticmethod
    def of(decoder: Decoder, value: Value, width: int | None = None) -> Rows:
        """Find the rows of a value.

        If no axis is the positions' alone, runs of `width` entries are taken to lie inside.
        """
        one, more = (decoder.shape_at(value, at) for at in (Lengths(1, 0), Lengths(3, 2)))
        axes = [axis for axis, sizes in enumerate(zip(one, more)) if sizes[0] != sizes[1]]
        if len(axes) != 1 or more[axes[0]] != 3 * one[axes[0]]:
            raise Unrecognised("its result does not have one row for each new token", value)
        inner = math.prod(one[axes[0] + 1 :]) if one[axes[0]] == 1 or not width else width
        return Rows(decoder, value, math.prod(one) // inner, inner)

    @property
    def length(self) -> int:
        return self.outer * self.inner

    def to_rows(self, array: Array) -> Array:
        """Rearrange the value's contents into rows."""
        return array.reshape(self.outer, -1, self.inner).swapaxes(0, 1).reshape(-1, self.length)

    def from_rows(self, rows: Array) -> Array:
        """Rearrange rows into the value's contents."""
        shape = self.decoder.shape_at(self.value, Lengths(len(rows), 0))
        return np.asarray(rows.reshape(-1, self.outer, self.inner).swapaxes(0, 1).reshape(shape), np.float32)

    def read(self, b: Builder, x: Value | None = None) -> Value:
        """Build the rows of the value, or of an `x` of its form."""
        x, steps = follow_replacement(self.value) if x is None else x, self._steps(b)
        if self.outer > 1:
            x = b.transpose(b.reshape(x, [1, self.outer, steps, self.inner]), (0, 2, 1, 3))
        return b.reshape(x, [steps, self.length])

    def write(self, b: Builder, rows: Value) -> Value:
        """Build a tensor of the value's form from rows."""
        steps = self._steps(b)
        if self.outer > 1:
            rows = b.transpose(b.reshape(rows, [1, steps, self.outer, self.inner]), (0, 2, 1, 3))
        one, two = (self.decoder.shape_at(self.value, Lengths(count, 0)) for count in (1, 2))
        return b.cast(b.reshape(rows, [n if n == m else steps * n for n, m in zip(one, two)]), self.value.dtype)

    def _steps(self, b: Builder) -> Size:
        return b.dim(self.decoder.positions, 1)


def follow_replacement(x: Value) -> Value:
    """Return what stands for `x` in the graph that is being rebuilt."""
    return x if x.replacement is None else x.replacement


def is_close(got: Array, wanted: Array, tolerance: float = 1e-4) -> bool:
    """Return whether two results differ by no more than rounding."""
    return got.shape == wanted.shape and bool(np.abs(got - wanted).max() <= tolerance * np.abs(wanted).max())
