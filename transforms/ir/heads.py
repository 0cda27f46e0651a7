"""Multiplies attention heads, which are laid out as [batch, heads, positions, head size]."""

from __future__ import annotations

from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.dtypes import FLOAT32
from onnx2mnn.transforms.ir.graph import Operand, Size, Value
from onnx2mnn.transforms.ir.ops import Rsqrt
from onnx2mnn.transforms.ir.refusal import require


def divide_by_heads(b: Builder, total: Size, heads: Size) -> Size:
    """Return each head's share of `total`, and refuse sizes that do not divide evenly."""
    if isinstance(heads, int):
        fits = heads > 0 and (isinstance(total, Value) or total % heads == 0)
        require(fits, f"the sizes do not fit {heads} heads")
    return total // b.greatest(heads, 1)


def multiply_grouped(b: Builder, x: Value, y: Value, transposed: bool = False) -> Value:
    """Multiply so that each head of `y` serves a run of the heads of `x`, which become one taller matrix."""
    if not isinstance(y.dims[0], int):  # the batches are equal, and do not broadcast
        y = b.assume(y, shape=(x.dims[0], *y.dims[1:]))
    (batch, heads, rows, depth), groups = b.dims(x), b.dim(y, 1)
    taller = b.reshape(x, [batch, groups, divide_by_heads(b, heads, groups) * rows, depth])
    product = b.matmul(taller, y, transpose_b=transposed)
    return b.reshape(product, [batch, heads, rows, b.dim(product, 3)])


def default_scale(b: Builder, x: Value) -> Value:
    """Return 1 / sqrt(head size), the default scale of attention's scores."""
    return b.cast(b.unary(Rsqrt, b.cast(b.dim(x, -1), FLOAT32)), x.dtype)


def compute_scores(b: Builder, q: Value, k: Value, scale: float | None) -> Value:
    """Return the scaled product of queries and keys. The scale goes on the smaller of the two."""
    factor: Operand = default_scale(b, q) if scale is None else scale
    if k.size is not None and q.size is not None and k.size < q.size:
        return multiply_grouped(b, q, k * factor, transposed=True)
    return multiply_grouped(b, q * factor, k, transposed=True)
