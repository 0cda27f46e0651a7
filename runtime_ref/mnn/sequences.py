"""TensorArray ops. The flow tensor, which holds a sequence, is a vector of arrays here."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx2mnn import limits
from onnx2mnn.runtime_ref.mnn.call import Call, Tensor, axis_of, dtype_of, integer, integers, kernel
from onnx2mnn.runtime_ref.mnn.faults import Unsupported, require, reserve, reserve_bytes
from onnx2mnn.runtime_ref.mnn.shapes import joined
from onnx2mnn.runtime_ref.mnn.slicing import pieces
from onnx2mnn.schema import params
from onnx2mnn.schema.lazy import Array


def flattened(array: Array) -> Array:
    """A tensor as a caller gets it. For a flow, that is its elements end to end."""
    if array.dtype != object:
        return array
    return np.concatenate([element.reshape(-1) for element in array] or [np.zeros(1, np.float32)])


def _flow(call: Call, elements: Sequence[Array]) -> Tensor:
    reserve_bytes(sum(element.nbytes for element in elements))
    return Tensor(np.fromiter(elements, object, len(elements)), call.inputs[-1].layout)


def _elements(flow: Array) -> list[Array]:
    require(flow.dtype == object, "its flow input is not a TensorArray")
    return list(flow)


def _length(count: int) -> int:
    require(count >= 0, f"a TensorArray cannot have {count} elements")
    if count > limits.MAX_LOOP_ITERATIONS:
        raise Unsupported(f"a TensorArray of {count} elements")
    return count


def _position(index: int, count: int) -> int:
    require(0 <= index < count, f"the position {index} is outside a TensorArray of {count}")
    return index


def _stored(call: Call, value: Array) -> Array:
    require(call.inputs[2].layout == call.inputs[-1].layout, "the value and the TensorArray differ in layout")
    return value


@kernel("TensorArray")
def create(call: Call, size: Array) -> list[Tensor]:
    table = call.table(params.TensorArray)
    blank = np.zeros(reserve(max(dim, 0) for dim in table.element_shape or [0]), dtype_of(table.dtype))
    return [Tensor(_flow(call, [blank] * _length(integer(size))).data, call.op.default_layout)] * 2


@kernel("TensorArraySize")
def size(call: Call, handle: Array, flow: Array) -> Array:
    return np.array([len(_elements(flow))], np.int32)


@kernel("TensorArrayRead")
def read(call: Call, handle: Array, index: Array, flow: Array) -> Tensor:
    elements, position = _elements(flow), integer(index)
    if position < 0 and len({element.shape for element in elements}) == 1:  # wrapped, but with the first's shape
        position += len(elements)
    return Tensor(elements[_position(position, len(elements))], call.inputs[2].layout)


def _written(call: Call, flow: Array, positions: Sequence[int], values: Sequence[Array]) -> Tensor:
    elements = _elements(flow)
    for position, value in zip(positions, values, strict=True):
        elements += [np.zeros_like(value)] * (_length(position + 1) - len(elements))
        elements[_position(position, len(elements))] = _stored(call, value)
    return _flow(call, elements)


@kernel("TensorArrayWrite")
def write(call: Call, handle: Array, index: Array, value: Array, flow: Array) -> Tensor:
    return _written(call, flow, [integer(index)], [value])


@kernel("TensorArrayScatter")
def scatter(call: Call, handle: Array, indices: Array, values: Array, flow: Array) -> Tensor:
    return _written(call, flow, integers(indices), [values[row, ...] for row in range(indices.size)])


@kernel("TensorArrayInsert")
def insert(call: Call, handle: Array, index: Array, value: Array, flow: Array) -> Tensor:
    elements, position = _elements(flow), integer(index)
    position = _position(position + len(elements) * (position < 0), len(elements) + 1)
    current = [element.size for element in _elements(handle)] == [element.size for element in elements]
    require(current or position == len(elements), "it moves the later elements by the sizes in an outdated handle")
    elements.insert(position, _stored(call, value))
    return _flow(call, elements)


@kernel("TensorArrayErase")
def erase(call: Call, handle: Array, index: Array, flow: Array) -> Tensor:
    elements, position = _elements(flow), integer(index)
    del elements[_position(position + len(elements) * (position < 0), len(elements))]
    return _flow(call, elements)


@kernel("TensorArrayGather")
def gather(call: Call, handle: Array, indices: Array, flow: Array) -> Tensor:
    elements = _elements(flow)
    rows = [elements[_position(index, len(elements))][None] for index in integers(indices)]
    return Tensor(joined(rows, 0), call.inputs[2].layout)


@kernel("TensorArraySplit")
def split(call: Call, handle: Array, x: Array, lengths: Array, flow: Array) -> Tensor:
    table = call.table(params.TensorArray)
    axis, sizes = axis_of(table.axis, x.ndim), integers(lengths)
    if len(sizes) > 1:
        return _flow(call, pieces(x, axis, sizes))
    whole, rest = divmod(x.shape[axis], sizes[0])
    parts = pieces(x, axis, [sizes[0]] * _length(whole) + [rest] * (rest > 0))
    return _flow(call, parts if table.keep_dims else [part.squeeze(axis) for part in parts])


@kernel("TensorArrayConcat")
def concat(call: Call, handle: Array, flow: Array) -> Tensor:
    table, elements = call.table(params.TensorArray), _elements(flow)
    require(elements and table.axis >= 0, "it takes neither an empty TensorArray nor a negative axis")
    rows = [np.expand_dims(element, table.axis) for element in elements] if table.new_axis else elements
    return Tensor(joined(rows, table.axis), call.inputs[1].layout)
