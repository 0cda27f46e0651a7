"""Spares a file for `--optimize-for startup` the work that pays only over many calls."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnx2mnn.transforms.backend.guarding import apply_activation, guard
from onnx2mnn.transforms.backend.kernels.blocking import is_dense
from onnx2mnn.transforms.backend.kernels.costs import CostModel, guess_size, may_change_weights
from onnx2mnn.transforms.backend.kernels.winograd import may_use_winograd
from onnx2mnn.transforms.backend.quirk import ON_CPU, Quirk
from onnx2mnn.transforms.backend.shared_layers import FEWEST_WEIGHTS
from onnx2mnn.transforms.ir import Builder, Value
from onnx2mnn.transforms.ir.ops import Conv, Gather

_CALLS = 3
"""How often such an app is taken to call the model, with one call to spare."""


@guard(
    Conv,
    Quirk.slowness(
        "slow-winograd-setup", "The first call transforms a weight for Winograd's method in scalar code.", on=ON_CPU
    ),
)
def split_off_middle_column(b: Builder, y: Value) -> Value | None:
    """For startup, split the middle column off a 3x3 kernel, unless a few calls would repay the transform."""
    prim, (x, weight, bias) = y.prim_as(Conv), y.args
    if b.options.optimize_for != "startup" or not may_use_winograd(y) or not may_change_weights(b, y):
        return None
    top, left, bottom, right = prim.pads
    if weight.length(3) != 3 or not (left and right) or prim.group > 1:
        return None
    costs, channels = CostModel.for_target(b), prim.channels(weight)
    rows, columns = guess_size(y.dims[2]), guess_size(y.dims[3])
    saving = costs.price_convolution(rows * columns, *channels, 9) - costs.price_winograd(rows, columns, *channels)
    if _CALLS * saving > costs.price_winograd_setup(*channels):
        return None
    linear, zeros = replace(prim, activation=""), b.const([0.0] * channels[1])
    outer = b.apply(replace(linear, dilations=(1, 2)), x, b.gather(weight, [0, 2], 3), bias)
    middle = b.apply(replace(linear, pads=(top, left - 1, bottom, right - 1)), x, b.gather(weight, [1], 3), zeros)
    return apply_activation(b, outer + middle, prim)


@guard(
    Conv,
    Quirk.slowness("packs-tied-table", "A layer that is tied to an embedding packs a second copy of it.", on=ON_CPU),
)
def multiply_by_tied_table(b: Builder, y: Value) -> Value | None:
    """For startup, multiply by the embedding table itself, which is in memory anyway. That makes each call slower."""
    prim, (x, weight, bias) = y.prim_as(Conv), y.args
    if b.options.optimize_for != "startup" or not may_change_weights(b, y) or (weight.size or 0) < FEWEST_WEIGHTS:
        return None
    if not (is_dense(y) and prim.is_plain) or (table := _find_equal_table(b, weight)) is None:
        return None
    columns = b.matmul(table, b.squeeze(x, 2, 3), transpose_b=True)  # only the second operand is packed as a whole
    return apply_activation(b, b.unsqueeze(b.transpose(columns, [1, 0]) + bias, 2, 3), prim)


def _find_equal_table(b: Builder, weight: Value) -> Value | None:
    """Find the table of an earlier gather that has the values of `weight`. An exporter may have stored both."""
    assert weight.const
    matrix = weight.const.reshape(weight.const.shape[:2])
    for table in (op.inputs[0] for op in b.context.graph.ops if isinstance(op.prim, Gather)):
        data = table.const if table.dtype == weight.dtype else None
        if data and data.shape == matrix.shape and all(map(np.array_equal, data.windows(), matrix.windows())):
            return table
    return None
