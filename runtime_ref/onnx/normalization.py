"""These kernels compute the normalisation layers."""

from __future__ import annotations

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, add_optional, lay_along, numpy_type, wrap_axis
from onnx2mnn.runtime_ref.onnx.halves import narrow, wide
from onnx2mnn.runtime_ref.onnx.reductions import Axes, average, sum_precisely
from onnx2mnn.runtime_ref.onnx.registry import before, kernel, since


def _moments(x: Array, axes: Axes) -> tuple[Array, Array]:
    mean = average(x, axes)
    return mean, average(np.square(x - mean), axes)


def _standardize(x: Array, axes: Axes, epsilon: float) -> Array:
    mean, variance = _moments(x, axes)
    return (x - mean) / np.sqrt(variance + epsilon)


def _scale_channels(x: Array, scale: Array, bias: Array) -> Array:
    return x * lay_along(scale, 1, x.ndim) + lay_along(bias, 1, x.ndim)


@kernel("BatchNormalization", widen=True)
def batch_normalization(
    x: Array,
    *parameters: Array,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
    output_count: int,
) -> tuple[Array, ...]:
    spatial = spatial or parameters[0].ndim == 1  # as MXNet writes it
    shaped = [lay_along(p, 1, x.ndim) if spatial and x.ndim > 1 else p for p in parameters]
    scale, bias, mean, variance = (p.astype(x.dtype, copy=False) for p in shaped)
    statistics = []
    if training_mode or output_count > 1:  # before opset 14, asking for the statistics is what selects training
        mean, variance = _moments(x, (0, *range(2, x.ndim)) if spatial else (0,))
        for old, new in zip(parameters[2:], (mean, variance)):
            statistics.append(old * momentum + new.reshape(old.shape).astype(old.dtype) * (1 - momentum))
        statistics += [saved.reshape(parameters[2].shape) for saved in (mean, 1 / np.sqrt(variance + epsilon))]
    y = x - mean
    y *= scale / np.sqrt(variance + epsilon)
    y += bias
    return y, *statistics


@kernel("InstanceNormalization", widen=True)
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float) -> Array:
    return _scale_channels(_standardize(x, tuple(range(2, x.ndim)), epsilon), scale, bias)


@kernel("GroupNormalization", opsets=since(21), widen=True)
def group_normalization(
    x: Array, scale: Array, bias: Array, *, epsilon: float, num_groups: int, stash_type: int = 1
) -> Array:
    groups = x.reshape(len(x), num_groups, x.shape[1] // num_groups, *x.shape[2:])
    return _scale_channels(_standardize(groups, tuple(range(2, groups.ndim)), epsilon).reshape(x.shape), scale, bias)


@kernel("GroupNormalization", opsets=before(21), widen=True)
def group_normalization_per_group(x: Array, scale: Array, bias: Array, *, epsilon: float, num_groups: int) -> Array:
    scale, bias = (np.repeat(p, x.shape[1] // p.size) for p in (scale, bias))
    return group_normalization(x, scale, bias, epsilon=epsilon, num_groups=num_groups)


@kernel("LayerNormalization")
def layer_normalization(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, Array, Array]:
    values, stash = wide(x), numpy_type(stash_type)
    mean, variance = _moments(values, tuple(range(wrap_axis(x, axis), x.ndim)))
    inverse = 1 / np.sqrt(variance + epsilon)
    y = add_optional((values - mean) * inverse * wide(scale), wide(bias))
    return narrow(y, x), mean.astype(stash), inverse.astype(stash)


@kernel("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, Array]:
    values = wide(x)
    inverse = 1 / np.sqrt(average(values * values, tuple(range(wrap_axis(x, axis), x.ndim))) + epsilon)
    return narrow(values * inverse * wide(scale), scale), inverse.astype(numpy_type(stash_type))


@kernel("MeanVarianceNormalization", opsets=since(9), widen=True)
def mean_variance_normalization(x: Array, *, axes: list[int], epsilon: float = 1e-9) -> Array:
    mean, variance = _moments(x, tuple(axes or range(x.ndim)))
    return (x - mean) / (np.sqrt(variance) + epsilon)


@kernel("MeanVarianceNormalization", opsets=before(9), widen=True)
def experimental_mean_variance_normalization(
    x: Array, *, across_channels: int = 0, normalize_variance: int = 1
) -> Array:
    mean, variance = _moments(x, (0, 1, 2, 3) if across_channels else (0, 2, 3))
    return (x - mean) / (np.sqrt(variance) + 1e-9) if normalize_variance else x - mean


@kernel("LpNormalization", widen=True)
def lp_normalization(x: Array, *, axis: int, p: int) -> Array:
    norm = sum_precisely(np.abs(x) ** p, (axis,)) ** (1 / p)
    return np.where(norm == 0, 0, x / norm).astype(x.dtype)


@kernel("LRN", widen=True)
def lrn(x: Array, *, alpha: float, beta: float, bias: float, size: int) -> Array:
    squares, channels = x * x, x.shape[1]
    sums = np.zeros_like(x)
    for shift in range(max(-((size - 1) // 2), 1 - channels), min(size // 2 + 1, channels)):
        sums[:, max(-shift, 0) : channels - max(shift, 0)] += squares[:, max(shift, 0) : channels + min(shift, 0)]
    return x / (bias + alpha / size * sums) ** beta
