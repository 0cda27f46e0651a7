"""Keeping a convolution from Winograd's method, where its error of up to 1e-3 of the peak would show."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnx2mnn.transforms.backend.guarding import guard, shown_by
from onnx2mnn.transforms.backend.target import Quirk
from onnx2mnn.transforms.ir import Builder, Value, ops
from onnx2mnn.transforms.ir.facts import last_bit_matters
from onnx2mnn.transforms.ir.graph import Need


def may_use_winograd(y: Value) -> bool:
    prim, weight = y.prim_as(ops.Conv), y.args[1]
    square = weight.const and weight.dims[2] == weight.dims[3] != 1 and prim.strides == prim.dilations == (1, 1)
    return bool(square) and not (prim.group > 1 and weight.dims[1] == 1) and not prim.transposed


@guard(ops.Conv, Quirk("winograd", "A square convolution with stored weights may use Winograd's method, which rounds."))
@shown_by(
    """(float[1,16,24,24] x) => (y) <float one = {1}, int64[4] size = {16, 16, 3, 3}> {
        w = Expand(one, size) r = Round(x) c = Conv(r, w) y = Floor(c) }"""
)
def widen_kernel(b: Builder, y: Value) -> Value | None:
    """Widen the kernel by a column of zeros, where sums must be exact. Other convolutions are left to it."""
    prim, (x, weight, bias) = y.prim_as(ops.Conv), y.args
    if not may_use_winograd(y) or not (prim.direct or last_bit_matters(y, Need.EXACT)):
        return None
    zeros = b.const(np.zeros([*map(weight.length, range(3)), 1], np.float32), weight.dtype)
    top, left, bottom, right = prim.pads
    return b.apply(replace(prim, pads=(top, left, bottom, right + 1)), x, b.concat([weight, zeros], 3), bias)
