"""Guards for infinities, NaN and exact zeros. Each acts only where such a value can occur and makes a difference."""

from __future__ import annotations

import functools
import math
import operator

from onnx2mnn.transforms.backend.compilation import is_guarded
from onnx2mnn.transforms.backend.guarding import apply_guarded, guard, shown_by
from onnx2mnn.transforms.backend.quirk import ON_GPUS, VULKAN, Quirk
from onnx2mnn.transforms.ir import Builder, Value, ops
from onnx2mnn.transforms.ir.dtypes import FLOAT32_MAX, magnitude
from onnx2mnn.transforms.ir.facts import may
from onnx2mnn.transforms.ir.graph import May, Need

_SMALLEST_EXPONENTIAL = 2e-38
"""Just above e^-87, where the runtime's exponential is clamped."""
_CLAMPED = -87.0
_UNDERFLOW = math.log(2.0**-150)
"""The exponential of anything less is 0 in float32."""
_POOL_FLOOR, _VULKAN_POOL_FLOOR = -(2.0**24), -1e5
_SWALLOW_NAN = ops.Relu, ops.Clip, ops.Abs, ops.Sign, ops.Sigmoid, ops.Tanh, ops.Exp, ops.Elu, ops.ChannelRelu
_EITHER_OPERAND = Quirk(
    "gpu-extremes-drop-nan",
    "Beside a NaN, `MINIMUM` and `MAXIMUM` may return the other operand, whichever comes first.",
    shown_by="(float[8] x) => (y) <float c = {1}> { m = Min(x, c) y = IsNaN(m) }",
    at=[{"x": [math.nan] * 8}],
    on=ON_GPUS,
    way_round="Put the NaN back beside a constant too.",
)
_HIGHER_POOL_FLOOR = Quirk(
    "gpu-max-pool-floor",
    "A maximum of `Pooling` is never less than -100,000.",
    shown_by="(float[1,1,2,2] x) => (y) <float mask = {-1e6}> { m = Add(x, mask) y = MaxPool<kernel_shape=[2,2]>(m) }",
    on=VULKAN,
    way_round="Do as for `max-pool-floor`, from this floor on.",
)


def needs_nan_rows(softmax: Value) -> bool:
    """Return whether an op can tell a row of NaN in a Softmax with no product in between, so that it is restored."""
    return bool(softmax.needs & (Need.CLOSE | Need.NAN))


def _find_nan_rows(b: Builder, x: Value, axis: int) -> Value:
    """Find the rows of `x` whose Softmax is NaN."""
    top = b.reduce("max", x, axis, keep=True)
    return b.reduce("max", b.not_equal(x, x), axis, keep=True) | b.not_equal(top - top, 0)


@guard(
    (*_SWALLOW_NAN, ops.AddRelu, ops.Minimum, ops.Maximum, ops.ReduceMin, ops.ReduceMax, ops.Softmax, ops.Pool),
    Quirk("nan-becomes-number", "Activations, `Softmax`, `ABS`, `SIGN`, maxima and minima turn NaN into a number."),
    "late",
)
@shown_by("(float[8] x) => (y) { s = Sqrt(x) t = Tanh(s) y = IsNaN(t) }", {"x": [-1] * 8})
def restore_nan(b: Builder, y: Value) -> Value | None:
    """Put it back, where the model tests for NaN or fills with it, and where no later layer's test would show it."""
    return _put_nan_back(b, y)


def _put_nan_back(b: Builder, y: Value) -> Value | None:
    if isinstance(y.prim, ops.Pool) and y.prim.name != "max":
        return None
    tested = May.NAN if Need.NAN in y.needs else May.NAN_FILLED
    sources = [x for x in y.args if x.is_float and (tested | May.NAN_FILLED) & may(x)]
    is_extreme = isinstance(y.prim, ops.Minimum | ops.Maximum) and not is_guarded(b, _EITHER_OPERAND)
    if is_extreme and y.args[1].const and y.args[1] not in sources:
        return None  # see `min-max-drop-nan`
    if isinstance(y.prim, ops.Softmax):
        shows = sources or (needs_nan_rows(y) and may(y.args[0]) & (May.INFINITE | May.RAW))
        tests = [_find_nan_rows(b, y.args[0], y.prim.axis)] if shows and not y.prim.has_no_masked_rows else []
    else:
        sources = [y.args[0] + y.args[1]] if sources and isinstance(y.prim, ops.AddRelu) else sources
        tests = [b.not_equal(x, x) for x in sources]
    if not tests:
        return None
    is_nan = functools.reduce(operator.or_, tests)
    if isinstance(y.prim, ops.Reduce):
        is_nan = b.reduce("max", is_nan, y.prim.axes, y.prim.keep)
    elif isinstance(y.prim, ops.Pool):
        is_nan = apply_guarded(b, y.prim, b.cast(is_nan, y.dtype))[0] > 0
    return b.where(is_nan, math.nan, apply_guarded(b, y.prim, *y.args)[0])


@guard(ops.HardSwish, Quirk("gpu-hardswish-drops-nan", "`HARDSWISH` turns NaN into 0.", on=ON_GPUS), "late")
@shown_by("(float[8] x) => (y) { p = Softmax(x) y = HardSwish(p) }", {"x": [-math.inf] * 8})
def restore_nan_after_hard_swish(b: Builder, y: Value) -> Value | None:
    """Do as for `nan-becomes-number`."""
    return _put_nan_back(b, y)


@guard(ops.Relu, Quirk("relu-of-minus-infinity", "`ReLU` multiplies by its slope of 0, which makes -inf NaN."))
@shown_by("(float[8] x) => (y) { l = Log(x) y = Relu(l) }", {"x": [0] * 8})
def take_maximum_with_zero(b: Builder, y: Value) -> Value | None:
    """Take the maximum with 0, where the operand may be -inf."""
    (x,) = y.args
    return b.maximum(x, 0) if not y.prim_as(ops.Relu).slope and may(x) & (May.MASKED | May.RAW) else None


@guard(
    (ops.Softmax, ops.Sigmoid),
    Quirk("masked-is-not-zero", "`Softmax` and `SIGMOID` give a masked entry about 1e-38, not 0."),
    "late",
)
@shown_by("(float[8] x) => (y) <float z = {0}> { p = Softmax(x) y = Greater(p, z) }", {"x": [0, -math.inf] * 4})
def flush_to_zero(b: Builder, y: Value) -> Value | None:
    """Select 0 for such entries, where an op tests for 0 or a mask shows in an output."""
    (x,) = y.args
    shows = Need.ZERO in y.needs or (Need.SEEN in y.needs and May.MASKED in may(x))
    if not shows or magnitude(x.bounds) < 40:
        return None
    (rough,) = apply_guarded(b, y.prim, x)
    flushed = b.where(rough <= _SMALLEST_EXPONENTIAL, 0, rough)
    if isinstance(y.prim, ops.Softmax) and Need.ZERO in y.needs:  # a denormal result is as tiny, but it is not 0
        return b.where(x - b.reduce("max", x, y.prim.axis, keep=True) > _UNDERFLOW, rough, flushed)
    return flushed


@guard(ops.Silu, Quirk("silu-of-mask", "`SILU` multiplies a huge negative number by about 1e-38, not by 0."), "late")
@shown_by("(float[8] x) => (y) { s = Sigmoid(x) y = Mul(x, s) }", {"x": [-3e38, 1] * 4})
def gate_with_zero(b: Builder, y: Value) -> Value | None:
    """Select a gate of 0 for such entries, where the operand may be masked."""
    (x,) = y.args
    return x * b.where(x < _CLAMPED, 0, b.sigmoid(x)) if may(x) & (May.MASKED | May.RAW) else None


@guard(ops.Neg, Quirk("neg-of-zero", "On x86, `NEG` subtracts from 0, so it never gives -0."), "late")
@shown_by("(float[8] x) => (y) { n = Neg(x) y = Reciprocal(n) }", {"x": [0] * 8})
def multiply_by_minus_one(b: Builder, y: Value) -> Value | None:
    """Multiply by -1, where a division may show the sign of a zero."""
    (x,) = y.args
    divides = y.is_float and Need.ZERO in y.needs and Need.SMALL in y.needs
    return b.apply(ops.Mul(), x, b.const(-1, x.dtype)) if divides and x.bounds[0] <= 0 <= x.bounds[1] else None


@guard(
    ops.ArgMax,
    Quirk("argmax-skips-lowest", "`ArgMax` never picks the lowest float, nor `ArgMin` the greatest."),
    "late",
)
@shown_by("(float[3] x) => (y) { y = ArgMax(x) }", {"x": [-math.inf, -3.4028235e38, -math.inf]})
def halve_masked_rows(b: Builder, y: Value) -> Value | None:
    """Halve the rows whose best entry is huge, where the operand may be masked."""
    (x,), prim = y.args, y.prim_as(ops.ArgMax)
    if not may(x) & (May.MASKED | May.RAW) or magnitude(x.bounds) < FLOAT32_MAX:
        return None
    best = b.reduce("min" if prim.smallest else "max", x, prim.axis, keep=True)
    return apply_guarded(b, prim, x * b.where(b.abs(best) > 2.0**127, 0.5, 1.0))[0]


@guard(ops.Pool, Quirk("max-pool-floor", "A maximum of `Pooling` is never less than -2^24."), "late")
@shown_by(
    "(float[1,1,2,2] x) => (y) <float mask = {-1e9}> { m = Add(x, mask) y = MaxPool<kernel_shape=[2,2]>(m) }",
)
def pool_scaled_down(b: Builder, y: Value) -> Value | None:
    """Unless bounds rule that out, pool again at a scale that brings every float above the floor."""
    (x,) = y.args
    floor = _VULKAN_POOL_FLOOR if is_guarded(b, _HIGHER_POOL_FLOOR) else _POOL_FLOOR
    if y.prim_as(ops.Pool).name != "max" or _find_lower_bound(x) >= floor:
        return None
    scale = 2.0 ** (128 - math.floor(math.log2(-floor)))
    (near,), (far,) = apply_guarded(b, y.prim, x), apply_guarded(b, y.prim, x * (1 / scale))
    return b.where(b.not_equal(near, floor) if floor == _POOL_FLOOR else near > floor, near, far * scale)


def _find_lower_bound(x: Value) -> float:
    """Return a lower bound of `x`, which may have become known for one of its sources only after `x` was built."""
    low: float = x.bounds[0]
    selects = isinstance(x.prim, ops.Rearrangement | ops.Transpose | ops.Assume | ops.Pool)
    return max(low, min(_find_lower_bound(x.args[0]), 0)) if selects and not isinstance(x.prim, ops.Pad) else low
