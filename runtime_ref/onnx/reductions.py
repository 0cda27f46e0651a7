"""These kernels compute reductions, running totals and the softmax family."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, Ints, highest_of, lowest_of, slice_axis, to_ints, wrap_axis
from onnx2mnn.runtime_ref.onnx.registry import Kernel, before, kernel, since
from onnx2mnn.runtime_ref.onnx.shapes import flatten

Axes = tuple[int, ...]


def sum_precisely(x: Array, axes: Axes) -> Array:
    """Sum over `axes` and keep them, in float64 for floats.

    Off the last axis NumPy adds one by one, which float32 is too short for.
    """
    return x.sum(axes, np.float64 if x.dtype.kind == "f" else x.dtype, keepdims=True)


def average(x: Array, axes: Axes) -> Array:
    """Average over `axes` and keep them.

    The standard leaves the mean of nothing open; here it is 0, as in ONNX Runtime.
    """
    count = max(math.prod(x.shape[axis] for axis in axes), 1)
    return (x.sum(axes, np.float64, keepdims=True) / count).astype(x.dtype)


def _reduce_max(x: Array, axes: Axes) -> Array:
    return x.max(axes, keepdims=True, initial=lowest_of(x.dtype))


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    x = x.astype(np.float64)
    shift = np.nan_to_num(_reduce_max(x, axes), posinf=0, neginf=0)
    return shift + np.log(sum_precisely(np.exp(x - shift), axes))


_REDUCTIONS: dict[str, Callable[[Array, Axes], Array]] = {
    "ReduceSum": sum_precisely,
    "ReduceMean": average,
    "ReduceMax": _reduce_max,
    "ReduceMin": lambda x, axes: x.min(axes, keepdims=True, initial=highest_of(x.dtype)),
    "ReduceProd": lambda x, axes: x.prod(axes, x.dtype, keepdims=True),
    "ReduceL1": lambda x, axes: sum_precisely(np.abs(x), axes),
    "ReduceL2": lambda x, axes: np.sqrt(sum_precisely(np.square(x, dtype=np.float64), axes)),
    "ReduceSumSquare": lambda x, axes: sum_precisely(x * x, axes),
    "ReduceLogSum": lambda x, axes: np.log(sum_precisely(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduce(
    function: Kernel, x: Array, axes: Ints | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
) -> Array:
    chosen = tuple({wrap_axis(x, axis) for axis in to_ints(() if axes is None else axes)})
    if not chosen and not noop_with_empty_axes:
        chosen = tuple(range(x.ndim))
    y = np.asarray(function(x, chosen)).astype(x.dtype, copy=False)
    return y if keepdims else y.squeeze(chosen)


def _arg_extreme(function: Kernel, x: Array, *, axis: int, keepdims: int, select_last_index: int = 0) -> Array:
    index = function(np.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims)).astype(np.int64)
    return x.shape[axis] - 1 - index if select_last_index else index


def _accumulate(function: Any, x: Array, axis: Array, *, exclusive: int, reverse: int) -> Array:
    at = axis.item()
    x = np.flip(x, at) if reverse else x
    if exclusive:
        x = np.roll(x, 1, at)
        slice_axis(x, at, slice(1))[...] = function.identity
    y = function.accumulate(x, at, x.dtype)
    return np.flip(y, at) if reverse else y


def softmax(x: Array, axis: int = -1) -> Array:
    powers = np.exp(x - _reduce_max(x, (axis,)))
    powers /= sum_precisely(powers, (axis,)).astype(x.dtype)
    return powers


def _log_softmax(x: Array, axis: int) -> Array:
    shifted = x - _reduce_max(x, (axis,))
    return shifted - np.log(sum_precisely(np.exp(shifted), (axis,))).astype(x.dtype)


def _hardmax(x: Array, axis: int) -> Array:
    y = np.zeros_like(x)
    if x.size:
        np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
    return y


def _apply_to_trailing_axes(function: Kernel, x: Array, *, axis: int) -> Array:
    return function(flatten(x, axis=axis), 1).reshape(x.shape)


for _name, _function in _REDUCTIONS.items():
    kernel(_name, widen=True)(functools.partial(_reduce, _function))
kernel("ArgMax", widen=True)(functools.partial(_arg_extreme, np.argmax))
kernel("ArgMin", widen=True)(functools.partial(_arg_extreme, np.argmin))
kernel("CumSum", widen=True)(functools.partial(_accumulate, np.add))
kernel("CumProd", widen=True)(functools.partial(_accumulate, np.multiply))
for _name, _family in {"Softmax": softmax, "LogSoftmax": _log_softmax, "Hardmax": _hardmax}.items():
    kernel(_name, opsets=since(13), widen=True)(_family)
    kernel(_name, opsets=before(13), widen=True)(functools.partial(_apply_to_trailing_axes, _family))
