"""Operators that read at computed positions."""

from __future__ import annotations

from onnx2mnn.transforms.builder import Builder
from onnx2mnn.transforms.graph import Value
from onnx2mnn.transforms.registry import rule


@rule("Gather")
def gather(b: Builder, x: Value, indices: Value, *, axis: int) -> Value:
    return b.gather(x, indices, axis)
