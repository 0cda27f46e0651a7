"""Guards the scatters that combine their updates, or that write a row twice."""

from __future__ import annotations

import math

from onnx2mnn.transforms.backend.compilation import is_guarded
from onnx2mnn.transforms.backend.guarding import guard, shown_by
from onnx2mnn.transforms.backend.quirk import OPENCL, VULKAN_IMAGES, Quirk, on_backends
from onnx2mnn.transforms.ir import Builder, Value, dims, ops
from onnx2mnn.transforms.ir.dtypes import INT32_MAX
from onnx2mnn.transforms.ir.offsets import assume_inside
from onnx2mnn.transforms.ir.ordering import sort
from onnx2mnn.transforms.target import Backend

_OVERRUNS = Quirk(
    "gpu-scatter-overruns",
    "A scatter that adds or multiplies puts each update at its row's offset in a buffer that holds only one.",
    shown_by="""(float[40] x, int64[3,1] i, float[3] u) => (y) { y = ScatterND<reduction="add">(x, i, u) }""",
    at=[{"i": [[3], [1], [3]]}],
    on=OPENCL,
    way_round="Sort the updates, combine those of each row, and assign the results.",
    is_erratic=True,
)


@guard(
    ops.ScatterRows,
    Quirk("scatter-extremes", "The scatters ignore `max` and `min`, and are wrong on integers."),
    "first",
)
@shown_by(
    '(float[2] x, int64[1,1] i, float[1] u) => (y) { y = ScatterND<reduction="max">(x, i, u) }', {"i": [[0]], "u": [99]}
)
def sort_then_assign(b: Builder, y: Value) -> Value | None:
    """Sort, then assign."""
    combine, (column, updates, _, data) = y.prim_as(ops.ScatterRows).combine, y.args
    if combine == "assign" or (y.is_float and combine in ("add", "mul") and not is_guarded(b, _OVERRUNS)):
        return None
    rows = b.squeeze(column, 1)
    if combine in ("max", "min"):
        return _scatter_extremes(b, data, rows, updates, combine == "max")
    if combine == "add" and not y.is_float:
        return _scatter_integer_sums(b, data, rows, updates)
    return _scatter_by_doubling(b, data, rows, updates, ops.Add if combine == "add" else ops.Mul)


def _scatter_extremes(b: Builder, data: Value, rows: Value, updates: Value, greatest: bool) -> Value:
    """Scatter maxima or minima, by writing the elements in the order that leaves the winner last."""
    width, values = b.dim(data, 1), b.flatten(updates)
    positions = assume_inside(b, b.flatten(b.unsqueeze(rows, 1) * width + b.iota(width)), b.count(b.dims(data)))
    last = math.inf if greatest else -math.inf
    keys = b.where(b.not_equal(values, values), last, values) if data.is_float else values
    _, order = sort(b, keys, None, not greatest)
    column = b.unsqueeze(b.flatten(data), 1)
    written = b.scatter_rows(
        column, b.gather(positions, order), b.unsqueeze(b.gather(values, order), 1), repeats="anywhere"
    )
    beaten = column > written if greatest else column < written
    stays = beaten | b.not_equal(column, column) if data.is_float else beaten
    return b.reshape_like(b.where(stays, column, written), data)


def _scatter_integer_sums(b: Builder, data: Value, rows: Value, updates: Value) -> Value:
    """Sort the updates by their rows, and take each row's sum as the difference of two running totals."""
    rows, order = sort(b, rows)
    updates = b.gather(updates, order)
    totals, zeros = b.cumsum(updates, 0), b.fill(b.dims(data), 0, data.dtype)
    before = b.scatter_rows(zeros, b.flip(rows, 0), b.flip(totals - updates, 0), repeats="adjacent")
    return data + (b.scatter_rows(zeros, rows, totals, repeats="adjacent") - before)


def _scatter_by_doubling(b: Builder, data: Value, rows: Value, updates: Value, kind: type[ops.Add | ops.Mul]) -> Value:
    """Sort the updates by their rows, and combine neighbours in steps that each double the number of terms."""
    rows, order = sort(b, rows)
    totals, position, neutral = b.gather(updates, order), b.iota(b.dim(rows, 0)), int(kind is ops.Mul)
    for step in range((min(dims.high(rows.dims[0]), INT32_MAX) - 1).bit_length()):
        earlier = b.relu(position - 2**step)
        same = b.equal(b.gather(rows, earlier), rows) & (position >= 2**step)
        if same.const and not same.array().any():
            break
        totals = b.binary(kind, totals, b.where(b.unsqueeze(same, 1), b.gather(totals, earlier), neutral))
    return b.binary(
        kind, data, b.scatter_rows(b.fill(b.dims(data), neutral, data.dtype), rows, totals, repeats="adjacent")
    )


@guard(
    ops.ScatterRows,
    Quirk(
        "gpu-scatter-races",
        "A scatter writes all its updates at once, so the last one for a row need not win.",
        on=on_backends(Backend.OPENCL_BUFFERS, Backend.OPENCL_IMAGES, Backend.METAL),
        is_erratic=True,
    ),
    "first",
)
@shown_by(
    '(float[2] x, int64[3,1] i, float[3] u) => (y) { y = ScatterND<reduction="max">(x, i, u) }', {"i": [[0], [1], [0]]}
)
def write_each_row_once(b: Builder, y: Value) -> Value | None:
    """Send the other updates to a row that is then dropped."""
    prim, (column, updates, _, data) = y.prim_as(ops.ScatterRows), y.args
    if prim.repeats == "never":
        return None
    rows, count = b.squeeze(column, 1), b.dim(data, 0)
    if prim.repeats == "anywhere":
        rows, order = sort(b, rows, is_stable=True)
        updates = b.gather(updates, order)
    following = b.take(b.concat([rows, b.const([-1], rows.dtype)], 0), 0, 1, b.dim(rows, 0))
    targets = assume_inside(
        b, b.where(b.not_equal(rows, following), rows, b.cast(b.value(count), rows.dtype)), count + 1
    )
    return b.take(b.scatter_rows(_add_row(b, data), targets, updates), 0, 0, count)


def _add_row(b: Builder, matrix: Value) -> Value:
    return b.grow(matrix, [(0, 1), (0, 0)], "constant")


@guard(
    ops.ScatterRows,
    Quirk("gpu-scatter-of-nothing", "`ScatterNd` crashes if there are no updates.", on=VULKAN_IMAGES, is_erratic=True),
    "early",
)
@shown_by(
    "(int32[3] x, int64[N,1] i, int32[N] u) => (y) { y = ScatterND(x, i, u) }",
    {"N": 1, "i": [[1]]},
    {"N": 0},
)
def scatter_one_more(b: Builder, y: Value) -> Value | None:
    """Write one more update, into a row that is then dropped."""
    rows, updates, _, data = y.args
    if dims.low(rows.dims[0]) > 0 or rows.dims[1] != 1 or data.rank != 2:
        return None
    count = b.dim(data, 0)
    rows = b.concat([b.flatten(rows), b.cast(b.vector([count]), rows.dtype)], 0)
    rows = b.assume(rows, shape=(dims.maximum(rows.dims[0], 1),))  # the bounds of a polynomial may not show that
    return b.take(
        b.scatter_rows(_add_row(b, data), rows, _add_row(b, updates), y.prim_as(ops.ScatterRows).combine), 0, 0, count
    )
