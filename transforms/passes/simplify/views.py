"""Cancels rearrangements that other rewrites have brought together."""

from __future__ import annotations

from onnx2mnn.transforms.ir import Builder, Value, has_one_use, rewrite
from onnx2mnn.transforms.ir.builder.shaping import source_of_view
from onnx2mnn.transforms.ir.ops import Reshape, Slice, Squeeze, Transpose, Unsqueeze


@rewrite((Reshape, Squeeze, Unsqueeze))
def undone_view(b: Builder, y: Value) -> Value | None:
    source = source_of_view(y)
    if y.shape is not None and source.shape == y.shape:
        return source
    if isinstance(y.prim, Reshape) and not y.prim.zero_copies and source is not y.args[0]:
        return b.apply(y.prim, source, y.args[1])
    return None


@rewrite(Transpose)
def merge_transposes(b: Builder, y: Value) -> Value | None:
    return b.transpose(y.args[0], y.prim_as(Transpose).perm) if isinstance(y.args[0].prim, Transpose) else None


@rewrite(Transpose)
def slice_before_transposing(b: Builder, y: Value) -> Value | None:
    """Move a slice out from between two transpositions, so that they merge."""
    match y.args:
        case [Value(Slice(), [Value(Transpose(perm=perm), [x]) as turned, start, stop, axis, step]) as cut]:
            if has_one_use(cut, turned) and cut.shape is not None and axis.const:
                shape = tuple(cut.shape[perm.index(at)] for at in range(len(perm)))
                part = b.apply(Slice(shape=shape), x, start, stop, b.vector([perm[axis.ints()[0]]]), step)
                return b.apply(y.prim, b.transpose(part, perm))
    return None
