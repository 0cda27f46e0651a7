"""Primitives that round to a coarse grid, and those of the runtime's int8 kernels."""

from __future__ import annotations

from typing import NamedTuple

import ml_dtypes
import numpy as np
from onnx import TensorProto, numpy_helper

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import DataType
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.net import QuantInfo
from onnx2mnn.transforms.ir import dtypes
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT8, DType
from onnx2mnn.transforms.ir.graph import Op, Value
from onnx2mnn.transforms.ir.ops.elementwise import Elementwise
from onnx2mnn.transforms.ir.ops.linear import Conv, Packed
from onnx2mnn.transforms.ir.ops.primitive import MnnOp, broadcast_shapes

POWERS_OF_TWO = dtypes.from_onnx(TensorProto.FLOAT8E8M0)


class Grid(NamedTuple):
    """The numbers `(code - zero) * scale` for the int8 codes from `low` to `high`."""

    scale: float
    zero: int
    low: int = -128
    high: int = 127

    @property
    def info(self) -> QuantInfo:
        return QuantInfo(scale=self.scale, zero=self.zero, min=self.low, max=self.high, dtype=DataType.INT8)


class Snap(Elementwise):
    """The nearest number of `grid`, with halves to even. If `exact`, the operand is on the grid already."""

    grid: Grid
    exact: bool = False

    def infer(self, x: Value) -> Value:
        return Value(x.dtype, x.shape)

    def fold(self, x: Array) -> Array:
        scale, zero, low, high = self.grid
        return np.asarray(np.rint(np.clip(x / np.float32(scale), low - zero, high - zero)) * np.float32(scale))


class Steps(Elementwise):
    """Operands: a ratio and a zero point. The ratio rounded, halves to even, and kept so that their sum is a code."""

    low: int
    high: int

    def infer(self, ratio: Value, zero: Value) -> Value:
        return Value(
            ratio.dtype, broadcast_shapes(ratio.shape, zero.shape), (self.low - self.high, self.high - self.low)
        )

    def fold(self, ratio: Array, zero: Array) -> Array:
        return np.asarray(np.rint(np.clip(ratio, self.low - zero, self.high - zero)))


class Narrow(Elementwise):
    """A float rounded to the nearest that the type `to` holds, as ONNX's Cast does. Its own type stays."""

    to: DType
    saturate: bool = False
    mode: str = "up"
    """The direction of rounding to `POWERS_OF_TWO`."""

    def infer(self, x: Value) -> Value:
        return Value(x.dtype, x.shape)

    def fold(self, x: Array) -> Array:
        if self.to == POWERS_OF_TWO:
            inside = np.clip(np.abs(x), 2.0**-127, 2.0**127)
            x = inside if self.saturate else np.where(inside == np.abs(x), inside, np.nan)
            return np.asarray(numpy_helper.to_float8e8m0(x, True, self.mode))
        largest = float(ml_dtypes.finfo(self.to).max)  # type: ignore[no-untyped-call]
        return np.asarray(np.clip(x, -largest, largest) if self.saturate else x).astype(self.to)


class CodedConv(Conv):
    """A convolution whose constant weight is stored as `coded`."""

    coded: params.CodedWeights

    def emit(self, op: Op) -> MnnOp:
        name, table, inputs = super().emit(op)
        assert isinstance(table, params.Conv)
        table.weight, table.coded = None, self.coded
        return MnnOp(name, table, inputs)


class Int8Result(Packed):
    """Gives the codes of `grid`, which the file states beside the tensor.

    On x86 their bytes are offset by 128, so only `ConvInt8` and `FromInt8` may read them. The runtime spreads grids to
    neighbouring tensors of its own accord, but only among floats.
    """

    grid: Grid


class ToInt8(Int8Result):
    """Multiplies by the reciprocal of the scale, and takes halves away from zero."""

    def infer(self, x: Value) -> Value:
        return Value(INT8, x.shape)

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("FloatToInt8", _conversion(1 / self.grid.scale, self.grid))


class FromInt8(Packed):
    def infer(self, codes: Value) -> Value:
        return Value(FLOAT32, codes.shape)

    def emit(self, op: Op) -> MnnOp:
        grid = op.inputs[0].prim.grid
        return MnnOp("Int8ToFloat", _conversion(grid.scale, grid))


def _conversion(factor: float, grid: Grid) -> params.Int8Param:
    scale = np.array([factor], np.float32)
    return params.Int8Param(tensor_scale=scale, zero_point=grid.zero, clamp_min=grid.low, clamp_max=grid.high)


class ConvInt8(CodedConv, Int8Result):
    """From codes to codes, summing in int32 and rounding as `ToInt8` does. It has one group and no activation."""

    def infer(self, x: Value, weight: Value, bias: Value) -> Value:
        return Value(INT8, super().infer(x, weight, bias).shape)

    def emit(self, op: Op) -> MnnOp:
        return super().emit(op)._replace(type="ConvInt8")


class SumsInt8(CodedConv):
    """From codes to floats: the int32 sums times the weight's scales. It has no padding, bias or activation.

    On x86 each output channel may be off by a constant.
    """

    def infer(self, x: Value, weight: Value, bias: Value) -> Value:
        return Value(FLOAT32, super().infer(x, weight, bias).shape)

    def emit(self, op: Op) -> MnnOp:
        _, table, inputs = super().emit(op)
        assert isinstance(table, params.Conv)
        zeros = np.zeros(op.inputs[1].length(0), np.int32)
        table.bias, table.int8 = None, params.Int8Param(bias=zeros, scale=self.coded.alpha, output_dtype=DataType.FLOAT)
        return MnnOp("ConvInt8", table, inputs)
