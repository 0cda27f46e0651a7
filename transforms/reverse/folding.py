"""Computes a node at conversion time, from constants or from what is known of vectors of sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir import dtypes
from onnx2mnn.transforms.reverse.graph import MOST_ENTRIES, OnnxValue, static_sizes

_MOST_COMPUTED = 4096
VIEWS = ("Reshape", "Squeeze", "Unsqueeze")


def _slice(x: Array, starts: Array, stops: Array, axes: Array, steps: Array | None = None) -> Array:
    index = [slice(None)] * x.ndim
    for start, stop, axis, step in zip(starts, stops, axes, [1] * len(axes) if steps is None else steps):
        index[axis] = slice(max(start, -x.shape[axis]), stop, step)
    return x[tuple(index)]


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(VIEWS, lambda x, *_, **__: x),
    "Concat": lambda *arrays, axis: np.concatenate(arrays, axis),
    "Gather": lambda x, indices, axis: x.take(indices, axis),
    "Slice": _slice,
    "Transpose": lambda x, perm: x.transpose(perm),
}
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "And": np.logical_and,
    "Cast": lambda x, to: x.astype(dtypes.from_onnx(to)),
    "Div": _divide,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mod": lambda a, b, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Sub": np.subtract,
    "Tanh": np.tanh,
    "Where": np.where,
}


def fold_constants(
    op_type: str, inputs: Sequence[OnnxValue], attributes: Mapping[str, Any], result: OnnxValue
) -> Array | None:
    """Compute the result, if the inputs are constants and storing it does not make the model much larger."""
    arrays, shape = [x.const for x in inputs if x.const is not None], static_sizes(result.shape)
    if shape is None or len(arrays) < len(inputs) or (function := _MOVES.get(op_type, ARITHMETIC.get(op_type))) is None:
        return None
    if math.prod(shape) > max(_MOST_COMPUTED, sum(x.size for x in set(inputs) if x.size) * (op_type in _MOVES)):
        return None
    try:
        with np.errstate(all="ignore"):
            return np.asarray(function(*arrays, **attributes), result.dtype).reshape(shape)
    except IndexError:  # in a branch that may never run
        return None


def fold_sizes(
    op_type: str, inputs: Sequence[OnnxValue], attributes: Mapping[str, Any], result: OnnxValue
) -> Array | None:
    """Return what is known of the entries of a result that only rearranges sizes."""
    shape = static_sizes(result.shape)
    if op_type == "Shape":
        return None if inputs[0].shape is None else np.array(inputs[0].shape, object)
    if op_type not in _MOVES or shape is None or result.dtype != dtypes.INT64 or math.prod(shape) > MOST_ENTRIES:
        return None
    moved, rest = (inputs, []) if op_type == "Concat" else (inputs[:1], [x.const for x in inputs[1:]])
    if any(x is None for x in rest) or any(x.size is None or x.size > MOST_ENTRIES for x in moved):
        return None
    arrays = [np.array(x.known_entries(), object).reshape(static_sizes(x.shape) or ()) for x in moved]
    try:
        return np.array(_MOVES[op_type](*arrays, *rest, **attributes), object).reshape(shape)
    except IndexError:
        return None
