"""These kernels compute the standard's quantisation operators."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from onnx2mnn import onnx_library
from onnx2mnn.runtime_ref.onnx.arrays import Array, add_optional, lay_along, numpy_type
from onnx2mnn.runtime_ref.onnx.convolution import conv
from onnx2mnn.runtime_ref.onnx.elementwise import cast
from onnx2mnn.runtime_ref.onnx.products import choose_exact_type, matmul
from onnx2mnn.runtime_ref.onnx.registry import kernel


def align_parameter(parameter: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """Reshape a scale or zero point, given per tensor, axis or block, so that it broadcasts against `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    if block_size:
        return parameter.take(np.arange(x.shape[axis]) // block_size, axis)
    return lay_along(parameter, axis, x.ndim)


def round_to_type(x: Array, zero: Array | None, dtype: Any) -> Array:
    """Round half to even, add the zero point, and clamp to an integer type."""
    bounds = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    y = np.rint(x, dtype=np.float64 if bounds.bits > 16 else np.result_type(x, np.float32))
    y = add_optional(y, None if zero is None else zero.astype(y.dtype))
    return np.fmin(np.fmax(y, int(bounds.min)), int(bounds.max)).astype(dtype)


@kernel("QuantizeLinear")
def quantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = numpy_type(output_dtype or 2) if zero is None else zero.dtype
    working = numpy_type(precision) if precision else np.float32  # as ONNX Runtime, also for 16-bit scales
    ratio = x.astype(working, copy=False) / align_parameter(scale, x, axis, block_size).astype(working)
    ratio = ratio.astype(np.float32) if ratio.itemsize < 4 else ratio
    zero = None if zero is None else align_parameter(zero, x, axis, block_size)
    if "int" in dtype.name:
        return round_to_type(ratio, zero, dtype)
    ratio = ratio if zero is None or not zero.any() else ratio + zero.astype(ratio.dtype)
    return cast(np.asarray(ratio), to=onnx_library.type_code(dtype), saturate=saturate)


@kernel("DequantizeLinear")
def dequantize(
    x: Array, scale: Array, zero: Array | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Array:
    y = x.astype(np.float32)
    if zero is not None:
        y -= align_parameter(zero, x, axis, block_size).astype(np.float32)
    y *= align_parameter(scale, x, axis, block_size).astype(np.float32)
    return y.astype(numpy_type(output_dtype) if output_dtype else scale.dtype, copy=False)


@kernel("DynamicQuantizeLinear")
def dynamic_quantize(x: Array) -> tuple[Array, Array, Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.asarray((high - low) / 255 if high != low else 1, np.float32)
    zero = np.asarray(round_to_type(-low / scale, None, np.uint8))
    return quantize(x, scale, zero), scale, zero


def subtract_zero_point(x: Array, zero: Array | None) -> Array:
    dtype = np.int32 if x.dtype.kind in "iu" else np.float32
    return x.astype(dtype) if zero is None else x.astype(dtype) - zero.astype(dtype)


def align_to_rows(parameter: Array | None) -> Array | None:
    """Reshape a scale or zero point of a product's left operand. If it is a vector, it has a value for each row."""
    if parameter is None or parameter.ndim != 1:
        return parameter
    return parameter.reshape(()) if parameter.size == 1 else parameter[:, None]


@kernel("MatMulInteger")
def matmul_integer(a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Array:
    return matmul(subtract_zero_point(a, align_to_rows(a_zero)), subtract_zero_point(b, b_zero))


@kernel("QLinearMatMul")
def qlinear_matmul(
    a: Array, a_scale: Array, a_zero: Array, b: Array, b_scale: Array, b_zero: Array, y_scale: Array, y_zero: Array
) -> Array:
    a_scale, b_scale, y_scale = (scale.astype(np.float32) for scale in (a_scale, b_scale, y_scale))
    y = matmul_integer(a, b, a_zero, b_zero).astype(np.float32)
    y = y * (align_to_rows(a_scale) * b_scale / align_to_rows(y_scale))
    return quantize(y, np.ones((), np.float32), y_zero, axis=-2)


@kernel("ConvInteger")
def conv_integer(x: Array, w: Array, x_zero: Array = None, w_zero: Array = None, **attributes: Any) -> Array:
    x = subtract_zero_point(x, x_zero)
    w = subtract_zero_point(w, None if w_zero is None else align_parameter(w_zero, w, 0))
    dtype = choose_exact_type(x, w, w[:1].size)
    return conv(x.astype(dtype), w.astype(dtype), **attributes).astype(np.int64).astype(np.int32)


@kernel("QLinearConv")
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    **attributes: Any,
) -> Array:
    y = conv_integer(x, w, x_zero, w_zero, **attributes)
    y = y if bias is None else y + lay_along(bias, 1, x.ndim)
    scale = align_parameter(x_scale * w_scale / y_scale, y, 1)
    return round_to_type(y.astype(np.float32) * scale, y_zero, y_zero.dtype)
