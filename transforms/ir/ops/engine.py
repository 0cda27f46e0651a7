"""Defines the primitives of a language model in MNN's LLM engine. Rows are images [positions, channels, 1, 1]."""

from __future__ import annotations

from typing import Literal

from onnx2mnn.transforms.ir import dims
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.primitive import Primitive


class RotaryRows(Primitive):
    """Applies a rotary embedding to the first `turned` entries of each head of q and k.

    A pair is an entry from each half of those.

    Operands: rows of q and of k, and cos and sin as [positions, turned], with both halves written out.
    Results: q and k as [1, positions, heads, width].
    """

    width: int
    turned: int
    packed_operands = 0, 1

    def infer(self, q: Value, k: Value, cos: Value, sin: Value) -> list[Value]:
        return [Value(x.dtype, (1, x.dims[0], x.length(1) // self.width, self.width)) for x in (q, k)]


class CachedAttention(Primitive):
    """Computes causal attention, scaled by 1 / sqrt(width), to these keys and to those that the engine has kept.

    Operands: q and k as [1, positions, heads, width], rows of v, and the engine's mask. It gives rows.
    `window` is how many keys a query sees, its own included, or 0 for all: it states what the mask holds.
    """

    window: int = 0
    pure = False
    layout = "packed"
    packed_operands = (2,)

    def infer(self, q: Value, k: Value, v: Value, mask: Value) -> Value:
        return Value(q.dtype, (q.dims[1], q.length(2) * q.length(3), 1, 1))


class LinearAttention(Primitive):
    """Runs a layer whose state has a fixed size, and is kept by the engine. It gives [1, positions, heads, width].

    Operands: x as [1, channels, positions], the logarithm of the decay and the rate of update as [1, positions, heads],
    and the taps of a causal convolution as [channels, 1, taps].

    `short_conv` cuts x into b, c and z, and gives `c * conv(b * z)`. `gated_delta_rule` cuts `silu(conv(x))` into
    queries, keys and values, and scales the queries by 1 / sqrt(key_width).
    """

    kind: Literal["short_conv", "gated_delta_rule"]
    heads: int
    width: int
    key_heads: int
    key_width: int
    normalizes: bool = False
    """Whether each head of the queries and keys is brought to a length of 1."""
    pure = False

    def infer(self, x: Value, *others: Value) -> Value:
        return Value(x.dtype, (1, x.dims[2], self.heads, self.width))


class LastRows(Primitive):
    """Gives `x[start:]`, where a negative start counts from the end.

    Operands: x, and the vectors [start], [stop], [0] and [1].
    """

    shape_operands = 1, 2, 3, 4
    length: dims.Dim

    def infer(self, x: Value, *bounds: Value) -> Value:
        return Value(x.dtype, (self.length, *x.dims[1:]))


class PlainCachedAttention(Primitive):
    """Is `CachedAttention` on plain tensors: v has the form of k, and the result is [1, positions, row]."""

    pure = False

    def infer(self, q: Value, k: Value, v: Value, mask: Value) -> Value:
        return Value(q.dtype, (1, q.dims[1], q.length(2) * q.length(3)))


class RowNorm(Primitive):
    """Normalises packed rows. Operands: the rows, and constant gamma and beta."""

    epsilon: float
    rms: bool
    layout = "packed"

    def infer(self, x: Value, *others: Value) -> Value | list[Value]:
        return Value(x.dtype, x.shape)


class AddRowNorm(RowNorm):
    """Adds two tensors of rows, and gives the sum and its `RowNorm`."""

    packed_operands = 0, 1

    def infer(self, x: Value, *others: Value) -> list[Value]:
        return [Value(x.dtype, x.shape), Value(x.dtype, x.shape)]


class MulSilu(Primitive):
    """Multiplies rows by the SiLU of others of the same shape."""

    layout = "either"

    def infer(self, x: Value, gate: Value) -> Value:
        return Value(x.dtype, x.shape)
