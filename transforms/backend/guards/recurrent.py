"""Runs a recurrent layer one step at a time, where its kernel is missing, is wrong or cannot be pinned to float32."""

from __future__ import annotations

from onnx2mnn.transforms.backend.compilation import compilation_of
from onnx2mnn.transforms.backend.guarding import guard, shown_by
from onnx2mnn.transforms.backend.quirk import Quirk, on_backends
from onnx2mnn.transforms.ir import Builder, Value, ops
from onnx2mnn.transforms.ir.cells import Cell, GruCell, LstmCell, RnnCell
from onnx2mnn.transforms.target import Backend


def run_in_steps(b: Builder, y: Value) -> list[Value]:
    """Take the steps one by one."""
    prim, (x, *operands) = y.prim_as(ops.Recurrent), y.args
    cell, given = _make_cell(b, prim, operands)
    states = [b.squeeze(state, 0) for state in given] or [b.fill([b.dim(x, 1), prim.hidden], 0, x.dtype)] * prim.states
    hidden, *finals = cell.run_in_steps(b, x, states)
    return [b.reshape(hidden, b.dims(y)), *(b.unsqueeze(state, 0) for state in finals)]


def _make_cell(b: Builder, prim: ops.Recurrent, operands: list[Value]) -> tuple[Cell, list[Value]]:
    """Return the cell that a primitive computes, and its initial states if it has any."""
    sigmoid, tanh = Builder.sigmoid, Builder.tanh
    if isinstance(prim, ops.Gru):
        gates, gates_bias, new, new_bias, r_bias, *given = operands
        weights = b.transpose(b.concat([gates, new], 1), [1, 0])
        features = b.dim(weights, 1) - prim.hidden
        w, r = b.take(weights, 1, 0, features), b.take(weights, 1, features, prim.hidden)
        w_bias = b.concat([gates_bias, new_bias], 0)
        return GruCell(w, r, w_bias, r_bias, [sigmoid, tanh], None, prim.linear_before_reset), given
    w, r, bias = (b.squeeze(operand, 0) for operand in operands[:3])
    if isinstance(prim, ops.Rnn):
        return RnnCell(w, r, bias, b.const(0.0), [tanh], None), operands[3:]
    return LstmCell(w, r, bias, b.const(0.0), [sigmoid, tanh, tanh], None, None, False, None), operands[3:]


_NO_GRU = Quirk.missing_on_gpus("gpu-no-gru", "No GPU backend has `RNNSequenceGRU`.")
step_gru_on_gpus = guard(ops.Gru, _NO_GRU, "early")(run_in_steps)
_WRONG_LSTM = Quirk(
    "gpu-lstm",
    "In `LSTM` and `RNN`, OpenCL mixes up the samples of a batch, and Vulkan adds no bias.",
    shown_by="""(float[3,2,1] x) => (y) <float[1,8,1] w = {1,2,3,4,5,6,7,8}, int64[3] size = {1, 8, 2},
        float[2] pair = {0.5, -1}, float[1,16] bias = {1,0,0,1,0,1,1,0,0,0,0,0,0,0,0,0}> {
        r = Expand(pair, size) y = LSTM<hidden_size=2>(x, w, r, bias) }""",
    on=on_backends(Backend.OPENCL_BUFFERS, Backend.OPENCL_IMAGES, Backend.VULKAN_BUFFERS),
)
step_lstm_on_gpus = guard((ops.Lstm, ops.Rnn), _WRONG_LSTM, "early")(run_in_steps)


@guard(
    (ops.Lstm, ops.Rnn),
    Quirk("lstm-of-constants", "`LSTM` and `RNN` crash if all their operands follow from constants and shapes."),
    "early",
)
@shown_by(
    """(float[2,N,2] x) => (y) <float[1,2,2] w = {1, 0, -1, 0.5}, float one = {1}> {
        size = Shape(x) ones = Expand(one, size) y = RNN<hidden_size=2>(ones, w, w) }"""
)
def step_through_constants(b: Builder, y: Value) -> list[Value] | None:
    """Take the steps one by one. An optional input that is not fed is a constant too."""
    return None if y in compilation_of(b).from_required_data else run_in_steps(b, y)
