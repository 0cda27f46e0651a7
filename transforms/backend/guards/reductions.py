"""Guards for reductions, Softmax and matrix products."""

from __future__ import annotations

import functools
import math

from onnx2mnn.transforms.backend.emit.ops import reduction_table
from onnx2mnn.transforms.backend.guarding import guard, native_like, settled, shown_by
from onnx2mnn.transforms.backend.target import Quirk, Target, before_3_6
from onnx2mnn.transforms.ir import Builder, Value, dims
from onnx2mnn.transforms.ir.dtypes import INT32_MAX, INT32_MIN
from onnx2mnn.transforms.ir.ops import MatMul, NotEqual, Reduce, ReduceName, Softmax, neutral

_START = {"sum": 0, "prod": 1, "mean": math.nan}

_EMPTY_SUM = Quirk(
    "sum-empty-axis",
    "A sum or product over an empty axis writes no result.",
    shown_by="(float[2,N] x) => (y) <int64[1] axes = {1}> { y = ReduceProd(x, axes) }",
    at=[{"N": 0}],
    on=before_3_6,
    way_round="Append the neutral element.",
)


@guard(
    Reduce,
    Quirk(
        "reduce-empty-axis",
        "Over an empty axis a maximum or minimum crashes, and a `Reduction` of several axes writes only one result.",
    ),
)
@shown_by("(float[2,N] x) => (y) <int64[1] axes = {1}> { y = ReduceMax(x, axes) }", {"N": 0})
def append_neutral_element(b: Builder, y: Value) -> Value | None:
    """Reduce one axis at a time, and append the neutral element."""
    (x,), prim = y.args, y.prim_as(Reduce)
    harmless = prim.name == "mean" or (prim.name in _START and not b.context.shared(Target).has(_EMPTY_SUM))
    if x.shape is None:
        return None if harmless and len(prim.axes) == 1 else _at_a_known_rank(b, x, prim)
    empty = [axis for axis in prim.axes if dims.low(x.shape[axis]) < 1]
    if not empty:
        return None
    if x.size == 0:
        return b.fill(b.dims(y), _neutral(prim.name, y), y.dtype)
    if len(prim.axes) > 1:
        return functools.reduce(lambda z, axis: b.reduce(prim.name, z, axis, prim.keep), reversed(prim.axes), x)
    if harmless:
        return None
    sizes = [1 if axis in empty else size for axis, size in enumerate(b.dims(x))]
    padded = b.concat([x, b.fill(sizes, _neutral(prim.name, y), x.dtype)], empty[0])
    return native_like(b, y, "Reduction", reduction_table(prim, x.dtype), padded)


def _at_a_known_rank(b: Builder, x: Value, prim: Reduce) -> Value:
    for axis in prim.axes:
        x = b.around(x, axis, lambda rows: b.reduce(prim.name, rows, 1, keep=True))
    return x if prim.keep else b.squeeze(x, *prim.axes)


def _neutral(name: ReduceName, y: Value) -> float:
    value: float = _START[name] if name in _START else neutral(name, y.dtype)
    return value if y.is_float else max(INT32_MIN, min(value, INT32_MAX))


@guard(
    NotEqual, Quirk("softmax-hides-nan", "`Softmax` gives numbers for a row that holds NaN or is all -inf."), "early"
)
@shown_by("(float[1,2] x) => (y) { p = Softmax(x) y = IsNaN(p) }", {"x": [[-math.inf, -math.inf]]})
def find_nan_rows(b: Builder, y: Value) -> Value | None:
    """Answer a test for NaN from the operand of the Softmax."""
    match y.args:
        case [Value(Softmax(axis=axis), [x]) as weights, other] if other is weights:
            top = b.reduce("max", x, axis, keep=True)
            has_nan = b.reduce("max", b.not_equal(x, x), axis, keep=True)
            return b.expand_like(has_nan | b.equal(b.abs(top), math.inf), weights)
    return None


@guard(
    MatMul,
    Quirk(
        "matmul-stays-zero", "After one call with nothing to sum, a `MatMul` of plain matrices gives zeros for good."
    ),
)
@shown_by("(float[2,K] a, float[K,2] b) => (y) { p = MatMul(a, b) y = Neg(p) }", {"K": 0}, {"K": 2})
def add_batch_axis(b: Builder, y: Value) -> Value | None:
    """Add a batch axis, with which it recovers."""
    x, z = y.args
    if y.shape is None or y.rank > 2 or dims.low(x.dims[-2 if y.prim_as(MatMul).transpose_a else -1]) > 0:
        return None
    return b.squeeze(b.apply(y.prim, b.unsqueeze(x, 0), z), 0)


@guard(
    MatMul,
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
    return settled(b, y.prim, *whole)[0]
