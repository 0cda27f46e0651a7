"""Says how each op passes a gradient from its results back to its operands.

The gradients only rank errors, so they need not be exact. An op without a rule of its own passes on noise of the
right size. A pullback keeps as few arrays as it can, since those of a whole run are alive together.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from onnx2mnn.runtime_ref.mnn import convolution
from onnx2mnn.runtime_ref.mnn.call import COPIES, KERNELS, OpCall, Tensor
from onnx2mnn.runtime_ref.mnn.linear import multiply_matrices
from onnx2mnn.schema import params
from onnx2mnn.schema.decode import decode_pair
from onnx2mnn.schema.enums import BinaryKind, PoolKind, ReduceKind, UnaryKind
from onnx2mnn.schema.geometry import KernelWindow, read_windows
from onnx2mnn.schema.lazy import Array

Gradients: TypeAlias = Mapping[int, Array]
"""Gradients by the position of their operand or result."""
Pullback: TypeAlias = Callable[[Gradients], Gradients]

_STEP = 1e-3
"""The step of a finite difference, as a share of the operand's size."""
_ROUNDINGS = UnaryKind.FLOOR, UnaryKind.CEIL, UnaryKind.ROUND


class _Step(NamedTuple):
    """One call of an op. `live` has the positions of the operands that need a gradient."""

    call: OpCall
    operands: list[Array]
    results: list[Array]
    live: list[int]

    def run_with(self, at: int, operand: Array) -> list[Array]:
        operands = [*self.operands[:at], np.asarray(operand), *self.operands[at + 1 :]]
        return [y.data for y in self.call.evaluate(KERNELS[self.call.op.type], operands)]


def make_pullback(
    call: OpCall, results: Sequence[Tensor], is_live: Sequence[bool], random: np.random.Generator
) -> Pullback:
    live = [at for at, flag in enumerate(is_live) if flag]
    step = _Step(call, [x.data for x in call.inputs], [y.data for y in results], live)
    rule = _RULES.get(call.op.type)
    return (rule and rule(step)) or _pull_noise(step, random)


def _sum_to_shape(gradient: Array, shape: Sequence[int]) -> Array:
    """Sum a gradient over the axes along which its operand was broadcast."""
    padded = (1,) * (gradient.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, size in enumerate(padded) if size != gradient.shape[axis])
    return np.asarray(gradient.sum(axes) if axes else gradient).reshape(shape)


def _measure_size(x: Array) -> np.float32:
    """Return a typical magnitude of `x`, which masks do not move."""
    return np.float32(np.median(np.abs(x.flat[:: max(x.size // 251, 1)])) or 1e-3)


def _pull_noise(step: _Step, random: np.random.Generator) -> Pullback:
    """Move each operand at random, and pass back noise that is as large as the effect says that the gradient is."""

    def pull(arrived: Gradients) -> Gradients:
        passed = {}
        for at in step.live:
            x = step.operands[at]
            size, (signs, noise) = _STEP * _measure_size(x), random.choice(np.array([-1, 1], np.float32), (2, *x.shape))
            moved = step.run_with(at, x + size * signs)
            same = [n for n in arrived if moved[n].shape == step.results[n].shape]
            effects = (np.nan_to_num(arrived[n] * (moved[n] - step.results[n]) / size) for n in same)
            passed[at] = noise * np.float32(math.sqrt(sum(np.square(z, dtype=float).sum() for z in effects) / x.size))
        return passed

    return pull


def _pull_reshaped(step: _Step) -> Pullback:
    shape = step.operands[0].shape
    return lambda arrived: {0: arrived[0].reshape(shape)}


def _pull_moved(step: _Step) -> Pullback:
    """Run an op that only moves elements on their serial numbers, which shows where each has gone."""
    zero, shapes = np.float32(0), {at: step.operands[at].shape for at in step.live}
    hollow = [np.broadcast_to(zero, x.shape) if x.dtype == np.float32 else x for x in step.operands]
    inputs = [x._replace(data=data) for x, data in zip(step.call.inputs, hollow)]
    step = _Step(OpCall(step.call.node, inputs, step.call.session), hollow, [], step.live)

    def pull(arrived: Gradients) -> Gradients:
        passed = {}
        for at, shape in shapes.items():
            count = math.prod(shape) + 1
            moved = step.run_with(at, np.arange(1, count, dtype=np.int32).view(np.float32).reshape(shape))
            sums = sum(np.bincount(moved[n].view(np.int32).ravel(), g.ravel(), count) for n, g in arrived.items())
            passed[at] = np.asarray(sums)[1:].astype(np.float32).reshape(shape)
        return passed

    return pull


def _pull_elementwise(step: _Step) -> Pullback:
    """Multiply by each operand's slope. A rounding passes the gradient on, since on average it follows its operand."""
    table, y = step.call.op.main, step.results[0]
    kind = table.kind if isinstance(table, params.Binary) else None
    is_cut = y > 0 if isinstance(table, params.Binary) and table.activation else None
    slopes: dict[int, Array | None] = {}
    for at in step.live:
        x = step.operands[at]
        if kind in (BinaryKind.ADD, BinaryKind.SUB) or (isinstance(table, params.Unary) and table.kind in _ROUNDINGS):
            slopes[at] = np.array(-1, np.float32) if kind == BinaryKind.SUB and at else None
        elif kind == BinaryKind.MUL:
            slopes[at] = step.operands[1 - at]
        else:
            size = _STEP * (np.abs(x) + _measure_size(x))
            slopes[at] = np.nan_to_num((step.run_with(at, x + size)[0] - y) / size, posinf=0, neginf=0)
    shapes = [x.shape for x in step.operands]

    def pull(arrived: Gradients) -> Gradients:
        g = arrived[0] if is_cut is None else arrived[0] * is_cut
        return {at: _sum_to_shape(g if slope is None else g * slope, shapes[at]) for at, slope in slopes.items()}

    return pull


def _pull_product(step: _Step) -> Pullback | None:
    table, (a, b, *_) = step.call.op.main, step.operands
    if min(a.ndim, b.ndim) < 2 or not isinstance(table, params.MatMul | params.BatchMatMul):
        return None
    turns, shapes, live = (table.transpose_a, table.transpose_b), [x.shape for x in step.operands], step.live
    left, right = (x.swapaxes(-1, -2) if turned else x for x, turned in zip((a, b), turns))

    def pull_one(g: Array, at: int) -> Array:
        if at < 2:
            g = multiply_matrices(left.swapaxes(-1, -2), g) if at else multiply_matrices(g, right.swapaxes(-1, -2))
            g = g.swapaxes(-1, -2) if turns[at] else g
        return _sum_to_shape(g, shapes[at])

    return lambda arrived: {at: pull_one(arrived[0], at) for at in live}


def _pull_convolved(step: _Step) -> Pullback | None:
    shape, y = step.operands[0].shape, step.results[0]
    if len(step.operands) > 1 or len(shape) != 4:
        return None
    geometry, weight, _ = convolution.load_parameters(step.call, ())
    windows = read_windows(geometry)
    kernel = [window.kernel for window in windows]
    inputs = weight.size // y.shape[1] // math.prod(kernel)
    groups, positions = shape[1] // inputs, y.shape[2:]
    is_open = (y > 0) & (y < (6 if geometry.relu6 else np.inf)) if geometry.relu or geometry.relu6 else None

    def pull(arrived: Gradients) -> Gradients:
        g = arrived[0] if is_open is None else arrived[0] * is_open
        rows, filters = g.reshape(len(g), groups, g.shape[1] // groups, -1), weight.reshape(groups, -1, inputs, *kernel)
        filters = filters.reshape(*filters.shape[:2], -1).swapaxes(1, 2)
        columns = filters * rows if groups == g.shape[1] else multiply_matrices(filters, rows)
        taps = np.moveaxis(columns.reshape(*shape[:2], *kernel, -1), (2, 3), (0, 1))
        return {0: convolution.overlap_add(taps.__getitem__, (*shape[:2], *positions), windows, shape[2:])}

    return pull


def _pull_pooled(step: _Step) -> Pullback | None:
    table, x, y = step.call.table(params.Pool), step.operands[0], step.results[0]
    if x.ndim != 4:
        return None
    if y.shape[2:] == (1, 1):
        return _spread_evenly(x, y, is_extreme=table.kind == PoolKind.MAX)
    rows, columns = table.pads[:2] if table.pads else (table.pad_y, table.pad_x)
    windows = (
        KernelWindow(table.kernel_y, table.stride_y, 1, rows),
        KernelWindow(table.kernel_x, table.stride_x, 1, columns),
    )

    def pull(arrived: Gradients) -> Gradients:
        sizes = list(map(convolution.covered_length, windows, y.shape[2:]))
        padded = convolution.pad_or_crop(x, (rows, columns), sizes)

        def share(tap: tuple[int, ...]) -> Array:
            if table.kind == PoolKind.AVERAGE:
                return arrived[0] / (table.kernel_y * table.kernel_x)
            taken = convolution.slice_spatial(padded, map(convolution.tap_slice, windows, tap, y.shape[2:]))
            return np.asarray(arrived[0] * (taken == y))

        return {0: convolution.overlap_add(share, y.shape, windows, x.shape[2:])}

    return pull


def _pull_reduced(step: _Step) -> Pullback | None:
    table, x = step.call.table(params.Reduction), step.operands[0]
    if table.axes is None or table.kind not in (
        ReduceKind.SUM,
        ReduceKind.MEAN,
        ReduceKind.MAXIMUM,
        ReduceKind.MINIMUM,
    ):
        return None
    y = step.results[0] if table.keep_dims else np.expand_dims(step.results[0], tuple(table.axes))
    is_extreme = table.kind in (ReduceKind.MAXIMUM, ReduceKind.MINIMUM)
    return _spread_evenly(x, y, is_extreme=is_extreme, is_sum=table.kind == ReduceKind.SUM)


def _spread_evenly(x: Array, y: Array, is_extreme: bool, is_sum: bool = False) -> Pullback:
    """Pull back through a reduction of `x` to `y`, which has kept its axes. The default is a mean."""
    share = x == y if is_extreme else np.broadcast_to(np.float32(1 if is_sum else y.size / x.size), x.shape)
    return lambda arrived: {0: arrived[0].reshape(y.shape) * share}


def _pull_softmax(step: _Step) -> Pullback:
    axis, y = step.call.table(params.Axis).axis, step.results[0]
    return lambda arrived: {0: y * (arrived[0] - (arrived[0] * y).sum(axis, keepdims=True))}


def _pull_normalized(step: _Step) -> Pullback | None:
    table, x = step.call.table(params.LayerNorm), step.operands[0]
    axes = sorted(axis % x.ndim for axis in table.axes or ())
    if len(step.operands) > 1 or table.group > 1 or not axes or axes != list(range(axes[0], x.ndim)):
        return None
    gamma, _ = decode_pair(table.gamma, table.beta, table.external, step.call.session.file)

    def centre(rows: Array) -> Array:
        return rows if table.rms else rows - rows.mean(1, keepdims=True)

    def pull(arrived: Gradients) -> Gradients:
        rows = centre(x.reshape(math.prod(x.shape[: axes[0]]), -1))
        scale = 1 / np.sqrt(np.square(rows).mean(1, keepdims=True) + np.float32(table.epsilon))
        unit, g = rows * scale, arrived[0].reshape(rows.shape) * (gamma[: rows.shape[1]] if gamma.size else 1)
        return {0: (scale * (centre(g) - unit * (g * unit).mean(1, keepdims=True))).reshape(x.shape)}

    return pull


_ELEMENTWISE = "BinaryOp", "ELU", "Eltwise", "PReLU", "ReLU", "ReLU6", "Scale", "Selu", "Sigmoid", "TanH", "UnaryOp"
_RULES: dict[str, Callable[[_Step], Pullback | None]] = {
    **dict.fromkeys([*COPIES, "Gather", "GatherElements", "GatherND", "GatherV2", "Select"], _pull_moved),
    **dict.fromkeys(["Cast", "ExpandDims", "Flatten", "Reshape", "Squeeze", "Unsqueeze"], _pull_reshaped),
    **dict.fromkeys(_ELEMENTWISE, _pull_elementwise),
    **dict.fromkeys(["BatchMatMul", "MatMul"], _pull_product),
    **dict.fromkeys(["Convolution", "ConvolutionDepthwise"], _pull_convolved),
    "ConvertTensor": lambda step: _pull_reshaped(step) if step.operands[0] is step.results[0] else _pull_moved(step),
    "LayerNorm": _pull_normalized,
    "Pooling": _pull_pooled,
    "Reduction": _pull_reduced,
    "Softmax": _pull_softmax,
}
