"""Guards for division. In builds with fast math, such as that for iOS, a division by a scalar is a product."""

from __future__ import annotations

import numpy as np

from onnx2mnn.transforms.backend.compilation import compilation_of
from onnx2mnn.transforms.backend.emit.ops import make_binary_table
from onnx2mnn.transforms.backend.guarding import apply_guarded, guard, shown_by
from onnx2mnn.transforms.backend.quirk import BEFORE_3_6, FAST_MATH_BUILDS, Effect, Quirk
from onnx2mnn.transforms.ir import Builder, Primitive, Value, covers, ops
from onnx2mnn.transforms.ir.analysis import is_power_of_two
from onnx2mnn.transforms.ir.dtypes import INT32_MIN
from onnx2mnn.transforms.ir.facts import last_bit_matters
from onnx2mnn.transforms.ir.graph import Need

_SCALE = 2.0**80
"""A quotient that is scaled by this has no fraction, even as a double, so that `FLOORDIV` only divides."""
_FEW_BITS = 2.0**-20


def _is_divided_exactly(y: Value) -> bool:
    """Return whether fast math cannot change the quotient `y`.

    The reciprocal of a power of two is exact, and the compiler makes no reciprocal for a lone quotient.
    """
    return y.size in (0, 1) or is_power_of_two(y.args[1].scalar)


def _divide_by_expanded(b: Builder, prim: Primitive, x: Value, divisor: Value) -> Value | None:
    """Expand the divisor, or return None if it is full already. On ARM, the kernel then truly divides."""
    return None if covers(divisor, x) else apply_guarded(b, prim, x, b.expand_like(divisor, x))[0]


@guard(
    ops.Div,
    Quirk(
        "estimated-quotient",
        "With fast math, `REALDIV` multiplies by a reciprocal, so that 41 / 41 is less than 1.",
        on=FAST_MATH_BUILDS,
    ),
    "late",
)
@shown_by("(float[8] x) => (y) <float c = {41}> { q = Div(x, c) y = Floor(q) }", {"x": [41, 82, 123, 164] * 2})
def divide_in_doubles(b: Builder, y: Value) -> Value | None:
    """Where an op can tell, divide in doubles by `FLOORDIV`. For half precision, expand the divisor.

    Rounding a double quotient to float32 hides the error of any reciprocal. The scaling can overflow or underflow, as
    it always does in half precision, so that result is taken only where it is close to the plain quotient.
    """
    x, divisor = y.args
    target = compilation_of(b).target
    telling = Need.EXACT | Need.SEEN if BEFORE_3_6.includes(target) else Need.EXACT  # there even 1 / 1 is less than 1
    if not y.is_float or not last_bit_matters(y, telling) or _is_divided_exactly(y):
        return None
    if target.may_be_half:
        return _divide_by_expanded(b, y.prim, x, divisor)
    (plain,) = apply_guarded(b, y.prim, x, divisor)
    table = make_binary_table(ops.FloorDiv, y.dtype)
    exact = b.native("BinaryOp", table, [x * _SCALE, divisor], ops.Result(y.dtype, y.shape))[0] * (1 / _SCALE)
    return b.where(b.binary(ops.SquaredDifference, exact, plain) < b.square(plain * _FEW_BITS), exact, plain)


def divide_by_scale(b: Builder, x: Value, scale: float) -> Value:
    """Divide an image by its quantization scale. Expanding the divisor is enough here, and is exact on iOS."""
    target, divisor = compilation_of(b).target, b.value(scale, x.dtype)
    needs_guard = divide_in_doubles.quirk.is_guarded_for(target) and not is_power_of_two(divisor.scalar)
    if BEFORE_3_6.includes(target) or not needs_guard:
        return x / divisor
    return b.apply(ops.Div(guarded=(divide_in_doubles.name,)), x, b.expand_like(divisor, x))


@guard(
    ops.FloorDiv,
    Quirk(
        "estimated-floor-quotient",
        "As Clang builds it with fast math, `FLOORDIV` multiplies by the reciprocal of a scalar, so 49 // 49 is 0.",
        Effect.ROUNDING,
        on=FAST_MATH_BUILDS,
    ),
)
def divide_whole_numbers(b: Builder, y: Value) -> Value | None:
    """Divide as integers, or expand the divisor if an operand may be negative."""
    x, divisor = y.args
    if _is_divided_exactly(y):
        return None
    if not y.is_float and x.bounds[0] >= 0 and divisor.bounds[0] > 0:
        return b.apply(ops.Div(), x, divisor)
    return _divide_by_expanded(b, y.prim, x, divisor)


@guard(
    (ops.Div, ops.FloorDiv, ops.Mod, ops.Fmod),
    Quirk("int-division-traps", "On x86, dividing an integer by 0, or the lowest one by -1, kills the process."),
    "late",
)
@shown_by("(int64[1] a, int64[1] b) => (y) { q = Div(a, b) y = Cast<to=1>(q) }", {"a": [-(2**31)], "b": [-1]})
def divide_by_one_instead(b: Builder, y: Value) -> Value | None:
    """Divide by 1 in their place, and negate the quotient for -1."""
    x, divisor = y.args
    low, high = divisor.bounds
    may_overflow = low <= -1 <= high and x.bounds[0] <= INT32_MIN
    if y.is_float or not (low <= 0 <= high or may_overflow):
        return None
    if divisor.const and not np.isin(divisor.array(), [0, -1] if may_overflow else [0]).any():
        return None
    traps = b.equal(divisor, 0) | b.equal(divisor, -1) if may_overflow else b.equal(divisor, 0)
    safe = b.assume(b.where(traps, 1, divisor), bounds=(low or 1, max(high, 1)))
    (result,) = apply_guarded(b, y.prim, x, safe)
    negates = may_overflow and isinstance(y.prim, ops.Div | ops.FloorDiv)
    return b.where(b.equal(divisor, -1), -result, result) if negates else result
