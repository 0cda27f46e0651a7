"""Spares a file for `--optimize-for startup` the work that pays only over many calls."""

from __future__ import annotations

from dataclasses import replace

from onnx2mnn.transforms.backend.guarding import apply_activation, guard
from onnx2mnn.transforms.backend.kernels.costs import CostModel, guess_size, may_change_weights
from onnx2mnn.transforms.backend.kernels.winograd import may_use_winograd
from onnx2mnn.transforms.backend.quirk import ON_CPU, Quirk
from onnx2mnn.transforms.ir import Builder, Value
from onnx2mnn.transforms.ir.ops import Conv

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
