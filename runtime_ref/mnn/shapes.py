"""These kernels read shapes, or rearrange, join and repeat whole tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnx2mnn.runtime_ref.mnn.call import PACKED, OpCall, Tensor, kernel, read_int, read_ints, wrap_axis
from onnx2mnn.runtime_ref.mnn.faults import NotSimulated, check_shape, require
from onnx2mnn.schema import params
from onnx2mnn.schema.enums import DepthOrder, Layout, PadMode
from onnx2mnn.schema.lazy import Array


@kernel("Identity")
def identity(call: OpCall, *arrays: Array) -> list[Tensor]:
    return [Tensor(array, tensor.layout) for array, tensor in zip(arrays, call.inputs)]


@kernel("Shape")
def shape_of(call: OpCall, x: Array) -> Tensor:
    table, dims = call.optional_table(params.Shape), x.shape
    if call.inputs[0].layout == PACKED and call.op.default_layout == Layout.NHWC:
        require(x.ndim == 4, "it would report four dimensions")
        dims = (dims[0], *dims[2:], dims[1])
    dims = dims[table.start if table.has_start else None : table.end if table.has_end else None]
    return Tensor(np.array(dims, np.int32), call.op.default_layout)


@kernel("Size", "Rank")
def count(call: OpCall, x: Array) -> Tensor:
    return Tensor(np.array(x.size if call.op.type == "Size" else x.ndim, np.int32), call.op.default_layout)


@kernel("ConvertTensor")
def convert(call: OpCall, x: Array, ignored: Array | None = None) -> Tensor:
    source, target = call.inputs[0].layout, call.table(params.ConvertLayout).target
    require(target in (Layout.NCHW, Layout.NHWC, PACKED), "its target layout is unknown")
    if x.ndim > 2 and (source == Layout.NHWC) != (target == Layout.NHWC):
        x = np.moveaxis(x, 1, -1) if target == Layout.NHWC else np.moveaxis(x, -1, 1)
    return Tensor(x, target)


@kernel("Reshape")
def reshape(call: OpCall, x: Array, shape: Array | None = None) -> Array:
    packed = call.inputs[0].layout == PACKED
    table = call.table(params.Reshape) if packed or shape is None else call.optional_table(params.Reshape)
    require(shape is not None or table.dims is not None, "it has no shape")
    require(shape is not None or table.dims or not call.node.graph.name, "in a subgraph, an empty shape crashes it")
    dims = list(table.dims or ()) if shape is None else read_ints(shape)
    channels_last = packed and table.layout == Layout.NHWC
    if channels_last and shape is not None:
        dims = [dims[0], dims[3], dims[1], dims[2], *dims[4:]]
    if shape is None or call.inputs[1].layout != Layout.NHWC:
        dims = [dim or x.shape[axis] for axis, dim in enumerate(dims)]
    if -1 in dims:
        known = math.prod(dim for dim in dims if dim != -1)
        last = len(dims) - 1 - dims[::-1].index(-1)
        dims = [1 if dim == -1 else dim for dim in dims]
        dims[last] = x.size // known if known else 0
    require(math.prod(dims) == x.size and min(dims, default=0) >= 0, f"{x.size} values do not fill the shape {dims}")
    if channels_last:
        return np.moveaxis(np.moveaxis(x, 1, -1).reshape(dims[0], *dims[2:], dims[1]), -1, 1)
    return x.reshape(dims)


@kernel("Flatten")
def flatten(call: OpCall, x: Array) -> Array:
    table = call.table(params.Flatten)
    first, last = (axis + x.ndim if axis < 0 else axis for axis in (table.axis, table.end_axis))
    if not last:
        return x.reshape(math.prod(x.shape[:first]), math.prod(x.shape[first:]))
    require(last in (first, x.ndim - 1), "it would misplace the axes after the flattened ones")
    return x.reshape(*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :])


def _read_axes(call: OpCall, axes: Array | None) -> Sequence[int]:
    stored = call.table(params.Squeeze).axes
    return stored if stored is not None else () if axes is None else read_ints(axes)


@kernel("Squeeze")
def squeeze(call: OpCall, x: Array, axes: Array | None = None) -> Array:
    return x.squeeze(tuple({wrap_axis(axis, x.ndim) for axis in _read_axes(call, axes)}) or None)


@kernel("Unsqueeze")
def unsqueeze(call: OpCall, x: Array, axes: Array | None = None) -> Array:
    return np.expand_dims(x, tuple(_read_axes(call, axes)))


@kernel("ExpandDims")
def expand_dims(call: OpCall, x: Array, axis: Array | None = None) -> Array:
    return np.expand_dims(x, call.table(params.ExpandDims).axis if axis is None else read_int(axis))


@kernel("Transpose")
def transpose(call: OpCall, x: Array, perm: Array) -> Array:
    return x.transpose(read_ints(perm))


@kernel("Permute")
def permute(call: OpCall, x: Array) -> Array:
    return x.transpose(call.table(params.Permute).dims)


def concatenate_bits(arrays: Sequence[Array], axis: int) -> Array:
    """Concatenate arrays without converting them: the bits of each are copied as they are."""
    axis, dtype = wrap_axis(axis, arrays[0].ndim), arrays[-1].dtype
    require(all(array.itemsize == dtype.itemsize for array in arrays), "its inputs differ in type")
    check_shape([sum(array.size for array in arrays)])
    return np.concatenate([array.view(dtype) for array in arrays], axis)


@kernel("Concat")
def concat(call: OpCall, *arrays: Array) -> Array:
    """Concatenate inputs, any of which may lack trailing axes of size 1."""
    rank, axis = arrays[0].ndim, wrap_axis(call.table(params.Axis).axis, arrays[0].ndim)
    return concatenate_bits([x.reshape(x.shape + (1,) * (rank - x.ndim)) if axis < x.ndim else x for x in arrays], axis)


@kernel("Pack")
def pack(call: OpCall, *arrays: Array) -> Array:
    axis = call.table(params.Pack).axis
    return concatenate_bits([np.expand_dims(array, axis) for array in arrays], axis)


@kernel("Tile")
def tile(call: OpCall, x: Array, repeats: Array) -> Array:
    counts = read_ints(repeats)
    require(len(counts) >= x.ndim, "it has fewer repeats than axes")
    check_shape(dim * count for dim, count in zip(x.shape, counts))
    return np.tile(x, counts[: x.ndim])


@kernel("BroadcastTo")
def broadcast_to(call: OpCall, x: Array, shape: Array) -> Array:
    if call.optional_table(params.Axis).axis:
        raise NotSimulated("a broadcast that aligns the first axes")
    return np.broadcast_to(x, check_shape(np.broadcast_shapes(x.shape, tuple(read_ints(shape)))))


@kernel("Padding")
def pad(call: OpCall, x: Array, pads: Array, value: Array | None = None) -> Array:
    mode, widths = call.optional_table(params.Pad).mode, np.reshape(read_ints(pads)[: 2 * x.ndim], (x.ndim, 2))
    shape = check_shape(x.shape + widths.sum(1))
    if not x.size or 0 in shape:
        return np.zeros(shape, x.dtype)  # the value is ignored
    require((widths >= 0).all(), "negative pads scramble the values")
    if not widths.any():
        return x
    # Each padded axis is a box's axis, and so is each run of others. Only the last three are padded properly.
    padded = [bool(both.any()) for dim, both in zip(x.shape, widths) if dim > 1 or both.any()]
    box = [this for this, before in zip(padded, [True, *padded]) if this or before]
    zeros = mode == PadMode.CONSTANT and (value is None or not value.any())
    require(zeros or not any(box[:-3]), "it pads an outer axis wrongly, other than with zeros")
    if mode == PadMode.CONSTANT:
        require(value is None or value.itemsize == x.itemsize, "it would misread the type of its value")
        return np.pad(x, widths, constant_values=0 if value is None else value.view(x.dtype).flat[0])
    if mode == PadMode.EDGE:
        return np.pad(x, widths, "edge")
    reflect = mode == PadMode.REFLECT
    require((widths.max(1) <= np.array(x.shape) - reflect).all(), "it cannot mirror more values than an axis has")
    return np.pad(x, widths, "reflect" if reflect else "symmetric")


@kernel("DepthToSpace", accepts="image")
def depth_to_space(call: OpCall, x: Array) -> Array:
    table = call.table(params.DepthSpace)
    (batch, channels, height, width), block = x.shape, table.block_size
    depth = channels // block**2
    if table.order == DepthOrder.DCR:
        blocks = x.reshape(batch, block, block, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, block, block, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * block, width * block)


@kernel("SpaceToDepth", accepts="image")
def space_to_depth(call: OpCall, x: Array) -> Array:
    table = call.table(params.DepthSpace)
    (batch, channels, height, width), block = x.shape, table.block_size
    blocks = x.reshape(batch, channels, height // block, block, width // block, block)
    order = (0, 3, 5, 1, 2, 4) if table.order == DepthOrder.DCR else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, channels * block**2, height // block, width // block)
