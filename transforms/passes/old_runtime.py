"""Composing what runtimes before 3.6 lack or get wrong."""

from __future__ import annotations

import math

from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.ops.elementwise import binary_table
from onnx2mnn.transforms.ir.ops.primitive import Result
from onnx2mnn.transforms.ir.rewriting import rewrite
from onnx2mnn.transforms.passes.simplify.algebra import already_rounded


@rewrite("silu")
def silu(b: Builder, y: Value) -> Value:
    return y.args[0] * b.sigmoid(y.args[0])


@rewrite("div")
def refined_quotient(b: Builder, y: Value) -> Value | None:
    """Their builds divide by an estimated reciprocal, so that 1 / 1 is less than 1. One correction mends that."""
    x, divisor = y.args
    if not y.is_float or already_rounded(x):
        return None

    def divided(top: Value) -> Value:
        return b.native("BinaryOp", binary_table("div", y.dtype), [top, divisor], Result(y.dtype, y.shape))[0]

    rough = divided(x)
    correction = divided(x - rough * divisor)
    return b.where(b.not_equal(correction, correction) | (b.abs(correction) >= math.inf), rough, rough + correction)
