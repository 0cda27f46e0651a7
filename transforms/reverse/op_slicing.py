"""These rules convert the ops that cut, split and reverse tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import Source
from onnx2mnn.transforms.ir.dtypes import BOOL, INT32_MAX, INT64
from onnx2mnn.transforms.reverse import views
from onnx2mnn.transforms.reverse.builder import OnnxBuilder
from onnx2mnn.transforms.reverse.graph import OnnxValue, inexpressible
from onnx2mnn.transforms.reverse.op_shapes import unknown_sizes
from onnx2mnn.transforms.reverse.registry import Call, rule

_COUNTED_SPLIT_SINCE = 18


def slice_axes(b: OnnxBuilder, x: OnnxValue, *bounds: OnnxValue | Sequence[int]) -> OnnxValue:
    """Slice `x` by `bounds`, which are the starts, stops, axes and perhaps steps."""
    vectors = [views.to_int_vector(b, n) if isinstance(n, OnnxValue) else b.const(n, INT64) for n in bounds]
    starts, stops, axes, *steps = vectors
    steps = [step for step in steps if step.const is None or (step.const != 1).any()]
    sizes = unknown_sizes(x)
    if x.shape is not None and axes.const is not None:
        cut = {range(x.rank)[axis] for axis in axes.ints()}
        sizes = [None if axis in cut else size for axis, size in enumerate(x.dims)]
    return b.op("Slice", x, starts, stops, axes, *steps, sizes=sizes) if axes.size != 0 else x


def _leading_axes(b: OnnxBuilder, bounds: OnnxValue) -> OnnxValue:
    return b.op("Range", 0, b.op("Size", bounds), 1) if bounds.size is None else b.const(range(bounds.size), INT64)


@rule("Slice")
def split(b: OnnxBuilder, call: Call, x: OnnxValue, given: OnnxValue | None = None) -> list[OnnxValue]:
    table, count = call.table(params.Split), call.output_count
    points = list(table.points or ())
    if table.source == Source.CAFFE:
        return [slice_axes(b, x, [a], [z], [table.axis]) for a, z in itertools.pairwise([0, *points, INT32_MAX])]
    if given is None and len(points) <= 1:
        if points and table.source == Source.TORCH:
            return [slice_axes(b, x, [k * points[0]], [(k + 1) * points[0]], [table.axis]) for k in range(count)]
        parts = points[0] if points and table.source == Source.TENSORFLOW else count
        if parts != count:
            raise inexpressible(f"it has {count} outputs for {parts} parts")
        return b.ops("Split", count, x, axis=table.axis, num_outputs=count if b.opset >= _COUNTED_SPLIT_SINCE else None)
    sizes = views.to_int_vector(b, given) if given else b.const(points[:count], INT64)
    if sizes.const is not None and -1 in sizes.const:
        rest = b.op("Sub", b.op("Gather", b.op("Shape", x), [table.axis], axis=0), sum(sizes.ints()) + 1)
        sizes = b.op("Where", b.op("Equal", sizes, -1), rest, sizes)
    pieces = b.ops("Split", count, x, sizes, axis=table.axis)
    for part in pieces:
        part.shape = part.shape or OnnxValue(x.dtype, unknown_sizes(x)).shape
    return pieces


@rule("Unpack")
def unpack(b: OnnxBuilder, call: Call, x: OnnxValue) -> list[OnnxValue]:
    axis = call.table(params.Axis).axis
    return [b.op("Gather", x, b.const(index, INT64), axis=axis) for index in range(call.output_count)]


@rule("SliceTf")
def slice_by_size(b: OnnxBuilder, call: Call, x: OnnxValue, starts: OnnxValue, sizes: OnnxValue) -> OnnxValue:
    starts, sizes = views.to_int_vector(b, starts), views.to_int_vector(b, sizes)
    stops = b.op("Add", starts, sizes)
    to_the_end = b.op("Or", b.op("Equal", sizes, -1), b.op("And", b.op("Less", starts, 0), b.op("Equal", stops, 0)))
    return slice_axes(b, x, starts, b.op("Where", to_the_end, [INT32_MAX], stops), _leading_axes(b, starts))


@rule("StridedSlice")
def strided_slice(
    b: OnnxBuilder, call: Call, x: OnnxValue, starts: OnnxValue, stops: OnnxValue, *rest: OnnxValue
) -> OnnxValue:
    table = call.table(params.StridedSlice)
    if table.from_type == 1:
        return slice_axes(b, x, starts, stops, *(rest or [_leading_axes(b, starts)]))
    if table.ellipsis_mask or table.new_axis_mask or len(rest) != 1:
        raise inexpressible("it has an ellipsis or a new axis, or writes into its slice")
    starts, stops, steps = (views.to_int_vector(b, bounds) for bounds in (starts, stops, *rest))
    axes = _leading_axes(b, starts)
    if min(steps.ints(), default=1) < 0:
        raise inexpressible("it steps backwards in TensorFlow's form")
    begin, end, shrink = (
        b.const([bool(mask >> axis & 1) for axis in axes.ints()], BOOL)
        for mask in (table.begin_mask, table.end_mask, table.shrink_mask)
    )
    starts = b.op("Where", begin, [0], starts) if table.begin_mask else starts
    stops = b.op("Where", end, [INT32_MAX], stops) if table.end_mask else stops
    if table.shrink_mask:
        following = b.op("Where", b.op("Equal", starts, -1), [INT32_MAX], b.op("Add", starts, 1))
        stops = b.op("Where", shrink, following, stops)
    dropped = [axis for axis, flag in enumerate(shrink.ints()) if flag]
    return views.squeeze(b, slice_axes(b, x, starts, stops, axes, steps), dropped)


@rule("Reverse")
def reverse(b: OnnxBuilder, call: Call, x: OnnxValue, axis: OnnxValue) -> OnnxValue:
    return b.op("Slice", x, [-1], [-INT32_MAX], views.to_int_vector(b, axis), [-1], sizes=x.shape)


@rule("ReverseSequence")
def reverse_sequence(b: OnnxBuilder, call: Call, x: OnnxValue, lengths: OnnxValue) -> OnnxValue:
    table = call.table(params.ReverseSequence)
    if {table.batch_axis, table.time_axis} != {0, 1}:
        raise inexpressible("its batch and time are not the first two axes")
    lengths = views.to_int_vector(b, lengths)
    return b.op("ReverseSequence", x, lengths, batch_axis=table.batch_axis, time_axis=table.time_axis)
