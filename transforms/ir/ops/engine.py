"""Defines the primitives of a language model in MNN's LLM engine. Rows are images [positions, channels, 1, 1]."""

from __future__ import annotations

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


class LastRows(Primitive):
    """Gives `x[start:]`, where a negative start counts from the end.

    Operands: x, and the vectors [start], [stop], [0] and [1].
    """

    shape_operands = 1, 2, 3, 4
    length: dims.Dim

    def infer(self, x: Value, *bounds: Value) -> Value:
        return Value(x.dtype, (self.length, *x.dims[1:]))
