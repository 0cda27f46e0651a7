"""These kernels compute LSTM, RNN and GRU, forward or bidirectional, with the default activations."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from onnx2mnn.runtime_ref.mnn.arithmetic import tanh
from onnx2mnn.runtime_ref.mnn.call import BackendMath, OpCall, is_shuffled, kernel
from onnx2mnn.runtime_ref.mnn.faults import NotSimulated, Unreproduced, check_shape, require
from onnx2mnn.schema import params
from onnx2mnn.schema.decode import decode_lstm
from onnx2mnn.schema.lazy import Array

_GRU_TENSORS = 5


def _scan(cell: Callable[..., list[Array]], inputs: Array, state: list[Array], y: Array, direction: int) -> list[Array]:
    """Step through `inputs`, backwards for direction 1, writing each hidden state into `y`. Returns the last state."""
    for time in range(len(inputs))[:: -1 if direction else 1]:
        state = cell(inputs[time], *state)
        y[time, direction] = state[0]
    return state


def _initial_states(given: Sequence[Array], count: int, shape: tuple[int, ...]) -> list[Array]:
    return [given[k].reshape(shape) if k < len(given) else np.zeros(shape, np.float32) for k in range(count)]


def _make_rnn_cell(arithmetic: BackendMath, recurrence: Array) -> Callable[..., list[Array]]:
    _, narrow, product, _ = arithmetic
    return lambda x, hidden: [narrow(tanh(narrow(x + product(hidden, recurrence))))]


def _make_lstm_cell(arithmetic: BackendMath, recurrence: Array) -> Callable[..., list[Array]]:
    size, (_, narrow, product, sigmoid) = len(recurrence), arithmetic

    def cell(x: Array, hidden: Array, memory: Array) -> list[Array]:
        gates = narrow(x + product(hidden, recurrence))
        opened = sigmoid(gates[:, : 3 * size])  # input, output, forget
        added = narrow(opened[:, :size] * narrow(tanh(gates[:, 3 * size :])))
        memory = narrow(narrow(opened[:, 2 * size :] * memory) + added)
        return [narrow(opened[:, size : 2 * size] * narrow(tanh(memory))), memory]

    return cell


@kernel("LSTM", "RNN", floats=True)
def lstm(call: OpCall, x: Array, *rest: Array) -> list[Array]:
    table, outputs = call.table(params.Lstm), 3 if call.op.type == "LSTM" else 2
    if call.node in call.node.graph.placement(tuple(call.node.outputs)).planned:
        raise Unreproduced("lstm-of-constants", "all of its operands follow from constants and shapes")
    if len(rest) >= 2:
        require(not any(map(is_shuffled, call.inputs)), "it would read an NC4HW4 input as if it were NCHW")
        require(call.output_count == outputs, f"it must declare {outputs} outputs")
        return _run_directions(call, x, *rest)
    if call.op.type == "RNN" or not table.recurrence:
        raise NotSimulated("a recurrent layer with all of its weights in one tensor of its table")
    require(call.output_count == 1 and x.ndim == 4 and x.shape[2] == 1, "it must map one image of rows to another")
    weights = call.load_weights(lambda: decode_lstm(table, call.session.file))
    return [_run_directions(call, x[:, :, 0].swapaxes(0, 1), *weights)[0].transpose(2, 0, 1, 3)]


def _run_directions(call: OpCall, x: Array, *operands: Array) -> list[Array]:
    weight, recurrence, bias, *given = operands
    make_cell, states = (_make_lstm_cell, 2) if call.op.type == "LSTM" else (_make_rnn_cell, 1)
    y = np.empty(check_shape((len(x), len(weight), x.shape[1], call.table(params.Lstm).hidden_size)), np.float32)
    initial, finals = _initial_states(given, states, y.shape[1:]), []
    for direction, biases in enumerate(bias.reshape(weight.shape[:2])):
        inputs = call.arithmetic.product(x, weight[direction].T) + biases
        state = [array[direction] for array in initial]
        finals.append(_scan(make_cell(call.arithmetic, recurrence[direction].T.copy()), inputs, state, y, direction))
    return [y, *map(np.stack, zip(*finals))]


def _make_gru_cell(
    arithmetic: BackendMath, gates: Array, candidate: Array, bias: Array, linear_before_reset: bool
) -> Callable[..., list[Array]]:
    size, (_, narrow, product, sigmoid) = len(gates), arithmetic

    def cell(x: Array, hidden: Array) -> list[Array]:
        opened = sigmoid(x[:, : 2 * size] + product(hidden, gates) + bias[: 2 * size])
        keep, reset = opened[:, :size], opened[:, size:]
        if linear_before_reset:
            new = tanh(x[:, 2 * size :] + reset * (product(hidden, candidate) + bias[2 * size :]))
        else:
            new = tanh(x[:, 2 * size :] + product(reset * hidden, candidate) + bias[2 * size :])
        return [narrow(narrow(narrow(hidden - new) * keep) + narrow(new))]

    return cell


@kernel("RNNSequenceGRU", accepts="plain", floats=True)
def gru(call: OpCall, x: Array, *rest: Array) -> list[Array]:
    table, width = call.table(params.Gru), x.shape[2]
    directions, size = 1 + table.bidirectional, table.hidden_size
    y = np.empty(check_shape((len(x), directions, x.shape[1], size)), np.float32)
    (initial,), finals = _initial_states(rest[_GRU_TENSORS * directions :][-1:], 1, y.shape[1:]), []
    for direction in range(directions):
        gates, gate_bias, candidate, candidate_bias, bias = rest[_GRU_TENSORS * direction :][:_GRU_TENSORS]
        gates, candidate = gates.reshape(width + size, 2 * size), candidate.reshape(width + size, size)
        weight, bias = np.hstack([gates[:width], candidate[:width]]), bias.reshape(-1)[: 3 * size]
        inputs = call.arithmetic.product(x, weight) + np.append(gate_bias, candidate_bias)
        cell = _make_gru_cell(call.arithmetic, gates[width:], candidate[width:], bias, table.linear_before_reset)
        finals += _scan(cell, inputs, [initial[direction]], y, direction)
    if not table.keep_all_outputs:
        return [np.stack(finals)]
    # The runtime never writes the backward half of the last state: it holds zeros, or else stale memory.
    finals[1:] = [np.full_like(final, np.nan if len(rest) > 2 * _GRU_TENSORS else 0) for final in finals[1:]]
    return [y, np.stack(finals)]
