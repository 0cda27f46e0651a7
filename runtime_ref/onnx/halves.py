"""Lets kernels compute float16 and bfloat16 tensors in float32.

ONNX Runtime's CPU kernels do not round between one node and the next, and neither does a converted model. So a 16-bit
result has the type that the standard gives it, and also remembers its float32 value for the next kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array

_HALVES = frozenset({np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)})


class Rounded(np.ndarray[Any, Any]):
    """Holds a 16-bit tensor, and remembers its float32 value.

    Views and results that NumPy derives from it have no `unrounded`.
    """

    unrounded: Array = None


def is_half(x: Any) -> bool:
    return getattr(x, "dtype", None) in _HALVES


def has_unrounded(x: Any) -> bool:
    return type(x) is Rounded and x.unrounded is not None


def wide(x: Array) -> Array:
    """Return a 16-bit tensor in float32, and anything else as it is."""
    if not is_half(x):
        return x
    return x.unrounded if has_unrounded(x) else np.asarray(x, np.float32)


def narrow(y: Array, like: Array) -> Array:
    """Cast `y` to the type of `like`. A 16-bit result remembers its float32 value."""
    if not is_half(like):
        return y.astype(like.dtype, copy=False)
    result = np.asarray(y, like.dtype).view(Rounded)
    result.unrounded = np.asarray(y, np.float32)
    return result


def to_plain(value: Any) -> Any:
    """Return a value as callers get it, without the float32 value that a 16-bit tensor remembers."""
    if isinstance(value, list):
        return [to_plain(item) for item in value]
    return np.asarray(value) if type(value) is Rounded else value


def run_widened(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that it computes 16-bit floats in float32.

    Its float results take the type of its first float input.
    """

    @functools.wraps(function)
    def call(*inputs: Any, **attributes: Any) -> Any:
        if not any(map(is_half, inputs)):
            return function(*inputs, **attributes)
        like = next(x for x in inputs if x is not None and (x.dtype.kind == "f" or is_half(x)))
        result = function(*map(wide, inputs), **attributes)
        results = result if isinstance(result, tuple) else (result,)
        return tuple(narrow(y, like) if y is not None and y.dtype.kind == "f" else y for y in results)

    return call
