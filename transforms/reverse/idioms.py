"""Recognises one ONNX operator in the arithmetic that converters spell it with."""

from __future__ import annotations

import math

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.reverse.builder import OnnxBuilder
from onnx2mnn.transforms.reverse.folding import ARITHMETIC
from onnx2mnn.transforms.reverse.graph import OnnxValue

_ROUNDER = 1.5 * 2**23
_GELU_SINCE = 20
_PROBES = np.concatenate([np.linspace(-8, 8, 257), [-1e3, -30, 30, 1e3]])
_GATES = {
    "none": np.array([(1 + math.erf(x / math.sqrt(2))) / 2 for x in _PROBES]),
    "tanh": (1 + np.tanh(math.sqrt(2 / math.pi) * (_PROBES + 0.044715 * _PROBES**3))) / 2,
}
_STEPS = {kind: ARITHMETIC[kind] for kind in ("Add", "Sub", "Mul", "Tanh")}
_STEPS["Clip"] = np.clip
_MOST_STEPS = 40


def gelu(b: OnnxBuilder, x: OnnxValue, approximate: str = "none") -> OnnxValue:
    if b.opset >= _GELU_SINCE:
        return b.op("Gelu", x, approximate=approximate)
    if approximate == "none":
        gate = b.op("Erf", b.op("Div", x, math.sqrt(2)))
    else:
        inner = b.op("Add", x, b.op("Mul", b.op("Pow", x, 3), 0.044715))
        gate = b.op("Tanh", b.op("Mul", inner, math.sqrt(2 / math.pi)))
    return b.op("Mul", b.op("Mul", x, b.op("Add", gate, 1)), 0.5)


def simplify_idiom(b: OnnxBuilder, y: OnnxValue) -> OnnxValue:
    """Return a single operator that computes `y`, if it is a known idiom, or else `y` itself."""
    match y:
        case OnnxValue("Mul", [x, OnnxValue("Add", [OnnxValue("Mul", [OnnxValue("Tanh"), _]), _]) as gate]) if (
            x.shape == y.shape
        ):
            values = _evaluate_at_probes(gate, {x: _PROBES})
            for name, expected in _GATES.items():
                if values is not None and np.allclose(_PROBES * values, _PROBES * expected, rtol=0, atol=1e-6):
                    return gelu(b, x, name)
        case OnnxValue("Add" | "Sub", [OnnxValue("Add", [x, up]), down]) if y.is_float and x.shape == y.shape:
            if up.scalar == _ROUNDER and down.scalar == (_ROUNDER if y.kind == "Sub" else -_ROUNDER):
                return b.op("Round", x)
        case OnnxValue("Not", [OnnxValue("Not", [x])]):
            return x
        case OnnxValue("Not", [OnnxValue("Equal", [x, same])]) if x is same and x.is_float:
            return b.op("IsNaN", x)
    return y


def _evaluate_at_probes(y: OnnxValue, known: dict[OnnxValue, Array | None]) -> Array | None:
    """Evaluate `y` at the probe points, if it is a short formula in the values of `known`.

    So any approximation of GELU is found.
    """
    if y.scalar is not None:
        return np.asarray(y.scalar)
    if y not in known:
        known[y] = None
        if y.kind in _STEPS and len(known) < _MOST_STEPS:
            operands = [_evaluate_at_probes(x, known) for x in y.args]
            if all(operand is not None for operand in operands):
                with np.errstate(all="ignore"):
                    known[y] = _STEPS[y.kind](*operands)
    return known[y]
