"""Converts Det and GroupedMatMul."""

from __future__ import annotations

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Value, dims, require
from onnx2mnn.transforms.ir.dtypes import INT64
from onnx2mnn.transforms.ir.offsets import assume_inside
from onnx2mnn.transforms.ir.ops import Det, common_size


@rule("Det", 11)
def det(b: Builder, x: Value) -> Value:
    require(x.rank >= 2, "it takes square matrices")
    size = common_size(*x.dims[-2:])
    return b.apply(Det(), b.assume(x, shape=(*x.dims[:-2], size, size)))


@rule("GroupedMatMul", 29)
def grouped_matmul(
    b: Builder, x: Value, weights: Value, groups: Value, bias: Value | None = None, *, transB: int
) -> Value:
    """Multiply each row by the weights of its groups.

    A few selections take copies of their weights. Otherwise every group's product is made, and then selected.
    """
    x, weights = b.with_rank(x, 2), b.with_rank(weights, 3)
    rows, groups = b.dim(x, 0), assume_inside(b, b.cast(b.with_rank(groups, 2), INT64), b.dim(weights, 0))
    common_size(x.dims[0], groups.dims[0])
    if dims.at_most(dims.product(groups.dims), weights.dims[0]):
        y = b.squeeze(b.matmul(b.unsqueeze(x, 1, 2), b.gather(weights, groups), False, bool(transB)), 2)
    else:
        products = b.flatten(b.matmul(x, weights, False, bool(transB)), 2)
        y = b.gather(products, groups * rows + b.unsqueeze(b.iota(rows), 1))
    return y if bias is None else y + b.gather(bias, groups)
