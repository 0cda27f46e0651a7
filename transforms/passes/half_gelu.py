"""Recognising GELU in a 16-bit model, where the square root of 2 has been rounded."""

from __future__ import annotations

import math

from onnx2mnn.transforms.builder import Builder
from onnx2mnn.transforms.graph import Value
from onnx2mnn.transforms.passes.rewriting import rewrite, sole

_ROOT = 1.4140625
"""The square root of 2 in float16, and in bfloat16."""


def _multiple(y: Value) -> tuple[Value, float]:
    """`y` as a value times a number."""
    if y.kind in ("mul", "div") and y.args[1].scalar and y.args[0].shape == y.shape:
        return y.args[0], y.args[1].scalar ** (1 if y.kind == "mul" else -1)
    return y, 1.0


@rewrite("mul")
def stretched_gelu(b: Builder, y: Value) -> Value | None:
    """x * (erf(c * x) + 1) is exactly 2 / k * gelu(k * x), for k = c * sqrt(2)."""
    for linear, gate in y.args, y.args[::-1]:
        match gate:
            case Value("add", [Value("erf", [inner]) as erf, one]) if one.scalar == 1 and sole(gate, erf):
                x, slope = _multiple(inner)
                source, factor = (x, 1.0) if linear is x else _multiple(linear)
                stretch = slope * math.sqrt(2)
                rounded = any(math.isclose(slope, known, rel_tol=1e-6) for known in (1 / _ROOT, _ROOT / 2))
                if source is x and x.shape == y.shape and y.is_float and rounded:
                    return b.unary("gelu", x * stretch) * (2 * factor / stretch)
    return None
