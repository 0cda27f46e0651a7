"""Operators that change a tensor's type."""

from __future__ import annotations

from onnx2mnn.transforms import dtypes
from onnx2mnn.transforms.builder import Builder
from onnx2mnn.transforms.graph import Value
from onnx2mnn.transforms.registry import rule


@rule("Cast", 6, limits="no strings")
def cast(b: Builder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return b.cast(x, dtypes.from_onnx(to))


@rule("CastLike", 15, limits="no strings")
def cast_like(b: Builder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast(b, x, to=dtypes.to_onnx(like.dtype), saturate=saturate, round_mode=round_mode)
