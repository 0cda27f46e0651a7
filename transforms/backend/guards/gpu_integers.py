"""Guards for the integer kernels of the GPU backends."""

from __future__ import annotations

import math

import numpy as np

from onnx2mnn.limits import MAX_ELEMENTS
from onnx2mnn.transforms.backend.compilation import may_run_on_gpu
from onnx2mnn.transforms.backend.exact_integers import as_int32, is_large, reduce_pair, take_bits
from onnx2mnn.transforms.backend.exact_remainders import subtract_multiples
from onnx2mnn.transforms.backend.guarding import apply_guarded, guard, shown_by
from onnx2mnn.transforms.backend.guards.sums import cut_into_runs
from onnx2mnn.transforms.backend.quirk import OPENCL, OPENCL_IN_HALF, VULKAN_BUFFERS, Quirk, on_backends
from onnx2mnn.transforms.ir import Builder, Value, dims, dtypes, ops
from onnx2mnn.transforms.ir.dtypes import INT32, INT32_MAX, INT32_MIN, magnitude
from onnx2mnn.transforms.target import Backend

_ROUNDS_SAFELY = 2**20
"""A float32 quotient of smaller integers is off by less than its distance from a whole number, even at 2.5 ulp."""


_LONGEST_RUN = 1 << 13
"""So many terms of 11 bits have an exact sum in float32."""


def _as_number(b: Builder, truth: Value, like: Value) -> Value:
    return b.cast(truth, like.dtype)


@guard(
    (ops.Add, ops.Sub, ops.Neg),
    Quirk("gpu-sums-through-float", "`ADD`, `SUB` and `NEG` pass int32 through float32.", on=OPENCL),
)
@shown_by("(int32[2] a, int32[2] b) => (y) { y = Sub(a, b) }", {"a": [16777217, 5], "b": [2, -16777219]})
def add_by_reduction(b: Builder, y: Value) -> Value | None:
    """Stack the operands and reduce them, which is exact."""
    if y.is_float or not is_large(y, *y.args) or not may_run_on_gpu(b, y):
        return None
    if isinstance(y.prim, ops.Neg):
        return reduce_pair(b, ops.ReduceProd, y.args[0], b.const(-1, y.dtype))
    x, z = (as_int32(b, operand) for operand in y.args)
    return b.cast(reduce_pair(b, ops.ReduceSum, x, -z if isinstance(y.prim, ops.Sub) else z), y.dtype)


@guard(ops.Comparison, Quirk("gpu-compares-as-floats", "Comparisons pass int32 through float32.", on=OPENCL))
@shown_by("(int32[1] a, int32[1] b) => (y) { y = Less(a, b) }", {"a": [16777216], "b": [16777217]})
def compare_difference(b: Builder, y: Value) -> Value | None:
    """Compare the exact difference with 0, where the operands are equal as floats."""
    x, z = y.args
    may_tie = all(magnitude(operand.bounds) >= dtypes.EXACT_IN_FLOAT for operand in y.args)
    if x.is_float or not may_tie or not may_run_on_gpu(b, y):
        return None
    by_difference = b.apply(y.prim, as_int32(b, x) - as_int32(b, z), b.const(0, INT32))
    if isinstance(y.prim, ops.Equal | ops.NotEqual):
        return by_difference
    (is_less,), (is_close,) = apply_guarded(b, ops.Less(), x, z), apply_guarded(b, ops.Equal(), x, z)
    return is_less | (is_close & by_difference)  # elsewhere the difference may wrap


@guard(
    ops.Where,
    Quirk(
        "gpu-selects-halves",
        "`Select` copies only two bytes of each integer.",
        on=OPENCL_IN_HALF,
        is_erratic=True,
    ),
)
@shown_by("(bool[4] c, int32[4] a, int32[4] b) => (y) { y = Where(c, a, b) }")
def select_by_products(b: Builder, y: Value) -> Value | None:
    """Multiply each operand by its condition, and add them."""
    if y.is_float or not may_run_on_gpu(b, y):
        return None
    chosen, x, z = (as_int32(b, operand) for operand in y.args)
    mixed = chosen * x + (1 - chosen) * z if is_large(x, z) else z + chosen * (x - z)
    return b.cast(b.assume(mixed, bounds=(max(y.bounds[0], INT32_MIN), min(y.bounds[1], INT32_MAX))), y.dtype)


@guard(
    ops.Mod,
    Quirk(
        "gpu-negative-remainder",
        "`MOD` of integers is GLSL's `%`, which is undefined below 0.",
        on=VULKAN_BUFFERS,
        is_erratic=True,
    ),
)
@shown_by("(int32[4] a, int32[4] b) => (y) { y = Mod(a, b) }", {"a": [-7, 7, -7, -(2**31)], "b": [3, -3, -3, 5]})
def take_positive_remainder(b: Builder, y: Value) -> Value | None:
    """Mirror the negative operands, and their remainders. Add the length to a negative index."""
    x, divisor = y.args
    if y.is_float or (x.bounds[0] >= 0 and divisor.bounds[0] >= 0):
        return None
    if y.prim_as(ops.Mod).wraps_index:  # a call with an index that is lower still is marked
        is_short = 2 * divisor.bounds[1] <= dtypes.EXACT_IN_FLOAT
        add = ops.Add(guarded=(add_by_reduction.name,) if is_short else ())
        return apply_guarded(b, y.prim, b.apply(add, x, divisor), divisor)[0]
    x, divisor = as_int32(b, x), as_int32(b, divisor)
    is_below, size = _as_number(b, x < 0, x), b.abs(divisor)
    sign = 1 - 2 * is_below
    rest = apply_guarded(b, y.prim, x * sign - is_below, size)[0] * sign + is_below * (size - 1)
    if divisor.bounds[0] >= 0:
        return b.cast(rest, y.dtype)
    rest += divisor * _as_number(b, (divisor < 0) & (rest > 0), x)
    if divisor.bounds[0] == INT32_MIN:  # whose magnitude does not fit
        rest = b.where(size < 0, b.where(x > 0, x + size, x * _as_number(b, b.not_equal(x, size), x)), rest)
    return b.cast(rest, y.dtype)


@guard(
    ops.Fmod,
    Quirk(
        "gpu-remainder-floors",
        "The remainders that truncate on the CPU floor instead, and Vulkan crashes on `FLOORMOD` of integers.",
        on=on_backends(Backend.OPENCL_BUFFERS, Backend.OPENCL_IMAGES, Backend.METAL, Backend.VULKAN_BUFFERS),
    ),
)
@shown_by("(int32[2] a, int32[2] b) => (y) { y = Mod<fmod=1>(a, b) }", {"a": [-7, 7], "b": [2, -2]})
def correct_flooring_remainder(b: Builder, y: Value) -> Value:
    """Take the remainder of the magnitudes, or correct the flooring one."""
    x, divisor = y.args
    if y.is_float:
        sign = b.where(x < 0, -1.0, b.const(1, x.dtype))
        size, period = x * sign, divisor * b.where(divisor < 0, -1.0, b.const(1, x.dtype))
        least = max(divisor.bounds[0], -divisor.bounds[1], 0)
        least = float(np.abs(divisor.array()).min()) if divisor.const and divisor.size else least
        rest = subtract_multiples(b, size, period, magnitude(x.bounds), least)
        rest = b.where(rest < 0, rest + period, rest)
        rest = b.where(rest < period, rest, apply_guarded(b, y.prim, size, period)[0])  # NaN, or half precision
        return rest * b.where(period > 0, sign, math.nan)
    rest = x % divisor
    if x.bounds[0] >= 0 and divisor.bounds[0] >= 0:
        return rest
    return rest - divisor * _as_number(b, b.not_equal(rest, 0) & ((x < 0) ^ (divisor < 0)), x)


@guard(
    ops.FloorDiv,
    Quirk("gpu-no-floor-quotient", "`FLOORDIV` of integers has no shader, and crashes.", on=VULKAN_BUFFERS),
)
@shown_by("(int64 n) => (y) <int64 one = {1}, int64 three = {3}> { y = Range(one, n, three) }", {"n": 9})
def correct_truncating_quotient(b: Builder, y: Value) -> Value | None:
    """Take the truncating quotient, and correct it."""
    x, divisor = y.args
    if y.is_float:
        return None
    quotient = x / divisor
    if x.bounds[0] >= 0 and divisor.bounds[0] >= 0:
        return quotient
    return quotient - _as_number(b, b.not_equal(quotient * divisor, x) & ((x < 0) ^ (divisor < 0)), x)


@guard(
    ops.Div,
    Quirk("gpu-quotient-through-float", "`REALDIV` of integers truncates an inexact float32 quotient.", on=OPENCL),
)
@shown_by("(int32[2] a, int32[2] b) => (y) { y = Div(a, b) }", {"a": [2**31 - 1, -100000007], "b": [3, 1]})
def refine_quotient(b: Builder, y: Value) -> Value | None:
    """Move a small dividend half a step off the multiples. For a large one, divide twice more what is left over."""
    x, divisor = y.args
    if y.is_float or not may_run_on_gpu(b, y):
        return None
    if magnitude(x.bounds) < _ROUNDS_SAFELY and magnitude(divisor.bounds) < _ROUNDS_SAFELY:
        return apply_guarded(b, y.prim, x * 2 + (1 if x.bounds[0] >= 0 else b.unary(ops.Sign, x)), divisor * 2)[0]
    x, divisor = as_int32(b, x), as_int32(b, divisor)
    left, quotient = x - b.binary(ops.Fmod, x, divisor), b.const(0, INT32)
    for _ in range(2):
        (part,) = apply_guarded(b, y.prim, left, divisor)
        left, quotient = left - part * divisor, quotient + part
    return b.cast(quotient + b.unary(ops.Sign, left) * b.unary(ops.Sign, divisor), y.dtype)


@guard(ops.CumSum, Quirk("gpu-running-sum-through-float", "`CumSum` passes int32 through float32.", on=OPENCL))
@shown_by("(int32[2] x) => (y) <int64 axis = {0}> { y = CumSum(x, axis) }", {"x": [16777216, 1]})
def sum_limbs(b: Builder, y: Value) -> Value | None:
    """Sum parts of a few bits apart. Cut a long axis into runs, and add to each the total of those before it."""
    prim, (x, axis) = y.prim_as(ops.CumSum), y.args
    if y.is_float or prim.reverse or not is_large(y) or not may_run_on_gpu(b, y):
        return None  # `gpu-running-sum-steps` turns a reverse sum round
    x, length = as_int32(b, x), dims.high(x.dims[axis.scalar])
    if length > (longest := max(dtypes.EXACT_IN_FLOAT // max(int(magnitude(x.bounds)), 1), _LONGEST_RUN)):
        return b.cast(_sum_in_runs(b, prim, x, axis.scalar, longest // 2), y.dtype)
    total, width = b.const(0, INT32), 24 - (length - 1).bit_length()
    for shift in range(0, 32, width):
        (sums,) = apply_guarded(b, prim, take_bits(b, x, shift, width), axis)
        total += sums * b.const(np.array(1 << shift).astype(INT32))
    return b.cast(total, y.dtype)


def _sum_in_runs(b: Builder, prim: ops.CumSum, x: Value, axis: int, longest: int) -> Value:
    """Take running sums within runs of about `longest` terms, and then of the runs' totals."""
    runs, count, each = cut_into_runs(b, x, axis, longest)
    shape = list(runs.dims)
    shape[axis + 1] = dims.minimum(shape[axis + 1], longest + 1)  # no changes, but the bounds now show them
    shape[axis] = dims.minimum(shape[axis], MAX_ELEMENTS // longest + 1)
    runs = b.assume(runs, shape=tuple(shape))
    before = b.unsqueeze(b.cumsum(b.reduce("sum", runs, axis + 1), axis, exclusive=True), axis + 1)
    sums, sizes = b.cumsum(runs, axis + 1, prim.exclusive) + before, b.dims(x)
    return b.take(b.reshape(sums, [*sizes[:axis], count * each, *sizes[axis + 1 :]]), axis, 0, sizes[axis])
