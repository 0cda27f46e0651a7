"""Works out bounds on the results of arithmetic. They are what proves a guard needless."""

from __future__ import annotations

import math

from onnx2mnn.transforms.ir import dtypes
from onnx2mnn.transforms.ir.dtypes import BOOL, Bounds, DType, magnitude, within
from onnx2mnn.transforms.ir.graph import Value

_FLOAT_SLACK = 1e-6


def fit_to_type(bounds: Bounds | None, dtype: DType) -> Bounds | None:
    """Turn exact bounds into those of a computed value of the type, which rounds or, as an integer, may wrap."""
    if bounds is None or not bounds[0] <= bounds[1]:
        return None
    if dtypes.is_float(dtype):
        low, high = bounds
        return low * (1 - math.copysign(_FLOAT_SLACK, low)), high * (1 + math.copysign(_FLOAT_SLACK, high))
    return bounds if within(bounds, dtypes.limits_of(dtype)) else None


def cast_bounds(x: Value, to: DType) -> Bounds | None:
    """Return the bounds that `x` has after a cast to the type `to`, if any are known."""
    if to == BOOL:
        return None
    if dtypes.is_float(to):
        return x.bounds if x.is_float or magnitude(x.bounds) <= dtypes.EXACT_IN_FLOAT else fit_to_type(x.bounds, to)
    if not x.is_float:
        return x.bounds if within(x.bounds, dtypes.limits_of(to)) else None
    low, high = x.bounds
    fits = low <= high and within((low, high), dtypes.limits_of(to))
    return (math.trunc(low), math.trunc(high)) if fits else None
