"""These rules convert matrix products, other linear algebra, and recurrent layers."""

from __future__ import annotations

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.decode import decode_lstm
from onnx2mnn.transforms.reverse import views
from onnx2mnn.transforms.reverse.builder import OnnxBuilder
from onnx2mnn.transforms.reverse.graph import OnnxValue, inexpressible
from onnx2mnn.transforms.reverse.op_shapes import permute_axes, slice_shape
from onnx2mnn.transforms.reverse.op_slicing import slice_axes
from onnx2mnn.transforms.reverse.registry import Call, rule

_GRU_TENSORS = 5
_DIRECTIONS = {1: "forward", 2: "bidirectional"}


def _swap_last_axes(b: OnnxBuilder, x: OnnxValue) -> OnnxValue:
    if x.shape is None:
        return b.op("Einsum", x, equation="...ij->...ji")
    return x if x.rank < 2 else permute_axes(b, x, [*range(x.rank - 2), -1, -2])


@rule("MatMul", "BatchMatMul")
def matmul(b: OnnxBuilder, call: Call, x: OnnxValue, w: OnnxValue, bias: OnnxValue | None = None) -> OnnxValue:
    table = call.table(params.MatMul) if call.op.type == "MatMul" else call.table(params.BatchMatMul)
    if not (x.is_float and w.is_float):
        raise inexpressible("it multiplies the bits of integers as if they were floats")
    x = _swap_last_axes(b, x) if table.transpose_a else x
    y = b.op("MatMul", x, _swap_last_axes(b, w) if table.transpose_b else w)
    return b.op("Add", y, views.reshape(b, bias, [-1])) if bias else y


@rule("Det")
def determinant(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    return b.op("Det", x)


@rule("Stft")
def stft(b: OnnxBuilder, call: Call, signal: OnnxValue, hop: OnnxValue, window: OnnxValue) -> OnnxValue:
    signal = views.unsqueeze(b, signal, range(signal.rank, 3))
    one_sided = int(call.table(params.Stft).one_sided)
    hop = views.to_int_scalar(b, hop)
    return b.op("STFT", signal, hop, window, onesided=one_sided, sizes=[signal.dims[0], None, None, 2])


def _reshape_states(b: OnnxBuilder, given: tuple[OnnxValue, ...], directions: int, hidden: int) -> list[OnnxValue]:
    return [views.reshape(b, state, [directions, -1, hidden]) for state in given]


@rule("LSTM", "RNN")
def lstm(b: OnnxBuilder, call: Call, x: OnnxValue, *rest: OnnxValue) -> list[OnnxValue]:
    if not rest and call.op.type == "LSTM" and (table := call.table(params.Lstm)).recurrence:
        steps = permute_axes(b, views.squeeze(b, x, [2]), [1, 0, 2])
        y, *_ = lstm(b, call, steps, *map(b.const, decode_lstm(table, call.walker.file)))
        return [permute_axes(b, y, [2, 0, 1, 3])]
    if len(rest) < 3 or not isinstance(directions := rest[0].dims[0], int):
        raise inexpressible("it has all of its weights in one tensor of its table, or a dynamic number of directions")
    (weight, recurrence, bias), hidden = rest[:3], call.table(params.Lstm).hidden_size
    bias = views.reshape(b, bias, [directions, -1])
    zeros = b.op("ConstantOfShape", slice_shape(b, bias)) if bias.const is None else np.zeros_like(bias.const)
    operands = x, weight, recurrence, b.op("Concat", bias, zeros, axis=1), None
    states = _reshape_states(b, rest[3:], directions, hidden)
    count = 3 if call.op.type == "LSTM" else 2
    return b.ops(call.op.type, count, *operands, *states, hidden_size=hidden, direction=_DIRECTIONS[directions])


@rule("RNNSequenceGRU")
def gru(b: OnnxBuilder, call: Call, x: OnnxValue, *rest: OnnxValue) -> list[OnnxValue]:
    table = call.table(params.Gru)
    directions, hidden = 1 + table.bidirectional, table.hidden_size
    matrices, biases = [], []
    for first in range(0, _GRU_TENSORS * directions, _GRU_TENSORS):
        gates, gate_bias, new, new_bias, recurrent_bias = rest[first : first + _GRU_TENSORS]
        parts = views.reshape(b, gates, [1, -1, 2 * hidden]), views.reshape(b, new, [1, -1, hidden])
        matrices.append(permute_axes(b, b.op("Concat", *parts, axis=2), [0, 2, 1]))
        rows = [views.reshape(b, part, [1, -1]) for part in (gate_bias, new_bias, recurrent_bias)]
        biases.append(slice_axes(b, b.op("Concat", *rows, axis=1), [0], [6 * hidden], [1]))  # the last may be padded
    both = b.op("Concat", *matrices, axis=0)
    weights = slice_axes(b, both, [0], [-hidden], [2]), slice_axes(b, both, [-hidden], [2**31], [2])
    states = _reshape_states(b, rest[_GRU_TENSORS * directions :][-1:], directions, hidden)
    operands = x, *weights, b.op("Concat", *biases, axis=0), None, *states
    direction, linear = _DIRECTIONS[directions], int(table.linear_before_reset)
    y, last = b.ops("GRU", 2, *operands, hidden_size=hidden, direction=direction, linear_before_reset=linear)
    return [y, last] if table.keep_all_outputs else [last]
