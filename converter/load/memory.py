"""Sources that are not files: the tensors of a caller's message, and sparse tensors seen as dense."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
from onnx import TensorProto

from onnx2mnn.converter.load.faults import Fault, bad_file, quoted
from onnx2mnn.schema.lazy import Array

_MAX_COPIES = 3


class Borrowed:
    """The raw data of a caller's tensor. Protobuf copies it at each access, so the latest few `copies` are kept."""

    def __init__(self, tensor: TensorProto, size: int, copies: dict[Borrowed, bytes]) -> None:
        self._tensor, self.size, self._copies = tensor, size, copies

    def read_into(self, buffer: memoryview, offsets: Iterable[int], length: int) -> None:
        data = self._copies.pop(self, None)
        if data is None:
            if len(self._copies) >= _MAX_COPIES:
                del self._copies[next(iter(self._copies))]
            data = self._tensor.raw_data
        if len(data) != self.size:
            raise bad_file("the model", "it changed while it was being read; leave it alone until the call returns")
        self._copies[self] = data
        for index, offset in enumerate(offsets):
            buffer[index * length : (index + 1) * length] = memoryview(data)[offset : offset + length]


class Densified:
    """The bytes of a sparse tensor's dense form, made only for the range that is read."""

    def __init__(self, name: str, shape: Sequence[int], values: Array, indices: Array) -> None:
        positions = _positions(name, shape, values, indices)
        order = np.argsort(positions)
        self._positions, self._values = positions[order], values[order]
        if (np.diff(self._positions) == 0).any():
            raise Fault(f"the sparse tensor {quoted(name)} gives an element twice")
        self.size = math.prod(shape) * values.itemsize

    def read_into(self, buffer: memoryview, offsets: Iterable[int], length: int) -> None:
        size = self._values.itemsize
        for index, offset in enumerate(offsets):
            first, last = offset // size, -(-(offset + length) // size)
            low, high = np.searchsorted(self._positions, (first, last))
            dense = np.zeros(last - first, self._values.dtype)
            dense[self._positions[low:high] - first] = self._values[low:high]
            buffer[index * length : (index + 1) * length] = dense.view(np.uint8)[offset % size :][:length].data


def _positions(name: str, shape: Sequence[int], values: Array, indices: Array) -> Array:
    """A sparse tensor's indices as flat positions. They come as those, or as a row of coordinates per value."""
    if values.ndim != 1 or indices.dtype.kind != "i" or indices.shape not in (values.shape, (values.size, len(shape))):
        raise Fault(f"the values and indices of the sparse tensor {quoted(name)} do not match")
    bounds = shape if indices.ndim == 2 else [math.prod(shape)]
    coordinates = indices.astype(np.int64).reshape(values.size, len(bounds))
    if ((coordinates < 0) | (coordinates >= np.array(bounds, np.int64))).any():
        raise Fault(f"the sparse tensor {quoted(name)} has an index outside its shape {list(shape)}")
    return coordinates @ np.array([math.prod(bounds[axis + 1 :]) for axis in range(len(bounds))], np.int64)
