"""These kernels compute pooling of any rank."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, check_size, lay_along, lowest_of, slice_axis, to_ints
from onnx2mnn.runtime_ref.onnx.reductions import average, sum_precisely
from onnx2mnn.runtime_ref.onnx.registry import Kernel, kernel
from onnx2mnn.runtime_ref.onnx.window import WindowAxis, iterate_taps, pad_for_windows, place_windows


def _place_pool_windows(x: Array, window: dict[str, Any]) -> list[WindowAxis]:
    """Place a pool's windows, with their count rounded towards zero as in ONNX Runtime and ONNX's shape inference."""
    return place_windows(x.shape[2:], **window, may_overhang=True)


def _pool(function: Kernel, x: Array, axes: Sequence[WindowAxis], fill: Any) -> Array:
    """Pool one axis at a time, as sums and maxima allow."""
    x = pad_for_windows(x, axes, fill)
    for i, axis in enumerate(axes, 2):
        x = functools.reduce(function, (slice_axis(x, i, axis.tap(k)) for k in range(axis.kernel)))
    return x


@kernel("MaxPool", widen=True)
def max_pool(x: Array, *, storage_order: int = 0, output_count: int, **window: Any) -> Array:
    axes = _place_pool_windows(x, window)
    y = _pool(np.maximum, x, axes, lowest_of(x.dtype))
    if output_count < 2:
        return y
    plane = math.prod(x.shape[2:])
    places = np.arange(plane).reshape(x.shape[2:], order="F" if storage_order else "C")
    planes = np.arange(len(x) * x.shape[1]).reshape(x.shape[:2])
    places = pad_for_windows(np.add.outer(planes * plane, places), axes, -1)
    values, indices = pad_for_windows(x, axes, lowest_of(x.dtype)), np.full(y.shape, -1, np.int64)
    for tap in iterate_taps(axes):
        indices = np.where((indices < 0) & (values[tap] == y), places[tap], indices)
    return y, indices


@kernel("AveragePool", widen=True)
def average_pool(x: Array, *, count_include_pad: int = 0, **window: Any) -> Array:
    axes = _place_pool_windows(x, window)
    y = _pool(np.add, x, axes, 0)
    if count_include_pad and window.get("ceil_mode") and any(axis.dilation > 1 for axis in axes):
        # Does what ceil_mode overhangs count as padding? PyTorch and ONNX Runtime say no. The standard's tests ask
        # only of a dilated window, which PyTorch does not have, and say yes.
        return y / math.prod(axis.kernel for axis in axes)
    divisor = np.ones((), x.dtype)
    for i, axis in enumerate(axes, 2):
        met = np.add.outer(np.arange(axis.count) * axis.stride, np.arange(axis.kernel) * axis.dilation) - axis.begin
        low, high = (-axis.begin, axis.size + axis.end) if count_include_pad else (0, axis.size)
        divisor = divisor * lay_along(((met >= low) & (met < high)).sum(1).astype(x.dtype), i, x.ndim)
    return y / np.maximum(divisor, 1)


@kernel("LpPool", widen=True)
def lp_pool(x: Array, *, p: int, **window: Any) -> Array:
    return _pool(np.add, np.abs(x) ** p, _place_pool_windows(x, window), 0) ** (1 / p)


@kernel("GlobalAveragePool", widen=True)
def global_average_pool(x: Array) -> Array:
    return average(x, tuple(range(2, x.ndim)))


@kernel("GlobalMaxPool", widen=True)
def global_max_pool(x: Array) -> Array:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


@kernel("GlobalLpPool", widen=True)
def global_lp_pool(x: Array, *, p: int) -> Array:
    return (sum_precisely(np.abs(x) ** p, tuple(range(2, x.ndim))) ** (1 / p)).astype(x.dtype)


@kernel("MaxUnpool")
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    rank = x.ndim - 2
    axes = enumerate(zip(x.shape[2:], kernel_shape, strides or [1] * rank, strict=True))
    natural = (*x.shape[:2], *((count - 1) * stride + size - sum(pads[i::rank]) for i, (count, size, stride) in axes))
    shape = natural if output_shape is None else to_ints(output_shape)
    check_size(shape, x.dtype)
    y = np.zeros(shape, x.dtype)
    y.reshape(-1)[indices] = x
    return y
