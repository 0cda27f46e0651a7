"""Cancelling rearrangements that other rewrites have brought together."""

from __future__ import annotations

from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.builder.shaping import source_of_view
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.rewriting import rewrite


@rewrite("reshape", "squeeze", "unsqueeze")
def undone_view(b: Builder, y: Value) -> Value | None:
    source = source_of_view(y)
    if y.shape is not None and source.shape == y.shape:
        return source
    if y.kind == "reshape" and not y.prim.zero_copies and source is not y.args[0]:
        return b.apply(y.prim, source, y.args[1])
    return None


@rewrite("transpose")
def merge_transposes(b: Builder, y: Value) -> Value | None:
    return b.transpose(y.args[0], y.prim.perm) if y.args[0].kind == "transpose" else None
