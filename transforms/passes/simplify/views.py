"""Cancels rearrangements that other rewrites have brought together."""

from __future__ import annotations

from onnx2mnn.transforms.ir import Builder, Value, rewrite
from onnx2mnn.transforms.ir.builder.shaping import source_of_view
from onnx2mnn.transforms.ir.ops import Reshape, Squeeze, Transpose, Unsqueeze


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
