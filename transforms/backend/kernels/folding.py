"""Folds the width of a convolution into its channels, where it has too few of those for the runtime's kernel.

A block of neighbouring columns becomes the channels of one column, and the filters are repeated at each shift within a
block. The sums have the same terms as before, and some zeros. Filters of three rows are also cut into pieces of three
columns, which become further channels of a 3x3 convolution, for Winograd's method. A few filters may instead each be a
depthwise convolution, whose channels are then added up.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from onnx2mnn.transforms.backend.guarding import apply_activation, apply_guarded, guard
from onnx2mnn.transforms.backend.kernels.costs import (
    CostModel,
    Form,
    assume_channels,
    build_cheapest,
    guess_size,
    may_change_weights,
)
from onnx2mnn.transforms.backend.kernels.winograd import error_shows, may_use_winograd
from onnx2mnn.transforms.backend.quirk import ON_CPU, Quirk
from onnx2mnn.transforms.ir import Builder, Size, Value
from onnx2mnn.transforms.ir.ops import Conv, Slice

_PHASES = 1, 2, 4, 8, 12, 16, 24, 32
"""The numbers of neighbouring results that one column of the folded convolution may give."""
_MANY_CHANNELS = 32
"""With more on both sides, the plain kernel is at full speed."""
_WIDEST_PACK = 8
"""A depthwise kernel computes this many channels at a time on x86, however few there are."""


@guard(
    Conv,
    Quirk.slowness(
        "slow-few-channels",
        "A convolution gathers each tap on its own, and pads its filters to two vectors.",
        on=ON_CPU,
    ),
)
def fold_width(b: Builder, y: Value) -> Value | None:
    """Make blocks of columns the channels, or each filter depthwise, where the cost model finds that cheaper."""
    prim, (x, weight, _) = y.prim_as(Conv), y.args
    outputs, inputs, height, width = map(weight.length, range(4))
    is_foldable = prim.is_standard and prim.dilations[1] == 1 and width > 1
    if not is_foldable or min(inputs, outputs) > _MANY_CHANNELS or not may_change_weights(b, y):
        return None
    if prim.may_see_only_padding(x, weight) or prim.guarded:
        return None
    costs, rows, columns = CostModel.for_target(b), guess_size(y.dims[2]), guess_size(y.dims[3])
    if may_use_winograd(y) and not error_shows(b, y):
        plain = costs.price_winograd(rows, columns, inputs, outputs) if width == 3 else 0
    else:
        taps = height * (width + may_use_winograd(y))  # with the column that keeps it from Winograd's method
        plain = costs.price_convolution(rows * columns, inputs, outputs, taps)
    forms = list(_list_forms(b, y, costs, rows, columns))
    if inputs > 1:
        elements = rows * columns * math.ceil(inputs / _WIDEST_PACK) * _WIDEST_PACK
        cost = outputs * (costs.price_depthwise(elements, height * width) + costs.price_copy(elements))
        forms.append(Form(cost, weight.size or 0, partial(_convolve_depthwise, b, y)))
    return build_cheapest(b, y, plain, forms)


def _convolve_depthwise(b: Builder, y: Value) -> Value:
    prim, (x, weight, bias) = y.prim_as(Conv), y.args
    inputs, sums = weight.length(1), []
    depthwise, zeros = replace(prim, group=inputs, activation=""), b.const(np.zeros(inputs, np.float32), bias.dtype)
    for kernel in weight.array():
        (terms,) = apply_guarded(b, depthwise, x, b.const(kernel[:, None], weight.dtype), zeros)
        sums.append(b.reduce("sum", terms, 1, keep=True))
    return apply_activation(b, b.concat(sums, 1) + b.along(bias, 1, 4), prim)


def _list_forms(b: Builder, y: Value, costs: CostModel, rows: int, columns: int) -> Iterator[Form]:
    prim, (outputs, inputs, height, width) = y.prim_as(Conv), map(y.args[1].length, range(4))
    for phases in _PHASES:
        block = phases * prim.strides[1]
        taps, count = math.ceil((width + block - prim.strides[1]) / block), math.ceil(columns / phases)
        channels = inputs * block, outputs * phases
        if block == 1 or height * taps == 1:  # Vulkan's 1x1 kernel on images is wrong once a size grows
            continue
        copies = 2 * costs.price_copy(rows * prim.strides[0] * (count + taps) * channels[0])
        copies += 2 * costs.price_copy(rows * count * channels[1]) if phases > 1 else 0
        is_dense = prim.strides[0] == prim.dilations[0] == 1
        if is_dense and height == 3 <= taps and not error_shows(b, y):
            pieces = math.ceil(taps / 3)
            cost = copies + costs.price_winograd(rows, count, channels[0] * pieces, channels[1])
            cost += 2 * costs.price_copy(rows * count * channels[0] * pieces, is_in_vectors=True) if pieces > 1 else 0
            yield Form(cost, math.prod(channels) * 9 * pieces, partial(_convolve_folded, b, y, phases, 3, pieces))
        taps += is_dense and taps == height  # which keeps it from Winograd's method
        cost = copies + costs.price_convolution(rows * count, *channels, height * taps)
        yield Form(cost, math.prod(channels) * height * taps, partial(_convolve_folded, b, y, phases, taps))


def _convolve_folded(b: Builder, y: Value, phases: int, taps: int, pieces: int = 1) -> Value:
    """Build one form. The folded filters are cut into `pieces` of so many `taps`, each on its own copy of the image."""
    prim, (x, weight, bias) = y.prim_as(Conv), y.args
    (outputs, inputs, height, width), stride = map(weight.length, range(4)), prim.strides[1]
    block, (top, left, bottom, right) = phases * stride, prim.pads
    shifted = np.zeros((outputs, phases, inputs, height, pieces * taps * block), np.float32)
    for phase in range(phases):
        shifted[:, phase, :, :, phase * stride : phase * stride + width] = weight.array()
    filters = shifted.reshape(outputs * phases, inputs, height, pieces, taps, block).transpose(0, 3, 1, 5, 2, 4)

    x = assume_channels(b, x, inputs)
    batch, _, rows, length = b.dims(x)
    columns = (length + left + right - width) // stride + 1
    count = (columns + phases - 1) // phases
    blocks = count + pieces * taps - 1
    x = b.pad(x, [(0, 0), (0, 0), (0, 0), (left, blocks * block - length - left)])
    x = b.transpose(b.reshape(x, [batch, inputs, rows, blocks, block]), [0, 1, 4, 2, 3])
    x = b.reshape(x, [batch, inputs * block, rows, blocks])
    (folded,) = apply_guarded(
        b,
        replace(prim, strides=(prim.strides[0], 1), pads=(top, 0, bottom, 0)),
        _stack_shifts(b, x, range(0, pieces * taps, taps), count + taps - 1) if pieces > 1 else x,
        b.const(filters.reshape(outputs * phases, -1, height, taps), weight.dtype),
        b.const(np.repeat(bias.array(), phases), bias.dtype),
    )
    rows = b.dim(folded, 2)
    folded = b.transpose(b.reshape(folded, [batch, outputs, phases, rows, count]), [0, 1, 3, 4, 2])
    return b.take(b.reshape(folded, [batch, outputs, rows, count * phases]), 3, 0, columns)


def _stack_shifts(b: Builder, x: Value, starts: range, width: Size) -> Value:
    """Join windows of columns along the channels. Together they cover `x`, so one test for NaN serves them all."""
    windows = [b.take(x, 3, start, width) for start in starts]
    return b.concat([b.apply(replace(part.prim_as(Slice), is_covered=True), *part.args) for part in windows], 1)
