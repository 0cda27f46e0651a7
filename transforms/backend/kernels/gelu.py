"""Builds GELU from kernels that are both fast and exact."""

from __future__ import annotations

import math

from onnx2mnn.transforms.backend.compilation import compilation_of, is_guarded
from onnx2mnn.transforms.backend.guarding import guard
from onnx2mnn.transforms.backend.kernels.polynomials import multiply_by_quadratics
from onnx2mnn.transforms.backend.quirk import ON_GPUS, Effect, Quirk
from onnx2mnn.transforms.ir import Builder, Value
from onnx2mnn.transforms.ir.facts import may
from onnx2mnn.transforms.ir.graph import May, Need
from onnx2mnn.transforms.ir.ops import Erf, Gelu, GeluTanh

# A minimax fit of GELU(x) = x (1 + tanh(u P(u^2))) / 2 with u = scale x, within 7e-8 everywhere. P is a product of
# factors (u^2 - centre)^2 + floor, which are positive and of order 1, so that it also holds in half precision.
_GELU_SCALE = 0.212536125
_GELU_REACH = 1.5  # the gate is saturated there, and further out it would overflow half precision
_GELU_FACTORS = (1.788125434, 0.551144860), (0.444715653, 1.918868950), (-0.563607107, 0.155496183)
_SATURATED = 4  # further down the gate is so near 0 that its last bit shows
_NEVER_SATURATES = Quirk(
    "gpu-tanh-stops-short",
    "A driver's `TANH` may stop a bit short of -1, so that GELU lets a share of a very negative number through.",
    shown_by="(float[2] x) => (y) { y = Gelu(x) }",
    at=[{"x": [-1e30, 1]}],
    on=ON_GPUS,
    way_round="Stretch the gate by a few bits and cut it at 0.",
    is_erratic=True,
)


def suits_half_kernel(b: Builder, y: Value) -> bool:
    """Return whether a GELU is left to the runtime, whose kernel for half precision is as exact as our ops would be."""
    is_ordinary = not may(y.args[0]) & May.MASKED and not y.needs & (Need.EXACT | Need.ZERO | Need.NAN)
    return compilation_of(b).target.is_half and is_ordinary


@guard(Gelu, Quirk.slowness("slow-gelu", "`GELU_STANDARD` calls erf once for each element."))
def vectorise_gelu(b: Builder, y: Value) -> Value | None:
    """Take the tanh of a fitted polynomial, which is ten times as fast. In half precision ARM has a fast kernel."""
    (x,) = y.args
    if b.options.fast_math:
        return b.unary(GeluTanh, x)
    if suits_half_kernel(b, y):
        return None
    return _apply_gate(b, x, _evaluate_gate_polynomial(b, x * _GELU_SCALE))


@guard(Erf, Quirk.missing_on_gpus("gpu-no-erf", "Metal and Vulkan have no `ERF`."))
def approximate_erf(b: Builder, y: Value) -> Value:
    """Take the tanh of the polynomial that is fitted for GELU."""
    return b.tanh(_evaluate_gate_polynomial(b, y.args[0] * (_GELU_SCALE * math.sqrt(2))))


def _evaluate_gate_polynomial(b: Builder, scaled: Value) -> Value:
    u = b.clip(scaled, -_GELU_REACH, _GELU_REACH)
    return multiply_by_quadratics(b, u, b.square(u), _GELU_FACTORS)


@guard(GeluTanh, Quirk("coarse-gelu", "`GELU` is off by 2e-4.", Effect.ROUNDING))
def spell_tanh_gelu(b: Builder, y: Value) -> Value | None:
    """Spell it out, except with `--fast-math`, and in half precision, which rounds as much."""
    (x,) = y.args
    slope = math.sqrt(2 / math.pi)
    if b.options.fast_math or suits_half_kernel(b, y):
        return None
    return _apply_gate(b, x, x * (b.square(x) * (0.044715 * slope) + slope))


def _apply_gate(b: Builder, x: Value, gate: Value) -> Value:
    """Multiply `x` by (1 + tanh(gate)) / 2.

    A sigmoid would never reach 0, and its denormal tail makes the next convolution three times slower.
    """
    if x.bounds[0] < -_SATURATED and is_guarded(b, _NEVER_SATURATES):
        return x * b.relu(b.tanh(gate) * (0.5 + 2.0**-21) + 0.5)
    return x * (b.tanh(gate) * 0.5 + 0.5)
