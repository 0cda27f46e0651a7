"""Converts the operators that quantise floats to codes, and dequantise them."""

from __future__ import annotations

import math

import numpy as np

from onnx2mnn.schema.quantized import Quantized
from onnx2mnn.transforms.frontend.context import CodeSource, get_lowering
from onnx2mnn.transforms.frontend.registry import MICROSOFT, rule
from onnx2mnn.transforms.frontend.rules.casting import round_to_type
from onnx2mnn.transforms.ir import Builder, Refusal, Value, dims, dtypes, require
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT8, UINT8, DType
from onnx2mnn.transforms.ir.ops import CentredCodes, FakeQuantize, Grid, common_size


@rule("QuantizeLinear", 10)
@rule("QuantizeLinear", domain=MICROSOFT, limits="no 32-bit codes")
def quantize(
    b: Builder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = dtypes.from_onnx(output_dtype) if output_dtype else UINT8 if zero is None else zero.dtype
    require(zero is None or zero.dtype == dtype, "output_dtype is not the type of the zero point")
    real, step = b.cast(x, FLOAT32), _broadcast(b, scale, x, axis, block_size)
    shift = None if zero is None else _broadcast(b, zero, x, axis, block_size)
    if precision and (coarse := dtypes.from_onnx(precision)).itemsize < 4:
        require(dtypes.is_float(coarse), "precision must be a float type")
        quotient = round_to_type(b, real, coarse) / round_to_type(b, step, coarse)
        ratio = b.cast(round_to_type(b, quotient, coarse), FLOAT32)
        real = ratio * step
    else:
        ratio = real / step
    if dtypes.is_float(dtype):
        clamps = bool(saturate) and dtype.name.startswith("float8")
        return round_to_type(b, ratio if shift is None else ratio + shift, dtype, clamps)
    return to_codes(b, ratio, dtype, shift, real, step)


def to_codes(b: Builder, ratio: Value, dtype: DType, zero: Value | None, real: Value, scale: Value) -> Value:
    """Round `ratio`, which is `real / scale`, add `zero` and saturate. The floats `zero` and `scale` broadcast."""
    if not dtypes.is_narrow(dtype):
        raise Refusal("input-type", f"it quantises to {dtypes.onnx_name(dtype)}", "use codes of at most 16 bits")
    low, high = dtypes.limits_of(dtype)
    shift = b.const(0.0) if zero is None else zero
    steps = b.apply(CentredCodes(low=low, high=high), ratio, shift)
    codes = b.cast(b.assume(steps + shift, bounds=(low, high)), dtype)
    get_lowering(b).code_sources[codes] = CodeSource(real, scale, shift, steps)
    return codes


@rule("DequantizeLinear", 10)
@rule("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    b: Builder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = dtypes.from_onnx(output_dtype) if output_dtype else scale.dtype
    require(dtypes.is_float(dtype), "its output must be a float")
    shift = b.const(0.0) if zero is None else zero
    if (weight := _as_weight(b, x, scale, shift, axis, block_size)) is not None:
        return b.const(weight, dtype)
    step, shift = (_broadcast(b, parameter, x, axis, block_size) for parameter in (scale, shift))
    grid, source = _find_grid(x.dtype, step, shift), get_lowering(b).code_sources.get(x)
    if grid and source and grid == _find_grid(x.dtype, source.scale, source.zero):
        return b.cast(b.apply(FakeQuantize(grid=grid), source.real), dtype)
    y = centre(b, x, shift) * step
    return b.cast(b.apply(FakeQuantize(grid=grid, exact=True), y) if grid else y, dtype)


def centre(b: Builder, codes: Value, zero: Value | None) -> Value:
    """Return `codes - zero` as floats, for a zero point that broadcasts."""
    shift, source = b.cast(0.0 if zero is None else zero, FLOAT32), get_lowering(b).code_sources.get(codes)
    return source.steps if source and source.zero is shift else b.cast(codes, FLOAT32) - shift


@rule("DynamicQuantizeLinear", 11)
def dynamic_quantize(b: Builder, x: Value) -> tuple[Value, Value, Value]:
    x = b.cast(x, FLOAT32)
    covered = b.concat([b.flatten(x), b.const([0.0])], 0)
    low, high = b.reduce("min", covered), b.reduce("max", covered)
    scale = b.where(high > low, (high - low) / 255, 1)
    zero = b.cast(b.round(b.clip(-low / scale, 0, 255)), UINT8)
    return to_codes(b, x / scale, UINT8, b.cast(zero, FLOAT32), x, scale), scale, zero


def _find_grid(dtype: DType, scale: Value, zero: Value) -> Grid | None:
    """Return the one grid of a whole tensor of bytes, if its scale and zero point are constants."""
    if dtype not in (INT8, UINT8) or zero.scalar is None or not 1e-30 < (scale.scalar or 0) < 1e30:
        return None
    return Grid(scale.scalar, int(zero.scalar) - (128 if dtype == UINT8 else 0))


def _check_parameter(b: Builder, parameter: Value, x: Value, axis: int, block_size: int) -> tuple[Value, int]:
    """Check a scale or zero point of several entries, and return it with the rank of `x`, and the axis it follows."""
    require(block_size >= 0, "block_size must not be negative")
    axis = 0 if x.rank == 1 else x.axis(axis)
    parameter = b.with_rank(parameter, x.rank if block_size else 1)
    if not block_size:
        require(dims.broadcast(parameter.dims[0], x.dims[axis]) is not None, "a scale or zero point has the wrong size")
        require(x.dims[axis] != 1 or parameter.size is None, "a scale or zero point has the wrong size")
        return b.reshape(parameter, [b.dim(parameter, 0) if at == axis else 1 for at in range(x.rank)]), axis
    for at, (own, size) in enumerate(zip(parameter.dims, x.dims)):
        common_size(own, (size + block_size - 1) // block_size if at == axis else size)
    return parameter, axis


def _broadcast(b: Builder, parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """Turn a scale or zero point that is given per tensor, axis or block into floats that broadcast against `x`."""
    parameter = b.cast(parameter, FLOAT32)
    if parameter.size == 1:
        return b.reshape(parameter, [])
    parameter, axis = _check_parameter(b, parameter, x, axis, block_size)
    return b.gather(parameter, b.iota(b.dim(x, axis)) // block_size, axis) if block_size else parameter


def _as_weight(b: Builder, x: Value, scale: Value, zero: Value, axis: int, block_size: int) -> Quantized | None:
    """Return constant codes of at most 8 bits as a lazy array that keeps them, and None for any others."""
    if not (x.const and scale.const and zero.const and x.size and x.shape) or x.is_float or x.dtype.itemsize > 1:
        return None
    fields, block = [], [1] * x.rank
    for parameter in scale, zero:
        if parameter.size == 1:
            parameter = b.reshape(parameter, [1] * x.rank)
        else:
            parameter, axis = _check_parameter(b, parameter, x, axis, block_size)
            block[axis] = block_size or 1
        if parameter.const is None:
            return None
        fields.append(parameter.const)
    varying = np.broadcast_shapes(*(field.shape for field in fields))
    block = [step if count > 1 else size for step, count, size in zip(block, varying, x.const.shape)]
    low, high = dtypes.limits_of(x.dtype)
    return Quantized.in_blocks(x.const, fields[0], fields[1], max(4, int(math.log2(high - low + 1))), low, block)
