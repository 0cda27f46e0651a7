"""Gathers, scatters, and the ops that find positions."""

from __future__ import annotations

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import BinaryKind, member_name
from onnx2mnn.transforms.ir.dtypes import BOOL, FLOAT32, INT32, INT32_MAX, INT64
from onnx2mnn.transforms.reverse import views
from onnx2mnn.transforms.reverse.builder import Builder
from onnx2mnn.transforms.reverse.graph import Value, inexpressible
from onnx2mnn.transforms.reverse.inference import NeedsOpset
from onnx2mnn.transforms.reverse.op_shapes import sizes_of, transposed
from onnx2mnn.transforms.reverse.registry import Call, rule

_REDUCTIONS = {BinaryKind.ADD: "add", BinaryKind.MUL: "mul"}
_REDUCTIONS_SINCE = 16


def _axis(given: Value | None) -> int:
    return given.ints()[0] if given else 0


def _positions(b: Builder, call: Call, indices: Value, x: Value, axis: int) -> Value:
    """`indices`, less the arithmetic that wraps negative ones, since ONNX does that itself."""
    match indices:
        case Value("Where", [Value("Less", [inner, zero]), Value("Add", [same, size]), again]):
            wraps = inner is same is again and zero.scalar == 0
        case Value("Mod", [Value("Add", [inner, size]), again]) if not call.walker.metadata:
            wraps = size is again  # MNN's converter puts this before every gather
        case Value("Mod", [inner, size]) if not call.walker.is_glue(inner):  # and onnx2mnn this, on a model's indices
            wraps = call.walker.is_glue(indices) and indices.attributes.get("fmod") == 0
        case _:
            wraps = False
    if wraps and x.shape is not None and size.listed() == [x.dims[axis]] and inner.shape == indices.shape:
        indices = inner
    return indices if indices.dtype == INT32 else b.index(indices)


@rule("Gather", "GatherV2")
def gather(b: Builder, call: Call, x: Value, indices: Value, given: Value | None = None) -> Value:
    axis = call.op.main.axis if isinstance(call.op.main, params.Axis) else _axis(given)
    return b.op("Gather", x, _positions(b, call, indices, x, axis), axis=axis)


@rule("GatherElements")
def gather_elements(b: Builder, call: Call, x: Value, indices: Value, axis: Value | None = None) -> Value:
    return b.op("GatherElements", x, _positions(b, call, indices, x, _axis(axis)), axis=_axis(axis))


@rule("GatherND")
def gather_nd(b: Builder, call: Call, x: Value, indices: Value) -> Value:
    if call.optional_table(params.Axis).axis:
        raise inexpressible("it has batch axes, which the runtime reads in its own way")
    return b.op("GatherND", x, b.index(indices))


def _reduction(b: Builder, call: Call) -> str | None:
    kind = call.op.main.kind if isinstance(call.op.main, params.Binary) else -1
    if kind < 0:
        return None
    if kind not in _REDUCTIONS:
        raise inexpressible(f"it scatters with {member_name(kind)}, which the runtime does not compute")
    if b.opset < _REDUCTIONS_SINCE:
        raise NeedsOpset("a scatter with a reduction", _REDUCTIONS_SINCE)
    return _REDUCTIONS[BinaryKind(kind)]


@rule("ScatterNd")
def scatter_nd(
    b: Builder, call: Call, indices: Value, updates: Value, shape: Value, data: Value | None = None
) -> Value:
    call.layout, indices = call.layouts[1], b.index(indices)
    zeros = b.const([0], updates.dtype).const
    data, updates = b.alike(data or b.op("ConstantOfShape", views.vector(b, shape), value=zeros), updates)
    match indices.shape, updates.shape, data.shape:
        case (_, _), (_, _, _), (_, _):  # ranks that ONNX has no meaning for: rows, at offsets that come in two parts
            steps = b.op("Range", 0, views.scalar(b, sizes_of(b, updates, 2)), 1)
            indices = views.unsqueeze(b, b.op("Add", b.op("ReduceSum", indices, [1]), steps), [2])
            updates = transposed(b, updates, [0, 2, 1])
    return b.op("ScatterND", data, indices, updates, reduction=_reduction(b, call))


@rule("ScatterElements")
def scatter_elements(
    b: Builder, call: Call, data: Value, indices: Value, updates: Value, axis: Value | None = None
) -> Value:
    data, updates = b.alike(data, updates)
    return b.op("ScatterElements", data, b.index(indices), updates, axis=_axis(axis), reduction=_reduction(b, call))


@rule("OneHot")
def one_hot(b: Builder, call: Call, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    """To ONNX a negative index counts from the end, so it is moved out of range."""
    indices, depth = b.index(indices), views.integer(b, depth)
    on, off = b.alike(on, off)
    values = b.op("Concat", *(views.reshape(b, x, [1]) for x in (off, on)), axis=0)
    outside = b.op("Where", b.op("Less", indices, 0), depth, indices)
    values = values if on.is_float else b.index(values)
    hot = b.op("OneHot", outside, depth, values, axis=call.table(params.OneHot).axis)
    return b.cast(hot, on.dtype)


@rule("Where")
def where(b: Builder, call: Call, x: Value) -> Value:
    mask = x if x.dtype == BOOL else b.op("Greater", b.number(x), 0)
    return transposed(b, b.op("NonZero", mask), [1, 0])


@rule("MatrixBandPart")
def band_part(b: Builder, call: Call, x: Value, lower: Value, upper: Value) -> Value:
    below, above = (views.integer(b, width) for width in (lower, upper))
    below, above = (b.op("Where", b.op("Less", n, 0), b.const(INT32_MAX, INT64), n) for n in (below, above))
    return b.op("Trilu", b.op("Trilu", x, b.op("Neg", below), upper=1), above, upper=0)


@rule("TopKV2")
def top_k(b: Builder, call: Call, x: Value, k: Value, axis: Value | None = None) -> list[Value]:
    largest = int(call.optional_table(params.TopK).largest)
    return b.ops("TopK", 2, b.number(x), views.vector(b, k), axis=_axis(axis) if axis else -1, largest=largest)


@rule("Unique")
def unique(b: Builder, call: Call, x: Value) -> list[Value]:
    values, first, inverse, counts = b.ops("Unique", 4, x if x.is_float else b.index(x))
    return [values, inverse] if call.output_count <= 2 else [values, first, inverse, counts]


@rule("NonMaxSuppressionV2")
def suppress(b: Builder, call: Call, boxes: Value, scores: Value, limit: Value, *thresholds: Value) -> Value:
    """A negative limit is no limit."""
    flat, limit = scores.rank == 1, views.vector(b, limit)
    if flat:
        boxes, scores = views.reshape(b, boxes, [1, -1, 4]), views.unsqueeze(b, scores, [0, 1])
    limit = b.op("Where", b.op("Less", limit, 0), [INT32_MAX], limit)
    levels = [views.reshape(b, b.cast(level, FLOAT32), [1]) for level in thresholds]
    rows = b.op("NonMaxSuppression", boxes, scores, limit, *levels)
    return b.op("Gather", rows, b.const(2, INT64), axis=1) if flat else rows
