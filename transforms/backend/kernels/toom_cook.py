"""Computes a long 1-D convolution with fewer products, by the Toom-Cook method.

The signal is cut into tiles. Each tile and each filter is evaluated as a polynomial at a few points, the values are
multiplied by one dense layer for each point, and the tile of results is interpolated from them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.backend.guarding import apply_guarded, guard
from onnx2mnn.transforms.backend.kernels.costs import (
    CostModel,
    Form,
    assume_channels,
    build_cheapest,
    guess_size,
    may_change_weights,
)
from onnx2mnn.transforms.backend.kernels.winograd import error_shows
from onnx2mnn.transforms.backend.quirk import ON_CPU, Quirk
from onnx2mnn.transforms.ir import Builder, Value
from onnx2mnn.transforms.ir.ops import Conv

_POINTS = 0, 1, -1, 2, -2, 0.5, -0.5
"""Infinity is one more. With further points the rounding error would grow fast."""
_DENSE = Conv(strides=(2, 1))
"""The stride changes nothing on one row, but avoids Vulkan's 1x1 kernel on images, which is wrong once a size grows."""


@guard(Conv, Quirk.slowness("no-1d-winograd", "Only a square kernel gets Winograd's method.", on=ON_CPU))
def convolve_by_toom_cook(b: Builder, y: Value) -> Value | None:
    """Build the method from depthwise and dense convolutions, between two layers where no op magnifies its error."""
    prim, (x, weight, _) = y.prim_as(Conv), y.args
    axis = 3 if weight.length(2) == 1 else 2
    is_plain = prim.group == 1 and not prim.transposed and prim.strides == prim.dilations == (1, 1)
    is_signal = x.dims[5 - axis] == y.dims[5 - axis] == weight.length(5 - axis) == 1 < weight.length(axis)
    if not (is_plain and is_signal and may_change_weights(b, y)) or prim.may_see_only_padding(x, weight):
        return None
    if b.options.optimize_for == "startup":  # a few calls do not repay the memory for several copies of the signal
        return None
    if error_shows(b, y, is_slight=True):
        return None
    costs, length = CostModel.for_target(b), guess_size(y.dims[axis])
    plain = costs.price_convolution(length, weight.length(1), weight.length(0), weight.length(axis))
    return build_cheapest(b, y, plain, _list_forms(b, y, axis, costs, length))


def _list_forms(b: Builder, y: Value, axis: int, costs: CostModel, length: int) -> Iterator[Form]:
    outputs, inputs, taps = map(y.args[1].length, (0, 1, axis))
    for points in range(taps + 1, len(_POINTS) + 2):
        tile = points - taps + 1
        count = math.ceil(length / tile)
        cost = points * (
            costs.price_depthwise(count * inputs, points) + costs.price_convolution(count, inputs, outputs, 1)
        )
        cost += tile * costs.price_depthwise(count * outputs, points)
        cost += costs.price_copy(count * outputs * (points + 2 * tile) + length * inputs, is_in_vectors=True)
        weights = points * (inputs * outputs + points * inputs + tile * outputs)
        yield Form(cost, weights, partial(_convolve_in_tiles, b, y, axis, tile))


def _make_transforms(tile: int, taps: int) -> tuple[Array, Array, Array]:
    """Return the matrices for the signal, the filter and the result. The first two keep the size of their operand."""
    count = tile + taps - 1

    def evaluate(terms: int) -> Array:
        return np.vstack([np.vander(np.array(_POINTS[: count - 1], float), terms, increasing=True), np.eye(terms)[-1]])

    source, filters = np.linalg.inv(evaluate(count)).T, evaluate(taps)
    gains = [np.linalg.norm(matrix, axis=1, keepdims=True) for matrix in (source, filters)]
    source_gain, filter_gain = (2 ** np.round(np.log2(gain)) for gain in gains)
    return source / source_gain, filters / filter_gain, (evaluate(tile) * source_gain * filter_gain).T


def _convolve_in_tiles(b: Builder, y: Value, axis: int, tile: int) -> Value:
    prim, (x, weight, bias) = y.prim_as(Conv), y.args
    outputs, inputs, taps = map(weight.length, (0, 1, axis))
    source, filters, target = _make_transforms(tile, taps)
    batch, length, before, after = b.dim(x, 0), b.dim(x, axis), prim.pads[axis - 2], prim.pads[axis]

    def convolve(conv: Conv, operand: Value, kernel: Array, shift: Value | None = None) -> Value:
        shift = b.const(np.zeros(len(kernel), np.float32)) if shift is None else shift
        return apply_guarded(b, conv, operand, b.const(kernel.astype(np.float32), weight.dtype), shift)[0]

    # The last tile reads up to `tile - 1` more zeros, and gives as many results too many.
    signal, products = b.reshape(assume_channels(b, x, inputs), [batch, inputs, 1, length]), []
    evaluating = Conv(strides=(1, tile), pads=(0, before, 0, after + tile - 1), group=inputs)
    for row, matrix in zip(source, np.einsum("pt,oit->poi", filters, weight.array().reshape(outputs, inputs, taps))):
        values = convolve(evaluating, signal, np.tile(row, (inputs, 1, 1, 1)))
        products.append(convolve(_DENSE, values, matrix[:, :, None, None]))
    stacked, interpolating = b.concat(products, 2), Conv(group=outputs, activation=prim.activation)
    count, size = b.dim(stacked, 3), length + before + after - taps + 1
    phases = [convolve(interpolating, stacked, np.tile(row[:, None], (outputs, 1, 1, 1)), bias) for row in target]
    result = b.reshape(b.transpose(b.concat(phases, 2), [0, 1, 3, 2]), [batch, outputs, count * tile])
    return b.unsqueeze(b.take(result, 2, 0, size), 5 - axis)
