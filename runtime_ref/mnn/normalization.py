"""These kernels compute LayerNorm, Scale and LRN."""

from __future__ import annotations

import math

import numpy as np

from onnx2mnn.runtime_ref.mnn.call import PACKED, OpCall, Tensor, is_shuffled, kernel, lay_along, wrap_axis
from onnx2mnn.runtime_ref.mnn.faults import NotSimulated, Unreproduced, require
from onnx2mnn.runtime_ref.mnn.pooling import PoolAxis, sum_windows
from onnx2mnn.schema import params
from onnx2mnn.schema.decode import decode_pair
from onnx2mnn.schema.lazy import Array

_LONG_ROW, _DRIFT_PER_TERM = 4096, 2.0**-27


def _normalize_rows(call: OpCall, x: Array, width: int) -> Array:
    """Normalise each run of `width` values. The same gamma and beta apply to every run."""
    table = call.table(params.LayerNorm)
    if not x.size:
        return x
    rows = x.reshape(-1, width)
    if not table.rms:
        means = rows.mean(1, keepdims=True)
        rows = rows - means
        drifts = np.abs(means[:, 0]) * width * _DRIFT_PER_TERM > 0.1 * math.sqrt(table.epsilon)
        if width > _LONG_ROW and (np.square(rows[drifts]).mean(1) < table.epsilon).any():
            raise Unreproduced("flat-row-drifts", "the mean of a long, flat row drifts by more than its spread")
    rows = rows * (1 / np.sqrt(np.square(rows).mean(1, keepdims=True) + table.epsilon))
    gamma, beta = call.load_weights(lambda: decode_pair(table.gamma, table.beta, table.external, call.session.file))
    if gamma.size and beta.size:
        require(min(gamma.size, beta.size) >= width, f"it would read {width} values of a gamma of {gamma.size}")
        rows *= gamma[:width]
        rows += beta[:width]
    return np.asarray(rows).reshape(x.shape)


@kernel("LayerNorm", floats=True)
def layer_norm(call: OpCall, x: Array, residual: Array | None = None) -> Array | list[Tensor]:
    table = call.table(params.LayerNorm)
    if PACKED in (call.inputs[0].layout, call.op.default_layout):
        return _normalize_packed(call, x, residual)
    require(residual is None, "only the NC4HW4 form takes a second input")
    axes = [wrap_axis(axis, x.ndim) for axis in table.axes or ()]
    trailing = list(range(x.ndim - len(axes), x.ndim))
    if not axes or axes[-1] == x.ndim - 1:  # then only the number of axes counts
        width = math.prod(x.shape[1:]) // table.group if table.group > 1 else math.prod(x.shape[x.ndim - len(axes) :])
        return _normalize_rows(call, x, width)
    moved = np.moveaxis(x, axes, trailing)
    return np.moveaxis(_normalize_rows(call, moved, math.prod(x.shape[axis] for axis in axes)), trailing, axes)


def _normalize_packed(call: OpCall, x: Array, residual: Array | None) -> list[Tensor]:
    """Normalise [tokens, features]. A second input is added first, and the sum is returned too."""
    require(math.prod(x.shape[2:]) == 1, "it would take an NC4HW4 input for [tokens, features, 1, 1]")
    for tensor in call.inputs:
        require(is_shuffled(tensor) == (len(x) > 1), "it would read its input as NC4HW4, which it is not")
    sums = [] if residual is None else [x + residual]
    return [Tensor(y, PACKED) for y in (*sums, _normalize_rows(call, sums[0] if sums else x, x.shape[1]))]


@kernel("Scale", accepts="packed", floats=True)
def scale(call: OpCall, x: Array) -> Array:
    table = call.table(params.Scale)
    factor, bias = call.load_weights(lambda: decode_pair(table.scale, table.bias, table.external, call.session.file))
    require(factor.size >= x.shape[1], f"it has {factor.size} factors for {x.shape[1]} channels")
    y = x * lay_along(factor[: x.shape[1]], 1, x.ndim)
    return np.asarray(y + lay_along(bias[: x.shape[1]], 1, x.ndim) if bias.size else y)


@kernel("LRN", floats=True)
def local_response_norm(call: OpCall, x: Array) -> Array:
    table = call.table(params.Lrn)
    if table.region_type:
        raise NotSimulated("normalisation within a channel")
    sums = sum_windows(np.square(x), 1, PoolAxis(x.shape[1], table.size, 1, table.size // 2, x.shape[1]))
    return np.asarray(x * (sums * (table.alpha / table.size) + table.bias) ** -table.beta)
