"""Recognises activation functions in any exporter's spelling, by what they compute."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir import Builder, Primitive, Value, covers, has_one_use, ops, rewrite
from onnx2mnn.transforms.ir.facts import last_bit_matters
from onnx2mnn.transforms.ir.graph import Need

_CANDIDATES: dict[type[Primitive], tuple[type[ops.Unary], ...]] = {
    ops.Erf: (ops.Gelu,),
    ops.Tanh: (ops.GeluTanh,),
    ops.Sigmoid: (ops.Silu, ops.GeluTanh),
    ops.Clip: (ops.HardSwish,),
}
"""For each nonlinear op, the activations that may be spelled with it."""
_ARITHMETIC: tuple[type[Primitive], ...] = ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Neg, ops.Square, *_CANDIDATES
_REACH = 10
_FAR = np.geomspace(9, 1e30, 24)
_PROBES = np.concatenate([-_FAR, np.linspace(-8.1, 8.2, 64), _FAR])
_ROOT = 1.4140625
"""The square root of 2 in float16, and in bfloat16."""


def _get_variables(y: Value) -> list[Value] | None:
    """Return the operands that are not constants, if `y` is arithmetic whose constants are single numbers."""
    if not isinstance(y.prim, _ARITHMETIC) or any(x.const and x.size != 1 for x in y.args):
        return None
    return [x for x in y.args if not x.const]


def _find_sources(y: Value, reach: int) -> list[Value]:
    """Return each value that `y` is an elementwise function of, with no other variable, nearest first."""
    operands = _get_variables(y) if reach else None
    if not operands:
        return [y]
    chains = [_find_sources(x, reach - 1) for x in operands]
    return [y, *(x for x in chains[0] if x in chains[-1])]


def _evaluate(y: Value, known: dict[Value, Array]) -> Array:
    if y not in known:
        known[y] = np.asarray(float(y.scalar) if y.const else y.prim.fold(*(_evaluate(x, known) for x in y.args)))
    return known[y]


def _is_nonlinear(y: Value, reach: int = 3) -> bool:
    return type(y.prim) in _CANDIDATES or (
        reach > 0 and any(_is_nonlinear(x, reach - 1) for x in _get_variables(y) or ())
    )


@functools.cache
def _sample_curve(function: Callable[[Array], Any]) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(function(_PROBES))


@rewrite((ops.Mul, ops.Add))
def activation(b: Builder, y: Value) -> Value | None:
    """Replace a few smooth ops by a known activation, if they match a multiple of it from -1e30 to 1e30."""
    if not y.is_float or y.args[1].const or not _is_nonlinear(y) or last_bit_matters(y, Need.EXACT):
        return None
    x = next(iter(_find_sources(y, _REACH)[1:]), None)
    if x is None:
        return None
    known = {x: _PROBES}
    with np.errstate(all="ignore"):
        curve = _evaluate(y, known)
        if not all(covers(x, value) for value in known if value.const):
            return None
        scale = float(np.float32(curve[-1] / _PROBES[-1]))
        for kind in (kind for value in known if value is not x for kind in _CANDIDATES.get(type(value.prim), ())):
            if scale and (abs(curve / scale - _sample_curve(kind.function)) <= 2e-7 * (1 + abs(_PROBES))).all():
                return b.unary(kind, x) * scale
    return None


def _split_factor(y: Value) -> tuple[Value, float]:
    """Split `y` into a value and the number that multiplies it."""
    if isinstance(y.prim, ops.Mul | ops.Div) and y.args[1].scalar and covers(*y.args):
        return y.args[0], y.args[1].scalar ** (1 if isinstance(y.prim, ops.Mul) else -1)
    return y, 1.0


@rewrite(ops.Mul)
def stretched_gelu(b: Builder, y: Value) -> Value | None:
    """Replace a GELU whose constant a 16-bit model has rounded by the exact GELU of a stretched input.

    x * (erf(c * x) + 1) is exactly 2 / k * gelu(k * x), for k = c * sqrt(2).
    """
    for linear, gate in y.args, y.args[::-1]:
        match gate:
            case Value(ops.Add(), [Value(ops.Erf(), [inner]) as erf, one]) if one.scalar == 1 and has_one_use(
                gate, erf
            ):
                x, slope = _split_factor(inner)
                source, factor = (x, 1.0) if linear is x else _split_factor(linear)
                stretch = slope * math.sqrt(2)
                rounded = any(math.isclose(slope, known, rel_tol=1e-6) for known in (1 / _ROOT, _ROOT / 2))
                if source is x and covers(x, one) and y.is_float and rounded:
                    return b.unary(ops.Gelu, x * stretch) * (2 * factor / stretch)
    return None
