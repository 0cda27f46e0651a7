"""Bounds on the results of arithmetic. They are what proves a guard needless."""

from __future__ import annotations

import math

from onnx2mnn.transforms.ir import dtypes
from onnx2mnn.transforms.ir.dtypes import BOOL, INT32, Bounds, DType, magnitude, within
from onnx2mnn.transforms.ir.graph import Value

_FLOAT_SLACK = 1e-6


def fitted(bounds: Bounds | None, dtype: DType) -> Bounds | None:
    """Exact bounds, as they hold for a computed value of the type: int32 wraps, and wider ones are promised to fit."""
    if bounds is None or not bounds[0] <= bounds[1]:
        return None
    if dtypes.is_float(dtype):
        return bounds[0] - abs(bounds[0]) * _FLOAT_SLACK, bounds[1] + abs(bounds[1]) * _FLOAT_SLACK
    low, high = limits = dtypes.runtime_limits(dtype)
    if within(bounds, limits):
        return bounds
    promised = dtype == dtypes.INT64 and bounds[0] <= high and bounds[1] >= low
    return (max(bounds[0], low), min(bounds[1], high)) if promised else None


def of_cast(x: Value, to: DType) -> Bounds | None:
    if to == BOOL:
        return None
    if dtypes.is_float(to):
        return x.bounds if x.is_float or magnitude(x.bounds) <= dtypes.EXACT_IN_FLOAT else fitted(x.bounds, to)
    if not x.is_float:
        return x.bounds if within(x.bounds, dtypes.limits_of(to)) else None
    low, high = x.bounds
    if to.itemsize > INT32.itemsize:
        low, high = max(low, dtypes.INT32_MIN), min(high, dtypes.INT32_MAX)
    fits = low <= high and within((low, high), dtypes.runtime_limits(to))
    return (math.trunc(low), math.trunc(high)) if fits else None
