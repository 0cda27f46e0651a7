"""Keeps a convolution from using Winograd's method, where its error of up to 1e-3 of the peak would show."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnx2mnn.schema.lazy import Held
from onnx2mnn.transforms.backend.guarding import guard, shown_by
from onnx2mnn.transforms.backend.quirk import Quirk
from onnx2mnn.transforms.backend.storage import recipes
from onnx2mnn.transforms.ir import Builder, Graph, Value, ops
from onnx2mnn.transforms.ir.facts import last_bit_matters, may
from onnx2mnn.transforms.ir.graph import May, Need


def may_use_winograd(y: Value) -> bool:
    prim, weight = y.prim_as(ops.Conv), y.args[1]
    square = weight.const and weight.dims[2] == weight.dims[3] != 1 and prim.strides == prim.dilations == (1, 1)
    return bool(square) and not (prim.group > 1 and weight.dims[1] == 1) and not prim.transposed


def has_candidates(graph: Graph) -> bool:
    return any(isinstance(op.prim, ops.Conv) and may_use_winograd(op.outputs[0]) for op in graph.walk())


def error_shows(b: Builder, y: Value, is_slight: bool = False) -> bool:
    """Return whether the error of Winograd's method would show in a result.

    It follows the size of the operand: it is large on data with an offset, and spreads into zeros.
    In one dimension it `is_slight`, a few times that of a plain sum, so a result with a bias keeps its digits.
    """
    if y.prim_as(ops.Conv).direct or last_bit_matters(y, Need.EXACT):
        return True
    x, weight, bias = y.args
    assert weight.const
    # Integer weights are coarser than the method, and a wider kernel would not keep their codes.
    is_coded = b.options.is_calibrated or b.options.weight_bits or recipes.as_codes(weight.const)
    loses_digits = Need.SMALL in y.needs and not (is_slight and bias.const and bias.array().all())
    return loses_digits or (not is_coded and (Need.CLOSE in y.needs or May.FED in may(x)))


@guard(ops.Conv, Quirk("winograd", "A square convolution with stored weights may use Winograd's method, which rounds."))
@shown_by(
    """(float[1,16,24,24] x) => (y) <float one = {1}, int64[4] size = {16, 16, 3, 3}> {
        w = Expand(one, size) r = Round(x) c = Conv(r, w) y = Floor(c) }"""
)
def widen_kernel(b: Builder, y: Value) -> Value | None:
    """Widen the kernel by a column of zeros, except between two layers where no op magnifies the error."""
    prim, (x, weight, bias) = y.prim_as(ops.Conv), y.args
    if not may_use_winograd(y) or not error_shows(b, y):
        return None
    assert weight.const
    column = np.zeros([*map(weight.length, range(3)), 1], recipes.half_type(weight.const) or np.float32)
    zeros = b.const(Held(column), weight.dtype)
    top, left, bottom, right = prim.pads
    return b.apply(replace(prim, pads=(top, left, bottom, right + 1)), x, b.concat([weight, zeros], 3), bias)
