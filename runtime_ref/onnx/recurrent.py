"""These kernels compute RNN, GRU and LSTM, with one loop over directions and time, and a cell for each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, check_size
from onnx2mnn.runtime_ref.onnx.elementwise import find_activation
from onnx2mnn.runtime_ref.onnx.products import matmul
from onnx2mnn.runtime_ref.onnx.registry import Kernel, kernel
from onnx2mnn.runtime_ref.onnx.shapes import reverse_sequence

# (direction, projected input, states, recurrent bias, activations, clip) -> new states, the hidden one first
CellFunction = Callable[[int, Array, list[Array], Array, list[Kernel], Kernel], list[Array]]


def _bind_activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Kernel]:
    """Return the activations of a cell. Only those that have an alpha or a beta take one from the lists."""
    supply = {"alpha": list(alphas), "beta": list(betas)}
    result: list[Kernel] = []
    for name in names:
        function, count = find_activation(name)
        taken = {key: values.pop(0) for key, values in list(supply.items())[:count] if values}
        result.append(functools.partial(function, **taken))
    return result


def _unroll(
    cell: CellFunction,
    defaults: list[str],
    x: Array,
    project: Callable[[int, Array], Array],
    shape: tuple[int, ...],
    bias: Array | None,
    lengths: Array | None,
    initial: list[Array | None],
    *,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> tuple[Array, ...]:
    """Run a cell along a sequence. `shape` is that of R, and `project(d, x)` multiplies by the W of direction d."""
    if layout:
        x, *initial = (None if value is None else value.swapaxes(0, 1) for value in (x, *initial))
    (steps, batch), (directions, gates, hidden) = x.shape[:2], shape
    functions = _bind_activations(activations or defaults * directions, activation_alpha, activation_beta)
    bound: Kernel = (lambda v: v) if clip is None else (lambda v: np.clip(v, -clip, clip))
    bias = np.zeros((directions, 2 * gates), x.dtype) if bias is None else bias
    lengths = np.full(batch, steps) if lengths is None else lengths
    check_size((steps, directions, batch, hidden), x.dtype)
    y = np.zeros((steps, directions, batch, hidden), x.dtype)
    final = np.zeros((len(initial), directions, batch, hidden), x.dtype)
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    flip = functools.partial(reverse_sequence, lengths=lengths, batch_axis=1, time_axis=0)
    for d, back in enumerate(backwards):
        inputs = project(d, flip(x) if back else x) + bias[d, :gates]
        states = [np.zeros((batch, hidden), x.dtype) if value is None else value[d] for value in initial]
        own = functions[d * len(defaults) : (d + 1) * len(defaults)]
        for t in range(lengths.max(initial=0)):
            states = cell(d, inputs[t], states, bias[d, gates:], own, bound)
            y[t, d] = states[0]
            if (ending := lengths == t + 1).any():
                final[:, d, ending] = [state[ending] for state in states]
        y[:, d][np.arange(steps)[:, None] >= lengths] = 0
        if back:
            y[:, d] = flip(y[:, d])
    return (y.transpose(2, 0, 1, 3), *final.swapaxes(1, 2)) if layout else (y, *final)


def _make_projection(weights: Array) -> Callable[[int, Array], Array]:
    return lambda d, x: matmul(x, weights[d].T)


@kernel("RNN", widen=True)
def rnn(
    x: Array, w: Array, r: Array, bias: Array = None, lengths: Array = None, h: Array = None, **attributes: Any
) -> tuple[Array, ...]:
    def cell(d: int, xw: Array, states: list[Array], rb: Array, f: list[Kernel], clip: Kernel) -> list[Array]:
        return [f[0](clip(xw + states[0] @ r[d].T + rb))]

    return _unroll(cell, ["Tanh"], x, _make_projection(w), r.shape, bias, lengths, [h], **attributes)


@kernel("GRU", widen=True)
def gru(
    x: Array,
    w: Array,
    r: Array,
    bias: Array = None,
    lengths: Array = None,
    h: Array = None,
    *,
    linear_before_reset: int,
    **attributes: Any,
) -> tuple[Array, ...]:
    n = r.shape[2]

    def cell(d: int, xw: Array, states: list[Array], rb: Array, f: list[Kernel], clip: Kernel) -> list[Array]:
        (old,) = states
        gates = f[0](clip(xw[:, : 2 * n] + old @ r[d, : 2 * n].T + rb[: 2 * n]))
        update, reset, rh, rbh = gates[:, :n], gates[:, n:], r[d, 2 * n :].T, rb[2 * n :]
        recalled = reset * (old @ rh + rbh) if linear_before_reset else (reset * old) @ rh + rbh
        return [(1 - update) * f[1](clip(xw[:, 2 * n :] + recalled)) + update * old]

    return _unroll(cell, ["Sigmoid", "Tanh"], x, _make_projection(w), r.shape, bias, lengths, [h], **attributes)


def run_lstm(
    x: Array,
    project: Callable[[int, Array], Array],
    recur: Callable[[int, Array], Array],
    shape: tuple[int, ...],
    bias: Array = None,
    lengths: Array = None,
    h: Array = None,
    c: Array = None,
    peepholes: Array = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Array, ...]:
    """Run an LSTM whose two matrix products are the caller's, which lets them be quantised."""
    n = shape[2]

    def cell(d: int, xw: Array, states: list[Array], rb: Array, f: list[Kernel], clip: Kernel) -> list[Array]:
        def gate(k: int, memory: Array) -> Array:
            part = slice(k * n, (k + 1) * n)
            return f[0](clip(sums[:, part] if peepholes is None else sums[:, part] + peepholes[d, part] * memory))

        sums, old = xw + recur(d, states[0]) + rb, states[1]
        admit = gate(0, old)
        new = (1 - admit if input_forget else gate(2, old)) * old + admit * f[1](clip(sums[:, 3 * n :]))
        return [gate(1, new) * f[2](new), new]

    return _unroll(cell, ["Sigmoid", "Tanh", "Tanh"], x, project, shape, bias, lengths, [h, c], **attributes)


@kernel("LSTM", widen=True)
def lstm(x: Array, w: Array, r: Array, *optional: Array, **attributes: Any) -> tuple[Array, ...]:
    return run_lstm(x, _make_projection(w), lambda d, h: h @ r[d].T, r.shape, *optional, **attributes)
