"""Reads bytes that are in no file: the tensors of a caller's message, and sparse tensors seen as dense."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
from onnx import TensorProto

from onnx2mnn.converter.load.faults import ReadFault, make_read_error, quote
from onnx2mnn.schema.lazy import Array

_MAX_COPIES = 3


class BorrowedBytes:
    """Reads the raw data of a caller's tensor.

    Protobuf copies it at each access, so the latest few `copies` are kept.
    """

    def __init__(self, tensor: TensorProto, size: int, copies: dict[BorrowedBytes, bytes]) -> None:
        self._tensor, self.size, self._copies = tensor, size, copies

    def read_into(self, buffer: memoryview, offsets: Iterable[int], length: int) -> None:
        data = self._copies.pop(self, None)
        if data is None:
            if len(self._copies) >= _MAX_COPIES:
                del self._copies[next(iter(self._copies))]
            data = self._tensor.raw_data
        if len(data) != self.size:
            raise make_read_error(
                "the model", "it changed while it was being read; leave it alone until the call returns"
            )
        self._copies[self] = data
        for index, offset in enumerate(offsets):
            buffer[index * length : (index + 1) * length] = memoryview(data)[offset : offset + length]


class DensifiedBytes:
    """Reads the bytes of a sparse tensor's dense form, and makes only the range that is asked for."""

    def __init__(self, name: str, shape: Sequence[int], values: Array, indices: Array) -> None:
        positions = _flatten_indices(name, shape, values, indices)
        order = np.argsort(positions)
        self._positions, self._values = positions[order], values[order]
        if (np.diff(self._positions) == 0).any():
            raise ReadFault(f"the sparse tensor {quote(name)} gives an element twice")
        self.size = math.prod(shape) * values.itemsize

    def read_into(self, buffer: memoryview, offsets: Iterable[int], length: int) -> None:
        size = self._values.itemsize
        for index, offset in enumerate(offsets):
            first, last = offset // size, -(-(offset + length) // size)
            low, high = np.searchsorted(self._positions, (first, last))
            dense = np.zeros(last - first, self._values.dtype)
            dense[self._positions[low:high] - first] = self._values[low:high]
            buffer[index * length : (index + 1) * length] = dense.view(np.uint8)[offset % size :][:length].data


def _flatten_indices(name: str, shape: Sequence[int], values: Array, indices: Array) -> Array:
    """Return a sparse tensor's indices as flat positions. They come as those, or as a row of coordinates per value."""
    if values.ndim != 1 or indices.dtype.kind != "i" or indices.shape not in (values.shape, (values.size, len(shape))):
        raise ReadFault(f"the values and indices of the sparse tensor {quote(name)} do not match")
    bounds = shape if indices.ndim == 2 else [math.prod(shape)]
    coordinates = indices.astype(np.int64).reshape(values.size, len(bounds))
    if ((coordinates < 0) | (coordinates >= np.array(bounds, np.int64))).any():
        raise ReadFault(f"the sparse tensor {quote(name)} has an index outside its shape {list(shape)}")
    return coordinates @ np.array([math.prod(bounds[axis + 1 :]) for axis in range(len(bounds))], np.int64)
