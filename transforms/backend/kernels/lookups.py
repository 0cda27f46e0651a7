"""Applies the elementwise ops that follow a lookup to its table."""

from __future__ import annotations

import numpy as np

from onnx2mnn.transforms.backend.kernels.costs import is_replaceable
from onnx2mnn.transforms.ir import Builder, Value, attribute_to, has_one_use, ops, rewrite
from onnx2mnn.transforms.ir.dtypes import FLOAT32

_LARGEST_TABLE = 1 << 16
"""A larger one would slow the conversion."""


@rewrite((ops.Unary, ops.Add, ops.Sub, ops.Mul, ops.Relu))
def fold_into_table(b: Builder, y: Value) -> Value | None:
    """Compute an op once for each row of a small table, and not for each row that is gathered from it."""
    rows, *others = y.args
    if not isinstance(rows.prim, ops.Gather) or y.dtype != FLOAT32 or y.shape is None or y.shape != rows.shape:
        return None
    table, indices, axis = rows.args
    if not table.const or table.const.size > _LARGEST_TABLE or axis.scalar or not has_one_use(rows, table):
        return None
    if not is_replaceable(b, table):
        return None
    row = table.rank - 1
    if not all(x.const and all(size == 1 for size in x.dims[: max(x.rank - row, 0)]) for x in others):
        return None
    results = b.apply(y.prim, table, *(b.reshape(x, b.dims(x)[max(x.rank - row, 0) :]) for x in others))
    if not results.const or not np.isfinite(results.array()).all():
        return None
    attribute_to(b, rows)
    return b.apply(rows.prim, results, indices, axis)
