"""Keeps denormal numbers out of matrix products, where they cost some thirty times the time on x86."""

from __future__ import annotations

from onnx2mnn.transforms.backend.guarding import guard
from onnx2mnn.transforms.backend.quirk import Quirk
from onnx2mnn.transforms.ir import Builder, Value
from onnx2mnn.transforms.ir.facts import may
from onnx2mnn.transforms.ir.graph import May
from onnx2mnn.transforms.ir.ops import Add, AddRelu, MatMul, Softmax, Sub, Where

_NEGLIGIBLE = 1e-30
_MOST_MOVES = 4


def _trace_moves(x: Value, moves: int = _MOST_MOVES) -> list[Value]:
    """Return `x`, and the values that its elements were only moved from."""
    moved = x.args[x.prim.moves] if moves and x.prim.moves and len(x.args) <= 5 else []
    return [x, *(source for arg in moved for source in _trace_moves(arg, moves - 1))]


def _is_masked_softmax(x: Value) -> bool:
    """Return whether `x` is a Softmax of masked scores.

    A mask that is an input shows only in the op that applies it.
    """
    if not isinstance(x.prim, Softmax):
        return False
    applied = any(isinstance(source.prim, Add | Sub | Where) for source in _trace_moves(x.args[0]))
    return applied or May.MASKED in may(x.args[0])


@guard(
    MatMul,
    Quirk.slowness("softmax-denormals", "`Softmax` gives a masked entry about 1e-39, which slows the next product."),
)
def flush_masked_weights(b: Builder, y: Value) -> Value | None:
    """Flush such weights to 0."""
    weights, values = y.args
    if not any(map(_is_masked_softmax, _trace_moves(weights))):
        return None
    return b.apply(y.prim, b.apply(AddRelu(), weights, b.const(-_NEGLIGIBLE)), values)
