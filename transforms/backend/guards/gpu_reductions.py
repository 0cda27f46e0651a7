"""Guards for the kernels of the GPU backends that work along an axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from onnx2mnn.transforms.backend.compilation import may_run_on_gpu
from onnx2mnn.transforms.backend.exact_integers import take_bits
from onnx2mnn.transforms.backend.guarding import apply_guarded, guard, shown_by
from onnx2mnn.transforms.backend.quirk import (
    ON_GPUS,
    OPENCL,
    OPENCL_IMAGES,
    VULKAN,
    VULKAN_IMAGES,
    Affected,
    Quirk,
    on_backends,
)
from onnx2mnn.transforms.ir import Builder, Size, Value, dims, dtypes, ops
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT32, INT32_MAX, INT32_MIN
from onnx2mnn.transforms.ir.facts import may
from onnx2mnn.transforms.ir.graph import May
from onnx2mnn.transforms.target import Backend

_DIGIT_BITS = 11
"""Half precision holds every integer of so many bits."""
_NEVER_INFINITE = "gpu-maximum-is-finite"


def _find_least_integer(b: Builder, x: Value, axis: int, missed: Value | None = None) -> Value:
    """Find the least integer along an axis, which is kept, by the minima of its digits as floats.

    An entry does not count where the float `missed` is 1 or more.
    """
    low, high = max(x.bounds[0], INT32_MIN), min(x.bounds[1], INT32_MAX)
    x, least = b.cast(x, INT32), b.const(0, INT32)
    shifts = range(0, max(int(max(high, -1 - low)).bit_length() + (low < 0), 1), _DIGIT_BITS)
    for shift in reversed(shifts):
        digit = take_bits(b, x, shift, None if shift == shifts[-1] else _DIGIT_BITS)
        key = b.cast(digit, FLOAT32) if missed is None else b.cast(digit, FLOAT32) + missed * (2 << _DIGIT_BITS)
        best = b.apply(ops.ReduceMin(axes=(axis,), keep=True, guarded=(_NEVER_INFINITE,)), key)
        missed = b.apply(ops.Sign(), key - best)
        least = least * (1 << _DIGIT_BITS) + b.assume(
            b.cast(best, INT32), bounds=(-(1 << _DIGIT_BITS), 1 << _DIGIT_BITS)
        )
    return least


@guard(
    (ops.ReduceMax, ops.ReduceMin),
    Quirk(
        "gpu-integer-extreme",
        "A maximum or minimum of integers starts from the greatest float cast to an integer, which is undefined.",
        on=on_backends(Backend.OPENCL_BUFFERS, Backend.OPENCL_IMAGES, Backend.METAL),
    ),
)
@shown_by(
    "(int32[2,3] x) => (y) <int64[1] axes = {1}> { y = ReduceMax(x, axes) }",
    {"x": [[1, 3, 2], [-5, -(2**31), 2**30 + 1]]},
)
def compare_digits(b: Builder, y: Value) -> Value | None:
    """Count true values, and compare other integers as floats, 11 bits at a time."""
    (x,), prim = y.args, y.prim_as(ops.Reduce)
    if y.is_float or x.shape is None:
        return None
    if "reduce-empty-axis" not in prim.guarded and any(dims.low(x.dims[axis]) < 1 for axis in prim.axes):
        return None  # that guard comes first
    is_max = isinstance(prim, ops.ReduceMax)
    if dtypes.within(x.bounds, (0, 1)):
        count = b.reduce("sum", b.cast(x, INT32) if is_max else 1 - b.cast(x, INT32), prim.axes, prim.keep)
        return b.cast(count > 0 if is_max else count < 1, y.dtype)
    x = b.assume(b.cast(x, INT32), bounds=(max(x.bounds[0], INT32_MIN), min(x.bounds[1], INT32_MAX)))
    bounds = (-1 - x.bounds[1], -1 - x.bounds[0]) if is_max else x.bounds
    x = -1 - x if is_max else x
    for axis in prim.axes:
        x = _find_least_integer(b, b.assume(x, bounds=bounds), axis)
    x = -1 - x if is_max else x
    return b.cast(b.assume(x if prim.keep else b.squeeze(x, *prim.axes), bounds=y.bounds), y.dtype)


@guard(
    (ops.ReduceMax, ops.ReduceMin),
    Quirk(
        _NEVER_INFINITE,
        "A maximum starts from the lowest float, and so is never -inf. Nor is a minimum ever inf.",
        on=on_backends(Backend.OPENCL_BUFFERS, Backend.OPENCL_IMAGES, Backend.METAL, Backend.VULKAN_IMAGES),
    ),
)
@shown_by("(float[2] x) => (y) { y = ReduceMax(x) }", {"x": [-math.inf] * 2})
def select_infinity(b: Builder, y: Value) -> Value | None:
    """Select the infinity where every entry is one."""
    (x,), prim = y.args, y.prim_as(ops.Reduce)
    if not y.is_float or not may(x) & (May.INFINITE | May.RAW) or not may_run_on_gpu(b, y):
        return None
    start = -math.inf if isinstance(prim, ops.ReduceMax) else math.inf
    return b.where(b.reduce("max", b.not_equal(x, start), prim.axes, prim.keep), apply_guarded(b, prim, x)[0], start)


@guard(
    ops.Reduce,
    Quirk(
        "gpu-reduce-drops-axis",
        "A `Reduction` writes as if it kept its axis, and mistakes an axis after the fourth.",
        on=OPENCL_IMAGES,
    ),
)
@shown_by("(float[3,2,2] x) => (y) <int64[1] axes = {1}> { y = ReduceSum<keepdims=0>(x, axes) }")
def keep_axis(b: Builder, y: Value) -> Value | None:
    """Keep the axis, as the second of three, and then reshape."""
    (x,), prim = y.args, y.prim_as(ops.Reduce)
    if x.shape is None or len(prim.axes) > 1 or (prim.keep and 1 < x.rank <= 4) or not may_run_on_gpu(b, y):
        return None
    (axis,), sizes = prim.axes, b.dims(x)
    if 1 < x.rank <= 4:  # one to a vector would fall back to the CPU
        return b.squeeze(b.apply(replace(prim, keep=True), x), axis)
    rows = b.reshape(x, [b.count(sizes[:axis]), sizes[axis], b.count(sizes[axis + 1 :])])
    kept = [*sizes[:axis], *[1] * prim.keep, *sizes[axis + 1 :]]
    return b.reshape(b.apply(replace(prim, axes=(1,), keep=True), rows), kept)


@guard(
    ops.ArgMax,
    Quirk(
        "gpu-argmax-ties",
        "`ArgMax` and `ArgMin` do not prefer the first of equal entries, and OpenCL may write a quarter of the result.",
        on=ON_GPUS,
    ),
)
@shown_by("(float[1,300] x) => (y) { y = ArgMax<axis=1>(x) }", {"x": [[0, 1, 1] * 100]})
def find_first_position(b: Builder, y: Value) -> Value | None:
    """Take the least of the positions that hold the extreme."""
    (x,), prim = y.args, y.prim_as(ops.ArgMax)
    if not may_run_on_gpu(b, y):
        return None
    kind = ops.ReduceMin if prim.smallest else ops.ReduceMax
    best = b.apply(kind(axes=(prim.axis,), keep=True, guarded=(_NEVER_INFINITE,)), x)
    missed = b.cast(x > best if prim.smallest else x < best, FLOAT32)
    lowest = ops.ReduceMin(axes=(prim.axis,), keep=True, guarded=(_NEVER_INFINITE,))
    missed -= b.apply(lowest, missed)  # in a row of infinities, every entry misses the finite extreme
    positions = b.assume(b.along(b.iota(b.dim(x, prim.axis)), prim.axis, x.rank), bounds=y.bounds)
    first = b.squeeze(_find_least_integer(b, positions, prim.axis, missed), prim.axis)
    return b.cast(b.assume(first, bounds=y.bounds), y.dtype)


@guard(
    ops.Sort,
    Quirk(
        "gpu-topk-loses-entries",
        "`TopKV2` keeps only 8 candidates in each thread, and on Vulkan reads integers as floats.",
        on=ON_GPUS,
    ),
    "early",
)
@shown_by(
    "(float[2,2,1536] x) => (y) <int64[1] k = {12}> { y, i = TopK(x, k) }",
    {"x": [[[n % 128 * 12 + n // 128 for n in range(1536)]] * 2] * 2},
)
def sort_on_the_cpu(b: Builder, y: Value) -> Sequence[Value] | None:
    """Sort one packed row, which only the CPU takes. Several rows are sorted together, and then by their number."""
    prim, (x, count) = y.prim_as(ops.Sort), y.args
    if isinstance(prim, ops.PackedSort):
        return None
    *outer, length = b.dims(x)
    flat, rows, taken = b.flatten(x), b.count(outer), b.size(count)

    def sort_row(keys: Value, largest: bool, wanted: Size) -> Sequence[Value]:
        row_sort = ops.PackedSort(largest=largest, length=b.symbol(wanted))
        return b.apply_all(row_sort, b.unsqueeze(keys, 0), b.value(wanted))

    if b.symbol(rows) == 1:
        return [b.reshape(part, [*outer, taken]) for part in sort_row(flat, prim.largest, taken)]
    total = b.dim(flat, 0)
    order = b.flatten(sort_row(flat, prim.largest, total)[1])
    row = b.assume(order / b.value(b.greatest(length, 1)), bounds=(0, INT32_MAX))
    if dims.high(flat.dims[0]) * dims.high(b.symbol(rows)) > INT32_MAX:
        b.check(
            b.value(total) > INT32_MAX // b.value(b.greatest(rows, 1)), "there is too much to sort for the target gpu"
        )
    order = b.gather(order, b.flatten(sort_row(b.as_index(row * total + b.iota(total)), False, total)[1]))
    chosen = b.take(b.reshape(order, [rows, length]), 1, 0, taken)
    found = b.gather(flat, chosen), chosen % b.value(b.greatest(length, 1))
    return [b.reshape(part, [*outer, taken]) for part in found]


@guard(
    ops.Softmax,
    Quirk(
        "gpu-softmax-races", "`Softmax` overwrites its maximum while other threads may still read it.", on=VULKAN_IMAGES
    ),
)
@shown_by("(float[2,60] x) => (y) { y = Softmax(x) }")
def spell_out_softmax(b: Builder, y: Value) -> Value | None:
    """Spell it out. A row that is wholly masked is -inf in half precision, and gets equal weights."""
    (x,), axis = y.args, y.prim_as(ops.Softmax).axis
    if not may_run_on_gpu(b, y):
        return None
    if x.shape is None:
        return b.around(x, axis, lambda rows: b.apply(replace(y.prim, axis=1), rows))  # type: ignore[call-arg]
    top = b.apply(ops.ReduceMax(axes=(axis,), keep=True, guarded=(_NEVER_INFINITE,)), x)
    unclamped = ops.Exp(guarded=("exp-clamped",))
    if May.MASKED in may(x) and May.INFINITE not in may(x):
        has_numbers = top > -math.inf
        weights = b.apply(unclamped, x - b.where(has_numbers, top, 0)) + b.where(has_numbers, 0.0, 1.0)
    else:
        weights = b.apply(unclamped, x - top)
    return b.apply(ops.Div(guarded=("gpu-divisor-floor",)), weights, b.reduce("sum", weights, axis, keep=True))


@guard(
    ops.LayerNorm,
    Quirk(
        "gpu-norm-of-channels",
        "If `LayerNorm` covers the second axis, one gain serves four channels.",
        on=OPENCL_IMAGES,
    ),
)
@shown_by("(float[2,8] x) => (y) <float[8] g = {1,2,3,4,5,6,7,8}> { y = LayerNormalization(x, g, g) }")
def normalise_rows(b: Builder, y: Value) -> Value | None:
    """Normalise the last of three axes."""
    prim, (x, *affine) = y.prim_as(ops.LayerNorm), y.args
    if x.shape is None or (prim.count == 1 and x.rank in (3, 4)):
        return None
    sizes = b.dims(x)
    rows = b.reshape(x, [1, b.count(sizes[: -prim.count]), b.count(sizes[-prim.count :])])
    return b.reshape(b.apply(replace(prim, count=1), rows, *map(b.flatten, affine)), sizes)


@guard(
    ops.CumSum,
    Quirk(
        "gpu-running-sum-steps",
        "OpenCL drops the first term of a reverse `CumSum`, and Vulkan takes one of two terms for a broadcast.",
        on=Affected("gpu: OpenCL, Vulkan", OPENCL.backends | VULKAN.backends),
    ),
)
@shown_by(
    "(float[2] x) => (y) <int64 axis = {0}> { y = CumSum<reverse=1>(x, axis) }",
)
def sum_forwards(b: Builder, y: Value) -> Value | None:
    """Reverse the terms and their sums, and add two zeros to terms that may be few."""
    prim, (x, axis) = y.prim_as(ops.CumSum), y.args
    if prim.reverse:
        return b.flip(b.apply(replace(prim, reverse=False), b.flip(x, axis.scalar), axis), axis.scalar)
    if dims.low(x.dims[axis.scalar]) > 2 or dims.high(x.dims[axis.scalar]) < 2:
        return None
    longer = b.grow(x, [(0, 2 * (at == axis.scalar)) for at in range(x.rank)], "constant")
    return b.take(apply_guarded(b, prim, longer, axis)[0], axis.scalar, 0, b.dim(x, axis.scalar))
