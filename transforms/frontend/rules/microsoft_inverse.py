"""Converts com.microsoft's Inverse, which PyTorch and tf2onnx write because the standard has no such operator."""

from __future__ import annotations

from onnx2mnn.transforms.frontend.lib.iteration import iterate
from onnx2mnn.transforms.frontend.registry import MICROSOFT, rule
from onnx2mnn.transforms.ir import Builder, Value, dims, require
from onnx2mnn.transforms.ir.dtypes import BOOL


@rule("Inverse", domain=MICROSOFT, overridable=True)
def inverse(b: Builder, x: Value) -> Value:
    """Invert by Gauss-Jordan elimination with pivoting. No rows are swapped, so the matrix ends as a permutation."""
    square = x.rank >= 2 and max(map(dims.low, x.dims[-2:])) <= min(map(dims.high, x.dims[-2:]))
    require(square and x.is_float, "it takes square matrices of floats")
    if x.size == 0:
        return x
    count, n = b.count(b.dims(x)[:-2]), b.dim(x, -1)
    position = b.iota(n)

    def eliminate(b: Builder, j: Value, carried: list[Value]) -> tuple[None, list[Value], list[Value]]:
        matrices, free = carried
        column = b.gather(matrices, j, 2)
        best = b.unsqueeze(b.argmax(b.where(free, b.abs(column), -1), 1), 1)
        row = b.gather(b.flatten(matrices, 2), b.unsqueeze(b.iota(count), 1) * n + best)
        row, others = row / b.unsqueeze(b.gather(row, j, 2), 2), b.not_equal(position, best)
        after = b.where(b.unsqueeze(others, 2), matrices - b.unsqueeze(column, 2) * row, row), free & others
        return None, [b.assume(new, shape=old.shape) for new, old in zip(after, carried)], []

    identity = b.expand(b.cast(b.equal(b.unsqueeze(position, 1), position), x.dtype), [count, n, n])
    start = [b.concat([b.reshape(x, [count, n, n]), identity], 2), b.fill([count, n], True, BOOL)]
    permutation, rows = b.split(iterate(b, n, None, start, eliminate)[0][0], 2, [n, n])
    return b.reshape_like(b.matmul(permutation, rows, transpose_a=True), x)
