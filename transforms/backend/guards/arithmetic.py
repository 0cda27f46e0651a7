"""Guards for the elementwise kernels."""

from __future__ import annotations

import math

from onnx2mnn.transforms.backend.compilation import is_guarded, may_run_on_gpu
from onnx2mnn.transforms.backend.exact_integers import as_int32, reduce_pair
from onnx2mnn.transforms.backend.guarding import apply_guarded, guard, shown_by
from onnx2mnn.transforms.backend.guards.gpus import NO_SHIFTS
from onnx2mnn.transforms.backend.quirk import IN_HALF, OPENCL, Quirk
from onnx2mnn.transforms.ir import Builder, Value, covers, dtypes, ops
from onnx2mnn.transforms.ir.dtypes import EXACT_IN_FLOAT, INT32, INT32_MAX, magnitude

ROUNDING_OFFSET = 12582912.0
"""Adding and subtracting it rounds a float32 under 2^22 to an integer, halves to even."""
CONSTANTS_ARE_CLAMPED = Quirk(
    "half-clamps-constants",
    "A constant is clamped to 65,504, which breaks rounding by adding a large number.",
    shown_by="(float[3] x) => (y) <float low = {-9}, float high = {9}> { c = Clip(x, low, high) y = Round(c) }",
    at=[{"x": [1.3, 2.5, -4.7]}],
    on=IN_HALF,
    way_round="Round with `ROUND`. Other constants that do not fit are rescaled or pinned.",
)
_LATER_BROADCAST = Quirk(
    "gpu-broadcast-compares",
    "A comparison of floats that broadcasts only in a later call turns that operand into integers.",
    shown_by="(float[2,N] a, float[2,1] b) => (y) { y = Greater(a, b) }",
    at=[{"a": [[0], [0]], "b": [[0], [0]]}, {"a": [[-1.5, 0.5]] * 2, "b": [[-2.5], [0.25]]}],
    on=OPENCL,
    way_round="Expand both operands.",
)


@guard(ops.Exp, Quirk("exp-clamped", "`EXP` is clamped to the range from e^-87 to e^87."), "early")
@shown_by("(float[3] x) => (y) { y = Exp(x) }", {"x": [88.5, 100, -200]})
def square_half_exponential(b: Builder, y: Value) -> Value | None:
    """Square the exponential of half the operand, which overflows and underflows as it should."""
    (x,) = y.args
    return None if magnitude(x.bounds) < 87 else b.square(apply_guarded(b, y.prim, x * 0.5)[0])


@guard(ops.Mod, Quirk("floormod-inexact", "`FLOORMOD` loses the low bits of a large quotient of floats."), "early")
@shown_by("(float[2] a, float[2] b) => (y) { y = Mod(a, b) }", {"a": [1e9, -3e9], "b": [7, 11]})
def correct_truncating_remainder(b: Builder, y: Value) -> Value | None:
    """Take the truncating remainder, and correct its sign."""
    if not y.is_float:
        return None
    rest, divisor = b.binary(ops.Fmod, *y.args), y.args[1]
    return b.where(b.not_equal(rest, 0) & ((rest < 0) ^ (divisor < 0)), rest + divisor, rest)


@guard(
    (ops.Mul, ops.Minimum, ops.Maximum),
    Quirk("int-binary-through-float", "`MUL`, `MAXIMUM` and `MINIMUM` pass int32 through float32."),
)
@shown_by("(int32[8] a, int32[8] b) => (y) { y = Mul(a, b) }", {"a": [16777217] * 8, "b": [1] * 8})
def reduce_stacked_operands(b: Builder, y: Value) -> Value | None:
    """Stack the operands and reduce them, which is exact. Where a GPU may run it, choose an extreme by a bit mask."""
    if y.is_float:
        return None
    x, z = y.args
    exact = y.prim.exact_bounds(x.bounds, z.bounds) if isinstance(y.prim, ops.Mul) else y.bounds
    if exact is not None and magnitude(exact) <= EXACT_IN_FLOAT:
        return None
    if may_run_on_gpu(b, y) and not isinstance(y.prim, ops.Mul):
        return _choose_extreme(b, x, z, x < z if isinstance(y.prim, ops.Minimum) else x > z)
    factor: int | None = z.scalar if isinstance(y.prim, ops.Mul) and covers(x, z) else None
    if factor == -1:
        return -x
    if is_guarded(b, NO_SHIFTS):
        if factor == 2:
            return x + x
    elif factor is not None and 0 < factor <= INT32_MAX and factor.bit_count() == 1:
        return x << factor.bit_length() - 1
    extreme = ops.ReduceMin if isinstance(y.prim, ops.Minimum) else ops.ReduceMax
    return reduce_pair(b, ops.ReduceProd if isinstance(y.prim, ops.Mul) else extreme, x, z, may_run_on_gpu(b, y))


def _choose_extreme(b: Builder, x: Value, z: Value, is_first: Value) -> Value:
    """Choose between two integers. A `Reduction` or a `Select` would be wrong on OpenCL; see `gpu-integer-extreme`."""
    if is_guarded(b, NO_SHIFTS):
        return b.where(is_first, x, z)
    mask, wide, other = -b.cast(is_first, INT32), as_int32(b, x), as_int32(b, z)
    return b.cast(wide & mask if z.scalar == 0 else ((wide ^ other) & mask) ^ other, x.dtype)


@guard(ops.Abs, Quirk("int-abs-through-float", "`ABS` passes int32 through float32."))
@shown_by("(int32[1] x) => (y) { y = Abs(x) }", {"x": [-16777217]})
def select_magnitude(b: Builder, y: Value) -> Value | None:
    """Select the operand or its negative."""
    (x,) = y.args
    return None if y.is_float or magnitude(x.bounds) <= EXACT_IN_FLOAT else b.where(x < 0, -x, x)


@guard(
    (ops.Minimum, ops.Maximum),
    Quirk("min-max-drop-nan", "Beside a NaN, `MINIMUM` and `MAXIMUM` return their second operand."),
)
@shown_by("(float[8] x) => (y) <float c = {1}> { y = Max(x, c) }", {"x": [math.nan] * 8})
def put_constant_first(b: Builder, y: Value) -> Value | None:
    """Put a constant operand first."""
    x, z = y.args
    return apply_guarded(b, y.prim, z, x)[0] if y.is_float and z.const else None


@guard(
    ops.Equal,
    Quirk("equal-compares-bits", "On x86, `EQUAL` compares the bits of floats, which is wrong for NaN and for -0."),
)
@shown_by("(float[2] a, float[2] b) => (y) { y = Equal(a, b) }", {"a": [math.nan, -0.0], "b": [math.nan, 0.0]})
def negate_not_equal(b: Builder, y: Value) -> Value | None:
    """Negate `NOT_EQUAL`."""
    return ~b.not_equal(*y.args) if y.args[0].is_float else None


@guard(
    ops.Comparison,
    Quirk("broadcast-compares-bits", "A comparison that broadcasts its first operand may compare floats as integers."),
)
@shown_by("(float[2,1] a, float[1,2] b) => (y) { y = Less(a, b) }", {"a": [[-1], [-3]], "b": [[-2, -4]]})
def expand_operands(b: Builder, y: Value) -> Value | None:
    """Expand that operand."""
    swapped = isinstance(y.prim, ops.Less | ops.LessEqual)  # as they are written
    first, second = y.args[::-1] if swapped else y.args
    if not first.is_float or 1 in (first.size, second.size) or first is second:
        return None
    is_single = y.size is not None and second.size == y.size  # one kernel serves it, if it is there from the start
    on_gpu = is_guarded(b, _LATER_BROADCAST)
    whole = first if covers(first, second) or (is_single and not on_gpu) else b.expand_like(first, second)
    other = b.expand_like(second, first) if on_gpu and not covers(second, first) else second
    if whole is first and other is second:
        return None
    return apply_guarded(b, y.prim, *((other, whole) if swapped else (whole, other)))[0]


@guard(ops.Round, Quirk("round-half-away", "`ROUND` takes halves away from zero."))
@shown_by("(float[2] x) => (y) { y = Round(x) }", {"x": [0.5, 2.5]})
def round_half_to_even(b: Builder, y: Value) -> Value:
    """Take twice the rounded half at a tie. Where bounds allow, add and subtract a number that leaves no fraction."""
    (x,) = y.args
    if magnitude(x.bounds) < 2**22 and not is_guarded(b, CONSTANTS_ARE_CLAMPED):
        b.needs_float32("exact rounding")
        return (x + ROUNDING_OFFSET) - ROUNDING_OFFSET
    (nearest,), (half,) = apply_guarded(b, y.prim, x), apply_guarded(b, y.prim, x * 0.5)
    return b.where(b.not_equal(b.abs(nearest - x), 0.5), nearest, half * 2)


@guard(ops.Cast, Quirk("narrow-integers", "Integers are computed as int32, so those of a narrower type do not wrap."))
@shown_by("(int32[1] x) => (y) { y = Cast<to=5>(x) }", {"x": [40000]})
def wrap_narrow_integers(b: Builder, y: Value) -> Value | None:
    """Mask the result to the type's width."""
    (x,) = y.args
    low, high = dtypes.limits_of(y.dtype)
    if not dtypes.is_narrow(y.dtype) or dtypes.within(x.bounds, (low, high)):
        return None
    wide = b.cast(x, INT32)
    return b.cast(((wide - low) & (high - low)) + low, y.dtype)


@guard(
    ops.Where,
    Quirk(
        "select-overreads",
        "`Select` reads its last operand out of bounds, unless that has one element or the full shape.",
    ),
)
@shown_by("(bool[3,4] c, float[3,4] a, float[4] b) => (y) { y = Where(c, a, b) }")
def expand_last_operand(b: Builder, y: Value) -> Value | None:
    """Expand that operand."""
    condition, x, z = y.args
    if z.size == 1 or (y.shape is not None and z.shape == y.shape):
        return None
    return apply_guarded(b, y.prim, condition, x, b.expand_like(b.expand_like(z, x), condition))[0]


@guard((ops.Expm1, ops.Log1p), Quirk("expm1-log1p", "`EXPM1` and `LOG1P` lose small results."), "first")
@shown_by("(float[8] x) => (y) { e = Expm1(x) y = Div(e, x) }", {"x": [1e-10] * 8})
def use_series(b: Builder, y: Value) -> Value:
    """Use a series near 0."""
    (x,) = y.args
    if isinstance(y.prim, ops.Expm1):
        series = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120))))
        return b.where(b.abs(x) >= 0.1, b.exp(x) - 1, series)
    series = x - x * x * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5))))
    return b.where(b.abs(x) >= 0.05, b.log(x + 1), series)


@guard(ops.BitShift, Quirk("shift-modulo-32", "A shift takes its count modulo 32."), "first")
@shown_by('(uint32[1] x, uint32[1] n) => (y) { y = BitShift<direction="RIGHT">(x, n) }', {"x": [8], "n": [33]})
def select_for_long_counts(b: Builder, y: Value) -> Value:
    """Select the result for a count outside the type's width, which shifts every bit out."""
    (x, n), width = y.args, 8 * y.dtype.itemsize
    inside, count = (n >= 0) & (n < width), n & max(width, 32) - 1
    shifted, emptied = (x << count, 0) if y.prim_as(ops.BitShift).is_left else (x >> count, x >> (width - 1))
    return b.where(inside, shifted, emptied if x.dtype.kind == "i" else 0)
