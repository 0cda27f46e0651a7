"""Describes element types. A value keeps its ONNX type in the graph; the back end holds it in float32 or int32."""

from __future__ import annotations

import functools
import math
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from onnx import TensorProto

from onnx2mnn import onnx_library
from onnx2mnn.transforms.ir.refusal import Refusal

DType: TypeAlias = np.dtype[Any]
Bounds: TypeAlias = tuple[Any, Any]

BOOL, INT8, UINT8, INT32, INT64 = (np.dtype(name) for name in ("bool", "int8", "uint8", "int32", "int64"))
FLOAT16, FLOAT32, FLOAT64 = (np.dtype(name) for name in ("float16", "float32", "float64"))

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
EXACT_IN_FLOAT = 2**24
FLOAT32_MAX = float(np.finfo(np.float32).max)
UNBOUNDED = (-math.inf, math.inf)


@functools.cache
def from_onnx(code: int) -> DType:
    """Return the type with this `TensorProto` number, or refuse it if the runtime cannot stand in for it."""
    try:
        return require_numeric(onnx_library.numpy_type(code))
    except KeyError:
        if onnx_library.is_newer_type(code):
            cause = f"the element type {code} is newer than the installed onnx"
            raise Refusal("input-type", cause, onnx_library.UPGRADE) from None
        raise Refusal("input-type", f"{code} is not an ONNX element type", "export the model again") from None


def require_numeric(dtype: DType) -> DType:
    """Return `dtype`, or refuse it if it is a type of strings or of complex numbers."""
    if dtype.kind in "OSU":
        remedy = "turn text into integers before the model, in your app"
        raise Refusal("input-type", "MNN has no string tensors", remedy)
    if dtype.kind == "c":
        raise Refusal("input-type", "MNN has no complex tensors", "export real and imaginary parts as a last axis of 2")
    return dtype


def to_onnx(dtype: DType) -> int:
    return onnx_library.type_code(dtype)


@functools.cache
def onnx_name(dtype: DType) -> str:
    return str(TensorProto.DataType.Name(to_onnx(dtype))).lower()


@functools.cache
def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


@functools.cache
def limits_of(dtype: DType) -> Bounds:
    """Return the least and greatest value of the type."""
    if is_float(dtype):
        return UNBOUNDED
    if dtype == BOOL:
        return 0, 1
    info = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return int(info.min), int(info.max)


@functools.cache
def is_wide(dtype: DType) -> bool:
    """Return whether the type is an integer type with values that int32 lacks."""
    return not is_float(dtype) and limits_of(dtype)[1] > INT32_MAX


@functools.cache
def interface_limits(dtype: DType) -> Bounds:
    """Return the range of a model's input of the type, which the app feeds as int32 if it is a wide integer."""
    low, high = limits_of(dtype)
    return (max(low, INT32_MIN), INT32_MAX) if is_wide(dtype) else (low, high)


@functools.cache
def is_narrow(dtype: DType) -> bool:
    """Return whether the type is an integer type whose arithmetic wraps before int32's does."""
    return dtype != BOOL and limits_of(dtype)[1] < INT32_MAX


@functools.cache
def working_type(dtype: DType) -> DType:
    """Return the NumPy type in which constants of the type are held and folded."""
    if is_float(dtype):
        return FLOAT64 if dtype == FLOAT64 else FLOAT32
    return dtype if dtype.kind in "biu" else INT8 if limits_of(dtype)[0] else UINT8


def within(bounds: Bounds, limits: Bounds) -> bool:
    return bool(limits[0] <= bounds[0] and bounds[1] <= limits[1])


def magnitude(bounds: Bounds) -> Any:
    return max(-bounds[0], bounds[1])
