"""Rewrites attention that puts zeros in place of the NaN of a row that is wholly masked.

The runtime's Softmax gives such a row zeros on x86, and on ARM either NaN or equal weights. So the rows are found from
the mask, which is small and which all layers share.
"""

from __future__ import annotations

import math

from onnx2mnn.transforms.ir import Builder, Value, covers, has_one_use, rewrite
from onnx2mnn.transforms.ir.facts import may
from onnx2mnn.transforms.ir.graph import May
from onnx2mnn.transforms.ir.ops import Add, MatMul, Mul, NotEqual, Softmax, Where


def _may_be_infinite(x: Value) -> bool:
    return bool(may(x) & (May.INFINITE | May.RAW))


@rewrite(Where)
def masked_rows_are_zero(b: Builder, y: Value) -> Value | None:
    """Remove the mask from the rows that it hides wholly, and multiply their weights by 0."""
    match y.args:
        case [Value(NotEqual(), tested), zero, Value(Softmax(axis=axis), [logits]) as weights] if zero.scalar == 0:
            if tested != [weights, weights] or not covers(weights, zero) or logits.shape is None:
                return None
        case _:
            return None
    if logits.axis(axis) != logits.rank - 1:
        return None
    scores, mask = None, logits
    if isinstance(logits.prim, Add) and sum(map(_may_be_infinite, logits.args)) == 1:
        finite, infinite = sorted(logits.args, key=_may_be_infinite)
        scores, mask = (finite, infinite) if infinite.shape else (None, logits)
    safe = Softmax(axis=axis, has_no_masked_rows=True)
    if not _may_be_infinite(mask):
        return b.apply(safe, logits)
    sees = b.reduce("max", mask, -1, keep=True) > -math.inf
    lifted = b.where(sees, mask, 0)
    return b.apply(safe, lifted if scores is None else scores + lifted) * b.cast(sees, y.dtype)


@rewrite(MatMul)
def zero_rows_after_product(b: Builder, y: Value) -> Value | None:
    """Zero the masked rows after the product by the values, which is smaller than the weights for a long sequence."""
    match y.args:
        case [Value(Mul(), [Value(Softmax(has_no_masked_rows=True)) as weights, rows]) as zeroed, values]:
            by_row = rows.shape is not None and rows.shape[-1:] == (1,) and not y.prim_as(MatMul).transpose_a
            if by_row and has_one_use(zeroed) and rows.bounds == (0, 1) and covers(weights, rows):
                return b.apply(y.prim, weights, values) * rows
    return None
