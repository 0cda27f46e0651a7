"""Guards for the elementwise float kernels of the GPU backends."""

from __future__ import annotations

import math

import numpy as np

from onnx2mnn.transforms.backend.compilation import may_run_on_gpu
from onnx2mnn.transforms.backend.guarding import apply_guarded, guard, shown_by
from onnx2mnn.transforms.backend.half.ranges import SENTINEL
from onnx2mnn.transforms.backend.quirk import GPUS_IN_HALF, ON_GPUS, OPENCL, VULKAN, Quirk, on_backends
from onnx2mnn.transforms.ir import Builder, Value, ops
from onnx2mnn.transforms.ir.dtypes import magnitude
from onnx2mnn.transforms.ir.facts import may
from onnx2mnn.transforms.ir.graph import May
from onnx2mnn.transforms.target import Backend

_TINY = 2.0**-19
"""Just above the floors that the kernels put under a divisor or the operand of a root."""


@guard(
    ops.Div,
    Quirk(
        "gpu-divisor-floor",
        "A divisor is raised to 1e-7, and a division by 0 gives 0.",
        on=on_backends(Backend.OPENCL_BUFFERS, Backend.OPENCL_IMAGES, Backend.METAL, Backend.VULKAN_IMAGES),
    ),
)
@shown_by("(float[2] a, float[2] b) => (y) { y = Div(a, b) }", {"a": [1e-9, 1], "b": [2e-9, 0]})
def multiply_where_tiny(b: Builder, y: Value) -> Value | None:
    """Multiply by the reciprocal of a tiny divisor, unless bounds rule one out."""
    x, divisor = y.args
    if not y.is_float or divisor.bounds[0] > _TINY or divisor.bounds[1] < -_TINY or not may_run_on_gpu(b, y):
        return None
    if divisor.const and (np.abs(divisor.array()) > _TINY).all():
        return None
    is_ordinary = b.square(divisor * 2.0**10) > (_TINY * 2.0**10) ** 2  # which a NaN is not
    factor = b.where(is_ordinary, 1, b.unary(ops.Reciprocal, divisor))
    return apply_guarded(b, y.prim, x, b.where(is_ordinary, divisor, 1))[0] * factor


@guard(ops.Rsqrt, Quirk("gpu-root-floor", "The operand of `RSQRT` is raised to 1e-6.", on=OPENCL))
@shown_by("(float[2] x) => (y) { r = Sqrt(x) y = Reciprocal(r) }", {"x": [1e-10, 4]})
def invert_root(b: Builder, y: Value) -> Value | None:
    """Take the reciprocal of the root."""
    return b.unary(ops.Reciprocal, b.sqrt(y.args[0])) if y.args[0].bounds[0] < _TINY / 2 else None


@guard(ops.Log, Quirk("gpu-log-floor", "The operand of `LOG` is raised to 1e-7, or has that added.", on=ON_GPUS))
@shown_by("(float[3] x) => (y) { y = Log(x) }", {"x": [1e-10, 0, 3]})
def subtract_logarithms(b: Builder, y: Value) -> Value | None:
    """Take `LOG1P` of the root, less that of its reciprocal."""
    (x,) = y.args
    if x.bounds[0] >= 2.0**-7 or not may_run_on_gpu(b, y):
        return None
    root = b.apply(ops.Add(), b.sqrt(x), b.const(0, x.dtype))  # the sum turns -0 into 0
    return (b.unary(ops.Log1p, root) - b.unary(ops.Log1p, b.unary(ops.Reciprocal, root))) * 2


@guard(
    ops.Pow,
    Quirk("gpu-power-of-negative", "`POW` is undefined for a negative base, and for 0 to the 0.", on=VULKAN),
)
@shown_by("(float[3] a, float[3] b) => (y) { y = Pow(a, b) }", {"a": [-2, -3, 0], "b": [5, 2, 0]})
def raise_magnitude(b: Builder, y: Value) -> Value | None:
    """Raise the magnitude, and work out the sign."""
    x, power = y.args
    if not y.is_float or x.bounds[0] > 0 or (power.scalar and power.scalar % 1) or not may_run_on_gpu(b, y):
        return None
    (size,) = apply_guarded(b, y.prim, b.abs(x), power)
    if power.scalar:
        return size * b.where(x < 0, -1.0, 1.0) if power.scalar % 2 else size
    halves = power * 0.5
    sign = b.where(b.not_equal(b.floor(power), power), math.nan, b.where(b.floor(halves) < halves, -1.0, 1.0))
    return b.where(b.not_equal(power, 0), size * b.where(x < 0, sign, 1), 1)


@guard(
    ops.Mul,
    Quirk(
        "gpu-mask-overflows",
        "A constant such as the lowest float becomes infinite, and 0 times it NaN.",
        on=GPUS_IN_HALF,
    ),
)
@shown_by(
    """(float[4] x, float[4] hidden) => (y) <float lowest = {-3.4e38}> {
        mask = Mul(hidden, lowest) scores = Add(x, mask) y = Softmax(scores) }""",
    {"hidden": [0, 0, 1, 0]},
)
def select_zeros(b: Builder, y: Value) -> Value | None:
    """Select 0 where the other factor is 0."""
    x, factor = y.args
    if not (y.is_float and factor.const and SENTINEL <= magnitude(factor.bounds) < math.inf):
        return None
    return b.where(b.not_equal(x, 0), apply_guarded(b, y.prim, x, factor)[0], 0)


@guard(ops.HardSwish, Quirk("gpu-hardswish-of-infinity", "`HARDSWISH` multiplies an infinity by 0.", on=VULKAN))
@shown_by("(float[2] x) => (y) { y = HardSwish(x) }", {"x": [math.inf, 1]})
def gate_by_clipping(b: Builder, y: Value) -> Value | None:
    """Spell it out, where the operand may be infinite."""
    (x,) = y.args
    return (
        x * b.clip(x * (1 / 6) + 0.5, 0, 1) if may(x) & (May.RAW | May.INFINITE) and May.ROUNDED not in may(x) else None
    )
