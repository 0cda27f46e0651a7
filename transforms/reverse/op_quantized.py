"""These rules convert the ops on int8 tensors to QuantizeLinear and DequantizeLinear around float operators."""

from __future__ import annotations

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.decode import decode_conv_weights
from onnx2mnn.schema.enums import DataType
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT8, UINT8
from onnx2mnn.transforms.reverse import views
from onnx2mnn.transforms.reverse.builder import OnnxBuilder
from onnx2mnn.transforms.reverse.graph import OnnxValue, inexpressible
from onnx2mnn.transforms.reverse.op_convolution import convolve, geometry_of
from onnx2mnn.transforms.reverse.op_elementwise import apply, channel_constant, clip, round_half_away
from onnx2mnn.transforms.reverse.op_reductions import reduce_axes
from onnx2mnn.transforms.reverse.registry import Call, rule

_BYTE = -128, 127


def _quantize(b: OnnxBuilder, x: OnnxValue, scales: Array, zero: float, low: float, high: float) -> OnnxValue:
    if zero != int(zero) or scales.size > 1 or not 0 < scales.item() < np.inf:
        steps = apply(b, "Add", apply(b, "Div", x, channel_constant(b, scales, x)), b.const(zero, FLOAT32))
        return b.cast(round_half_away(b, clip(b, steps, low, high)), INT8)
    scale = float(scales.item())
    x = x if (low, high) == _BYTE else clip(b, x, (low - zero) * scale, (high - zero) * scale)
    return apply(b, lambda b, x: b.op("QuantizeLinear", x, scale, np.array(zero, np.int8)), x)


def _dequantize(b: OnnxBuilder, x: OnnxValue, scales: Array, zeros: Array) -> OnnxValue:
    """Turn codes into floats. The runtime reads a uint8 as the int8 that is 128 less."""
    if x.dtype not in (INT8, UINT8):
        raise inexpressible("it reads the bits of wider numbers as bytes")
    x = _switch_to_uint8(b, x)
    zeros = zeros + np.float32(128 * (x.dtype == UINT8))
    if scales.size == zeros.size == 1 and zeros.astype(np.int64).astype(x.dtype) == zeros:
        return b.op("DequantizeLinear", x, scales.reshape(()), zeros.astype(x.dtype).reshape(()))
    return b.op("Mul", b.op("Sub", b.cast(x, FLOAT32), channel_constant(b, zeros, x)), channel_constant(b, scales, x))


def _to_floats(data: object) -> Array:
    return np.asarray(data, np.float32).reshape(-1)


def _read_zero_points(table: params.Int8Param) -> Array:
    return _to_floats(table.zero_point if table.float_zeros is None else table.float_zeros)


@rule("FloatToInt8")
def float_to_int8(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    table = call.table(params.Int8Param)
    with np.errstate(all="ignore"):
        scales = 1 / _to_floats(table.tensor_scale)
    grid = call.scope.grids.get((call.op.outputs or ())[0])
    if grid and np.allclose(scales, grid.scale, rtol=1e-6, atol=0):  # the scale before its reciprocal was rounded
        scales = _to_floats(grid.scale)
    return _quantize(b, x, scales, float(_read_zero_points(table)[0]), table.clamp_min, table.clamp_max)


@rule("Int8ToFloat")
def int8_to_float(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    table = call.table(params.Int8Param)
    return _dequantize(b, x, _to_floats(table.tensor_scale), _read_zero_points(table))


@rule("DynamicQuant")
def dynamic_quant(b: OnnxBuilder, call: Call, x: OnnxValue) -> list[OnnxValue]:
    """Spell out dynamic quantisation, whose range, unlike DynamicQuantizeLinear's, need not include 0."""
    low, high = (reduce_axes(b, op_type, x, None, keep=False) for op_type in ("ReduceMin", "ReduceMax"))
    scale = b.op("Div", b.op("Sub", high, low), 255)
    zero = b.op("Sub", b.op("Round", b.op("Div", b.op("Neg", low), scale)), 128)
    steps = b.op("Round", b.op("Clip", b.op("Add", b.op("Div", x, scale), zero), *_BYTE))
    return [b.cast(steps, INT8), views.unsqueeze(b, scale, [0]), views.unsqueeze(b, zero, [0])]


@rule("ConvInt8")
def conv_int8(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    """Convert an int8 convolution.

    It gives floats with the scales in its table, or int8 with the grids that the file states for its two tensors.
    """
    table, geometry, file = call.table(params.Conv), geometry_of(call), call.walker.file
    stored, outputs = table.int8, geometry.output_count
    if stored and stored.output_dtype == DataType.FLOAT and (stored.weight is not None or table.coded):
        scales = np.broadcast_to(_to_floats(stored.scale), outputs)
        weight = decode_conv_weights(table, file).weight if table.coded else _scale_rows(stored.weight, scales)
        steps = _subtract_zero_point(b, x, stored.zero_point)
        bias = _to_floats(stored.bias) * scales
        return convolve(b, call, steps, b.const(weight), b.const(bias) if bias.any() else None)
    source, target = (call.scope.grids.get((indices or ())[0]) for indices in (call.op.inputs, call.op.outputs))
    if not (table.coded and source and target) or geometry.relu or geometry.relu6:
        raise inexpressible("it has an activation, or the file does not state the grids of its tensors")
    weight, bias = decode_conv_weights(table, file)
    real = _dequantize(b, x, _to_floats(source.scale), _to_floats(source.zero))
    y = convolve(b, call, real, b.const(weight), b.const(bias[:outputs]))
    return _quantize(b, y, _to_floats(target.scale), target.zero, target.min, target.max)


def _scale_rows(codes: object, scales: Array) -> Array:
    return np.asarray(_to_floats(codes).reshape(len(scales), -1) * scales[:, None]).reshape(-1)


def _subtract_zero_point(b: OnnxBuilder, codes: OnnxValue, zero: int) -> OnnxValue:
    """Subtract `zero` from the codes in float, before any reshape, so that a matrix product shows as one."""
    source = views.trace_views(codes)[-1]
    steps = b.cast(source, FLOAT32)
    if offset := zero + 128 * (codes.dtype == UINT8):
        steps = b.op("Sub", steps, offset)
    return views.replay_views(b, views.trace_views(codes), steps)


def _switch_to_uint8(b: OnnxBuilder, codes: OnnxValue) -> OnnxValue:
    """Make codes that are only read back uint8. ONNX Runtime fails to load some graphs that reshape int8 ones."""
    match views.trace_views(codes)[-1]:
        case OnnxValue("QuantizeLinear", [x, scale, zero]) if codes.dtype == INT8:
            shifted = b.op("QuantizeLinear", x, scale, np.array(zero.scalar + 128, np.uint8))
            return views.replay_views(b, views.trace_views(codes), shifted)
    return codes
