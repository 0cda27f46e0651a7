"""Converts the matrix products."""

from __future__ import annotations

from onnx2mnn.transforms.frontend.lowering import NodeInfo
from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Value
from onnx2mnn.transforms.ir.dtypes import FLOAT32


@rule("MatMul")
def matmul(b: Builder, x: Value, w: Value) -> Value:
    return b.matmul(x, w)


@rule("Gemm", 7)
def gemm(
    b: Builder,
    x: Value,
    w: Value,
    c: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    node: NodeInfo,
) -> Value:
    y = b.matmul(b.with_rank(x, 2) if node.opset < 29 else x, b.with_rank(w, 2), bool(transA), bool(transB))
    if not y.is_float and not (alpha.is_integer() and beta.is_integer()):
        y, c = b.cast(y, FLOAT32), None if c is None else b.cast(c, FLOAT32)
    return b.cast(y * alpha if c is None or not beta else y * alpha + c * beta, x.dtype)
