"""Converts products and convolutions of codes.

Products are of floats, which sum integers exactly up to 2^24, so a longer sum is taken in pieces. Where the
result goes straight back to floats, the plain float product stands in for it.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from onnx2mnn.transforms.frontend.registry import MICROSOFT, rule
from onnx2mnn.transforms.frontend.rules.casting import add_float_twin
from onnx2mnn.transforms.frontend.rules.convolution import convolve
from onnx2mnn.transforms.frontend.rules.quantization import centre, dequantize, dynamic_quantize, quantize, to_codes
from onnx2mnn.transforms.ir import Builder, Refusal, Value, dims, require, windows
from onnx2mnn.transforms.ir.dtypes import EXACT_IN_FLOAT, FLOAT32, INT32
from onnx2mnn.transforms.ir.ops import Opaque

_REACH = 255
"""The greatest distance of a byte from its zero point."""
_PIECE = 256


def _round_sums(b: Builder, sums: Value) -> Value:
    b.needs_float32("integer sums that are computed in floats")
    return b.cast(b.round(b.assume(sums, bounds=(-EXACT_IN_FLOAT, EXACT_IN_FLOAT))), INT32)


def _require_bytes(*operands: Value) -> None:
    if any(x.is_float or x.dtype.itemsize > 1 for x in operands):
        raise Refusal("input-type", "its codes are not 8-bit integers", "quantise the model to int8 or uint8")


def _align_rows(b: Builder, parameter: Value | None) -> Value:
    """Return a scale or zero point of a left operand or of a result as floats.

    A vector has an entry for each row, and None is 0.
    """
    parameter = b.const(0.0) if parameter is None else _align_columns(b, parameter)
    return b.unsqueeze(parameter, 1) if parameter.rank == 1 else parameter


def _align_columns(b: Builder, parameter: Value) -> Value:
    return b.cast(b.reshape(parameter, []) if parameter.size == 1 else parameter, FLOAT32)


def _decode_weight(b: Builder, w: Value, scale: Value | None, zero: Value | None, axis: int = -1) -> Value:
    """Dequantise a right operand. Its scale and zero point follow `axis`, or else broadcast."""
    scale = b.const(1.0) if scale is None else b.cast(scale, FLOAT32)
    if all(parameter is None or parameter.size == 1 or parameter.rank == 1 for parameter in (scale, zero)):
        return dequantize(b, w, scale, zero, axis=axis)
    return centre(b, w, zero) * scale


def _multiply_exactly(b: Builder, x: Value, w: Value) -> Value:
    if dims.high(x.dims[-1]) <= _PIECE:
        return _round_sums(b, b.matmul(x, w))
    if x.rank == 1:
        return b.squeeze(_multiply_exactly(b, b.unsqueeze(x, 0), w), -2 if w.rank > 1 else -1)
    if w.rank == 1:
        return b.squeeze(_multiply_exactly(b, x, b.unsqueeze(w, 1)), -1)
    inner = b.dim(x, -1)
    count = b.greatest((inner + _PIECE - 1) // _PIECE, 1)

    def split(operand: Value, axis: int) -> Value:
        axis, sizes = operand.axis(axis), b.dims(operand)
        padded = b.pad(operand, [(0, count * _PIECE - inner if at == axis else 0) for at in range(operand.rank)])
        return b.move_axis(b.reshape(padded, [*sizes[:axis], count, _PIECE, *sizes[axis + 1 :]]), axis, -3)

    return b.reduce("sum", _round_sums(b, b.matmul(split(x, -1), split(w, -2))), -3)


@rule("MatMulInteger", 10)
def matmul_integer(b: Builder, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None) -> Value:
    _require_bytes(x, w)
    x, w = centre(b, x, _align_rows(b, x_zero)), _decode_weight(b, w, None, w_zero)
    b.needs_float32("integer sums that are computed in floats")
    twin = b.matmul(x, w)
    return add_float_twin(b, _multiply_exactly(b, x, w), twin)


def _decode_input(b: Builder, x: Value, scale: Value, zero: Value | None) -> Value:
    """Dequantise a left operand."""
    if scale.size == 1 and (zero is None or zero.size == 1):
        return dequantize(b, x, b.cast(scale, FLOAT32), zero)
    return centre(b, x, _align_rows(b, zero)) * _align_rows(b, scale)


def _requantize(b: Builder, sums: Value, factor: Value, real: Value, scale: Value, zero: Value) -> Value:
    """Return the codes for `sums * factor`, of which `real` is the faster approximation."""
    ratio = b.cast(sums, FLOAT32) * (factor / scale)
    return to_codes(b, ratio, zero.dtype, b.cast(zero, FLOAT32), real, scale)


@rule("QLinearMatMul", 10)
def qlinear_matmul(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    real = b.matmul(_decode_input(b, x, x_scale, x_zero), _decode_weight(b, w, w_scale, w_zero))
    if x.is_float or w.is_float or y_zero.is_float:
        return quantize(b, real, y_scale, y_zero, axis=-2)
    row_scale, scale, zero = (_align_rows(b, parameter) for parameter in (x_scale, y_scale, y_zero))
    sums, factor = matmul_integer(b, x, w, x_zero, w_zero), row_scale * _align_columns(b, w_scale)
    return _requantize(b, sums, factor, real, scale, b.cast(zero, y_zero.dtype))


@rule("QGemm", domain=MICROSOFT)
def qgemm(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    x = b.transpose(x, [1, 0] if transA else [0, 1])
    w = b.transpose(w, [1, 0] if transB else [0, 1])
    factor = b.cast(b.reshape(x_scale, []), FLOAT32) * alpha * _align_columns(b, w_scale)
    real = b.matmul(_decode_input(b, x, x_scale, x_zero), _decode_weight(b, w, w_scale, w_zero)) * alpha
    real = real if c is None else real + b.cast(c, FLOAT32) * factor
    if y_scale is None:
        return real
    sums = matmul_integer(b, x, w, x_zero, w_zero)
    zero = b.const(0, x.dtype) if y_zero is None else b.reshape(y_zero, [])
    return _requantize(b, sums if c is None else sums + c, factor, real, b.reshape(y_scale, []), zero)


@rule("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    b: Builder,
    x: Value,
    w: Value,
    x_scale: Value,
    w_scale: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    _require_bytes(x, w)
    x, w = centre(b, x, _align_rows(b, x_zero)), _decode_weight(b, w, w_scale, w_zero)
    y = b.matmul(x, w) * _align_columns(b, x_scale)
    return b.cast(y if bias is None else y + bias, x_scale.dtype)


@rule("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    b: Builder, x: Value, w: Value, w_scale: Value, w_zero: Value | None = None, bias: Value | None = None
) -> Value:
    codes, scale, zero = dynamic_quantize(b, x)
    return matmul_integer_to_float(b, codes, w, scale, w_scale, zero, w_zero, bias)


def _convolve_exactly(b: Builder, x: Value, w: Value, attributes: dict[str, Any]) -> Value:
    """Convolve the input a few bits at a time, so that each sum is exact."""
    depth = math.prod(w.length(axis) for axis in range(1, w.rank))
    width = int(math.log2(EXACT_IN_FLOAT // (_REACH * max(depth, 1)) + 1))
    if width < 1:
        raise Refusal("limit", f"its sums of {depth} products cannot be exact", "export the model with floats")
    if w.const and w.dims[1] != 1:  # only a convolution by a computed weight is a plain sum of products
        w = b.apply(Opaque(), w)
    terms = []
    for shift in range(0, 8, width):
        rest = b.floor(x * 2.0**-width) if shift + width < 8 else None
        digit = x if rest is None else x - rest * 2.0**width
        terms.append(_round_sums(b, convolve(b, digit, w, **attributes)) << shift)
        x = x if rest is None else rest
    return functools.reduce(operator.add, terms)


@rule("ConvInteger", 10, limits="the weight's shape must be known")
def conv_integer(
    b: Builder, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attributes: Any
) -> Value:
    _require_bytes(x, w)
    require(x_zero is None or x_zero.size in (1, None), "the input must have one zero point")
    x, w = centre(b, x, None if x_zero is None else b.reshape(x_zero, [])), _decode_weight(b, w, None, w_zero, 0)
    twin = convolve(b, x, w, **attributes)
    return add_float_twin(b, _convolve_exactly(b, x, w, attributes), twin)


@rule("QLinearConv", 10, limits="the weight's shape must be known")
def qlinear_conv(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **attributes: Any,
) -> Value:
    x_scale, x_zero, y_scale, y_zero = (b.reshape(item, []) for item in (x_scale, x_zero, y_scale, y_zero))
    sums, factor = conv_integer(b, x, w, x_zero, w_zero, **attributes), x_scale * _align_columns(b, w_scale)
    shift = None if bias is None else b.cast(bias, FLOAT32) * factor
    real = convolve(b, dequantize(b, x, x_scale, x_zero), _decode_weight(b, w, w_scale, w_zero, 0), shift, **attributes)
    sums = sums if bias is None else sums + windows.per_channel(b, bias, sums)
    factor = factor if factor.shape == () else windows.per_channel(b, factor, sums)
    return _requantize(b, sums, factor, real, y_scale, y_zero)
