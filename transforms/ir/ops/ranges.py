"""Bounds on the results of arithmetic. They are what proves a guard needless."""

from __future__ import annotations

import math

from onnx2mnn.transforms.ir import dtypes
from onnx2mnn.transforms.ir.dtypes import BOOL, Bounds, DType, magnitude, within
from onnx2mnn.transforms.ir.graph import Value

_FLOAT_SLACK = 1e-6


def fitted(bounds: Bounds | None, dtype: DType) -> Bounds | None:
    """Exact bounds, as they hold for a computed value of the type, which wraps if it is an integer."""
    if bounds is None or not bounds[0] <= bounds[1]:
        return None
    if dtypes.is_float(dtype):
        low, high = bounds
        return low * (1 - math.copysign(_FLOAT_SLACK, low)), high * (1 + math.copysign(_FLOAT_SLACK, high))
    return bounds if within(bounds, dtypes.limits_of(dtype)) else None


def of_cast(x: Value, to: DType) -> Bounds | None:
    if to == BOOL:
        return None
    if dtypes.is_float(to):
        return x.bounds if x.is_float or magnitude(x.bounds) <= dtypes.EXACT_IN_FLOAT else fitted(x.bounds, to)
    if not x.is_float:
        return x.bounds if within(x.bounds, dtypes.limits_of(to)) else None
    low, high = x.bounds
    fits = low <= high and within((low, high), dtypes.limits_of(to))
    return (math.trunc(low), math.trunc(high)) if fits else None
