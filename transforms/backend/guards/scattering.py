"""Guards the scatters that take extremes, or that sum or multiply integers."""

from __future__ import annotations

import math

from onnx2mnn.transforms.backend.compilation import compilation_of
from onnx2mnn.transforms.backend.guarding import guard, shown_by
from onnx2mnn.transforms.backend.quirk import Quirk
from onnx2mnn.transforms.ir import Builder, Value, dims, ops
from onnx2mnn.transforms.ir.dtypes import INT32_MAX
from onnx2mnn.transforms.ir.offsets import assume_inside
from onnx2mnn.transforms.ir.ordering import sort


@guard(
    ops.ScatterRows,
    Quirk(
        "scatter-extremes", "The scatters ignore `max` and `min`, and are wrong on integers, and for `mul` on OpenCL."
    ),
    "first",
)
@shown_by(
    '(float[2] x, int64[1,1] i, float[1] u) => (y) { y = ScatterND<reduction="max">(x, i, u) }', {"i": [[0]], "u": [99]}
)
def sort_then_assign(b: Builder, y: Value) -> Value | None:
    """Sort, then assign."""
    combine, (column, updates, _, data) = y.prim_as(ops.ScatterRows).combine, y.args
    has_kernel = combine == "add" or (combine == "mul" and not compilation_of(b).target.is_gpu)
    if combine == "assign" or (y.is_float and has_kernel):
        return None
    rows = b.squeeze(column, 1)
    if combine in ("max", "min"):
        return _scatter_extremes(b, data, rows, updates, combine == "max")
    return (_scatter_integer_sums if combine == "add" else _scatter_products)(b, data, rows, updates)


def _scatter_extremes(b: Builder, data: Value, rows: Value, updates: Value, greatest: bool) -> Value:
    """Scatter maxima or minima, by writing the elements in the order that leaves the winner last."""
    width, values = b.dim(data, 1), b.flatten(updates)
    positions = assume_inside(b, b.flatten(b.unsqueeze(rows, 1) * width + b.iota(width)), b.count(b.dims(data)))
    last = math.inf if greatest else -math.inf
    keys = b.where(b.not_equal(values, values), last, values) if data.is_float else values
    _, order = sort(b, keys, None, not greatest)
    column = b.unsqueeze(b.flatten(data), 1)
    written = b.scatter_rows(column, b.gather(positions, order), b.unsqueeze(b.gather(values, order), 1))
    beaten = column > written if greatest else column < written
    stays = beaten | b.not_equal(column, column) if data.is_float else beaten
    return b.reshape_like(b.where(stays, column, written), data)


def _scatter_integer_sums(b: Builder, data: Value, rows: Value, updates: Value) -> Value:
    """Sort the updates by their rows, and take each row's sum as the difference of two running totals."""
    rows, order = sort(b, rows)
    updates = b.gather(updates, order)
    totals, zeros = b.cumsum(updates, 0), b.fill(b.dims(data), 0, data.dtype)
    before = b.scatter_rows(zeros, b.flip(rows, 0), b.flip(totals - updates, 0))
    return data + (b.scatter_rows(zeros, rows, totals) - before)


def _scatter_products(b: Builder, data: Value, rows: Value, updates: Value) -> Value:
    """Sort the updates by their rows, and multiply neighbours in steps that each double the number of factors."""
    rows, order = sort(b, rows)
    products, position = b.gather(updates, order), b.iota(b.dim(rows, 0))
    for step in range((min(dims.high(rows.dims[0]), INT32_MAX) - 1).bit_length()):
        earlier = b.relu(position - 2**step)
        same = b.equal(b.gather(rows, earlier), rows) & (position >= 2**step)
        products = products * b.where(b.unsqueeze(same, 1), b.gather(products, earlier), 1)
    return data * b.scatter_rows(b.fill(b.dims(data), 1, data.dtype), rows, products)
