"""Products, convolutions and per-channel maps."""

from __future__ import annotations

from typing import Literal

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir import dims
from onnx2mnn.transforms.ir.dims import Dim
from onnx2mnn.transforms.ir.graph import Op, Value
from onnx2mnn.transforms.ir.ops.primitive import LayoutNeed, MnnOp, Primitive, broadcast_shapes
from onnx2mnn.transforms.ir.ops.shaping import common_size
from onnx2mnn.transforms.ir.refusal import require

Activation = Literal["", "relu", "relu6"]


class MatMul(Primitive):
    """On floats of rank 2 or more. Leading axes broadcast."""

    transpose_a: bool = False
    transpose_b: bool = False

    def infer(self, a: Value, b: Value) -> Value:
        if a.shape is None or b.shape is None:
            return Value(a.dtype, None)
        rows, inner = a.shape[-2:][:: -1 if self.transpose_a else 1]
        other, columns = b.shape[-2:][:: -1 if self.transpose_b else 1]
        common_size(inner, other)
        return Value(a.dtype, (*(broadcast_shapes(a.shape[:-2], b.shape[:-2]) or ()), rows, columns))

    def fold(self, a: Array, b: Array) -> Array:
        return np.asarray((a.mT if self.transpose_a else a) @ (b.mT if self.transpose_b else b))

    def emit(self, op: Op) -> MnnOp:
        return MnnOp("MatMul", params.MatMul(transpose_a=self.transpose_a, transpose_b=self.transpose_b))


class Packed(Primitive):
    @property
    def layout(self) -> LayoutNeed:
        return "packed"


class Conv(Packed):
    """A 2-D convolution. Operands: x [N, C, H, W], weight [O, C / group, kH, kW] and bias [O].

    If it is `transposed` the weight is [C, O / group, kH, kW], and `group` is 1 or both channel counts.
    `pads` are top, left, bottom, right. The weight's shape is known. Groups need a constant weight and bias,
    except in a depthwise convolution that is not transposed.
    """

    strides: tuple[int, int] = (1, 1)
    dilations: tuple[int, int] = (1, 1)
    pads: tuple[int, int, int, int] = (0, 0, 0, 0)
    group: int = 1
    transposed: bool = False
    output_pads: tuple[int, int] = (0, 0)
    activation: Activation = ""

    def channels(self, weight: Value) -> tuple[int, int]:
        """Input and output channels."""
        outer, inner = weight.length(0), weight.length(1) * self.group
        return (outer, inner) if self.transposed else (inner, outer)

    def infer(self, x: Value, weight: Value, bias: Value) -> Value:
        inputs, outputs = self.channels(weight)
        common_size(x.dims[1], inputs)
        common_size(bias.dims[0], outputs)
        sizes = [self._size(x.dims[2 + axis], weight.length(2 + axis), axis) for axis in (0, 1)]
        require(all(dims.high(size) > 0 for size in sizes), "the kernel is larger than the padded input")
        bounds = {"": None, "relu": (0, np.inf), "relu6": (0, 6)}[self.activation]
        return Value(x.dtype, (x.dims[0], outputs, *sizes), bounds)

    def _size(self, size: Dim, kernel: int, axis: int) -> Dim:
        reach = (kernel - 1) * self.dilations[axis] + 1 - self.pads[axis] - self.pads[axis + 2]
        if self.transposed:
            return (size - 1) * self.strides[axis] + reach + self.output_pads[axis]
        return (size + (self.strides[axis] - reach)) // self.strides[axis]

    def emit(self, op: Op) -> MnnOp:
        x, weight, bias = op.inputs
        inputs, outputs = self.channels(weight)
        geometry = params.ConvGeometry(
            kernel_y=weight.length(2),
            kernel_x=weight.length(3),
            stride_y=self.strides[0],
            stride_x=self.strides[1],
            dilate_y=self.dilations[0],
            dilate_x=self.dilations[1],
            group=self.group,
            input_count=inputs,
            output_count=outputs,
            relu=self.activation == "relu",
            relu6=self.activation == "relu6",
            pad_y=self.pads[0],
            pad_x=self.pads[1],
            pads=None if self.pads[:2] == self.pads[2:] else self.pads,
            out_pads=self.output_pads if any(self.output_pads) else None,
        )
        depthwise = "Depthwise" if 1 < self.group == inputs == outputs else ""
        name = ("Deconvolution" if self.transposed else "Convolution") + depthwise
        if weight.const is None or bias.const is None:
            return MnnOp(name, params.Conv(geometry=geometry))
        return MnnOp(name, params.Conv(geometry=geometry, weight=weight.const, bias=bias.const), [x])


class ChannelAffine(Packed):
    """x * scale + bias along axis 1 of a 4-D tensor. Operands: x, and constant scale [C] and bias [C]."""

    def infer(self, x: Value, scale: Value, bias: Value) -> Value:
        return Value(x.dtype, x.shape)

    def emit(self, op: Op) -> MnnOp:
        x, scale, bias = op.inputs
        return MnnOp("Scale", params.Scale(channels=scale.length(0), scale=scale.const, bias=bias.const), [x])


class ChannelRelu(Packed):
    """A leaky ReLU along axis 1 of a 4-D tensor. Operands: x, and constant slopes [C]."""

    def infer(self, x: Value, slopes: Value) -> Value:
        return Value(x.dtype, x.shape)

    def emit(self, op: Op) -> MnnOp:
        x, slopes = op.inputs
        return MnnOp("PReLU", params.PRelu(count=slopes.length(0), slope=slopes.const), [x])
