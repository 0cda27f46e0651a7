"""Computes a long 1-D convolution with fewer products, by the Toom-Cook method.

The signal is cut into tiles. Each tile and each filter is evaluated as a polynomial at a few points, the values are
multiplied by one dense layer for each point, and the tile of results is interpolated from them.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.backend.compilation import Compilation, depends_on_data
from onnx2mnn.transforms.backend.guarding import apply_activation, apply_guarded, guard
from onnx2mnn.transforms.backend.kernels.costs import (
    Choices,
    CostModel,
    Form,
    allot_weights,
    assume_channels,
    build_cheapest,
    guess_size,
    may_change_weights,
)
from onnx2mnn.transforms.backend.kernels.winograd import error_shows
from onnx2mnn.transforms.backend.quirk import ON_CPU, Quirk
from onnx2mnn.transforms.ir import Builder, Value
from onnx2mnn.transforms.ir.ops import Conv, Measure

_POINTS = 0, 1, -1, 2, -2, 0.5, -0.5
"""Infinity is one more. With further points the rounding error would grow fast."""
_DENSE = Conv(strides=(2, 1))
"""The stride changes nothing on one row, but avoids Vulkan's 1x1 kernel on images, which is wrong once a size grows."""
_PIECE = 4
"""A long filter is cut into pieces of this many taps. They are as long as a tile, and so share the tiles' values."""
_TRAFFIC = 64
"""What the passes through memory cost x86 for each vector of the signal and the result, beyond their instructions."""


class _Tiling(NamedTuple):
    """Gives `tile` results at a time, from a `piece` of a filter."""

    tile: int
    piece: int


@guard(Conv, Quirk.slowness("no-1d-winograd", "Only a square kernel gets Winograd's method.", on=ON_CPU))
def convolve_by_toom_cook(b: Builder, y: Value) -> Value | None:
    """Build the method from depthwise and dense convolutions, between two layers where no op magnifies its error."""
    return build_cheapest(b, y, *choice) if (choice := _list_choices(b, y)) else None


def share_out_weights(context: Compilation) -> None:
    """Keep the weights that a file may add for the layers that gain most by them, which are the last of a vocoder."""
    b = Builder(context, context.graph)
    layers = [op.outputs[0] for op in context.graph.walk() if isinstance(op.prim, Conv)]
    allot_weights(context, {y: _list_choices(b, y) for y in layers})


def _list_choices(b: Builder, y: Value) -> Choices | None:
    prim, (x, weight, _) = y.prim_as(Conv), y.args
    axis = 3 if weight.length(2) == 1 else 2
    is_signal = x.dims[5 - axis] == y.dims[5 - axis] == weight.length(5 - axis) == 1 < weight.length(axis)
    if not (prim.is_standard and prim.strides == (1, 1) and is_signal and may_change_weights(b, y)):
        return None
    if prim.may_see_only_padding(x, weight) or error_shows(b, y, is_slight=True):
        return None
    costs, length = CostModel.for_target(b), guess_size(y.dims[axis])
    plain = costs.price_convolution(length, weight.length(1), weight.length(0), weight.length(axis))
    return Choices(plain, list(_list_forms(b, y, axis, costs, length)))


def _list_forms(b: Builder, y: Value, axis: int, costs: CostModel, length: int) -> Iterator[Form]:
    outputs, inputs, taps = map(y.args[1].length, (0, 1, axis))
    is_dilated = y.prim_as(Conv).dilations[axis - 2] > 1
    whole = [_Tiling(tile, taps) for tile in range(2, len(_POINTS) - taps + 3)]
    for tiling in [*whole, *[_Tiling(_PIECE, _PIECE)] * (taps > _PIECE)]:
        tile, points, pieces = tiling.tile, tiling.tile + tiling.piece - 1, math.ceil(taps / tiling.piece)
        count = math.ceil(length / tile)
        cost = points * (
            costs.price_depthwise(count * inputs, points) + costs.price_convolution(count, inputs, outputs, pieces)
        )
        cost += _estimate_interpolating_ops(points, tile) * costs.price_arithmetic(count * outputs)
        cost += costs.price_copy(count * outputs * 2 * tile + length * inputs, is_in_vectors=True)
        cost += (_TRAFFIC + is_dilated * _TRAFFIC // 2) * length * (inputs + outputs) / costs.lanes
        weights = points * (inputs * outputs * pieces + points * inputs + 2 * outputs)
        yield Form(cost, weights, functools.partial(_convolve, b, y, axis, tiling))


def _make_transforms(tile: int, taps: int) -> tuple[Array, Array]:
    """Return the matrices for the signal and for the filter. The first keeps the size of its operand."""
    count = tile + taps - 1

    def evaluate(terms: int) -> Array:
        return np.vstack([np.vander(np.array(_POINTS[: count - 1], float), terms, increasing=True), np.eye(terms)[-1]])

    source = np.linalg.inv(evaluate(count)).T
    gain = 2 ** np.round(np.log2(np.linalg.norm(source, axis=1, keepdims=True)))
    return source / gain, evaluate(taps) * gain


def _interpolate(products: Sequence[Value], tile: int) -> Iterator[Value]:
    """Yield each result of a tile, as the sum of the products times that power of their points.

    Two opposite points share their sum for the even powers, and their difference for the odd ones.
    """
    at_zero, *finite, at_infinity = products
    pairs = [(x + z, x - z) for x, z in zip(finite[::2], finite[1::2])] + [(finite[-1],) * 2] * (len(finite) % 2)
    for power in range(tile):
        terms = [pair[power % 2] * point**power for point, pair in zip(_POINTS[1::2], pairs)]
        yield functools.reduce(operator.add, terms + [at_zero] * (power == 0) + [at_infinity] * (power == tile - 1))


def _estimate_interpolating_ops(points: int, tile: int) -> int:
    """Return about how many ops `_interpolate` builds.

    Each point takes a sum or a difference. For each result, the four points 0, 1, -1 and infinity then need no factor,
    and each further pair takes one product and one sum.
    """
    return points + tile * (points - 4)


def _convolve(b: Builder, y: Value, axis: int, tiling: _Tiling) -> Value:
    """Build one form. The phases of a dilated convolution are laid end to end, as one signal."""
    prim, (x, weight, _) = y.prim_as(Conv), y.args
    outputs, inputs, taps = map(weight.length, (0, 1, axis))
    before, after, step = prim.pads[axis - 2], prim.pads[axis], prim.dilations[axis - 2]
    batch, length = b.dim(x, 0), b.dim(x, axis)
    if isinstance(length, Value) and depends_on_data(b, length):  # each op that it sized would split the model
        length = b.as_size(b.gather(b.apply(Measure(), x), b.const(axis)))
    signal = b.reshape(assume_channels(b, x, inputs), [batch, inputs, 1, length])
    if step == 1:
        result = _convolve_in_tiles(b, y, signal, (before, after), tiling)
    else:
        each = (length + before + after + step - 1) // step
        signal = b.pad(signal, [(0, 0), (0, 0), (0, 0), (before, each * step - length - before)])
        phases = b.transpose(b.reshape(signal, [batch, inputs, each, step]), [0, 1, 3, 2])
        result = _convolve_in_tiles(b, y, b.reshape(phases, [batch, inputs, 1, step * each]), (0, taps - 1), tiling)
        phases = b.reshape(b.take(result, 2, 0, step * each), [batch, outputs, step, each])
        result = b.reshape(b.transpose(phases, [0, 1, 3, 2]), [batch, outputs, each * step])
    result = b.take(result, 2, 0, length + before + after - (taps - 1) * step)
    return b.assume(b.unsqueeze(result, 5 - axis), shape=y.shape)


def _convolve_in_tiles(b: Builder, y: Value, signal: Value, pads: tuple[int, int], tiling: _Tiling) -> Value:
    """Convolve an image of one row by the filters of `y`, giving [N, C, L] with up to a tile of results too many."""
    (tile, piece), (_, weight, bias) = tiling, y.args
    outputs, inputs = weight.length(0), weight.length(1)
    source, filters = _make_transforms(tile, piece)
    taps = weight.array().reshape(outputs, inputs, -1)
    spare = -taps.shape[2] % piece
    pieces = np.pad(taps, [(0, 0), (0, 0), (0, spare)]).reshape(outputs, inputs, -1, piece)

    def convolve(conv: Conv, operand: Value, kernel: Array, shift: Value | None = None) -> Value:
        shift = b.const(np.zeros(len(kernel), np.float32)) if shift is None else shift
        return apply_guarded(b, conv, operand, b.const(kernel.astype(np.float32), weight.dtype), shift)[0]

    evaluating = Conv(strides=(1, tile), pads=(0, pads[0], 0, pads[1] + spare + tile - 1), group=inputs)
    products = []
    for at, (row, powers) in enumerate(zip(source, filters)):
        values = convolve(evaluating, signal, np.tile(row, (inputs, 1, 1, 1)))
        shift = bias if at == _POINTS.index(1) else None  # every result has that product once
        products.append(convolve(_DENSE, values, np.tensordot(pieces, powers, 1)[:, :, None], shift))
    phases = [apply_activation(b, phase, y.prim_as(Conv)) for phase in _interpolate(products, tile)]
    sizes = [b.dim(signal, 0), outputs, b.dim(products[0], 3) * tile]
    return b.reshape(b.transpose(b.concat(phases, 2), [0, 1, 3, 2]), sizes)
