"""Writes narrow weights in the encodings that `decode` reads. The results are as lazy as the weights."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnx2mnn.schema.enums import DataType
from onnx2mnn.schema.lazy import WINDOW_BYTES, Array, Joined, Lazy, Mapped
from onnx2mnn.schema.net import Blob
from onnx2mnn.schema.params import CodedWeights
from onnx2mnn.schema.quantized import Quantized

DENSE, SPARSE, HALVES, BYTES = range(1, 5)  # the values of `CodedWeights.type`
FLOAT16_SCALES = 1  # a value of `CodedWeights.scale_storage`


class _ByteStream(Lazy):
    """Stands for a vector of bytes that can only be made from front to back."""

    def read(self) -> Array:
        return np.concatenate(list(self.windows()))


class _RawBytes(_ByteStream):
    """Gives the bytes of `source`."""

    def __init__(self, source: Lazy, dtype: str) -> None:
        super().__init__([source.nbytes], dtype, ("raw", source.key, dtype))
        self.source = source

    def windows(self) -> Iterator[Array]:
        return (np.ascontiguousarray(window).reshape(-1).view(self.dtype) for window in self.source.windows())


class _DenseCodes(_ByteStream):
    """Gives a header with the shape and the codebook, and then each code's place in that book, highest bits first."""

    def __init__(self, weight: Quantized) -> None:
        self.codes, self.bits, self.low = weight.codes, weight.bits, weight.low
        count = 1 << self.bits
        sizes = np.array([weight.scale.size, weight.tile[1]], "<u4")
        book = np.arange(-count // 2, count // 2, dtype=np.int8)
        self.header = b"\2" + sizes.tobytes() + bytes([count % 256]) + book.tobytes()
        size = len(self.header) + -(-weight.size * self.bits // 8)
        super().__init__([size], np.int8, ("dense", self.codes.key, self.header, self.low))

    def windows(self) -> Iterator[Array]:
        yield np.frombuffer(self.header, np.int8)
        rows, length = self.codes.shape
        step = 8 * max(1, WINDOW_BYTES // 32 // length)  # eight rows end on a byte
        for start in range(0, rows, step):
            places = (self.codes.part(0, start, min(start + step, rows)) - self.low).astype(np.uint8).ravel()
            yield _pack_bits(places, self.bits).view(np.int8)


def _pack_bits(places: Array, bits: int) -> Array:
    if bits == 8:
        return places
    if bits == 4:  # the usual width, which this packs several times faster
        places = np.pad(places, (0, places.size % 2))
        return np.asarray(places[0::2] << 4 | places[1::2])
    return np.packbits(np.unpackbits(places).reshape(-1, 8)[:, 8 - bits :])


def coded_halves(halves: Lazy) -> CodedWeights:
    return CodedWeights(buffer=_RawBytes(halves, "i1"), type=HALVES)


def coded_integers(weight: Quantized, from_middle: bool = False, with_zero_points: bool = False) -> CodedWeights:
    """Encode a `weight` of 2 to 8 bits, laid out as `Quantized.in_rows` gives it.

    A block states its value at the least code, or else `from_middle`, the only form that the LLM engine's reader of
    embeddings knows. Scales in float16 take that form too: it is the smaller number, and so the more exact.
    Zero points in the middle of the range are left out, unless `with_zero_points` is set.
    """
    table = CodedWeights(buffer=_DenseCodes(weight), type=DENSE, quant_scale=1.0, shape_int32=True, alpha=weight.scale)
    # In low-memory mode, OpenCL lays out the weights by this width. The runtime loads 5 to 7 bits as bytes.
    table.max_or_bits = weight.bits if weight.bits <= 4 else 8
    if with_zero_points or not weight.is_centred():
        scale, zero = (field.reshape([*field.shape, 1]) for field in (weight.scale, weight.zero))
        half, from_middle = 1 << weight.bits - 1, from_middle or weight.half_scales
        code = weight.low + half * from_middle
        value = Mapped(("least", code), lambda s, z: (code - z) * s, [scale, zero], np.float32)
        table.alpha, table.read_type, table.min = Joined([value, scale], 2), 1, 1 if from_middle else -half
    if weight.half_scales:
        table.alpha, table.alpha_fp16, table.scale_storage = None, table.alpha, FLOAT16_SCALES
    return table


def half_blob(halves: Lazy) -> Blob:
    """Encode a constant of 16-bit floats. The runtime widens float16 at load; bfloat16 needs a Cast."""
    dtype = DataType.HALF if halves.dtype == np.float16 else DataType.BFLOAT16
    return Blob(dims=halves.shape, dtype=dtype, uint8s=_RawBytes(halves, "u1"))
