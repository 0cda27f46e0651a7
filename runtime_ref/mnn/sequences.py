"""These kernels run the TensorArray ops. The flow tensor, which holds a sequence, is a vector of arrays here."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx2mnn import limits
from onnx2mnn.runtime_ref.mnn.call import OpCall, Tensor, dtype_of, kernel, read_int, read_ints, wrap_axis
from onnx2mnn.runtime_ref.mnn.faults import NotSimulated, check_bytes, check_shape, require
from onnx2mnn.runtime_ref.mnn.shapes import concatenate_bits
from onnx2mnn.runtime_ref.mnn.slicing import split_by_sizes
from onnx2mnn.schema import params
from onnx2mnn.schema.lazy import Array


def flatten_flow(array: Array) -> Array:
    """Return a tensor as a caller gets it. For a flow, that is its elements end to end."""
    if array.dtype != object:
        return array
    return np.concatenate([element.reshape(-1) for element in array] or [np.zeros(1, np.float32)])


def _make_flow(call: OpCall, elements: Sequence[Array]) -> Tensor:
    check_bytes(sum(element.nbytes for element in elements))
    return Tensor(np.fromiter(elements, object, len(elements)), call.inputs[-1].layout)


def _list_elements(flow: Array) -> list[Array]:
    require(flow.dtype == object, "its flow input is not a TensorArray")
    return list(flow)


def _check_length(count: int) -> int:
    require(count >= 0, f"a TensorArray cannot have {count} elements")
    if count > limits.MAX_LOOP_ITERATIONS:
        raise NotSimulated(f"a TensorArray of {count} elements")
    return count


def _check_position(index: int, count: int) -> int:
    require(0 <= index < count, f"the position {index} is outside a TensorArray of {count}")
    return index


def _check_layout(call: OpCall, value: Array) -> Array:
    require(call.inputs[2].layout == call.inputs[-1].layout, "the value and the TensorArray differ in layout")
    return value


@kernel("TensorArray")
def create(call: OpCall, size: Array) -> list[Tensor]:
    table = call.table(params.TensorArray)
    blank = np.zeros(check_shape(max(dim, 0) for dim in table.element_shape or [0]), dtype_of(table.dtype))
    return [Tensor(_make_flow(call, [blank] * _check_length(read_int(size))).data, call.op.default_layout)] * 2


@kernel("TensorArraySize")
def size(call: OpCall, handle: Array, flow: Array) -> Array:
    return np.array([len(_list_elements(flow))], np.int32)


@kernel("TensorArrayRead")
def read(call: OpCall, handle: Array, index: Array, flow: Array) -> Tensor:
    elements, position = _list_elements(flow), read_int(index)
    if position < 0 and len({element.shape for element in elements}) == 1:  # wrapped, but with the first's shape
        position += len(elements)
    return Tensor(elements[_check_position(position, len(elements))], call.inputs[2].layout)


def _write_elements(call: OpCall, flow: Array, positions: Sequence[int], values: Sequence[Array]) -> Tensor:
    elements = _list_elements(flow)
    for position, value in zip(positions, values, strict=True):
        elements += [np.zeros_like(value)] * (_check_length(position + 1) - len(elements))
        elements[_check_position(position, len(elements))] = _check_layout(call, value)
    return _make_flow(call, elements)


@kernel("TensorArrayWrite")
def write(call: OpCall, handle: Array, index: Array, value: Array, flow: Array) -> Tensor:
    return _write_elements(call, flow, [read_int(index)], [value])


@kernel("TensorArrayScatter")
def scatter(call: OpCall, handle: Array, indices: Array, values: Array, flow: Array) -> Tensor:
    return _write_elements(call, flow, read_ints(indices), [values[row, ...] for row in range(indices.size)])


@kernel("TensorArrayInsert")
def insert(call: OpCall, handle: Array, index: Array, value: Array, flow: Array) -> Tensor:
    elements, position = _list_elements(flow), read_int(index)
    position = _check_position(position + len(elements) * (position < 0), len(elements) + 1)
    current = [element.size for element in _list_elements(handle)] == [element.size for element in elements]
    require(current or position == len(elements), "it moves the later elements by the sizes in an outdated handle")
    elements.insert(position, _check_layout(call, value))
    return _make_flow(call, elements)


@kernel("TensorArrayErase")
def erase(call: OpCall, handle: Array, index: Array, flow: Array) -> Tensor:
    elements, position = _list_elements(flow), read_int(index)
    del elements[_check_position(position + len(elements) * (position < 0), len(elements))]
    return _make_flow(call, elements)


@kernel("TensorArrayGather")
def gather(call: OpCall, handle: Array, indices: Array, flow: Array) -> Tensor:
    elements = _list_elements(flow)
    rows = [elements[_check_position(index, len(elements))][None] for index in read_ints(indices)]
    return Tensor(concatenate_bits(rows, 0), call.inputs[2].layout)


@kernel("TensorArraySplit")
def split(call: OpCall, handle: Array, x: Array, lengths: Array, flow: Array) -> Tensor:
    table = call.table(params.TensorArray)
    axis, sizes = wrap_axis(table.axis, x.ndim), read_ints(lengths)
    if len(sizes) > 1:
        return _make_flow(call, split_by_sizes(x, axis, sizes))
    whole, rest = divmod(x.shape[axis], sizes[0])
    parts = split_by_sizes(x, axis, [sizes[0]] * _check_length(whole) + [rest] * (rest > 0))
    return _make_flow(call, parts if table.keep_dims else [part.squeeze(axis) for part in parts])


@kernel("TensorArrayConcat")
def concat(call: OpCall, handle: Array, flow: Array) -> Tensor:
    table, elements = call.table(params.TensorArray), _list_elements(flow)
    require(elements and table.axis >= 0, "it takes neither an empty TensorArray nor a negative axis")
    rows = [np.expand_dims(element, table.axis) for element in elements] if table.new_axis else elements
    return Tensor(concatenate_bits(rows, table.axis), call.inputs[1].layout)
