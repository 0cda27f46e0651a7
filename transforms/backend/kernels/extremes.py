"""Takes a global maximum or minimum before its operand is put in order."""

from __future__ import annotations

import functools

from onnx2mnn.transforms.ir import Builder, Value, dims, ops, rewrite


@rewrite((ops.ReduceMax, ops.ReduceMin))
def reduce_before_interleaving(b: Builder, y: Value) -> Value | None:
    """Compare the phases of a signal with each other, where they would be interleaved only to be reduced."""
    prim, (x,) = y.prim_as(ops.Reduce), y.args
    if x.shape is None or prim.axes != tuple(range(2, x.rank)) or not (phases := _find_phases(x)):
        return None
    combined = functools.reduce(b.maximum if isinstance(prim, ops.ReduceMax) else b.minimum, phases)
    extremes = b.apply(type(prim)(axes=tuple(range(2, combined.rank)), keep=False), combined)
    return b.unsqueeze(extremes, *prim.axes) if prim.keep else extremes


def _find_phases(x: Value) -> list[Value] | None:
    """Return the tensors of one shape that were joined and then shuffled to give `x`, each within its channels."""
    leading, is_shuffled = x.dims[:2], False
    while isinstance(x.prim, ops.View) or (isinstance(x.prim, ops.Transpose) and x.prim.perm[:2] == (0, 1)):
        x, is_shuffled = x.args[0], is_shuffled or isinstance(x.prim, ops.Transpose)
        if x.shape is None or x.shape[:2] != leading:
            return None
    if not is_shuffled or not isinstance(x.prim, ops.Concat) or x.prim.axis < 2:
        return None
    shape = x.args[0].shape
    is_regular = shape is not None and all(part.shape == shape for part in x.args)
    return x.args if is_regular and dims.low(dims.product(x.dims[2:])) > 0 else None
