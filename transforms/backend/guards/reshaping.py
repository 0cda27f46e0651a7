"""Guards for the kernels that rearrange a tensor."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnx2mnn.schema.enums import DataType, Layout
from onnx2mnn.schema.net import Blob
from onnx2mnn.transforms.backend.emit.ops import make_binary_table
from onnx2mnn.transforms.backend.guarding import apply_guarded, apply_native_like, guard, shown_by
from onnx2mnn.transforms.backend.quirk import Quirk
from onnx2mnn.transforms.ir import Builder, Value, dims, ops
from onnx2mnn.transforms.ir.dtypes import INT32

_NHWC_ZERO = Blob(dims=[1], layout=Layout.NHWC, dtype=DataType.INT32, int32s=np.zeros(1, np.int32))


@guard(
    ops.Reshape,
    Quirk("reshape-to-scalar", "A `Reshape` to a scalar crashes inside a subgraph, and in a module with `rearrange`."),
)
@shown_by(
    """(bool c, float[N] x) => (y) <int64[0] none = {}> {
        y = If(c) <then_branch = t () => (p) { p = Reshape(x, none) },
                   else_branch = e () => (q) { q = ReduceSum<keepdims=0>(x) }> }""",
    {"c": True, "N": 1},
)
def squeeze_to_scalar(b: Builder, y: Value) -> Value | None:
    """Squeeze every axis."""
    x, target = y.args
    return b.apply(ops.Squeeze(axes=(), shape=()), x) if target.size == 0 else None


@guard(ops.Reshape, Quirk("reshape-zero-copies", "To `Reshape` a 0 copies a size, unless the target is tagged NHWC."))
@shown_by("(float[N,M] x, float[M,N] v) => (y) { s = Shape(v) y = Reshape<allowzero=1>(x, s) }", {"N": 0, "M": 4})
def keep_real_zeros(b: Builder, y: Value) -> Value | None:
    """Write a target without real zeros, or else tag it."""
    prim, (x, target) = y.prim_as(ops.Reshape), y.args
    if prim.zero_copies:
        return None
    if (written := _find_constant_target(x, y)) is not None:
        return b.apply(replace(prim, zero_copies=True), x, b.vector(written))
    if (simpler := _reshape_by_axes(b, x, y)) is not None:
        return simpler
    entries = b.entries(target)
    if entries is not None and all(dims.low(n) > 0 or n == -1 or _has_size(x, i, n) for i, n in enumerate(entries)):
        return b.apply(replace(prim, zero_copies=True), x, target)
    tag = b.native("Const", _NHWC_ZERO, [], ops.Result(target.dtype, (1,)))[0]  # a sum takes its first operand's tag
    tagged = apply_native_like(b, target, "BinaryOp", make_binary_table(ops.Add, INT32), tag, target)
    return apply_guarded(b, prim, x, tagged)[0]


def _reshape_by_axes(b: Builder, x: Value, y: Value) -> Value | None:
    """Build `y` as a Squeeze or an Unsqueeze of `x`, which need no target shape, or return None."""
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
    return b.apply((ops.Unsqueeze if x.rank < y.rank else ops.Squeeze)(axes=tuple(axes), shape=y.shape), x)


def _has_size(x: Value, axis: int, size: dims.Dim) -> bool:
    return x.shape is not None and axis < x.rank and x.shape[axis] == size


def _find_constant_target(x: Value, y: Value) -> list[int] | None:
    """Find a constant target that reshapes `x` to `y`, in which 0 copies a size and -1 takes the rest."""
    if y.shape is None:
        return None
    written = [n if isinstance(n, int) and n else 0 if _has_size(x, i, n) else -1 for i, n in enumerate(y.shape)]
    determined = all(dims.low(size) > 0 for size, n in zip(y.shape, written) if n != -1)
    return written if -1 not in written or (written.count(-1) == 1 and determined) else None
