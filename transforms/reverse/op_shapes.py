"""These rules convert the ops that read shapes, or rearrange, join and repeat whole tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import DepthOrder, Layout, PadMode, member_name
from onnx2mnn.transforms.ir import dtypes
from onnx2mnn.transforms.ir.dtypes import INT32, INT64
from onnx2mnn.transforms.reverse import views
from onnx2mnn.transforms.reverse.builder import OnnxBuilder
from onnx2mnn.transforms.reverse.graph import OnnxValue, Sizes, inexpressible, static_sizes
from onnx2mnn.transforms.reverse.registry import Call, rule

_PAD_MODES = {PadMode.CONSTANT: "constant", PadMode.REFLECT: "reflect", PadMode.EDGE: "edge"}
_END = 2**63 - 1


def slice_shape(b: OnnxBuilder, x: OnnxValue, start: int = 0, stop: int = _END) -> OnnxValue:
    """Return the sizes of the axes `start:stop` of `x`, as a vector."""
    shape = b.op("Shape", x)
    return shape if (start, stop) == (0, _END) else b.op("Slice", shape, [start], [stop], [0])


def permute_axes(b: OnnxBuilder, x: OnnxValue, perm: Sequence[int]) -> OnnxValue:
    perm = [range(len(perm))[axis] for axis in perm]
    if x.kind == "Transpose":
        x, perm = x.args[0], [x.attributes["perm"][axis] for axis in perm]
    return x if perm == list(range(len(perm))) else b.op("Transpose", x, perm=perm)


def unknown_sizes(x: OnnxValue, change: int | None = 0) -> Sizes | None:
    """Return the shape of a result that has `change` more axes than `x`."""
    return None if x.shape is None or change is None else [None] * (x.rank + change)


@rule("Shape")
def shape(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    table, call.layout = call.optional_table(params.Shape), call.op.default_layout
    if call.layouts[0] == Layout.NC4HW4 and call.layout == Layout.NHWC:
        x = permute_axes(b, x, [0, 2, 3, 1])
    return slice_shape(b, x, table.start if table.has_start else 0, table.end if table.has_end else _END)


@rule("Size")
def size(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    call.layout = call.op.default_layout
    return b.op("Size", x) if x.size is None else b.const(x.size, INT64)


@rule("Rank")
def rank(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    return size(b, call, b.op("Shape", x))


@rule("ConvertTensor")
def convert(b: OnnxBuilder, call: Call, x: OnnxValue, ignored: OnnxValue | None = None) -> OnnxValue:
    source, call.layout = call.layout, call.table(params.ConvertLayout).target
    if (source == Layout.NHWC) == (call.layout == Layout.NHWC) or x.rank <= 2:
        return x
    return permute_axes(b, x, [0, -1, *range(1, x.rank - 1)] if source == Layout.NHWC else [0, *range(2, x.rank), 1])


@rule("Reshape")
def reshape(b: OnnxBuilder, call: Call, x: OnnxValue, target: OnnxValue | None = None) -> OnnxValue:
    table = call.optional_table(params.Reshape) if target else call.table(params.Reshape)
    if call.layout == Layout.NC4HW4 and table.layout == Layout.NHWC:
        raise inexpressible("it reshapes with the channels last, as in files from TensorFlow")
    real_zeros = call.layouts[1:] == [Layout.NHWC]
    if target and call.walker.is_added_by_converter(x) and x.kind == "Reshape" and x.shape and x.dims[2:] == (1, 1):
        # It undoes the image that a matrix product was run on, and so copies no size from it.
        listed = target.known_entries()
        if listed and 0 not in listed and -1 not in listed:
            x, real_zeros = x.args[0], True
    return views.reshape(b, x, target or table.dims or (), real_zeros)


@rule("Flatten")
def flatten(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    table = call.table(params.Flatten)
    if not table.end_axis:
        return b.op("Flatten", x, axis=table.axis)
    first, last = range(x.rank)[table.axis], range(x.rank)[table.end_axis]
    merged = static_sizes(x.dims[first : last + 1])
    middle = [-1 if merged is None else math.prod(merged)]
    return views.reshape(b, x, b.op("Concat", slice_shape(b, x, 0, first), middle, slice_shape(b, x, last + 1), axis=0))


@rule("Squeeze")
def squeeze(b: OnnxBuilder, call: Call, x: OnnxValue, given: OnnxValue | None = None) -> OnnxValue:
    axes = call.table(params.Squeeze).axes
    if axes is None and given and given.const is None:
        sizes = unknown_sizes(x, -given.size if given.size else None)
        return b.op("Squeeze", x, views.to_int_vector(b, given), sizes=sizes)
    axes = given.ints() if axes is None and given else axes
    if not axes and x.size is None:
        return b.op("Squeeze", x)
    return views.squeeze(b, x, axes or [axis for axis, size in enumerate(x.dims) if size == 1])


@rule("Unsqueeze")
def unsqueeze(b: OnnxBuilder, call: Call, x: OnnxValue, given: OnnxValue | None = None) -> OnnxValue:
    axes = call.table(params.Squeeze).axes
    return _insert_axes(b, x, given) if axes is None and given else views.unsqueeze(b, x, axes or ())


@rule("ExpandDims")
def expand_dims(b: OnnxBuilder, call: Call, x: OnnxValue, axis: OnnxValue | None = None) -> OnnxValue:
    return _insert_axes(b, x, axis) if axis else views.unsqueeze(b, x, [call.table(params.ExpandDims).axis])


def _insert_axes(b: OnnxBuilder, x: OnnxValue, axes: OnnxValue) -> OnnxValue:
    if axes.const is not None:
        return views.unsqueeze(b, x, axes.ints())
    return b.op("Unsqueeze", x, views.to_int_vector(b, axes), sizes=unknown_sizes(x, axes.size))


@rule("Transpose")
def transpose(b: OnnxBuilder, call: Call, x: OnnxValue, perm: OnnxValue) -> OnnxValue:
    return permute_axes(b, x, perm.ints())


@rule("Permute")
def permute(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    dims = call.table(params.Permute).dims
    return permute_axes(b, x, range(x.rank)[::-1] if dims is None else dims)


@rule("Concat")
def concat(b: OnnxBuilder, call: Call, *parts: OnnxValue) -> OnnxValue:
    """Convert Concat, which copies bits and gives them the type of its last input.

    An input may lack trailing axes of size 1.
    """
    axis, last = call.table(params.Axis).axis, parts[-1]
    kept = [x for x in parts if x.size != 0 or x.shape is None or x.rank != 1] or [last]
    if last in kept:
        kept = [x if x.is_float == last.is_float else _bitcast(b, x) for x in kept]
    if all(x.shape is not None for x in kept):
        most = max(kept[0].rank, 1)
        kept = [views.unsqueeze(b, x, range(x.rank, most)) for x in kept]
    return kept[0] if len(kept) == 1 else b.op("Concat", *b.promote(*kept), axis=axis)


def _bitcast(b: OnnxBuilder, x: OnnxValue) -> OnnxValue:
    x, dtype = (x, INT32) if x.is_float else (b.cast(x, INT32), dtypes.FLOAT32)
    return b.op("BitCast", x, to=dtypes.to_onnx(dtype)) if x.const is None else b.const(x.const.view(dtype))


@rule("Pack")
def pack(b: OnnxBuilder, call: Call, *parts: OnnxValue) -> OnnxValue:
    axis = call.table(params.Pack).axis
    rows = [b.op("Unsqueeze", x, [axis]) for x in b.promote(*parts)]
    return b.op("Concat", *rows, axis=axis) if len(rows) > 1 else rows[0]


@rule("Tile")
def tile(b: OnnxBuilder, call: Call, x: OnnxValue, repeats: OnnxValue) -> OnnxValue:
    return b.op("Tile", x, views.to_int_vector(b, repeats))


@rule("BroadcastTo")
def broadcast_to(b: OnnxBuilder, call: Call, x: OnnxValue, target: OnnxValue) -> OnnxValue:
    if call.optional_table(params.Axis).axis:
        raise inexpressible("it aligns the first axes")
    target, sizes = views.to_int_vector(b, target), None
    if x.shape is not None and (listed := target.known_entries()) is not None:
        own, wanted = ([1] * (max(x.rank, len(listed)) - len(shape)) + [*shape] for shape in (x.dims, listed))
        sizes = [m if n in (1, m) else n if m == 1 else m if isinstance(m, int) else None for m, n in zip(own, wanted)]
        if len(own) == x.rank and all(n in (1, m) for m, n in zip(own, wanted)):
            return x
    return b.op("Expand", x, target, sizes=sizes)


@rule("Padding")
def pad(b: OnnxBuilder, call: Call, x: OnnxValue, pads: OnnxValue, value: OnnxValue | None = None) -> OnnxValue:
    mode = call.optional_table(params.Pad).mode
    if mode not in _PAD_MODES:
        raise inexpressible(f"it pads in the mode {member_name(mode)}")
    pairs = views.reshape(b, b.to_index(pads), [-1, 2])
    fill = views.to_scalar(b, value) if value and mode == PadMode.CONSTANT else None
    x, fill = b.promote(x, fill) if fill and fill.scalar != 0 else (x, None)
    return b.op("Pad", x, views.to_int_vector(b, permute_axes(b, pairs, [1, 0])), fill, mode=_PAD_MODES[mode])


@rule("DepthToSpace")
def depth_to_space(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    table = call.table(params.DepthSpace)
    call.require_channels_first()
    floats = x if x.is_float else b.cast(x, dtypes.FLOAT64)
    y = b.op("DepthToSpace", floats, blocksize=table.block_size, mode=member_name(table.order))
    return b.cast(y, x.dtype)


@rule("SpaceToDepth")
def space_to_depth(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    table = call.table(params.DepthSpace)
    call.require_channels_first()
    y = b.op("SpaceToDepth", x if x.is_float else b.cast(x, dtypes.FLOAT64), blocksize=table.block_size)
    if table.order == DepthOrder.CRD:
        blocks = views.reshape(b, y, b.op("Concat", [0, table.block_size**2, -1], slice_shape(b, y, 2), axis=0))
        y = views.reshape(b, permute_axes(b, blocks, [0, 2, 1, 3, 4]), slice_shape(b, y))
    return b.cast(y, x.dtype)
