"""These kernels compute the quantised operators of the com.microsoft domain."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, add_optional, check_size, slice_axis, wrap_axis
from onnx2mnn.runtime_ref.onnx.elementwise import leaky_relu, sigmoid
from onnx2mnn.runtime_ref.onnx.pooling import average_pool, global_average_pool
from onnx2mnn.runtime_ref.onnx.products import matmul
from onnx2mnn.runtime_ref.onnx.quantization import dequantize, dynamic_quantize, matmul_integer, quantize, round_to_type
from onnx2mnn.runtime_ref.onnx.recurrent import run_lstm
from onnx2mnn.runtime_ref.onnx.reductions import softmax
from onnx2mnn.runtime_ref.onnx.registry import MICROSOFT, Kernel, kernel
from onnx2mnn.runtime_ref.onnx.shapes import concat, flatten

kernel("QuantizeLinear", domain=MICROSOFT)(quantize)
kernel("DequantizeLinear", domain=MICROSOFT)(dequantize)


def _run_qlinear(
    function: Kernel, arity: int, *inputs: Array | None, channels_last: int = 0, **attributes: Any
) -> Array:
    """Dequantise the inputs of a QLinear operator, apply `function`, and quantise the result.

    The inputs are `arity` triples (tensor, scale, zero point), and then the result's scale and zero point.
    """
    *operands, scale, zero = (*inputs, None)[: 3 * arity + 2]
    values = [dequantize(*operands[i : i + 3]) for i in range(0, 3 * arity, 3)]
    if channels_last:
        y = np.moveaxis(function(np.moveaxis(values[0], -1, 1), **attributes), 1, -1)
    else:
        y = function(*values, **attributes)
    like: Array = inputs[0]
    return quantize(np.asarray(y), scale, np.zeros((), like.dtype) if zero is None else zero)


def _softmax_at(x: Array, *, opset: int, axis: int = -1) -> Array:
    return softmax(x, axis) if opset >= 13 else softmax(flatten(x, axis=axis)).reshape(x.shape)


_QLINEAR: dict[str, tuple[Kernel, int]] = {
    "QLinearAdd": (np.add, 2),
    "QLinearMul": (np.multiply, 2),
    "QLinearSigmoid": (sigmoid, 1),
    "QLinearLeakyRelu": (leaky_relu, 1),
    "QLinearAveragePool": (average_pool, 1),
    "QLinearGlobalAveragePool": (global_average_pool, 1),
    "QLinearSoftmax": (_softmax_at, 1),
}
for _name, _entry in _QLINEAR.items():
    kernel(_name, domain=MICROSOFT)(functools.partial(_run_qlinear, *_entry))


@kernel("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(scale: Array, zero: Array, *operands: Array, axis: int) -> Array:
    return _run_qlinear(concat, len(operands) // 3, *operands, scale, zero, axis=axis)


@kernel("MatMulIntegerToFloat", domain=MICROSOFT, widen=True)
def matmul_integer_to_float(
    a: Array, b: Array, a_scale: Array, b_scale: Array, a_zero: Array = None, b_zero: Array = None, bias: Array = None
) -> Array:
    return add_optional(matmul_integer(a, b, a_zero, b_zero).astype(np.float32) * (a_scale * b_scale), bias)


@kernel("DynamicQuantizeMatMul", domain=MICROSOFT, widen=True)
def dynamic_quantize_matmul(a: Array, b: Array, b_scale: Array, b_zero: Array = None, bias: Array = None) -> Array:
    codes, scale, zero = dynamic_quantize(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@kernel("QGemm", domain=MICROSOFT)
def qgemm(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    c: Array = None,
    y_scale: Array = None,
    y_zero: Array = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    y = add_optional(matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero), c).astype(np.float32)
    scale = alpha * a_scale * b_scale
    if y_scale is None:
        return y * scale
    return round_to_type(y * (scale / y_scale), y_zero, a.dtype if y_zero is None else y_zero.dtype)


@kernel("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(x: Array, w: Array, r: Array, *rest: Array, **attributes: Any) -> tuple[Array, ...]:
    def times(weights: Array, scale: Array, zero: Array) -> Callable[[int, Array], Array]:
        return lambda d, value: dynamic_quantize_matmul(value, weights[d], scale[d], zero[d])

    *optional, w_scale, w_zero, r_scale, r_zero = rest
    products = times(w, w_scale, w_zero), times(r, r_scale, r_zero)
    return run_lstm(x, *products, r.swapaxes(1, 2).shape, *optional, **attributes)


def _unpack(packed: Array, bits: int) -> Array:
    """Return the codes in the bytes of the last axis, lowest bits first."""
    if bits not in (2, 4, 8):
        raise ValueError(f"codes of {bits} bits are not defined")
    codes = np.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1)
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


@kernel("MatMulNBits", domain=MICROSOFT, widen=True)
def matmul_n_bits(
    a: Array,
    b: Array,
    scales: Array,
    zeros: Array = None,
    groups: Array = None,
    bias: Array = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # allows a runtime to be less exact than this
    weight_prepacked: int = 0,
) -> Array:
    if weight_prepacked:
        raise NotImplementedError("its weights are packed for one GPU")
    weights = _unpack(b.reshape(N, -1), bits)[:, :K].astype(a.dtype)
    blocks = np.arange(K) // block_size if groups is None else groups[:K]
    if zeros is None:
        weights -= 2 ** (bits - 1)
    else:
        zeros = zeros.reshape(N, -1)
        weights -= (_unpack(zeros, bits) if zeros.dtype == np.uint8 else zeros).take(blocks, 1)
    weights *= scales.reshape(N, -1).take(blocks, 1)
    return add_optional(matmul(a, weights.T), bias)


@kernel("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    zeros: Array = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    axis, blocked, packed = wrap_axis(data, gather_axis), wrap_axis(data, quantize_axis), data.dtype == np.uint8
    length = data.shape[axis]
    shape = (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])
    check_size(shape, np.float32)
    inside = (indices >= -length) & (indices < length)
    rows = (np.where(inside, indices, 0) % length).reshape(-1)
    codes = data.take(rows, axis)
    codes = _unpack(codes, bits) if packed else codes

    def expand(parameter: Array) -> Array:
        """Dequantise only the gathered rows: the table may be most of the model."""
        if axis != blocked and parameter.shape[axis] > 1:
            parameter = parameter.take(rows, axis)
        places = rows if axis == blocked else np.arange(codes.shape[blocked])
        return parameter.take(places // block_size if block_size else 0 * places, blocked).astype(np.float32)

    if zeros is not None and packed:
        zeros = slice_axis(_unpack(zeros, bits), -1, slice(scales.shape[-1]))
    zero = expand(zeros) if zeros is not None else 2 ** (bits - 1) if packed else 0
    y = (codes.astype(np.float32) - zero) * expand(scales)
    y = y.reshape(*y.shape[:axis], *indices.shape, *y.shape[axis + 1 :])
    return np.where(inside.reshape(indices.shape + (1,) * (data.ndim - 1 - axis)), y, 0).astype(scales.dtype)
