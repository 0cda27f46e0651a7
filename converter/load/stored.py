"""Keeps tensors in their source until a part of them is needed."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx2mnn.converter.load.sources import ByteSource, read
from onnx2mnn.schema.lazy import Array, Lazy, cut

_CHUNK_BYTES = 1 << 20
_CALL_BYTES = 8192  # a read call costs about as much as copying this many bytes
_BAND_BYTES = 16 << 20
_MAX_PASSES = 8
_MAX_BANDS = 4
_SAMPLES, _SAMPLE_BYTES = 3, 256


class Extent(NamedTuple):
    """Locates a run of bytes in a source."""

    source: ByteSource
    offset: int
    length: int


class ContentIds:
    """Gives extents that hold equal bytes the same number."""

    def __init__(self) -> None:
        self._numbers: dict[Extent, int] = {}
        self._first_with_sample: dict[Hashable, Extent] = {}
        self._hashed: set[Extent] = set()
        self._bytes_hashed: Counter[ByteSource] = Counter()
        self._by_digest: dict[bytes, int] = {}

    def number(self, extent: Extent) -> int:
        if extent not in self._numbers:
            self._numbers[extent] = len(self._numbers)
            first = self._first_with_sample.setdefault(_read_fingerprint(extent), extent)
            if first != extent:  # digests rather than comparisons, so that many near twins cost one pass each
                self._hash(first)
                self._hash(extent)
        return self._numbers[extent]

    def _hash(self, extent: Extent) -> None:
        """Number an extent by its digest. Extents may overlap without end, so stop once a source was read twice."""
        if extent not in self._hashed and self._bytes_hashed[extent.source] < 2 * extent.source.size:
            self._hashed.add(extent)
            self._bytes_hashed[extent.source] += extent.length
            self._numbers[extent] = self._by_digest.setdefault(hash_chunks(_read_chunks(extent)), self._numbers[extent])


def _read_fingerprint(extent: Extent) -> Hashable:
    size = min(_SAMPLE_BYTES, extent.length)
    offsets = [extent.offset + (extent.length - size) * i // (_SAMPLES - 1) for i in range(_SAMPLES)]
    data = bytearray(size * _SAMPLES)
    extent.source.read_into(memoryview(data), offsets, size)
    return extent.length, bytes(data)


def _read_chunks(extent: Extent) -> Iterator[bytearray]:
    for at in range(0, extent.length, _CHUNK_BYTES):
        yield read(extent.source, extent.offset + at, min(_CHUNK_BYTES, extent.length - at))


def hash_chunks(chunks: Iterable[bytes | bytearray | memoryview]) -> bytes:
    import hashlib  # it loads OpenSSL, 4 MB that most models never need

    state = hashlib.sha256()
    for chunk in chunks:
        state.update(chunk)
    return state.digest()


class ReadAhead(NamedTuple):
    """Holds the entries `start:stop` along an axis, read ahead of the windows that will ask for them."""

    start: int
    stop: int
    array: Array


ReadAheads = dict[Hashable, ReadAhead]


class StoredTensor(Lazy):
    """Reads a little-endian, row-major array from `extent` on demand.

    Elements of fewer than 8 `bits` are packed, lowest first.
    """

    def __init__(
        self, extent: Extent, shape: Sequence[int], dtype: np.dtype[Any], bits: int, contents: int, bands: ReadAheads
    ) -> None:
        super().__init__(shape, dtype, ("stored", contents, dtype, tuple(shape)))
        self._extent, self._bits, self._contents, self._bands = extent, bits, contents, bands

    def reshape(self, shape: Sequence[int]) -> Lazy:
        return StoredTensor(self._extent, shape, self.dtype, self._bits, self._contents, self._bands)

    def read(self) -> Array:
        return self._read_elements(0, self.size).reshape(self.shape)

    def part(self, axis: int, start: int, stop: int) -> Array:
        length = self.shape[axis]
        if stop <= start or math.prod(self.shape[:axis]) == 1:
            return self._gather(axis, start, max(start, stop))
        # Every strip across the rows costs a pass over the tensor, so read several windows' worth in each.
        band = self._bands.pop((self.key, axis), None)
        if band is None or not band.start <= start <= stop <= band.stop:
            del band
            while len(self._bands) >= _MAX_BANDS:
                del self._bands[next(iter(self._bands))]
            ahead = max(_BAND_BYTES * length // max(self.nbytes, 1), -(-length // _MAX_PASSES))
            end = min(length, start + max(1, ahead // (stop - start)) * (stop - start))
            if end == stop:
                return self._gather(axis, start, stop)
            band = ReadAhead(start, end, self._gather(axis, start, end))
        if stop < band.stop:
            self._bands[self.key, axis] = band
        return cut(band.array, axis, start - band.start, stop - band.start).copy()  # a view would pin the band

    def _gather(self, axis: int, start: int, stop: int) -> Array:
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        rows, inner = math.prod(self.shape[:axis]), math.prod(self.shape[axis + 1 :])
        row, first, width = self.shape[axis] * inner, start * inner, (stop - start) * inner
        if rows == 1 or width in (0, row):
            return self._read_elements(first, rows * width).reshape(shape)
        strip, size = np.empty((rows, width), self.dtype), self.dtype.itemsize
        if (row - width) * size < _CALL_BYTES:
            step = max(1, _CHUNK_BYTES // (row * size))
            for at in range(0, rows, step):
                count = min(step, rows - at)
                whole_rows = self._read_elements(at * row, count * row).reshape(count, row)
                strip[at : at + count] = whole_rows[:, first : first + width]
        elif self._bits < 8:
            for at in range(rows):
                strip[at] = self._read_elements(at * row + first, width)
        else:
            offset = self._extent.offset + first * size
            offsets = range(offset, offset + rows * row * size, row * size)
            self._extent.source.read_into(strip.reshape(-1).view(np.uint8).data, offsets, width * size)
        return strip.reshape(shape)

    def _read_elements(self, first: int, count: int) -> Array:
        """Read `count` consecutive elements."""
        skip = first % 8 if self._bits < 8 else 0  # eight elements always end on a byte
        data = np.empty(-(-(skip + count) * self._bits // 8), np.uint8)
        source, offset, _ = self._extent
        if count:
            source.read_into(data.data, (offset + (first - skip) * self._bits // 8,), data.size)
        return decode(data, self.dtype, self._bits)[skip : skip + count]


def decode(data: Array, dtype: np.dtype[Any], bits: int) -> Array:
    """Return the elements that the bytes `data` hold, with any that pad the last byte."""
    if bits < 8:
        if 8 % bits:
            stream = np.unpackbits(data, bitorder="little")
            data = np.packbits(stream[: stream.size // bits * bits].reshape(-1, bits), axis=1, bitorder="little")
        else:
            data = np.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], axis=1)
    return data.reshape(-1).view(dtype)
