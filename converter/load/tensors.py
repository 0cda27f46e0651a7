"""Checks a model's tensors against their data, and reads them."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper

from onnx2mnn import limits, onnx_library
from onnx2mnn.converter.load.faults import FETCH_AGAIN, ReadFault, quote
from onnx2mnn.converter.load.memory import BorrowedBytes, DensifiedBytes
from onnx2mnn.converter.load.parse import as_text
from onnx2mnn.converter.load.scan import IN_MODEL_FILE, SMALL_BYTES, set_external_data
from onnx2mnn.converter.load.sources import ByteSource, SourceFile, SourceFiles, read
from onnx2mnn.converter.load.stored import ContentIds, Extent, ReadAheads, StoredTensor, decode, hash_chunks
from onnx2mnn.schema import sniff
from onnx2mnn.schema.lazy import Held, Lazy

_MAX_EMBEDDED_BYTES = 64 << 20  # any number of tensors may claim the same few bytes
_NUMPY_MAX_RANK = 64
_NUMPY_MAX_ELEMENTS = 2**58
_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "string_data", "int64_data", "double_data", "uint64_data")


@functools.cache
def _describe_element_type(data_type: int) -> tuple[np.dtype[Any], int, str]:
    """Return the NumPy type, the bits that an element takes as raw data, and the field that holds typed data."""
    dtype = onnx_library.numpy_type(data_type)
    narrow = re.match(r"(?:u?int|float)([246])(?!\d)", dtype.name)
    return dtype, int(narrow[1]) if narrow else dtype.itemsize * 8, helper.tensor_dtype_to_field(data_type)


def _count_elements(dims: Sequence[int], name: str) -> int:
    if len(dims) > _NUMPY_MAX_RANK:
        raise ReadFault(f"the tensor {quote(name)} has rank {len(dims)}, far more dimensions than can be held")
    if dims and min(dims) < 0:
        raise ReadFault(f"the tensor {quote(name)} has a negative dimension in its shape {dims}")
    count = math.prod(dims)
    if (count or math.prod(filter(None, dims))) > _NUMPY_MAX_ELEMENTS:
        raise ReadFault(f"the tensor {quote(name)} claims the shape {dims}, too many elements for any file")
    return count


class TensorStore:
    """Checks and reads the data of one model's tensors.

    Whatever is not in the message is external data at a location known here.
    """

    def __init__(self, path: Path | None, files: SourceFiles) -> None:
        self._path, self._files = path, files
        self._sources: dict[str, ByteSource] = {IN_MODEL_FILE: files.add(path)} if path else {}
        self._contents, self._bands = ContentIds(), ReadAheads()
        self._copies: dict[BorrowedBytes, bytes] = {}
        self._densified = self.borrowed = 0
        self._embeddable = _MAX_EMBEDDED_BYTES

    def borrow(self, original: TensorProto, copy: TensorProto) -> None:
        """Make `copy` stand for `original`, without its data if that is large."""
        size = len(original.raw_data)
        if size <= SMALL_BYTES or original.data_location == TensorProto.EXTERNAL:
            copy.CopyFrom(original)
        else:
            copy.name, copy.data_type, copy.dims[:] = as_text(original.name), original.data_type, original.dims
            self._attach(copy, BorrowedBytes(original, size, self._copies))
            self.borrowed += size

    def densify(self, sparse: SparseTensorProto, name: str) -> TensorProto:
        dims = sparse.dims[:]
        count = _count_elements(dims, name)
        self.check(sparse.values, name)
        values = self.lazy(sparse.values)
        if values.dtype.hasobject or _describe_element_type(sparse.values.data_type)[1] < 8:
            raise ReadFault(f"the sparse tensor {quote(name)} holds strings or packed elements", "store it densely")
        indices: Lazy = Held(np.zeros(0, np.int64))
        if values.size:
            self.check(sparse.indices, name)
            indices = self.lazy(sparse.indices)
        self._densified += max(count * values.dtype.itemsize, 4 * (values.nbytes + 8 * indices.size))  # sorting copies
        if self._densified > limits.MAX_DENSIFIED_BYTES:
            limit = f"the limit for all sparse tensors is {limits.MAX_DENSIFIED_BYTES >> 20} MiB"
            raise ReadFault(
                f"the sparse tensor {quote(name)} of shape {dims} is too large: {limit}", "store it densely"
            )
        source = DensifiedBytes(name, dims, values.read(), indices.read())
        dense = TensorProto(name=name, data_type=sparse.values.data_type, dims=dims)
        self._attach(dense, source)
        return dense

    def check(self, tensor: TensorProto, name: str) -> None:
        """Refuse a tensor whose data and shape disagree, and bring small external data into the message."""
        dims = tensor.dims[:]
        count = _count_elements(dims, name)
        try:
            dtype, bits, field = _describe_element_type(tensor.data_type)
        except KeyError:
            if onnx_library.is_newer_type(tensor.data_type):
                cause = f"the tensor {quote(name)} has an element type that is newer than the installed onnx"
                raise ReadFault(cause, onnx_library.UPGRADE) from None
            raise ReadFault(f"the tensor {quote(name)} has the unknown element type {tensor.data_type}") from None
        if tensor.HasField("segment"):
            raise ReadFault(f"the tensor {quote(name)} is stored in segments", "store it in one piece")
        needed, unit, extent = -(-count * bits // 8), "bytes", None
        if tensor.data_location == TensorProto.EXTERNAL:
            extent = self._locate(tensor, name, needed)
            found = extent.length
        elif not (found := len(tensor.raw_data)):
            found, unit = len(getattr(tensor, field)), "values"
            needed = needed if bits in (2, 4) else count * (2 if dtype.kind == "c" else 1)
            tensor.ClearField("raw_data")
        if dtype.hasobject and unit == "bytes":
            raise ReadFault(f"the string tensor {quote(name)} is stored as raw data")
        if found != needed:
            raise ReadFault(
                f"the tensor {quote(name)} has {found:,} {unit}, but {dtype} of shape {dims} needs {needed:,}"
            )
        if extent and needed <= min(SMALL_BYTES, self._embeddable):
            self._embeddable -= needed
            self.embed(tensor)

    def lazy(self, tensor: TensorProto) -> Lazy:
        dtype, bits, _ = _describe_element_type(tensor.data_type)
        shape = tensor.dims[:]
        if tensor.data_location == TensorProto.EXTERNAL:
            extent = self._find_extent(tensor)
            return StoredTensor(extent, shape, dtype, bits, self._contents.number(extent), self._bands)
        if dtype.hasobject:
            strings = [as_text(item) for item in tensor.string_data]
            held = Held(np.array(strings, object).reshape(shape))
            held.key = (dtype, held.shape, *strings)
            return held
        if raw := tensor.raw_data:
            whole = np.frombuffer(raw, dtype) if bits >= 8 else decode(np.frombuffer(raw, np.uint8), dtype, bits)
            held = Held(whole[: math.prod(shape)].reshape(shape))
        else:
            held = Held(onnx_library.to_array(tensor))
        if not isinstance(held.key, tuple):  # it is too large to be its own key
            held.key = (dtype, held.shape, hash_chunks([held.array.tobytes()]))
        return held

    def embed(self, tensor: TensorProto) -> None:
        """Move the data of `tensor` into it."""
        if tensor.data_location == TensorProto.EXTERNAL:
            data = bytes(read(*self._find_extent(tensor)))
            for field in (*_DATA_FIELDS, "external_data", "data_location"):
                tensor.ClearField(field)
            tensor.raw_data = data

    def release(self) -> None:
        self._bands.clear()
        self._copies.clear()

    def source(self, location: str) -> ByteSource:
        if location not in self._sources:
            if self._path is None:
                cause = f"its weights are in the external file {quote(location)}, and a ModelProto has no folder"
                raise ReadFault(cause, "pass the path of the model instead")
            self._sources[location] = self._files.add_external(self._path, location)
        return self._sources[location]

    def _attach(self, tensor: TensorProto, source: ByteSource) -> None:
        location = f"{IN_MODEL_FILE}{len(self._sources)}"
        self._sources[location] = source
        set_external_data(tensor, location, 0, source.size)

    def _find_extent(self, tensor: TensorProto) -> Extent:
        _, bits, _ = _describe_element_type(tensor.data_type)
        return self._locate(tensor, tensor.name, -(-math.prod(tensor.dims) * bits // 8))

    def _locate(self, tensor: TensorProto, name: str, needed: int) -> Extent:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, numbers = entries.get("location", ""), [entries.get(key) or "0" for key in ("offset", "length")]
        source = self.source(location)
        if not all(re.fullmatch(r"[0-9]{1,20}", number) for number in numbers):
            raise ReadFault(f"the external data of the tensor {quote(name)} has an invalid offset or length")
        offset, length = int(numbers[0]), int(numbers[1]) or needed
        if offset + length > source.size:
            raise _too_short(source, location, f"the tensor {quote(name)} ends at byte {offset + length:,}")
        if length <= source.size <= SMALL_BYTES and isinstance(source, SourceFile) and _is_pointer(source):
            raise _too_short(source, location, "")
        return Extent(source, offset, length)


def _is_pointer(source: ByteSource) -> bool:
    return read(source, 0, min(source.size, 32)).startswith(b"version https://git-lfs")


def _too_short(source: ByteSource, location: str, detail: str) -> ReadFault:
    what = f"its external data file {quote(location)}"
    found = sniff.sniff(bytes(read(source, 0, min(source.size, sniff.HEAD_BYTES))))
    if found and _is_pointer(source):
        return ReadFault(f"{what} is {found.what}", found.remedy)
    return ReadFault(f"{what} is too short: it has {source.size:,} bytes, and {detail}", FETCH_AGAIN)
