"""Computes the error function, which NumPy lacks, from a table of short Taylor series."""

from __future__ import annotations

import functools
import math

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array

_STEPS = 256  # series per unit
_END = 6  # from here on, erf is 1 in double precision
_CHUNK = 1 << 14  # keeps the temporaries in the cache


@functools.cache
def _coefficients() -> list[Array]:
    """Return the Taylor coefficients of erf at each point of the table.

    Its n-th derivative is (-1)^(n-1) Hermite(n-1, x) 2/sqrt(pi) exp(-x^2).
    """
    x = np.arange(_END * _STEPS + 1) / _STEPS
    rows = [np.array([math.erf(point) for point in x])]
    previous, derivative = 0 * x, 2 / math.sqrt(math.pi) * np.exp(-x * x)
    for n in range(1, 7):
        rows.append(derivative / (math.factorial(n) * _STEPS**n))
        previous, derivative = derivative, -2 * (x * derivative + (n - 1) * previous)
    return rows


def erf(x: Array) -> Array:
    *lower, top = _coefficients()[: 7 if x.dtype == np.float64 else 4]
    flat = x.reshape(-1)
    result = np.empty_like(flat)
    for start in range(0, flat.size, _CHUNK):
        part = flat[start : start + _CHUNK].astype(np.float64)
        offset = np.minimum(np.abs(part), _END) * _STEPS
        nearest = np.rint(offset)
        offset -= nearest
        index = np.fmax(nearest, 0).astype(np.intp)  # NaN spreads through the offset
        total = top.take(index)
        for row in reversed(lower):
            total *= offset
            total += row.take(index)
        result[start : start + _CHUNK] = np.copysign(total, part)
    return result.reshape(x.shape)
