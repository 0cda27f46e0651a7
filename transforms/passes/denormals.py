"""Keeping denormal numbers out of matrix products, where they cost some thirty times the time on x86."""

from __future__ import annotations

from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.rewriting import rewrite
from onnx2mnn.transforms.passes.kernels import rectified

_NEGLIGIBLE = 1e-30
_MOST_MOVES = 4


def _sources(x: Value, moves: int = _MOST_MOVES) -> list[Value]:
    """`x`, and the values that its elements were only moved from."""
    moved = x.args[x.prim.moves] if moves and x.op and x.prim.moves and len(x.args) <= 5 else []
    return [x, *(source for arg in moved for source in _sources(arg, moves - 1))]


def _is_masked_softmax(x: Value) -> bool:
    return x.kind == "softmax" and any(source.kind in ("add", "sub", "where") for source in _sources(x.args[0]))


@rewrite("matmul")
def flush_masked_weights(b: Builder, y: Value) -> Value | None:
    """The runtime's softmax gives a masked entry about 1e-39, not 0."""
    weights, values = y.args
    if not any(map(_is_masked_softmax, _sources(weights))):
        return None
    return b.apply(y.prim, rectified(b, weights, b.const(-_NEGLIGIBLE)), values)
