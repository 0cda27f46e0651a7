"""These elementwise functions follow the runtime's x86 kernels, where those differ from NumPy."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from onnx2mnn.runtime_ref.mnn.call import LANES
from onnx2mnn.runtime_ref.mnn.faults import KernelFault
from onnx2mnn.schema.lazy import Array, cut

EXP_LIMIT = 87
_ERF_STEPS, _ERF_RANGE = 1024, 4  # erf(4) is 1 in float32


def to_int32(x: Array) -> Array:
    """Truncate floats to int32. NaN and anything out of range give the smallest int32."""
    return np.where(np.abs(x) < 2.0**31, x, -(2.0**31)).astype(np.int32)


def view_as_float(x: Array) -> Array:
    """Read the bits of an input as float32 without converting them, as a kernel that knows only floats does."""
    if x.itemsize != 4:
        raise KernelFault(f"it would read a {x.dtype} input as float32")
    return x.view(np.float32)


def round_half_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def clamp(x: Array, low: float, high: float) -> Array:
    """Clamp as the runtime does, which takes NaN to the upper bound."""
    return np.asarray(np.fmax(np.fmin(x, high), low))


def leaky_relu(x: Array, slope: Any) -> Array:
    """Compute the runtime's leaky ReLU. NaN gives 0, and -inf times a slope of 0 gives NaN."""
    return np.asarray(np.fmax(x, 0) + np.fmin(x, 0) * slope)


def exp(x: Array) -> Array:
    """Compute the runtime's exponential, which is never 0 or inf. NaN gives the smallest result."""
    powers = np.asarray(np.fmax(x, -EXP_LIMIT))
    np.exp(np.fmin(powers, EXP_LIMIT, out=powers), out=powers)
    return powers


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + exp(-x)))


def silu(x: Array) -> Array:
    return np.asarray(x / (1 + exp(-x)))


def tanh(x: Array) -> Array:
    power = exp(-2 * x)
    return np.asarray((1 - power) / (1 + power))


def gelu(x: Array) -> Array:
    """Compute the runtime's GELU: the tanh form, with tanh as Lambert's continued fraction to seven terms."""
    inner = np.clip((x * x * x * 0.044715 + x) * 0.79788458, -5, 5)
    square = inner * inner
    above = (((square + 378) * square + 17325) * square + 135135) * inner
    below = ((square * 28 + 3150) * square + 62370) * square + 135135
    return np.asarray((np.clip(above / below, -1, 1) + 1) * x * 0.5)


@functools.cache
def _erf_tables() -> tuple[Array, Array]:
    points = np.arange(_ERF_RANGE * _ERF_STEPS + 1) / _ERF_STEPS
    slopes = 2 / math.sqrt(math.pi) * np.exp(-points * points)
    return np.array([math.erf(point) for point in points], np.float32), slopes.astype(np.float32)


def erf(x: Array) -> Array:
    """Compute the error function, from two Taylor terms at the nearest tabulated point, which is exact to float32."""
    values, slopes = _erf_tables()
    size = np.minimum(np.abs(x), _ERF_RANGE)
    nearest = np.rint(size * _ERF_STEPS)
    rows, point = nearest.astype(np.intp), nearest / _ERF_STEPS
    gap = size - point
    result = values.take(rows, mode="clip") + slopes.take(rows, mode="clip") * gap * (1 - point * gap)
    return np.asarray(np.copysign(result, x))


def softmax(x: Array, axis: int) -> Array:
    """Compute the runtime's softmax.

    Whole vectors take the clamped exponential, and the entries after them the true one.
    """
    peak = np.fmax.reduce(x, axis, keepdims=True, initial=np.finfo(np.float32).min)
    powers = x - peak
    vectors = cut(powers, axis, 0, x.shape[axis] // LANES * LANES)
    np.fmax(vectors, -EXP_LIMIT, out=vectors)
    np.exp(powers, out=powers)
    return np.asarray(powers * (1 / (powers.sum(axis, keepdims=True) + np.float32(1e-20))))


def sum_in_order(x: Array, lanes: int = 1) -> Array:
    """Sum the middle of three axes as the runtime does: one term after another, in each of `lanes` partial sums."""
    outer, length, inner = x.shape
    if length < 2 * lanes:
        return np.asarray(x.sum(1))
    even = length // lanes * lanes
    terms = x[:, :even].reshape(outer, even // lanes, lanes * inner)
    # NumPy adds in order too, except along a contiguous axis, where it adds in pairs.
    partial = np.ascontiguousarray(terms).sum(1) if lanes * inner > 1 else terms.cumsum(1)[:, -1]
    return np.asarray(partial.reshape(outer, lanes, inner).sum(1) + x[:, even:].sum(1))
