"""Computes values of a graph in NumPy, for passes that must see what it does.

This is the IR's own meaning, built on constant folding. The executors that `verify` uses share nothing with it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir import dtypes, ops
from onnx2mnn.transforms.ir.graph import Graph, Op, Value
from onnx2mnn.transforms.ir.refusal import Refusal


def operands_of(op: Op) -> list[Value]:
    """Return what an op reads, from inside its subgraphs too."""
    return [*op.inputs, *(x for graph in op.prim.graphs for x in graph.captures())]


def find_producers(targets: Iterable[Value], known: Iterable[Value] = ()) -> list[Op]:
    """Return the ops that compute `targets` from `known` values, inputs and constants, in an order fit to run."""
    done, order = set(known), []
    stack = [(target, False) for target in targets]
    while stack:
        value, ready = stack.pop()
        if value in done or value.op is None:
            continue
        if ready:
            done.update(value.op.outputs)
            order.append(value.op)
        else:
            stack += [(value, True), *((x, False) for x in operands_of(value.op))]
    return order


def evaluate(targets: Sequence[Value], given: Mapping[Value, Array]) -> list[Array]:
    """Compute the contents of `targets`.

    `given` has those of the inputs that they need, or of any values on the way.
    """
    known = dict(given)
    for op in find_producers(targets, given):
        for y, array in zip(op.outputs, run(op, known)):
            known.setdefault(y, array)
    return [_read_value(target, known) for target in targets]


def run(op: Op, known: Mapping[Value, Array]) -> list[Array]:
    """Compute the results of one op.

    Operands that do not fit each other raise `ValueError`, `IndexError` or `Refusal`.
    """
    if isinstance(op.prim, ops.If):
        branch = op.prim.then if _read_value(op.inputs[0], known).item() else op.prim.otherwise
        return evaluate(branch.outputs, known)
    if isinstance(op.prim, ops.Loop):
        return _run_loop(op.prim.body, [_read_value(x, known) for x in op.inputs], known)
    with np.errstate(all="ignore"):
        results = _compute_results(op, [_read_value(x, known) for x in op.inputs]) if op.inputs else None
        if results is None:
            cause = f"onnx2mnn cannot evaluate its {type(op.prim).__name__} while converting"
            raise Refusal("limit", cause, "export the model without it")
        arrays = results if isinstance(results, list) else [results]
        return [np.asarray(x).astype(dtypes.working_type(y.dtype), copy=False) for x, y in zip(arrays, op.outputs)]


def _run_loop(body: Graph, operands: list[Array], known: Mapping[Value, Array]) -> list[Array]:
    (trips, *carried), steps = operands, list[list[Array]]()
    while len(steps) < trips.item() and carried[0].item():
        results = evaluate(body.outputs, {**known, **dict(zip(body.inputs, [np.array(len(steps)), *carried]))})
        carried = results[: len(carried)]
        steps.append(results[len(carried) :])
    return [*carried[1:], *map(np.stack, zip(*steps))]


def _read_value(x: Value, known: Mapping[Value, Array]) -> Array:
    return known[x] if x in known or x.const is None else x.const.read()


def _compute_results(op: Op, arrays: list[Array]) -> Array | list[Array] | None:
    x, *others = arrays
    match prim := op.prim:
        case ops.Shape():
            return np.array(x.shape)
        case ops.Reshape():
            sizes = others[0].tolist()
            return x.reshape([x.shape[i] if prim.zero_copies and not n else n for i, n in enumerate(sizes)])
        case ops.Squeeze():
            return x.squeeze(prim.axes or None)
        case ops.Unsqueeze():
            return np.expand_dims(x, prim.axes)
        case ops.LastRows():
            return x[others[0].item() :]
        case ops.Split():
            return np.split(x, np.cumsum(prim.sizes[:-1]), prim.axis)
        case ops.Gather(wraps=True):
            return np.asarray(x.take(others[0], others[1].item()))
        case ops.Materialize() | ops.Opaque() | ops.OnCpu():
            return x
        case ops.NonZero():
            return np.argwhere(x)
        case ops.Sort():
            order = np.argsort(-x if prim.largest else x, -1, kind="stable")[..., : others[0].item()]
            return [np.take_along_axis(x, order, -1), order]
        case ops.AddRelu():
            return np.asarray(np.maximum(x + others[0], 0))
        case ops.ChannelAffine():
            return np.asarray(x * others[0][:, None, None] + others[1][:, None, None])
        case ops.CodedConv(conv=conv):
            return _convolve(conv, x, *others)
        case ops.Conv(transposed=False):
            return _convolve(prim, x, *others)
        case ops.Rotary():
            pairs = others[2].item() // 2 if len(others) > 2 else others[0].shape[-1]
            return rotate(x, others[0][:, None, :, :pairs], others[1][:, None, :, :pairs], prim.interleaved)
        case ops.RotaryRows():
            cos, sin = (table[None, :, None, : prim.turned // 2] for table in others[1:])
            return [rotate(rows.reshape(1, len(rows), -1, prim.width), cos, sin) for rows in (x, others[0])]
        case ops.Attention(softcap=0) if len(others) == 2 + prim.has_bias:
            return attend(x[0], others[0][0], others[1][0], others[2] if prim.has_bias else 0, prim.scale)[None]
        case ops.LinearAttention():  # from a state of zeros
            return attend_linearly(prim, x[0].T, others[0][0], others[1][0], others[2][:, 0])[None]
        case ops.CachedAttention():  # with nothing in its cache
            q, k, v = (y.swapaxes(0, 1) for y in (x[0], others[0][0], others[1].reshape(others[0].shape[1:])))
            steps = len(x[0])
            bias = np.where(causal_mask(steps, 0, prim.window), 0, -np.inf).astype(np.float32)
            return attend(q, k, v, bias).swapaxes(0, 1).reshape(steps, -1, 1, 1)
    return prim.fold(x, *others)


def view_windows(prim: ops.Conv, x: Array, kernel: Sequence[int]) -> Array:
    """Return a view of what each position of a convolution reads, as [batch, rows, columns, channels, *kernel]."""
    top, left, bottom, right = prim.pads
    x = np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)]) if any(prim.pads) else x
    reach = [(size - 1) * step + 1 for size, step in zip(kernel, prim.dilations)]
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, (2, 3))
    windows = windows[:, :, :: prim.strides[0], :: prim.strides[1], :: prim.dilations[0], :: prim.dilations[1]]
    return np.asarray(windows.transpose(0, 2, 3, 1, 4, 5))


def extract_patches(prim: ops.Conv, x: Array, kernel: Sequence[int]) -> Array:
    """Return what each position of a convolution multiplies by its filters, as [batch, rows, columns, groups, taps]."""
    windows = view_windows(prim, x, kernel)
    return np.asarray(windows.reshape(*windows.shape[:3], prim.group, -1))


def _convolve(prim: ops.Conv, x: Array, weight: Array, bias: Array) -> Array:
    columns = extract_patches(prim, x, weight.shape[2:])
    filters = weight.reshape(prim.group, -1, columns.shape[-1])
    y = columns.reshape(-1, *columns.shape[3:]).swapaxes(0, 1) @ filters.swapaxes(1, 2)
    y = (y.swapaxes(0, 1).reshape(*columns.shape[:3], -1) + bias).transpose(0, 3, 1, 2)
    return np.asarray(np.clip(y, 0, 6 if prim.activation == "relu6" else None) if prim.activation else y)


def rotate(x: Array, cos: Array, sin: Array, interleaved: bool = False) -> Array:
    """Apply a rotary embedding to as many pairs of the last axis of `x` as `cos` and `sin` have entries."""
    pairs, y = cos.shape[-1], x.copy()
    first = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    y[..., first] = x[..., first] * cos - x[..., second] * sin
    y[..., second] = x[..., first] * sin + x[..., second] * cos
    return y


def causal_mask(steps: int, past: int, window: int = 0) -> Array:
    """Return which of all the keys each of the last `steps` positions sees."""
    behind = np.arange(past, past + steps)[:, None] - np.arange(past + steps)
    return np.asarray((behind >= 0) & (behind < (window or past + steps)))


def attend(q: Array, k: Array, v: Array, bias: Array | float, scale: float | None = None) -> Array:
    """Compute attention on [heads, positions, width], where each head of `k` and `v` serves a run of those of `q`."""
    k, v = (x.repeat(len(q) // len(x), 0) for x in (k, v))
    scores = (q * (scale or q.shape[-1] ** -0.5)) @ k.swapaxes(1, 2) + bias
    return np.asarray(ops.Softmax(axis=-1).fold(scores).reshape(*q.shape[:2], -1) @ v)


def attend_linearly(prim: ops.LinearAttention, x: Array, decays: Array, rates: Array, taps: Array) -> Array:
    """Compute `LinearAttention` on operands that have a row for each position, from a state of zeros."""
    steps = len(x)

    def convolve(rows: Array) -> Array:
        padded = np.pad(rows, [(taps.shape[1] - 1, 0), (0, 0)])
        return np.asarray(sum(padded[at : at + steps] * tap for at, tap in enumerate(taps.T)))

    if prim.kind == "short_conv":
        before, after, z = np.split(x, 3, 1)
        return np.asarray(after * convolve(before * z))[:, None]
    mixed, keys = ops.Silu().fold(convolve(x)), prim.key_heads * prim.key_width
    assert mixed is not None
    q, k = (mixed[:, at : at + keys].reshape(steps, -1, 1, prim.key_width) for at in (0, keys))
    if prim.normalizes:
        q, k = (z / np.sqrt(np.square(z).sum(-1, keepdims=True) + 1e-6) for z in (q, k))
    q, k = (z.repeat(prim.heads // prim.key_heads, 1) for z in (q * prim.key_width**-0.5, k))
    v = mixed[:, 2 * keys :].reshape(steps, prim.heads, 1, prim.width)
    state, y = np.zeros((prim.heads, prim.key_width, prim.width), np.float32), np.empty_like(v)
    for t in range(steps):
        state *= np.exp(decays[t, :, None, None])
        state += k[t].swapaxes(1, 2) * ((v[t] - k[t] @ state) * rates[t, :, None, None])
        y[t] = q[t] @ state
    return np.asarray(y[:, :, 0])
