"""Det and GroupedMatMul."""

from __future__ import annotations

from onnx2mnn.transforms.frontend.lib.iteration import iterate
from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.frontend.rules.gathering import inside
from onnx2mnn.transforms.ir import Builder, Value, dims, require
from onnx2mnn.transforms.ir.dtypes import BOOL, INT64
from onnx2mnn.transforms.ir.ops import common_size


@rule("Det", 11)
def det(b: Builder, x: Value) -> Value:
    """Gaussian elimination with pivoting."""
    require(x.rank >= 2, "it takes square matrices")
    outer, n = b.dims(x)[:-2], b.dim(x, -1 if common_size(*x.dims[-2:]) == x.dims[-1] else -2)
    count, position = b.count(outer), b.iota(n)

    def eliminate(b: Builder, j: Value, carried: list[Value]) -> tuple[None, list[Value], list[Value]]:
        matrices, free, product = carried
        column = b.gather(matrices, j, 2)
        best = b.unsqueeze(b.argmax(b.where(free, b.abs(column), -1), 1), 1)
        row = b.gather(b.flatten(matrices, 2), b.unsqueeze(b.iota(count), 1) * n + best)
        pivot = b.gather(row, j, 2)
        skipped = b.reduce("sum", b.cast(free & (position < best), INT64), 1, keep=True)
        free = free & b.not_equal(position, best)
        factors = b.where(free & b.not_equal(pivot, 0), column / pivot, 0)
        after = matrices - b.unsqueeze(factors, 2) * row, free, product * pivot * b.cast(1 - (skipped & 1) * 2, x.dtype)
        return None, [b.assume(new, shape=old.shape) for new, old in zip(after, carried)], []

    start = [b.reshape(x, [count, n, n]), b.fill([count, n], True, BOOL), b.fill([count, 1], 1, x.dtype)]
    product = start[2] if b.symbol(n) == 0 else iterate(b, n, None, start, eliminate)[0][2]
    return b.reshape(product, outer)


@rule("GroupedMatMul", 29)
def grouped_matmul(
    b: Builder, x: Value, weights: Value, groups: Value, bias: Value | None = None, *, transB: int
) -> Value:
    """A few selections take copies of their weights. Otherwise every group's product is made, and then selected."""
    x, weights = b.ranked(x, 2), b.ranked(weights, 3)
    rows, groups = b.dim(x, 0), inside(b, b.cast(b.ranked(groups, 2), INT64), b.dim(weights, 0))
    common_size(x.dims[0], groups.dims[0])
    if dims.at_most(dims.product(groups.dims), weights.dims[0]):
        y = b.squeeze(b.matmul(b.unsqueeze(x, 1, 2), b.gather(weights, groups), False, bool(transB)), 2)
    else:
        products = b.flatten(b.matmul(x, weights, False, bool(transB)), 2)
        y = b.gather(products, groups * rows + b.unsqueeze(b.iota(rows), 1))
    return y if bias is None else y + b.gather(bias, groups)
