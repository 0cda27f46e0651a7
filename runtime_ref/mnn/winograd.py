"""Finds the calls in which the rounding of Winograd's method decides a result.

The executor convolves directly. That gives the runtime's values to within rounding, except where the sums are exact
and an op such as Floor or Equal finds one of them right on its step.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx2mnn.runtime_ref.mnn.call import OpCall, Tensor
from onnx2mnn.runtime_ref.mnn.faults import Unreproduced
from onnx2mnn.schema import params
from onnx2mnn.schema.enums import BinaryKind, UnaryKind
from onnx2mnn.schema.lazy import Array

_LOOKED_AT = 4096


def has_exact_sums(x: Array) -> bool:
    """Return whether `x` starts with whole numbers or short fractions, whose products sum exactly in any order."""
    return x.dtype == np.float32 and not (x.flat[:8] * 256 % 1).any() and not (x.flat[:_LOOKED_AT] * 256 % 1).any()


def track_exact_sums(call: OpCall, outputs: Sequence[Tensor], convolution: str) -> list[Tensor]:
    """Mark the results that are still exact, for an op that reads the exact sums of `convolution`."""
    if _is_on_discontinuity(call, outputs[0].data):
        what = f"its result turns on the last bit of {convolution}, which the runtime may round"
        raise Unreproduced("winograd", what)
    if call.op.type in ("If", "While"):
        return list(outputs)
    return [y._replace(rounded_by=convolution) if has_exact_sums(y.data) else y for y in outputs]


def _is_on_discontinuity(call: OpCall, y: Array) -> bool:
    table, (x, *others) = call.op.main, (tensor.data for tensor in call.inputs)
    if isinstance(table, params.Binary) and call.op.type == "BinaryOp":
        if table.kind in (BinaryKind.MOD, BinaryKind.FLOORMOD, BinaryKind.FLOORDIV):
            return bool((x % others[0] == 0).any())
        return y.dtype != x.dtype and len(set(call.node.inputs)) > 1 and bool((x == others[0]).any())
    if isinstance(table, params.ArgMax):
        best = (np.max if call.op.type == "ArgMax" else np.min)(x, table.axis, keepdims=True)
        return bool(np.count_nonzero(x == best) > best.size)
    kind = table.kind if isinstance(table, params.Unary) else None
    if kind in (UnaryKind.FLOOR, UnaryKind.CEIL) or (call.op.type == "Cast" and y.dtype != x.dtype):
        return bool((x % 1 == 0).any())
    return bool((kind == UnaryKind.ROUND and (x % 1 == 0.5).any()) or (kind == UnaryKind.SIGN and not x.all()))
