"""Guards for reductions, Softmax and matrix products."""

from __future__ import annotations

import functools

from onnx2mnn.transforms.backend.guarding import apply_guarded, guard, shown_by
from onnx2mnn.transforms.backend.quirk import Quirk
from onnx2mnn.transforms.ir import Builder, Value, dims, ops
from onnx2mnn.transforms.ir.dtypes import BOOL, INT32_MAX, INT32_MIN, INT64
from onnx2mnn.transforms.ir.iteration import repeat

_START = {"sum": 0, "prod": 1, "mean": 0}


@guard(
    ops.Reduce,
    Quirk(
        "reduce-empty-axis",
        "Over an empty axis a `Reduction` crashes, writes too few results, or fails on the Session API.",
    ),
)
@shown_by("(float[2,N] x) => (y) <int64[1] axes = {1}> { y = ReduceMax(x, axes) }", {"N": 0})
def append_neutral_element(b: Builder, y: Value) -> Value | None:
    """Reduce one axis at a time, and append the neutral element. The mean of nothing is 0."""
    (x,), prim = y.args, y.prim_as(ops.Reduce)
    if x.shape is None:
        return reduce_unknown_rank(b, x, prim)
    empty = [axis for axis in prim.axes if dims.low(x.shape[axis]) < 1]
    if not empty:
        return None
    if x.size == 0:
        return b.fill(b.dims(y), _neutral_element(prim.name, y), y.dtype)
    if len(prim.axes) > 1:
        return functools.reduce(lambda z, axis: b.reduce(prim.name, z, axis, prim.keep), reversed(prim.axes), x)
    length = b.value(b.dim(x, empty[0]))
    if prim.name == "mean" and empty[0] == x.rank - 1:  # there it only divides by 0
        return b.where(length > 0, apply_guarded(b, prim, x)[0], 0)
    sizes = [1 if axis in empty else size for axis, size in enumerate(b.dims(x))]
    padded = b.concat([x, b.fill(sizes, _neutral_element(prim.name, y), x.dtype)], empty[0])
    result = apply_guarded(b, prim, padded)[0]
    return result * (1 + 1 / b.maximum(b.cast(length, x.dtype), 1)) if prim.name == "mean" else result


def reduce_unknown_rank(b: Builder, x: Value, prim: ops.Reduce) -> Value:
    """Reduce a tensor of unknown rank, through views of it that have three axes."""
    for axis in prim.axes:
        x = b.around(x, axis, lambda rows: b.reduce(prim.name, rows, 1, keep=True))
    return x if prim.keep else b.squeeze(x, *prim.axes)


def _neutral_element(name: ops.ReduceName, y: Value) -> float:
    value: float = _START[name] if name in _START else ops.neutral(name, y.dtype)
    return value if y.is_float else max(INT32_MIN, min(value, INT32_MAX))


@guard(
    ops.Softmax,
    Quirk("softmax-short-axis", "Along an axis shorter than a vector and not last, `Softmax` subtracts no maximum."),
)
@shown_by("(float[2,20] x) => (y) { y = Softmax<axis=0>(x) }", {"x": [[100] * 20, [90] * 20]})
def subtract_maximum(b: Builder, y: Value) -> Value | None:
    """Subtract it first. Vectors have from 4 to 16 lanes."""
    (x,), axis = y.args, y.prim_as(ops.Softmax).axis
    if x.shape is not None and (dims.low(x.shape[axis]) >= 16 or dims.high(dims.product(x.shape[axis + 1 :])) <= 4):
        return None
    return None if axis == -1 else apply_guarded(b, y.prim, x - b.reduce("max", x, axis, keep=True))[0]


@guard(
    ops.MatMul,
    Quirk(
        "matmul-stays-zero", "After one call with nothing to sum, a `MatMul` of plain matrices gives zeros for good."
    ),
)
@shown_by("(float[2,K] a, float[K,2] b) => (y) { p = MatMul(a, b) y = Neg(p) }", {"K": 0}, {"K": 2})
def add_batch_axis(b: Builder, y: Value) -> Value | None:
    """Add a batch axis, with which it recovers."""
    x, z = y.args
    if y.shape is None or y.rank > 2 or dims.low(x.dims[-2 if y.prim_as(ops.MatMul).transpose_a else -1]) > 0:
        return None
    return b.squeeze(b.apply(y.prim, b.unsqueeze(x, 0), z), 0)


@guard(
    ops.MatMul,
    Quirk(
        "matmul-batch-pairing",
        "`MatMul` pairs batches of equal count whatever their shapes, and keeps its first call's pairing.",
    ),
)
@shown_by("(float[2,1,2,2] a, float[1,2,2,2] b) => (y) { y = MatMul(a, b) }")
def expand_batches(b: Builder, y: Value) -> Value | None:
    """Expand an operand that repeats along some of the batch axes."""
    if y.shape is None:
        return None
    batch = y.shape[:-2]
    own = [(1,) * (y.rank - x.rank) + x.dims[:-2] for x in y.args]
    counts = {dims.least_elements(sizes) for sizes in own}
    known = all(m == n or (isinstance(m, int) and isinstance(n, int)) for m, n in zip(*own))
    never_paired = known and len(counts) == 2 and (min(counts) > 1 or dims.static(batch) is not None)
    partial = [dims.product(sizes) != 1 and sizes != batch for sizes in own]
    if never_paired or not any(partial) or sum(size != 1 for size in batch) <= 1:
        return None
    pairs = zip(y.args, y.args[::-1], partial)
    whole = [b.expand(x, [*b.dims(other)[:-2], 1, 1]) if part else x for x, other, part in pairs]
    return apply_guarded(b, y.prim, *whole)[0]


@guard(ops.Det, Quirk("det-sign", "`Det` loses the sign on a row swap, and rounds small pivots to 0."), "first")
@shown_by("(float[1,2,2] x) => (y) { y = Det(x) }", {"x": [[[0, 1], [1, 0]]]})
def eliminate_in_a_loop(b: Builder, y: Value) -> Value:
    """Do Gaussian elimination with pivoting, in a loop."""
    (x,) = y.args
    *outer, _, n = b.dims(x)
    count, position = b.count(outer), b.iota(n)

    def eliminate(b: Builder, j: Value, carried: list[Value]) -> tuple[None, list[Value], list[Value]]:
        matrices, free, product = carried
        column = b.gather(matrices, j, 2)
        best = b.unsqueeze(b.argmax(b.where(free, b.abs(column), -1), 1), 1)
        row = b.gather(b.flatten(matrices, 2), b.unsqueeze(b.iota(count), 1) * n + best)
        pivot = b.gather(row, j, 2)
        skipped = b.reduce("sum", b.cast(free & (position < best), INT64), 1, keep=True)
        free = free & b.not_equal(position, best)
        factors = b.where(free & b.not_equal(pivot, 0), column / pivot, 0)
        after = matrices - b.unsqueeze(factors, 2) * row, free, product * pivot * b.cast(1 - (skipped & 1) * 2, x.dtype)
        return None, [b.assume(new, shape=old.shape) for new, old in zip(after, carried)], []

    start = [b.reshape(x, [count, n, n]), b.fill([count, n], True, BOOL), b.fill([count, 1], 1, x.dtype)]
    product = start[2] if b.symbol(n) == 0 else repeat(b, n, None, start, eliminate)[0][2]
    return b.reshape(product, outer)
