"""Making up for where the runtime's kernels differ from the primitives. A guard is left out only on proof."""

from __future__ import annotations

import functools

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import DataType, Layout, UnaryKind
from onnx2mnn.schema.net import Blob
from onnx2mnn.schema.table import Table
from onnx2mnn.transforms.ir import dims, dtypes
from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.builder.arithmetic import covers
from onnx2mnn.transforms.ir.dtypes import EXACT_IN_FLOAT, INT32, INT32_MAX, INT32_MIN, magnitude
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.ops import ranges
from onnx2mnn.transforms.ir.ops.elementwise import binary_table
from onnx2mnn.transforms.ir.ops.primitive import Result
from onnx2mnn.transforms.ir.ops.reducing import Reduce, neutral, reduction_table
from onnx2mnn.transforms.ir.ops.shaping import Squeeze, Stack, Unsqueeze
from onnx2mnn.transforms.ir.rewriting import rewrite

_START = {"sum": 0, "prod": 1, "mean": float("nan")}
_NHWC_ZERO = Blob(dims=[1], layout=Layout.NHWC, dtype=DataType.INT32, int32s=np.zeros(1, np.int32))
ROUNDER = 12582912.0
"""Adding and subtracting it rounds a float32 under 2^22 to an integer, halves to even."""


def _raw(b: Builder, y: Value, op_type: str, table: Table | None, *inputs: Value) -> Value:
    return b.native(op_type, table, inputs, Result(y.dtype, y.shape, y.bounds))[0]


@rewrite("mul", "minimum", "maximum")
def exact_on_integers(b: Builder, y: Value) -> Value | None:
    """These three pass integers through float32. The reductions do not."""
    if y.is_float:
        return None
    x, z = y.args
    exact = ranges.exact("mul", x.bounds, z.bounds) if y.kind == "mul" else y.bounds
    if exact is not None and magnitude(exact) <= EXACT_IN_FLOAT:
        return None
    factor: int | None = z.scalar if y.kind == "mul" and covers(x, z) else None
    if factor == -1:
        return -x
    if factor is not None and 0 < factor <= INT32_MAX and factor.bit_count() == 1:
        return x << factor.bit_length() - 1
    pair = b.apply(Stack(), b.expand_like(x, z), b.expand_like(z, x))
    name = {"mul": "prod", "minimum": "min", "maximum": "max"}[y.kind]
    return _raw(b, y, "Reduction", reduction_table(name, (0,), False, INT32), pair)


@rewrite("abs")
def exact_magnitude(b: Builder, y: Value) -> Value | None:
    """It passes integers through float32 too."""
    (x,) = y.args
    return None if y.is_float or magnitude(x.bounds) <= EXACT_IN_FLOAT else b.where(x < 0, -x, x)


@rewrite("minimum", "maximum")
def keep_nan(b: Builder, y: Value) -> Value | None:
    """Beside a NaN the runtime returns its second operand, so a constant goes first."""
    x, z = y.args
    if not y.is_float or not z.const:
        return None
    result = Result(y.dtype, y.shape, y.bounds)
    return b.native("BinaryOp", binary_table(y.kind, y.dtype), [z, x], result, layout="either")[0]


@rewrite("equal")
def equal_floats(b: Builder, y: Value) -> Value | None:
    """On x86 the runtime's EQUAL compares bits, which is wrong for NaN and for -0."""
    return ~b.not_equal(*y.args) if y.args[0].is_float else None


@rewrite("round")
def round_to_even(b: Builder, y: Value) -> Value:
    """The runtime takes halves away from zero."""
    (x,) = y.args
    b.needs_float32("exact rounding")
    if magnitude(x.bounds) < 2**22:
        return (x + ROUNDER) - ROUNDER
    size = b.abs(x)
    sign = _raw(b, x, "UnaryOp", params.Unary(kind=UnaryKind.SIGN, dtype=DataType.FLOAT), x)
    sign._bounds = -1, 1
    return b.where(b.not_equal(x, x) | (size >= 2.0**23), x, ((size + 2.0**23) - 2.0**23) * sign)


@rewrite("cast")
def wrap_narrow_integers(b: Builder, y: Value) -> Value | None:
    """Every integer is held as int32, so a narrower type's wrapping is arithmetic."""
    (x,) = y.args
    low, high = dtypes.limits_of(y.dtype)
    if not dtypes.is_narrow(y.dtype) or dtypes.within(x.bounds, (low, high)):
        return None
    wide = b.cast(x, INT32)
    return b.cast(((wide - low) & (high - low)) + low, y.dtype)


@rewrite("where")
def broadcast_else(b: Builder, y: Value) -> Value | None:
    """Select reads its last operand out of bounds, unless that has one element or the full shape."""
    condition, x, z = y.args
    if z.size == 1 or (y.shape is not None and z.shape == y.shape):
        return None
    return _raw(b, y, "Select", None, condition, x, b.expand_like(b.expand_like(z, x), condition))


@rewrite("reduce_max", "reduce_min", "reduce_sum", "reduce_prod", "reduce_mean")
def reduce_nothing(b: Builder, y: Value) -> Value | None:
    """Over an empty axis, `max` and `min` crash, and a reduction of several axes writes only one result.

    Before 3.6, sums and products write none.
    """
    (x,), prim = y.args, y.prim
    harmless = prim.name == "mean" or (prim.name in _START and not b.options.old_runtime)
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
    return _raw(b, y, "Reduction", reduction_table(prim.name, prim.axes, prim.keep, x.dtype), padded)


def _at_a_known_rank(b: Builder, x: Value, prim: Reduce) -> Value:
    for axis in prim.axes:
        x = b.around(x, axis, lambda rows: b.reduce(prim.name, rows, 1, keep=True))
    return x if prim.keep else b.squeeze(x, *prim.axes)


def _neutral(name: str, y: Value) -> float:
    value: float = _START[name] if name in _START else neutral(name, y.dtype)
    return value if y.is_float else max(INT32_MIN, min(value, INT32_MAX))


@rewrite("scatterrows")
def exact_offsets(b: Builder, y: Value) -> Value | None:
    """ScatterNd sums indices times strides in float32. So a large offset goes as two exact parts, of stride 1 each."""
    rows, updates, _, data = y.args
    if dims.high(dims.product(data.dims)) <= EXACT_IN_FLOAT:
        return None
    offsets, column = rows * b.dim(data, 1), b.flatten(data, 2)
    operands = b.concat([offsets & -256, offsets & 255], 1), b.unsqueeze(updates, 1), b.shape(column), column
    result = Result(y.dtype, column.shape, y.bounds)
    return b.reshape_like(b.native("ScatterNd", y.prim.table, operands, result, shape_operands=(2,))[0], data)


@rewrite("matmul")
def survive_empty_sums(b: Builder, y: Value) -> Value | None:
    """After one call with nothing to sum, a product of plain matrices gives zeros for good. A batched one recovers."""
    x, z = y.args
    if y.shape is None or y.rank > 2 or dims.low(x.dims[-2 if y.prim.transpose_a else -1]) > 0:
        return None
    return b.squeeze(b.apply(y.prim, b.unsqueeze(x, 0), z), 0)


@rewrite("matmul")
def broadcast_batches(b: Builder, y: Value) -> Value | None:
    """MatMul pairs two batches of equal count one to one, whatever their shapes. If it could at its first sizes, it
    goes on doing so. So an operand that repeats along some of the batch axes is expanded.
    """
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
    whole = [_over_batch(b, x, other) if part else x for x, other, part in zip(y.args, y.args[::-1], partial)]
    return _raw(b, y, *y.prim.emit(y.op)[:2], *whole)


def _over_batch(b: Builder, x: Value, other: Value) -> Value:
    return b.expand(x, [*b.dims(other)[:-2], 1, 1])


@rewrite("reshape")
def real_zeros(b: Builder, y: Value) -> Value | None:
    """To the runtime a 0 copies a size, unless the target is tagged NHWC. That also shortens many targets."""
    x, target = y.args
    if y.prim.zero_copies or any(getattr(arg.prim, "main", None) is _NHWC_ZERO for arg in target.args):
        return None
    if (written := _constant_target(x, y)) is not None:
        return b.apply(y.prim.replace(zero_copies=True), x, b.vector(written))
    if (simpler := _by_axes(b, x, y)) is not None:
        return simpler
    entries = b.entries(target)
    if entries is not None and all(dims.low(n) > 0 or n == -1 or _is_copy(x, i, n) for i, n in enumerate(entries)):
        return b.apply(y.prim.replace(zero_copies=True), x, target)
    tag = b.native("Const", _NHWC_ZERO, [], Result(target.dtype, (1,)))[0]  # a sum takes its first operand's tag
    return b.apply(y.prim, x, _raw(b, target, "BinaryOp", binary_table("add", INT32), tag, target))


def _by_axes(b: Builder, x: Value, y: Value) -> Value | None:
    """`y` as a Squeeze or an Unsqueeze of `x`, which need no target."""
    if x.shape is None or y.shape is None or x.rank == y.rank:
        return None
    rest, longer = (list(x.shape), y.shape) if x.rank < y.rank else (list(y.shape), x.shape)
    axes = []
    for axis, size in enumerate(longer):
        if rest and rest[0] == size:
            del rest[0]
        else:
            axes.append(axis)
    if rest or any(longer[axis] != 1 for axis in axes):
        return None
    return b.apply((Unsqueeze if x.rank < y.rank else Squeeze)(axes=tuple(axes), shape=y.shape), x)


def _is_copy(x: Value, axis: int, size: dims.Dim) -> bool:
    return x.shape is not None and axis < x.rank and x.shape[axis] == size


def _constant_target(x: Value, y: Value) -> list[int] | None:
    if y.shape is None:
        return None
    written = [n if isinstance(n, int) and n else 0 if _is_copy(x, i, n) else -1 for i, n in enumerate(y.shape)]
    determined = all(dims.low(size) > 0 for size, n in zip(y.shape, written) if n != -1)
    return written if -1 not in written or (written.count(-1) == 1 and determined) else None
