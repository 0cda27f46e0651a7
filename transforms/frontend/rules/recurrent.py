"""Converts RNN, GRU and LSTM. It handles directions, sequence lengths and layout, and `ir.cells` does the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.frontend.rules import activations
from onnx2mnn.transforms.ir import Builder, Size, Value, dims, require, require_supported
from onnx2mnn.transforms.ir.cells import Cell, GateFunction, GruCell, LstmCell, RnnCell
from onnx2mnn.transforms.ir.dtypes import INT64

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], dict[str, float | None]]] = {
    "relu": (Builder.relu, {}),
    "tanh": (Builder.tanh, {}),
    "sigmoid": (Builder.sigmoid, {}),
    "softsign": (activations.softsign, {}),
    "softplus": (activations.softplus, {}),
    "leakyrelu": (activations.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (activations.thresholded_relu, {"alpha": 1.0}),
    "elu": (activations.elu, {"alpha": 1.0}),
    "hardsigmoid": (activations.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "affine": (lambda b, x, alpha, beta: x * alpha + beta, {"alpha": 1.0, "beta": 0.0}),
    "scaledtanh": (lambda b, x, alpha, beta: b.tanh(x * beta) * alpha, {"alpha": None, "beta": None}),
}


@rule("RNN", 7)
def rnn(
    b: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    return _build_layer(b, RnnCell, lambda d: (), x, w, r, bias, lengths, [h], **attributes)


@rule("GRU", 7)
def gru(
    b: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    linear_before_reset: int,
    **attributes: Any,
) -> list[Value]:
    return _build_layer(b, GruCell, lambda d: [bool(linear_before_reset)], x, w, r, bias, lengths, [h], **attributes)


@rule("LSTM", 7)
def lstm(
    b: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    before_product: GateFunction | None = None,
    **attributes: Any,
) -> list[Value]:
    """Convert LSTM.

    `before_product` is for other rules: it changes the hidden state where each step multiplies it by `r`.
    """

    def extras(d: int) -> list[Any]:
        own = None if peepholes is None else b.gather(_with_shape(b, peepholes, "P", w.dims[0], None), d)
        return [None if own is None or own.bounds == (0, 0) else own, bool(input_forget), before_product]

    w = b.with_rank(w, 3)
    return _build_layer(b, LstmCell, extras, x, w, r, bias, lengths, [h, c], **attributes)


def _build_layer(
    b: Builder,
    kind: type[Cell],
    extras: Callable[[int], Sequence[Any]],
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    initial: list[Value | None],
    *,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int | None = None,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Value]:
    """Build a recurrent layer of any kind.

    `extras` gives, for a direction, the fields that `kind` adds to those of every cell.
    """
    require_supported("direction", direction, _BACKWARDS)
    count, width = len(_BACKWARDS[direction]), len(kind.activations)
    hidden = hidden_size or b.with_rank(r, 3).length(2)
    require(hidden > 0 and (clip is None or clip > 0), "hidden_size and clip must be positive")
    names = [name.lower() for name in activations] or list(kind.activations) * count
    require(len(names) >= width * count, f"activations must have {width * count} entries")
    functions = _bind_activations(names[: width * count], activation_alpha, activation_beta)
    x = b.transpose(x, [1, 0, 2]) if layout else b.with_rank(x, 3)
    gates, (steps, batch, _) = kind.gates * hidden, b.dims(x)
    w, r = _with_shape(b, w, "W", count, gates, x.dims[2]), _with_shape(b, r, "R", count, gates, hidden)
    bias = None if bias is None else _with_shape(b, bias, "B", count, 2 * gates)
    given = [None if s is None else b.transpose(s, [1, 0, 2]) if layout else s for s in initial]
    given = [None if s is None else _with_shape(b, s, "an initial state", count, x.dims[1], hidden) for s in given]
    lengths = _check_lengths(b, lengths, x)
    results = []
    for d, backwards in enumerate(_BACKWARDS[direction]):
        own = slice(d * width, (d + 1) * width)
        biases = [b.fill([gates], 0, x.dtype)] * 2 if bias is None else b.split(b.gather(bias, d), 0, [gates] * 2)
        cell = kind(b.gather(w, d), b.gather(r, d), biases[0], biases[1], functions[own], clip, *extras(d))
        states = [b.fill([batch, hidden], 0, x.dtype) if s is None else b.gather(s, d) for s in given]
        native = cell.plain and tuple(names[own]) == kind.activations and x.size != 0 and b.symbol(steps) != 1
        native = native and dims.low(w.dims[2]) > 0  # the primitive needs a feature
        y, *finals = _run_forwards(b, cell, native, _reverse(b, x, lengths) if backwards else x, states, lengths)
        results.append([_reverse(b, y, lengths) if backwards else y, *finals])
    y, *finals = (b.stack(column, int(k == 0)) for k, column in enumerate(zip(*results)))
    return [b.move_axis(y, 2, 0), *(b.move_axis(final, 1, 0) for final in finals)] if layout else [y, *finals]


def _bind_activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[GateFunction]:
    """Return the named activations as functions. Only those that have an alpha or a beta take one from the lists."""
    supply = {"alpha": iter(alphas), "beta": iter(betas)}
    functions: list[GateFunction] = []
    for name in names:
        require_supported("activations", name, _ACTIVATIONS)
        function, defaults = _ACTIVATIONS[name]
        taken = {key: next(supply[key], default) for key, default in defaults.items()}
        require(None not in taken.values(), f"the activation {name} needs an alpha and a beta")
        functions.append(functools.partial(function, **taken))
    return functions


def _with_shape(b: Builder, x: Value, role: str, *shape: dims.Dim | None) -> Value:
    """Return `x` with the sizes that the operator's definition gives it, and refuse it if it has others."""
    x = b.with_rank(x, len(shape))
    sizes = [own if size is None or isinstance(own, int) else size for own, size in zip(x.dims, shape)]
    fits = all(own == size for own, size in zip(sizes, shape) if isinstance(size, int))
    require(fits, f"{role} has the shape {list(x.dims)}, which does not fit the other operands")
    return b.assume(x, shape=tuple(sizes))


def _check_lengths(b: Builder, lengths: Value | None, x: Value) -> Value | None:
    """Return the checked lengths of the sequences, or None if every sequence is whole."""
    if lengths is None:
        return None
    steps, batch, _ = x.dims
    lengths = b.cast(_with_shape(b, lengths, "sequence_lens", batch), INT64)
    if lengths.const:
        require(lengths.bounds[0] >= 0 and lengths.bounds[1] <= dims.high(steps), "a sequence length is out of range")
    entries = b.entries(lengths)
    if lengths.bounds == (steps, steps) or (entries is not None and all(n == steps for n in entries)):
        return None
    return b.as_count(lengths)


def _gather_times(b: Builder, x: Value, times: Value) -> Value:
    """Return `x[times[..., i], i]` for each entry i of the batch."""
    steps, batch, width = b.dims(x)
    rows = b.as_count(times * batch + b.iota(batch))
    return b.gather(b.reshape(x, [b.count([steps, batch]), width]), rows)


def _reverse(b: Builder, x: Value, lengths: Value | None) -> Value:
    if lengths is None:
        return b.flip(x, 0)
    times = b.unsqueeze(b.iota(b.dim(x, 0)), 1)
    return _gather_times(b, x, b.where(times < lengths, lengths - 1 - times, times))


def _run_forwards(
    b: Builder, cell: Cell, native: bool, x: Value, states: list[Value], lengths: Value | None
) -> list[Value]:
    """Run one direction, and return all hidden states, then the last states.

    As in ONNX Runtime, those of an empty sequence are zeros.
    """
    steps, batch, _ = b.dims(x)
    if b.symbol(steps) == 0 or b.symbol(batch) == 0:
        return [b.fill([*sizes, batch, cell.hidden], 0, x.dtype) for sizes in [[steps], *[[]] * len(states)]]
    alive = None if lengths is None else b.unsqueeze(b.unsqueeze(b.iota(steps), 1) < lengths, 2)
    if native:
        y, *memory = cell.kernel(b, x, states, alive)
    else:
        y, _, *memory = cell.run_in_steps(b, x, states, alive)
    y = b.reshape(y, [steps, batch, cell.hidden])
    ends = b.value(steps) if lengths is None else b.unsqueeze(lengths, 1)
    memory = [b.where(ends > 0, state, 0) for state in memory]
    if alive is not None:
        y = b.where(alive, y, 0)
    return [y, _take_last(b, y, steps if lengths is None else lengths), *memory]


def _take_last(b: Builder, y: Value, lengths: Size) -> Value:
    """Return the row of `y` before each of `lengths`, or zeros for a length of 0."""
    lengths = b.value(lengths)
    if lengths.bounds[0] < 1:
        y, lengths = b.concat([b.fill([1, *b.dims(y)[1:]], 0, y.dtype), y], 0), lengths + 1
    last = lengths - 1
    return b.squeeze(b.take(y, 0, b.size(last), 1), 0) if last.shape == () else _gather_times(b, y, last)
