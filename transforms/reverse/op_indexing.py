"""These rules convert gathers, scatters, and the ops that find positions."""

from __future__ import annotations

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import BinaryKind, member_name
from onnx2mnn.transforms.ir.dtypes import BOOL, FLOAT32, INT32, INT32_MAX, INT64
from onnx2mnn.transforms.reverse import views
from onnx2mnn.transforms.reverse.builder import OnnxBuilder
from onnx2mnn.transforms.reverse.graph import OnnxValue, inexpressible
from onnx2mnn.transforms.reverse.inference import NeedsOpset
from onnx2mnn.transforms.reverse.op_shapes import permute_axes, slice_shape
from onnx2mnn.transforms.reverse.registry import Call, rule

_REDUCTIONS = {BinaryKind.ADD: "add", BinaryKind.MUL: "mul"}
_REDUCTIONS_SINCE = 16


def _read_axis(given: OnnxValue | None, default: int = 0) -> int:
    return given.ints()[0] if given else default


def _strip_index_wrapping(b: OnnxBuilder, call: Call, indices: OnnxValue, x: OnnxValue, axis: int) -> OnnxValue:
    """Return `indices` without the arithmetic that wraps negative ones, since ONNX does that itself."""
    match indices:
        case OnnxValue("Where", [OnnxValue("Less", [inner, zero]), OnnxValue("Add", [same, size]), again]):
            wraps = inner is same is again and zero.scalar == 0
        case OnnxValue("Mod", [OnnxValue("Add", [inner, size]), again]) if not call.walker.metadata:
            wraps = size is again  # MNN's converter puts this before every gather
        case OnnxValue("Mod", [inner, size]) if not call.walker.is_added_by_converter(
            inner
        ):  # and onnx2mnn this, on a model's indices
            wraps = call.walker.is_added_by_converter(indices) and indices.attributes.get("fmod") == 0
        case _:
            wraps = False
    if wraps and x.shape is not None and size.known_entries() == [x.dims[axis]] and inner.shape == indices.shape:
        indices = inner
    return indices if indices.dtype == INT32 else b.to_index(indices)


@rule("Gather", "GatherV2")
def gather(b: OnnxBuilder, call: Call, x: OnnxValue, indices: OnnxValue, given: OnnxValue | None = None) -> OnnxValue:
    axis = call.op.main.axis if isinstance(call.op.main, params.Axis) else _read_axis(given)
    return b.op("Gather", x, _strip_index_wrapping(b, call, indices, x, axis), axis=axis)


@rule("GatherElements")
def gather_elements(
    b: OnnxBuilder, call: Call, x: OnnxValue, indices: OnnxValue, axis: OnnxValue | None = None
) -> OnnxValue:
    at = _read_axis(axis)
    return b.op("GatherElements", x, _strip_index_wrapping(b, call, indices, x, at), axis=at)


@rule("GatherND")
def gather_nd(b: OnnxBuilder, call: Call, x: OnnxValue, indices: OnnxValue) -> OnnxValue:
    if call.optional_table(params.Axis).axis:
        raise inexpressible("it has batch axes, which the runtime reads in its own way")
    return b.op("GatherND", x, b.to_index(indices))


def _read_reduction(b: OnnxBuilder, call: Call) -> str | None:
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
    b: OnnxBuilder, call: Call, indices: OnnxValue, updates: OnnxValue, shape: OnnxValue, data: OnnxValue | None = None
) -> OnnxValue:
    call.layout, indices = call.layouts[1], b.to_index(indices)
    zeros = b.const([0], updates.dtype).const
    data, updates = b.promote(data or b.op("ConstantOfShape", views.to_int_vector(b, shape), value=zeros), updates)
    match indices.shape, updates.shape, data.shape:
        case (_, _), (_, _, _), (_, _):  # ranks that ONNX has no meaning for: rows, at offsets that come in two parts
            steps = b.op("Range", 0, views.to_scalar(b, slice_shape(b, updates, 2)), 1)
            indices = views.unsqueeze(b, b.op("Add", b.op("ReduceSum", indices, [1]), steps), [2])
            updates = permute_axes(b, updates, [0, 2, 1])
    return b.op("ScatterND", data, indices, updates, reduction=_read_reduction(b, call))


@rule("ScatterElements")
def scatter_elements(
    b: OnnxBuilder, call: Call, data: OnnxValue, indices: OnnxValue, updates: OnnxValue, axis: OnnxValue | None = None
) -> OnnxValue:
    data, updates = b.promote(data, updates)
    indices = b.to_index(indices)
    return b.op("ScatterElements", data, indices, updates, axis=_read_axis(axis), reduction=_read_reduction(b, call))


@rule("OneHot")
def one_hot(
    b: OnnxBuilder, call: Call, indices: OnnxValue, depth: OnnxValue, on: OnnxValue, off: OnnxValue
) -> OnnxValue:
    """Convert OneHot. To ONNX a negative index counts from the end, so it is moved out of range."""
    indices, depth = b.to_index(indices), views.to_int_scalar(b, depth)
    on, off = b.promote(on, off)
    values = b.op("Concat", *(views.reshape(b, x, [1]) for x in (off, on)), axis=0)
    outside = b.op("Where", b.op("Less", indices, 0), depth, indices)
    values = values if on.is_float else b.to_index(values)
    hot = b.op("OneHot", outside, depth, values, axis=call.table(params.OneHot).axis)
    return b.cast(hot, on.dtype)


@rule("Where")
def where(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    mask = x if x.dtype == BOOL else b.op("Greater", b.to_number(x), 0)
    return permute_axes(b, b.op("NonZero", mask), [1, 0])


@rule("MatrixBandPart")
def band_part(b: OnnxBuilder, call: Call, x: OnnxValue, lower: OnnxValue, upper: OnnxValue) -> OnnxValue:
    below, above = (views.to_int_scalar(b, width) for width in (lower, upper))
    below, above = (b.op("Where", b.op("Less", n, 0), b.const(INT32_MAX, INT64), n) for n in (below, above))
    return b.op("Trilu", b.op("Trilu", x, b.op("Neg", below), upper=1), above, upper=0)


@rule("TopKV2")
def top_k(b: OnnxBuilder, call: Call, x: OnnxValue, k: OnnxValue, axis: OnnxValue | None = None) -> list[OnnxValue]:
    largest = int(call.optional_table(params.TopK).largest)
    return b.ops("TopK", 2, b.to_number(x), views.to_int_vector(b, k), axis=_read_axis(axis, -1), largest=largest)


@rule("Unique")
def unique(b: OnnxBuilder, call: Call, x: OnnxValue) -> list[OnnxValue]:
    values, first, inverse, counts = b.ops("Unique", 4, x if x.is_float else b.to_index(x))
    return [values, inverse] if call.output_count <= 2 else [values, first, inverse, counts]


@rule("NonMaxSuppressionV2")
def suppress(
    b: OnnxBuilder, call: Call, boxes: OnnxValue, scores: OnnxValue, limit: OnnxValue, *thresholds: OnnxValue
) -> OnnxValue:
    """Convert non-maximum suppression, in which a negative limit is no limit."""
    flat, limit = scores.rank == 1, views.to_int_vector(b, limit)
    if flat:
        boxes, scores = views.reshape(b, boxes, [1, -1, 4]), views.unsqueeze(b, scores, [0, 1])
    limit = b.op("Where", b.op("Less", limit, 0), [INT32_MAX], limit)
    levels = [views.reshape(b, b.cast(level, FLOAT32), [1]) for level in thresholds]
    rows = b.op("NonMaxSuppression", boxes, scores, limit, *levels)
    return b.op("Gather", rows, b.const(2, INT64), axis=1) if flat else rows
