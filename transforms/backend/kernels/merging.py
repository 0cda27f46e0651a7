"""Makes one layer of two linear layers in a row."""

from __future__ import annotations

import numpy as np

from onnx2mnn.transforms.backend.kernels.costs import may_change_weights
from onnx2mnn.transforms.ir import Builder, Value, has_one_use, rewrite
from onnx2mnn.transforms.ir.facts import last_bit_matters, may
from onnx2mnn.transforms.ir.graph import May, Need
from onnx2mnn.transforms.ir.ops import Conv

_MOST_WEIGHTS = 1 << 16
"""A larger layer is more likely to be shared, and its product would take time to compute."""


@rewrite(Conv)
def merge_pointwise_layers(b: Builder, y: Value) -> Value | None:
    """Multiply the weights of two 1x1 convolutions with no activation between them, if that leaves fewer.

    Not on raw data, whose offset the first layer may cancel, nor on masks, whose huge values could overflow.
    """
    prim, (inner, second, bias) = y.prim_as(Conv), y.args
    if not (isinstance(inner.prim, Conv) and has_one_use(inner)):
        return None
    if inner.prim.activation or not (inner.prim.is_plain and prim.is_plain):
        return None
    x, first, shift = inner.args
    if not has_one_use(first, second) or not first.dims[2:] == second.dims[2:] == (1, 1):
        return None
    if not (may_change_weights(b, inner) and may_change_weights(b, y)):
        return None
    if second.length(0) * first.length(1) >= min((first.size or 0) + (second.size or 0), _MOST_WEIGHTS):
        return None
    if last_bit_matters(y, Need.EXACT) or may(x) & (May.FED | May.MASKED | May.INFINITE):
        return None
    matrix = second.array()[:, :, 0, 0].astype(np.float64)
    merged = np.tensordot(matrix, first.array(), 1), matrix @ shift.array() + bias.array()
    return b.apply(prim, x, *(b.const(part.astype(np.float32), second.dtype) for part in merged))
