"""Bounds on the results of arithmetic. They are what proves a guard needless."""

from __future__ import annotations

import math

from onnx2mnn.transforms.ir import dtypes
from onnx2mnn.transforms.ir.dims import product_bounds
from onnx2mnn.transforms.ir.dtypes import BOOL, INT32, Bounds, DType, magnitude, within
from onnx2mnn.transforms.ir.graph import Value

_FIXED: dict[str, Bounds] = {
    "sigmoid": (0, 1),
    **dict.fromkeys(("tanh", "erf", "sin", "cos", "sign"), (-1, 1)),
    **dict.fromkeys(("exp", "sqrt", "square", "rsqrt"), (0, math.inf)),
}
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


def of_unary(name: str, x: Value) -> Bounds | None:
    low, high = x.bounds
    if name == "neg":
        return fitted((-high, -low), x.dtype)
    if name == "abs":
        return fitted((0, magnitude(x.bounds)), x.dtype)
    if name in ("floor", "ceil", "round") and math.isfinite(high - low):
        return math.floor(low), math.ceil(high)
    return _FIXED.get(name) if x.is_float or name == "sign" else None


def of_binary(name: str, a: Value, b: Value) -> Bounds | None:
    if name in ("minimum", "maximum"):
        pick = min if name == "minimum" else max
        return pick(a.bounds[0], b.bounds[0]), pick(a.bounds[1], b.bounds[1])
    if a.is_float:
        if not math.isfinite(magnitude(a.bounds)) or not math.isfinite(magnitude(b.bounds)):
            return None
        if name == "div" and b.bounds[0] > 0:
            return fitted(product_bounds(a.bounds, (1 / b.bounds[1], 1 / b.bounds[0])), a.dtype)
        return fitted(exact(name, a.bounds, b.bounds), a.dtype) if name in ("add", "sub", "mul") else None
    return None if a.dtype == BOOL else fitted(exact(name, a.bounds, b.bounds), a.dtype)


def exact(name: str, a: Bounds, b: Bounds) -> Bounds | None:
    """The bounds of the result if nothing overflowed."""
    match name:
        case "add":
            return a[0] + b[0], a[1] + b[1]
        case "sub":
            return a[0] - b[1], a[1] - b[0]
        case "mul":
            return product_bounds(a, b)
        case "div" | "floordiv" if b[0] >= 0:
            step = max(b[0], 1)
            return min(a[0] // step, 0), max(a[1] // step, 0)
        case "mod" if b[0] >= 0:
            return 0, b[1] - 1
        case "fmod":
            return (0 if a[0] >= 0 else 1 - magnitude(b)), magnitude(b) - 1
        case "and" if a[0] >= 0 or b[0] >= 0:
            return 0, min(bounds[1] for bounds in (a, b) if bounds[0] >= 0)
        case "or" | "xor" if a[0] >= 0 and b[0] >= 0:
            return 0, (1 << int(max(a[1], b[1])).bit_length()) - 1
        case "shift_right" if within(b, (0, 31)):
            return min(a[0] >> b[0], 0), max(a[1] >> b[0], 0)
        case "shift_left" if within(b, (0, 31)):
            return product_bounds(a, (1 << b[0], 1 << b[1]))
    return None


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
