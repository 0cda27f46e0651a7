"""Converts the com.microsoft operators on weights in blocks, and those that wrap a float operator in quantisation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx2mnn.schema.quantized import Unpacked
from onnx2mnn.transforms.frontend.binding import require_known
from onnx2mnn.transforms.frontend.registry import MICROSOFT, rule
from onnx2mnn.transforms.frontend.rules import pooling, recurrent
from onnx2mnn.transforms.frontend.rules.microsoft_attention import Scoring, attend_projected, require_cpu_features
from onnx2mnn.transforms.frontend.rules.packing import UINT4
from onnx2mnn.transforms.frontend.rules.quantization import centre, dequantize, dynamic_quantize, quantize
from onnx2mnn.transforms.frontend.rules.quantized_products import matmul_integer_to_float
from onnx2mnn.transforms.ir import Builder, Size, Value, require, require_supported
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT64, UINT8
from onnx2mnn.transforms.ir.heads import divide_by_heads
from onnx2mnn.transforms.ir.ops import Add, Binary, Mul


def _unpack(b: Builder, packed: Value, bits: int, length: Size | None = None) -> Value:
    """Unpack the first `length` codes in the bytes of the last axis, lowest bits first."""
    require_supported("bits", bits, (2, 4, 8))
    require(packed.dtype == UINT8, "packed codes must be uint8")
    if bits == 8:
        codes = packed
    elif packed.const:
        codes = b.const(Unpacked(packed.const, bits), UINT4)
    else:
        fields = (b.unsqueeze(packed, -1) >> b.const(range(0, 8, bits), UINT8)) & (1 << bits) - 1
        codes = b.flatten(fields, *range(1, packed.rank))
    require(not isinstance(length, int) or codes.size is None or length <= codes.length(-1), "it has too few codes")
    return codes if length is None else b.take(codes, -1, 0, length)


@rule("MatMulNBits", domain=MICROSOFT, limits="no weights prepacked for a GPU")
def matmul_n_bits(
    b: Builder,
    x: Value,
    w: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int = 0,
    N: int = 0,
    block_size: int = 0,
    bits: int = 4,
    accuracy_level: int = 0,  # only allows a runtime to be less exact
    weight_prepacked: int = 0,
) -> Value:
    require_supported("weight_prepacked", weight_prepacked, [0])
    require(min(K, N, block_size) > 0, "K, N and block_size must be positive")
    count = -(-K // block_size)
    codes, scales = _unpack(b, b.reshape(w, [N, -1]), bits, K), b.reshape(scales, [N, count])
    if zeros is None:
        zeros = b.const(1 << bits - 1, UINT8)
    else:
        zeros = b.reshape(zeros, [N, -1])
        zeros = zeros if zeros.is_float else _unpack(b, zeros, bits, count)
    if groups is not None:
        places = b.take(b.with_rank(groups, 1), 0, 0, K)
        scales, zeros = (b.gather(item, places, 1) if item.shape else item for item in (scales, zeros))
    weight = dequantize(b, codes, scales, zeros, axis=1, block_size=block_size if groups is None else 1)
    y = b.matmul(x, weight, transpose_b=True)
    return y if bias is None else y + bias


@rule("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    b: Builder,
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    if data.dtype == UINT8:
        data = _unpack(b, data, bits)
        zeros = b.const(1 << bits - 1, UINT8) if zeros is None else _unpack(b, zeros, bits, b.dim(scales, -1))
    if data.is_float and scales.size != 1:  # rows may share their scales
        scales = b.expand(scales, [1 if i == data.axis(quantize_axis) else n for i, n in enumerate(b.dims(data))])
    table = dequantize(b, data, scales, zeros, axis=quantize_axis, block_size=block_size or data.length(quantize_axis))
    length, axis, indices = b.dim(table, gather_axis), table.axis(gather_axis), b.cast(indices, INT64)
    exists = (indices >= -length) & (indices < length)  # any other index gives zeros
    rows = b.gather(table, b.where(exists, indices, 0), axis)
    return b.where(b.unsqueeze(exists, *range(axis + 1 - table.rank, 0)), rows, 0)


@rule("QAttention", domain=MICROSOFT, limits="no do_rotary, past_present_share_buffer or mask of rank 4")
def quantized_attention(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> tuple[Value, Value | None]:
    require_known(attributes, "num_heads do_rotary past_present_share_buffer scale mask_filter_value unidirectional")
    require("num_heads" in attributes, "the attribute num_heads is missing")
    projected = matmul_integer_to_float(b, b.with_rank(x, 3), b.with_rank(w, 2), x_scale, w_scale, x_zero, w_zero, bias)
    parts = b.split(projected, 2, [divide_by_heads(b, b.dim(projected, 2), 3)] * 3)
    require_cpu_features(attributes.pop("do_rotary", 0), attributes.pop("past_present_share_buffer", 0))
    count = attributes.pop("num_heads")
    return attend_projected(b, parts, mask, past, None, count, Scoring(**attributes))


@rule("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(b: Builder, x: Value, w: Value, r: Value, *rest: Any, **attributes: Any) -> list[Value]:
    """Build an LSTM whose input, and whose state at each step, are quantised before they meet the weights."""
    require_known(attributes, "activation_alpha activation_beta activations clip direction hidden_size input_forget")
    require(len(rest) == 9 and all(item is not None for item in rest[5:]), "a scale or zero point is missing")
    w, r = _dequantize_gates(b, w, *rest[5:7]), _dequantize_gates(b, r, *rest[7:])
    return recurrent.lstm(b, _fake_quantize(b, x), w, r, *rest[:5], before_product=_fake_quantize, **attributes)


def _dequantize_gates(b: Builder, codes: Value, scale: Value, zero: Value) -> Value:
    """Dequantise [directions, inputs, gates], with a scale for each direction or each gate, into LSTM's layout."""
    codes = b.transpose(codes, [0, 2, 1])
    count, gates, inputs = b.dims(codes)
    scale, zero = (b.flatten(b.expand(b.reshape(item, [count, -1]), [count, gates])) for item in (scale, zero))
    return b.reshape(dequantize(b, b.flatten(codes, 2), scale, zero, axis=0), [count, gates, inputs])


def _fake_quantize(b: Builder, x: Value) -> Value:
    codes, scale, zero = dynamic_quantize(b, x)
    return centre(b, codes, zero) * scale


def _apply_qlinear(b: Builder, function: Callable[..., Value], *inputs: Any) -> Value:
    """Dequantise the operands, apply `function`, and quantise its result.

    `inputs` are triples of codes, scale and zero point, and then the result's scale and zero point.
    """
    *triples, scale, zero = inputs
    require(triples and len(triples) % 3 == 0, "its operands must come as codes, scale and zero point")
    require(all(item is not None for item in [*triples[0::3], *triples[1::3], scale]), "an operand is missing")
    values = [b.cast(dequantize(b, *triples[at : at + 3]), FLOAT32) for at in range(0, len(triples), 3)]
    return quantize(b, function(*values), scale, b.const(0, triples[0].dtype) if zero is None else zero)


def _binary_rule(kind: type[Binary]) -> Callable[..., Value]:
    @rule(f"QLinear{kind.__name__}", domain=MICROSOFT)
    def transform(b: Builder, *inputs: Any) -> Value:
        require(len(inputs) in (7, 8), "it must have two operands")
        return _apply_qlinear(b, lambda x, y: b.binary(kind, x, y), *(*inputs, None)[:8])

    return transform


TABLE = [_binary_rule(Add), _binary_rule(Mul)]


def _apply_unary(
    b: Builder, function: Callable[[Value], Value], inputs: tuple[Any, ...], channels_last: int = 0
) -> Value:
    require(len(inputs) in (4, 5), "it must have one operand")
    moved = (lambda x: b.move_axis(function(b.move_axis(x, -1, 1)), 1, -1)) if channels_last else function
    return _apply_qlinear(b, moved, *(*inputs, None)[:5])


@rule("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(b: Builder, *inputs: Any) -> Value:
    return _apply_unary(b, b.sigmoid, inputs)


@rule("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(b: Builder, *inputs: Any, alpha: float = 0.01) -> Value:
    return _apply_unary(b, lambda x: b.relu(x, alpha), inputs)


@rule("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(b: Builder, *inputs: Any, opset: int = 13, axis: int = -1) -> Value:
    def softmax(x: Value) -> Value:
        return b.softmax(x, axis) if opset >= 13 else b.reshape_like(b.softmax(b.flatten(x, x.axis(axis))), x)

    return _apply_unary(b, softmax, inputs)


@rule("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_global_average_pool(b: Builder, *inputs: Any, channels_last: int = 0) -> Value:
    return _apply_unary(b, lambda x: pooling.global_average_pool(b, x), inputs, channels_last)


@rule("QLinearAveragePool", domain=MICROSOFT)
def qlinear_average_pool(b: Builder, *inputs: Any, channels_last: int = 0, **window: Any) -> Value:
    require_known(window, "kernel_shape auto_pad ceil_mode count_include_pad pads strides")
    require(window.get("kernel_shape"), "the attribute kernel_shape is missing")
    return _apply_unary(b, lambda x: pooling.average_pool(b, x, **window), inputs, channels_last)


@rule("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(b: Builder, scale: Value, zero: Value, *inputs: Any, axis: int | None) -> Value:
    require(axis is not None, "the attribute axis is missing")
    return _apply_qlinear(b, lambda *parts: b.concat(parts, axis or 0), *inputs, scale, zero)
