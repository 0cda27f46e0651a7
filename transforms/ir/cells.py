"""Builds one direction of an RNN, a GRU or an LSTM, either as one primitive or step by step from simpler ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from onnx2mnn.transforms.ir import Builder, Value
from onnx2mnn.transforms.ir.iteration import repeat
from onnx2mnn.transforms.ir.ops import Gru, Lstm, Recurrent, Rnn

GateFunction = Callable[[Builder, Value], Value]

_SATURATING = 3e4
"""A weight that takes a sigmoid to 0 or 1 whatever is added to it, and still fits float16."""


@dataclass
class Cell:
    """Holds the weights and activations of one direction of a recurrent layer.

    The weights are matrices and the biases vectors, in ONNX's order of gates. States are [batch, hidden].
    """

    activations: ClassVar[tuple[str, ...]]
    gates: ClassVar[int]
    primitive: ClassVar[type[Recurrent]]

    w: Value
    r: Value
    w_bias: Value
    r_bias: Value
    functions: list[GateFunction]
    clip: float | None

    @property
    def hidden(self) -> int:
        return self.r.length(1)

    @property
    def plain(self) -> bool:
        """Return whether the recurrent primitive can compute this cell, given the default activations."""
        return self.clip is None

    def project(self, b: Builder, x: Value) -> Value:
        """Compute the part of the gates that does not depend on the state, for all steps at once."""
        return _apply_weights(b, x, self.w) + (self.w_bias + self.r_bias)

    def step(self, b: Builder, projected: Value, states: list[Value]) -> list[Value]:
        """Compute the next states from the previous ones and one step's part of what `project` gives."""
        raise NotImplementedError

    def kernel(self, b: Builder, x: Value, states: list[Value], alive: Value | None) -> list[Value]:
        """Run the primitive for every hidden state, then an LSTM's memory after the last step that is `alive`."""
        raise NotImplementedError

    def run_in_steps(self, b: Builder, x: Value, states: list[Value], alive: Value | None = None) -> list[Value]:
        """Build every hidden state and then the last states from simpler primitives. Memory changes only if `alive`."""
        projected, shape = self.project(b, x), (x.dims[1], self.hidden)

        def step(b: Builder, time: Value, old: list[Value]) -> tuple[None, list[Value], list[Value]]:
            new = self.step(b, b.gather(projected, time), old)
            if alive is not None:
                new[1:] = [b.where(b.gather(alive, time), *pair) for pair in zip(new[1:], old[1:])]
            new = [b.assume(state, shape=shape) for state in new]
            return None, new, new[:1]

        finals, (y,) = repeat(b, b.dim(x, 0), None, [b.assume(state, shape=shape) for state in states], step)
        return [y, *finals]

    def _activate(self, b: Builder, which: int, x: Value) -> Value:
        return self.functions[which](b, x if self.clip is None else b.clip(x, -self.clip, self.clip))

    def _run_whole(self, b: Builder, x: Value, w: Value, states: list[Value]) -> list[Value]:
        """Apply the primitive. Initial states of zeros are left out, since it starts from zeros and saves a product."""
        given = [] if all(state.bounds == (0, 0) for state in states) else states
        operands = [b.unsqueeze(operand, 0) for operand in (w, self.r, self.w_bias + self.r_bias, *given)]
        return list(b.apply_all(self.primitive(hidden=self.hidden), x, *operands))


def _apply_weights(b: Builder, x: Value, weights: Value) -> Value:
    return b.matmul(x, weights, transpose_b=True)


class RnnCell(Cell):
    activations = ("tanh",)
    gates, primitive = 1, Rnn

    def step(self, b: Builder, projected: Value, states: list[Value]) -> list[Value]:
        return [self._activate(b, 0, projected + _apply_weights(b, states[0], self.r))]

    def kernel(self, b: Builder, x: Value, states: list[Value], alive: Value | None) -> list[Value]:
        return self._run_whole(b, x, self.w, states)[:1]


@dataclass
class GruCell(Cell):
    activations = ("sigmoid", "tanh")
    gates, primitive = 3, Gru

    linear_before_reset: bool

    def _split_gates(self, b: Builder, x: Value, axis: int = 0) -> list[Value]:
        """Split `x` into what belongs to the two gates and what belongs to the candidate state."""
        return b.split(x, axis, [2 * self.hidden, self.hidden])

    def project(self, b: Builder, x: Value) -> Value:
        return _apply_weights(b, x, self.w) + self.w_bias

    def step(self, b: Builder, projected: Value, states: list[Value]) -> list[Value]:
        (old,) = states
        x_gates, x_new = self._split_gates(b, projected, 1)
        (r_gates, r_new), (bias_gates, bias_new) = self._split_gates(b, self.r), self._split_gates(b, self.r_bias)
        gates = self._activate(b, 0, x_gates + (_apply_weights(b, old, r_gates) + bias_gates))
        keep, reset = b.split(gates, 1, [self.hidden] * 2)
        recalled = _apply_weights(b, old if self.linear_before_reset else reset * old, r_new) + bias_new
        new = self._activate(b, 1, x_new + (reset * recalled if self.linear_before_reset else recalled))
        return [new + keep * (old - new)]

    def kernel(self, b: Builder, x: Value, states: list[Value], alive: Value | None) -> list[Value]:
        pairs = zip(self._split_gates(b, self.w), self._split_gates(b, self.r))
        gates, new = (b.concat([b.transpose(part, [1, 0]) for part in pair], 0) for pair in pairs)
        gates_bias, new_bias = self._split_gates(b, self.w_bias)
        given = [] if states[0].bounds == (0, 0) else [b.unsqueeze(states[0], 0)]
        prim = Gru(hidden=self.hidden, linear_before_reset=self.linear_before_reset)
        return [b.apply(prim, x, gates, gates_bias, new, new_bias, self.r_bias, *given)]


@dataclass
class LstmCell(Cell):
    activations = ("sigmoid", "tanh", "tanh")
    gates, primitive = 4, Lstm

    peepholes: Value | None
    input_forget: bool
    before_product: GateFunction | None

    @property
    def plain(self) -> bool:
        return super().plain and self.peepholes is None and not self.input_forget and self.before_product is None

    def step(self, b: Builder, projected: Value, states: list[Value]) -> list[Value]:
        hidden, old = states
        n = self.hidden
        sums = projected + _apply_weights(b, self.before_product(b, hidden) if self.before_product else hidden, self.r)
        gates, candidate = b.split(sums, 1, [3 * n, n])
        opened = b.split(self._activate(b, 0, gates) if self.peepholes is None else gates, 1, [n] * 3)

        def gate(k: int, memory: Value) -> Value:
            if self.peepholes is None:
                return opened[k]
            return self._activate(b, 0, opened[k] + b.take(self.peepholes, 0, k * n, n) * memory)

        admit = gate(0, old)
        new = (1 - admit if self.input_forget else gate(2, old)) * old + admit * self._activate(b, 1, candidate)
        return [gate(1, new) * self.functions[2](b, new), new]

    def kernel(self, b: Builder, x: Value, states: list[Value], alive: Value | None) -> list[Value]:
        w = self.w
        if alive is not None:  # one more feature, set after a sequence's end, shuts the input gate and keeps the memory
            x = b.concat([b.where(alive, x, 0), b.cast(~alive, x.dtype)], 2)
            w = b.concat([w, b.const(np.repeat([[-_SATURATING], [0], [_SATURATING], [0]], self.hidden, 0), w.dtype)], 1)
        y, _, memory = self._run_whole(b, x, w, states)
        return [y, b.squeeze(memory, 0)]
