"""These kernels compute gathers, scatters and other ops that work with positions. No negative index wraps."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnx2mnn.runtime_ref.mnn.arithmetic import view_as_float
from onnx2mnn.runtime_ref.mnn.call import (
    COPIES,
    OpCall,
    Tensor,
    is_shuffled,
    kernel,
    lay_along,
    read_int,
    read_ints,
    wrap_axis,
)
from onnx2mnn.runtime_ref.mnn.faults import KernelFault, Unreproduced, check_shape, require
from onnx2mnn.schema import params
from onnx2mnn.schema.enums import BinaryKind
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.net import Extra

ACCUMULATORS: dict[int, np.ufunc] = {BinaryKind.ADD: np.add, BinaryKind.SUB: np.subtract, BinaryKind.MUL: np.multiply}
"""The reductions that a scatter can do. With any other it writes nothing."""


def _check_range(indices: Array, dim: int) -> None:
    require(indices.dtype.kind == "i" and indices.itemsize >= 4, f"it would read {indices.dtype} indices as int32")
    if indices.size and not 0 <= indices.min() <= indices.max() < dim:
        raise KernelFault(f"the index {indices.min() if indices.min() < 0 else indices.max()} is outside 0..{dim - 1}")


def _ravel_indices(coordinates: Sequence[Array], shape: Sequence[int], unchecked: bool = False) -> Array:
    """Turn coordinates into flat positions.

    Each product goes through float32, as the runtime's integer multiplication does.
    With `unchecked` a coordinate may run over into the next row, as it may on the runtime.
    """
    offsets = np.zeros((), np.int64)
    for axis, indices in enumerate(coordinates):
        _check_range(indices, math.prod(shape) if unchecked else shape[axis])
        offsets = offsets + (indices.astype(np.float32) * np.float32(math.prod(shape[axis + 1 :]))).astype(np.int64)
    return np.asarray(offsets)


def _element_offsets(indices: Array, axis: Array | None, shape: Sequence[int]) -> Array:
    require(indices.ndim == len(shape), "its indices and its data differ in rank")
    coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
    coordinates[wrap_axis(0 if axis is None else read_int(axis), len(shape))] = indices
    return _ravel_indices(coordinates, shape)


def _expand_offsets(offsets: Array, length: int, size: int) -> Array:
    """Return the positions of `length` consecutive values from each offset."""
    check_shape([offsets.size, length])
    require(not offsets.size or offsets.max() + length <= size, "it would run past the end of its data")
    return offsets.reshape(-1, 1) + np.arange(length)


@kernel("Gather", "GatherV2")
def gather(call: OpCall, x: Array, indices: Array, given: Array | None = None) -> Tensor:
    earlier, call.history["size"] = call.history.get("size", x.size), x.size
    if not indices.size and earlier != x.size and _is_copy_of_interp(call):
        raise Unreproduced("interp-without-reader", "the Interp before it runs with an earlier call's sizes")
    axis = call.op.main.axis if isinstance(call.op.main, params.Axis) else 0 if given is None else read_int(given)
    require(-x.ndim < axis < x.ndim, f"it does not take axis {axis} at rank {x.ndim}")
    axis %= x.ndim
    _check_range(indices, x.shape[axis])
    check_shape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    result = Tensor(np.asarray(x[(slice(None),) * axis + (indices,)]), call.inputs[0].layout)
    if indices.size > 2 or call.node.inputs[1] not in call.node.graph.constants:  # else it is a strided copy
        require(not any(map(is_shuffled, [*call.inputs, result])), "it would take NC4HW4 memory for NCHW")
    return result


@kernel("GatherElements", accepts="plain")
def gather_elements(call: OpCall, x: Array, indices: Array, axis: Array | None = None) -> Array:
    return np.asarray(x.take(_element_offsets(indices, axis, x.shape)))


@kernel("GatherND", accepts="plain")
def gather_nd(call: OpCall, x: Array, indices: Array) -> Array:
    """Gather by coordinates.

    Batch axes are merged into the first indexed axis, and no batch's offset is added to its indices.
    """
    if not indices.size:
        return np.zeros((0, x.shape[-1]), x.dtype)
    merged = call.optional_table(params.Axis).axis + 1
    shape = (math.prod(x.shape[:merged]), *x.shape[merged:])
    inner = shape[indices.shape[-1] :]
    positions = _expand_offsets(_ravel_indices(list(np.moveaxis(indices, -1, 0)), shape), math.prod(inner), x.size)
    return x.take(positions).reshape(indices.shape[:-1] + inner)


def _scatter(call: OpCall, data: Array, positions: Array, updates: Array) -> Array:
    require(updates.size >= positions.size and updates.itemsize == data.itemsize, "it would read past its updates")
    kind = call.op.main.kind if isinstance(call.op.main, params.Binary) else -1
    flat, values = data.flatten(), updates.reshape(-1)[: positions.size].view(data.dtype)
    if kind < 0:
        flat[positions.reshape(-1)] = values
    elif kind in ACCUMULATORS:
        ACCUMULATORS[kind].at(view_as_float(flat), positions.reshape(-1), view_as_float(values))
    return flat.reshape(data.shape)


@kernel("ScatterNd", accepts="plain")
def scatter_nd(call: OpCall, indices: Array, updates: Array, shape: Array, data: Array | None = None) -> Tensor:
    dims = check_shape(read_ints(shape))
    data = np.zeros(dims, updates.dtype) if data is None else data.view(updates.dtype).reshape(dims)
    length = math.prod(updates.shape[indices.shape[-1] :])  # right only if the indices' depth is their rank less one
    if not updates.size:
        return Tensor(data, call.inputs[1].layout)
    offsets = _ravel_indices(list(np.moveaxis(indices, -1, 0)), dims, unchecked=True)
    positions = _expand_offsets(offsets, length, data.size)
    return Tensor(_scatter(call, data, positions, updates), call.inputs[1].layout)


@kernel("ScatterElements", accepts="plain")
def scatter_elements(call: OpCall, data: Array, indices: Array, updates: Array, axis: Array | None = None) -> Array:
    call.table(params.Binary)
    return _scatter(call, data, _element_offsets(indices, axis, data.shape), updates) if indices.size else data


@kernel("OneHot", accepts="plain")
def one_hot(call: OpCall, indices: Array, depth: Array, on: Array, off: Array) -> Array:
    require(indices.itemsize == on.itemsize == off.itemsize == 4, "it would misread the type of an input")
    axis, count = wrap_axis(call.table(params.OneHot).axis, indices.ndim + 1), read_int(depth)
    check_shape((*indices.shape, count))
    hot = np.expand_dims(indices.view(np.int32), axis) == lay_along(np.arange(count), axis, indices.ndim + 1)
    return np.asarray(np.where(hot, on.flat[0], off.view(on.dtype).flat[0]))


@kernel("Where", accepts="plain")
def where(call: OpCall, x: Array) -> Array:
    require(isinstance(call.op.main, Extra), "without an Extra table, most of its output is never written")
    require(x.dtype != np.int8, "there is no int8 kernel")
    check_shape((x.size, x.ndim))
    return np.argwhere(x > 0).astype(np.int32)


@kernel("MatrixBandPart", accepts="plain", floats=True)
def band_part(call: OpCall, x: Array, lower: Array, upper: Array) -> Array:
    below = np.arange(x.shape[-2])[:, None] - np.arange(x.shape[-1])
    keep = ((read_int(lower) < 0) | (below <= read_int(lower))) & ((read_int(upper) < 0) | (-below <= read_int(upper)))
    return np.asarray(x * keep)


def _is_copy_of_interp(call: OpCall) -> bool:
    producers = {index: node for node in call.node.graph.nodes for index in node.outputs}
    source = producers.get(call.node.inputs[0])
    while source and source.op.type in COPIES:
        source = producers.pop(source.inputs[0], None)
    return source is not None and source.op.type == "Interp"
