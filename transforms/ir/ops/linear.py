"""Defines the primitives for products, convolutions, per-channel maps and recurrent layers."""

from __future__ import annotations

from typing import ClassVar, Literal

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir import dims
from onnx2mnn.transforms.ir.dims import Dim
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.ops.inference import SameShape, broadcast_shapes, common_size
from onnx2mnn.transforms.ir.primitive import Primitive
from onnx2mnn.transforms.ir.refusal import require

Activation = Literal["", "relu", "relu6"]


class MatMul(Primitive):
    """Multiplies float matrices of rank 2 or more. Leading axes broadcast."""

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
        a, b = (x.swapaxes(-1, -2) if turned else x for x, turned in ((a, self.transpose_a), (b, self.transpose_b)))
        return np.asarray(a @ b)


class Det(Primitive):
    """Gives the determinant of each square matrix in the last two axes."""

    def infer(self, x: Value) -> Value:
        return Value(x.dtype, x.dims[:-2])

    def fold(self, x: Array) -> Array:
        return np.asarray(np.linalg.det(x))


class Packed(Primitive):
    """Serves as the base of primitives on images, whose kernels work in the packed layout (NC4HW4)."""

    layout = "packed"


class Conv(Packed):
    """Computes a 2-D convolution. Operands: x [N, C, H, W], weight [O, C / group, kH, kW] and bias [O].

    If it is `transposed` the weight is [C, O / group, kH, kW]. `pads` are top, left, bottom, right. The weight's
    shape is known.
    """

    strides: tuple[int, int] = (1, 1)
    dilations: tuple[int, int] = (1, 1)
    pads: tuple[int, int, int, int] = (0, 0, 0, 0)
    group: int = 1
    transposed: bool = False
    output_pads: tuple[int, int] = (0, 0)
    activation: Activation = ""
    direct: bool = False
    """Whether it must be a plain sum of products, and not a faster method that rounds more."""

    @property
    def is_standard(self) -> bool:
        """Whether it is neither grouped nor transposed."""
        return self.group == 1 and not self.transposed

    @property
    def is_plain(self) -> bool:
        """Whether all attributes but the activation have their defaults."""
        return vars(self) == vars(Conv(activation=self.activation))

    def channels(self, weight: Value) -> tuple[int, int]:
        """Return the numbers of input and output channels."""
        outer, inner = weight.length(0), weight.length(1) * self.group
        return (outer, inner) if self.transposed else (inner, outer)

    def infer(self, x: Value, weight: Value, bias: Value) -> Value:
        inputs, outputs = self.channels(weight)
        common_size(x.dims[1], inputs)
        common_size(bias.dims[0], outputs)
        sizes = [self._output_size(x.dims[2 + axis], weight.length(2 + axis), axis) for axis in (0, 1)]
        require(all(dims.high(size) > 0 for size in sizes), "the kernel is larger than the padded input")
        bounds = {"": None, "relu": (0, np.inf), "relu6": (0, 6)}[self.activation]
        return Value(x.dtype, (x.dims[0], outputs, *sizes), bounds)

    def may_see_only_padding(self, x: Value, weight: Value) -> bool:
        """Return whether `x` may be empty along an axis where the padding alone gives a result."""
        may_be_empty = [axis for axis in (0, 1) if dims.low(x.dims[2 + axis]) < 1]
        sizes = [self._output_size(0, weight.length(2 + axis), axis) for axis in may_be_empty]
        return not self.transposed and any(dims.high(size) > 0 for size in sizes)

    def _output_size(self, size: Dim, kernel: int, axis: int) -> Dim:
        reach = (kernel - 1) * self.dilations[axis] + 1 - self.pads[axis] - self.pads[axis + 2]
        if self.transposed:
            return (size - 1) * self.strides[axis] + reach + self.output_pads[axis]
        return (size + (self.strides[axis] - reach)) // self.strides[axis]


class ChannelAffine(SameShape, Packed):
    """Computes x * scale + bias along axis 1 of a 4-D tensor. Operands: x, and constant scale [C] and bias [C]."""


class ChannelRelu(SameShape, Packed):
    """Computes a leaky ReLU along axis 1 of a 4-D tensor. Operands: x, and constant slopes [C]."""


class Recurrent(Primitive):
    """Runs one forward direction of a recurrent layer with the default activations, on x [steps, batch, features].

    It gives every hidden state, and then the last states. Initial states are the last operands, and default to zeros.
    """

    states: ClassVar[int] = 1
    hidden: int

    def infer(self, x: Value, *operands: Value) -> list[Value]:
        steps, batch, _ = x.dims
        shapes = [(steps, 1, batch, self.hidden), *[(1, batch, self.hidden)] * self.states]
        return [Value(x.dtype, shape) for shape in shapes]


class Rnn(Recurrent):
    """Runs a plain RNN. Operands after x: ONNX's W and R, and the sum of its two biases."""


class Lstm(Recurrent):
    """Runs an LSTM. Operands after x: ONNX's W and R, and the sum of its two biases."""

    states = 2


class Gru(Recurrent):
    """Runs a GRU.

    Operands after x: the weights [features + hidden, N] and bias of the gates, those of the candidate, and Rb.
    """

    linear_before_reset: bool
