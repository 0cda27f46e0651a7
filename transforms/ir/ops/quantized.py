"""Defines the primitives that round to a coarse grid, and those of the runtime's int8 kernels."""

from __future__ import annotations

from typing import NamedTuple

import ml_dtypes
import numpy as np
from onnx import numpy_helper

from onnx2mnn.schema import params
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT8, DType
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.ops.elementwise import Elementwise
from onnx2mnn.transforms.ir.ops.inference import SameShape, broadcast_shapes
from onnx2mnn.transforms.ir.ops.linear import Conv, Packed

POWERS_OF_TWO = "float8_e8m0fnu"
"""The name of a type that is only an exponent. Older releases of onnx and ml_dtypes lack it."""


class Grid(NamedTuple):
    """Describes the numbers `(code - zero) * scale` for the int8 codes from `low` to `high`."""

    scale: float
    zero: int
    low: int = -128
    high: int = 127


class FakeQuantize(SameShape, Elementwise):
    """Rounds to the nearest number of `grid`, with halves to even. If `exact`, the operand is on the grid already."""

    grid: Grid
    exact: bool = False

    def fold(self, x: Array) -> Array:
        scale, zero, low, high = self.grid
        return np.asarray(np.rint(np.clip(x / np.float32(scale), low - zero, high - zero)) * np.float32(scale))


class CentredCodes(Elementwise):
    """Rounds a ratio, with halves to even, and clamps it so that adding the zero point gives a code.

    Operands: the ratio and the zero point.
    """

    low: int
    high: int

    def infer(self, ratio: Value, zero: Value) -> Value:
        span = self.high - self.low
        return Value(ratio.dtype, broadcast_shapes(ratio.shape, zero.shape), (-span, span))

    def fold(self, ratio: Array, zero: Array) -> Array:
        return np.asarray(np.rint(np.clip(ratio, self.low - zero, self.high - zero)))


class RoundToFloat(SameShape, Elementwise):
    """Rounds a float to the nearest that the type `to` holds, as ONNX's Cast does. Its own type stays."""

    to: DType
    saturate: bool = False
    mode: str = "up"
    """The direction of rounding to `POWERS_OF_TWO`."""

    def fold(self, x: Array) -> Array:
        if self.to.name == POWERS_OF_TWO:
            inside = np.clip(np.abs(x), 2.0**-127, 2.0**127)
            x = inside if self.saturate else np.where(inside == np.abs(x), inside, np.nan)
            return np.asarray(numpy_helper.to_float8e8m0(x, True, self.mode))
        largest = float(ml_dtypes.finfo(self.to).max)  # type: ignore[no-untyped-call]
        return np.asarray(np.clip(x, -largest, largest) if self.saturate else x).astype(self.to)


class CodedConv(Packed):
    """Computes the convolution `conv`, whose constant weight is stored as `coded`."""

    conv: Conv
    coded: params.CodedWeights

    def infer(self, x: Value, weight: Value, bias: Value) -> Value:
        return self.conv.infer(x, weight, bias)


class Int8Result(Packed):
    """Gives the codes of `grid`, which the file states beside the tensor.

    On x86 their bytes are offset by 128, so only `ConvInt8` and `FromInt8` may read them. The runtime spreads grids to
    neighbouring tensors of its own accord, but only among floats.
    """

    grid: Grid


class ToInt8(Int8Result):
    """Quantises floats to codes: it multiplies by the reciprocal of the scale, and takes halves away from zero."""

    def infer(self, x: Value) -> Value:
        return Value(INT8, x.shape)


class FromInt8(Packed):
    """Gives the numbers that the codes of an `Int8Result` stand for."""

    def infer(self, codes: Value) -> Value:
        return Value(FLOAT32, codes.shape)


class ConvInt8(CodedConv, Int8Result):
    """Convolves codes into codes, summing in int32 and rounding as `ToInt8` does.

    It has one group and no activation.
    """

    def infer(self, x: Value, weight: Value, bias: Value) -> Value:
        return Value(INT8, super().infer(x, weight, bias).shape)


class ConvInt8ToFloat(CodedConv):
    """Convolves codes into floats: the int32 sums times the weight's scales. It has no padding, bias or activation.

    On x86 each output channel may be off by a constant.
    """

    def infer(self, x: Value, weight: Value, bias: Value) -> Value:
        return Value(FLOAT32, super().infer(x, weight, bias).shape)
