"""Builds the squared sine of the Snake activation, which vocoders apply after every layer, from vector kernels."""

from __future__ import annotations

import math

from onnx2mnn.transforms.backend.compilation import compilation_of
from onnx2mnn.transforms.backend.guarding import guard
from onnx2mnn.transforms.backend.kernels.polynomials import multiply_by_quadratics
from onnx2mnn.transforms.backend.quirk import ON_CPU, Quirk
from onnx2mnn.transforms.ir import Builder, Value, dims, has_one_use, ops
from onnx2mnn.transforms.ir.analysis import is_moderate
from onnx2mnn.transforms.ir.dtypes import INT32
from onnx2mnn.transforms.ir.facts import is_ordinary
from onnx2mnn.transforms.ir.graph import Need

# A minimax fit of sin(pi r) = scale r (1 - r^2) P(r^2) for |r| <= 1, within 3e-7. P is a product of factors
# (r^2 - centre)^2 + floor.
_SCALE = 0.005977215135
_FACTORS = (2.501576451, 29.256840631), (3.729812005, 0.887846528)
_FEWEST_ELEMENTS = 4096
"""A smaller tensor does not repay the fixed costs of the ops."""


@guard(ops.Square, Quirk.slowness("slow-sine", "`SIN` calls sinf once for each element.", on=ON_CPU), "late")
def vectorise_squared_sine(b: Builder, y: Value) -> Value | None:
    """Between two layers, drop the whole periods of a squared sine and evaluate a polynomial on the rest.

    Dividing by the period rounds the angle once more, so the angle must come from a layer, which has rounded it more.
    """
    (sine,) = y.args
    if not isinstance(sine.prim, ops.Sin) or not has_one_use(sine) or compilation_of(b).target.is_half:
        return None
    (angle,) = sine.args
    if not is_ordinary(angle) or y.needs & (Need.CLOSE | Need.EXACT | Need.ZERO | Need.SMALL):
        return None
    if angle.shape is None or dims.high(dims.product(angle.shape)) < _FEWEST_ELEMENTS:
        return None
    periods = _divide_by_pi(angle)
    rest = periods - b.cast(b.cast(periods, INT32), y.dtype)
    square = b.minimum(b.square(rest), 1)  # it is larger only where the cast overflows, and such floats are whole
    return b.square(multiply_by_quadratics(b, rest * (square - 1), square, _FACTORS) * _SCALE)


def _divide_by_pi(angle: Value) -> Value:
    """Divide an angle by pi, or else the constant that it was just multiplied by."""
    if isinstance(angle.prim, ops.Mul) and has_one_use(angle) and is_moderate(angle.args[1]):
        return angle.args[0] * (angle.args[1] * (1 / math.pi))
    return angle * (1 / math.pi)
