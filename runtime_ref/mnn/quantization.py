"""These kernels make and read int8 tensors. On x86 such a tensor's bytes hold the value plus 128."""

from __future__ import annotations

import numpy as np

from onnx2mnn.runtime_ref.mnn.arithmetic import clamp, round_half_away
from onnx2mnn.runtime_ref.mnn.call import LANES, PACKED, OpCall, Tensor, is_shuffled, kernel, lay_along
from onnx2mnn.runtime_ref.mnn.convolution import apply_weight
from onnx2mnn.runtime_ref.mnn.faults import NotSimulated, require
from onnx2mnn.schema import params
from onnx2mnn.schema.decode import decode_conv_weights
from onnx2mnn.schema.enums import DataType
from onnx2mnn.schema.lazy import Array


def round_to_codes(steps: Array, low: float, high: float) -> Array:
    return round_half_away(clamp(steps, low, high))


def _to_bytes(steps: Array, low: float, high: float) -> Array:
    return np.asarray(round_to_codes(steps, low, high) + 128).astype(np.uint8).view(np.int8)


def _from_bytes(x: Array) -> Array:
    require(x.itemsize == 1, f"it would read a {x.dtype} input as int8")
    return np.asarray(x.view(np.uint8).astype(np.float32) - 128)


def _align_to_channels(stored: object, x: Array) -> Array:
    values = np.asarray(stored, np.float32).reshape(-1)
    return values.reshape(()) if values.size == 1 else lay_along(values[: x.shape[1]], 1, x.ndim)


def _read_scales(table: params.Int8Param, x: Array) -> Array:
    scales = _align_to_channels(table.tensor_scale, x)
    require(scales.size <= LANES or len(x) == 1, "with a batch, it would give channels each other's scales")
    return scales


def _read_zero_points(table: params.Int8Param) -> Array:
    return np.array([table.zero_point] if table.float_zeros is None else table.float_zeros, np.float32)


@kernel("FloatToInt8", accepts="image", floats=True)
def float_to_int8(call: OpCall, x: Array) -> Array:
    table = call.table(params.Int8Param)
    return _to_bytes(x * _read_scales(table, x) + _read_zero_points(table)[0], table.clamp_min, table.clamp_max)


@kernel("Int8ToFloat", accepts="image")
def int8_to_float(call: OpCall, x: Array) -> Array:
    table = call.table(params.Int8Param)
    is_misread = x.dtype == np.uint8 and x.ndim > 1 and is_shuffled(Tensor(x, PACKED))
    require(not is_misread, "it would misread packed uint8 channels")
    return np.asarray((_from_bytes(x) - _align_to_channels(_read_zero_points(table), x)) * _read_scales(table, x))


@kernel("DynamicQuant", accepts="plain", floats=True)
def dynamic_quant(call: OpCall, x: Array) -> list[Array]:
    """Quantise by the tensor's own range, which, unlike ONNX's, need not include 0."""
    span = x.max() - x.min()
    zero = round_half_away(-(x.min() * 255) / span) - 128
    return [_to_bytes(x * (255 / span) + zero, -128, 127), np.array([span / 255]), np.array([zero])]


@kernel("ConvInt8", accepts="image")
def conv_int8(call: OpCall, x: Array) -> Array:
    """Convolve int8: to floats with the scales in its table, or to int8 with the grids of its two tensors."""
    table, file = call.table(params.Conv), call.session.file
    stored, geometry, grids = table.int8, table.geometry, call.node.grids
    if geometry and stored and stored.output_dtype == DataType.FLOAT and (stored.weight is not None or table.coded):
        weight = decode_conv_weights(table, file).weight if table.coded else np.asarray(stored.weight, np.float32)
        sums = apply_weight(call, _from_bytes(x) - stored.zero_point, weight, geometry)
        bias, scale = _align_to_channels(stored.bias, sums), _align_to_channels(stored.scale, sums)
        return np.asarray(sums + bias * scale if table.coded else (sums + bias) * scale)  # coded weights come scaled
    if not (geometry and table.coded and grids and (source := grids.inputs[0])) or geometry.relu or geometry.relu6:
        raise NotSimulated("an explicit int8 convolution with an activation, or without the grids of its tensors")
    (weight, bias), target = decode_conv_weights(table, file), grids.output
    y = apply_weight(call, _from_bytes(x) - source.zero, weight, geometry) * source.scale
    return _to_bytes((y + _align_to_channels(bias, y)) / target.scale + target.zero, target.min, target.max)
