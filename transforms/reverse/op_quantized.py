"""Ops that make and read int8 tensors, as QuantizeLinear and DequantizeLinear around float operators."""

from __future__ import annotations

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.decode import conv_weights
from onnx2mnn.schema.enums import DataType
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT8, UINT8
from onnx2mnn.transforms.reverse import views
from onnx2mnn.transforms.reverse.builder import Builder
from onnx2mnn.transforms.reverse.graph import Value, inexpressible
from onnx2mnn.transforms.reverse.op_convolution import convolved, geometry_of
from onnx2mnn.transforms.reverse.op_elementwise import apply, clip, per_channel, round_half_away
from onnx2mnn.transforms.reverse.op_reductions import reduced
from onnx2mnn.transforms.reverse.registry import Call, rule

_BYTE = -128, 127


def _quantised(b: Builder, x: Value, scales: Array, zero: float, low: float, high: float) -> Value:
    if zero != int(zero) or scales.size > 1 or not 0 < scales.item() < np.inf:
        steps = apply(b, "Add", apply(b, "Div", x, per_channel(b, scales, x)), b.const(zero, FLOAT32))
        return b.cast(round_half_away(b, clip(b, steps, low, high)), INT8)
    scale = float(scales.item())
    x = x if (low, high) == _BYTE else clip(b, x, (low - zero) * scale, (high - zero) * scale)
    return apply(b, lambda b, x: b.op("QuantizeLinear", x, scale, np.array(zero, np.int8)), x)


def _dequantised(b: Builder, x: Value, scales: Array, zeros: Array) -> Value:
    """The runtime reads a uint8 as the int8 that is 128 less."""
    if x.dtype not in (INT8, UINT8):
        raise inexpressible("it reads the bits of wider numbers as bytes")
    x = _unsigned(b, x)
    zeros = zeros + np.float32(128 * (x.dtype == UINT8))
    if scales.size == zeros.size == 1 and zeros.astype(np.int64).astype(x.dtype) == zeros:
        return b.op("DequantizeLinear", x, scales.reshape(()), zeros.astype(x.dtype).reshape(()))
    return b.op("Mul", b.op("Sub", b.cast(x, FLOAT32), per_channel(b, zeros, x)), per_channel(b, scales, x))


def _floats(data: object) -> Array:
    return np.asarray(data, np.float32).reshape(-1)


def _zeros(table: params.Int8Param) -> Array:
    return _floats(table.zero_point if table.float_zeros is None else table.float_zeros)


@rule("FloatToInt8")
def float_to_int8(b: Builder, call: Call, x: Value) -> Value:
    table = call.table(params.Int8Param)
    with np.errstate(all="ignore"):
        scales = 1 / _floats(table.tensor_scale)
    grid = call.scope.grids.get((call.op.outputs or ())[0])
    if grid and np.allclose(scales, grid.scale, rtol=1e-6, atol=0):  # the scale before its reciprocal was rounded
        scales = _floats(grid.scale)
    return _quantised(b, x, scales, float(_zeros(table)[0]), table.clamp_min, table.clamp_max)


@rule("Int8ToFloat")
def int8_to_float(b: Builder, call: Call, x: Value) -> Value:
    table = call.table(params.Int8Param)
    return _dequantised(b, x, _floats(table.tensor_scale), _zeros(table))


@rule("DynamicQuant")
def dynamic_quant(b: Builder, call: Call, x: Value) -> list[Value]:
    """Unlike DynamicQuantizeLinear's, its range need not include 0."""
    low, high = (reduced(b, op_type, x, None, keep=False) for op_type in ("ReduceMin", "ReduceMax"))
    scale = b.op("Div", b.op("Sub", high, low), 255)
    zero = b.op("Sub", b.op("Round", b.op("Div", b.op("Neg", low), scale)), 128)
    steps = b.op("Round", b.op("Clip", b.op("Add", b.op("Div", x, scale), zero), *_BYTE))
    return [b.cast(steps, INT8), views.unsqueeze(b, scale, [0]), views.unsqueeze(b, zero, [0])]


@rule("ConvInt8")
def conv_int8(b: Builder, call: Call, x: Value) -> Value:
    """To floats with the scales in its table, or to int8 with the grids that the file states for its two tensors."""
    table, geometry = call.table(params.Conv), geometry_of(call)
    stored, outputs = table.int8, geometry.output_count
    if stored and stored.output_dtype == DataType.FLOAT and (stored.weight is not None or table.coded):
        scales = np.broadcast_to(_floats(stored.scale), outputs)
        weight = conv_weights(table, call.walker.file).weight if table.coded else _scaled(stored.weight, scales)
        steps = _behind_views(b, x, stored.zero_point)
        bias = _floats(stored.bias) * scales
        return convolved(b, call, steps, b.const(weight), b.const(bias) if bias.any() else None)
    source, target = (call.scope.grids.get((indices or ())[0]) for indices in (call.op.inputs, call.op.outputs))
    if not (table.coded and source and target) or geometry.relu or geometry.relu6:
        raise inexpressible("it has an activation, or the file does not state the grids of its tensors")
    weight, bias = conv_weights(table, call.walker.file)
    real = _dequantised(b, x, _floats(source.scale), _floats(source.zero))
    y = convolved(b, call, real, b.const(weight), b.const(bias[:outputs]))
    return _quantised(b, y, _floats(target.scale), target.zero, target.min, target.max)


def _scaled(codes: object, scales: Array) -> Array:
    return np.asarray(_floats(codes).reshape(len(scales), -1) * scales[:, None]).reshape(-1)


def _behind_views(b: Builder, codes: Value, zero: int) -> Value:
    """The steps from `zero` as floats, computed before any reshape, so that a matrix product shows as one."""
    source = views.sources(codes)[-1]
    steps = b.cast(source, FLOAT32)
    if offset := zero + 128 * (codes.dtype == UINT8):
        steps = b.op("Sub", steps, offset)
    return views.replayed(b, views.sources(codes), steps)


def _unsigned(b: Builder, codes: Value) -> Value:
    """Codes that are only read back can be uint8. ONNX Runtime fails to load some graphs that reshape int8 ones."""
    match views.sources(codes)[-1]:
        case Value("QuantizeLinear", [x, scale, zero]) if codes.dtype == INT8:
            shifted = b.op("QuantizeLinear", x, scale, np.array(zero.scalar + 128, np.uint8))
            return views.replayed(b, views.sources(codes), shifted)
    return codes
