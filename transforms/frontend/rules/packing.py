"""Converts the operators on codes that share bytes or words."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from onnx import TensorProto

from onnx2mnn.schema.lazy import Array, Lazy
from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.frontend.rules.casting import decode_floats
from onnx2mnn.transforms.frontend.rules.quantization import dequantize
from onnx2mnn.transforms.ir import Builder, Refusal, Size, Value, dtypes, require, require_supported
from onnx2mnn.transforms.ir.dtypes import FLOAT16, FLOAT32, INT8, INT32, INT64, UINT8
from onnx2mnn.transforms.ir.ops import common_size

UINT4, UINT32 = dtypes.from_onnx(TensorProto.UINT4), np.dtype(np.uint32)

_WIDE = "the runtime has no wider integers; pack into bytes, in groups of at most 31 bits"


def _read_grouping(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int, int]:
    """Return the radix, the codes in a group, and the bits that a group takes."""
    if bits is not None:
        require(1 <= bits <= 8 and radix is None and group_size is None, "bits must be 1 to 8, and stand alone")
        return 1 << bits, 1, bits
    require(radix and group_size and 2 <= radix <= 256 and 0 < group_size < 63, "radix or group_size is out of range")
    assert radix and group_size
    width = (radix**group_size - 1).bit_length()
    if width > 31:
        raise Refusal("limit", f"its groups take {width} bits", _WIDE)
    return radix, group_size, width


def _split_digits(b: Builder, x: Value, radix: int, count: int) -> Value:
    """Split each entry of the last axis into `count` digits, least first."""
    if count == 1:
        return x
    column, places = b.unsqueeze(x, -1), np.arange(count)
    if radix == 2:
        digits = (column >> b.const(places, x.dtype)) & 1
    else:
        digits = column // b.const(radix**places, x.dtype) % radix
    return b.flatten(digits, *range(1, x.rank))


def _join_digits(b: Builder, digits: Value, radix: int, count: int, length: Size) -> Value:
    """Join the last axis into `length` numbers of `count` digits. It is cut or filled with zeros to fit."""
    spare = length * count - b.dim(digits, -1)
    fitted = b.pad(b.cast(digits, INT64), [*[(0, 0)] * (digits.rank - 1), (0, spare)])
    groups = b.reshape(fitted, [*b.dims(digits)[:-1], length, count])
    return b.reduce("sum", groups * b.const(radix ** np.arange(count), INT64), -1)


@rule("Pack", 29, limits="groups and computed words of at most 31 bits")
def pack(
    b: Builder, x: Value, *, axis: int, bits: int | None, radix: int | None, group_size: int | None, output_type: int
) -> Value:
    base, count, width = _read_grouping(bits, radix, group_size)
    dtype, rows = dtypes.from_onnx(output_type), b.move_axis(x, axis, -1)
    require(dtype in (UINT8, UINT32), "output_type must be uint8 or uint32")
    groups, word = (b.dim(rows, -1) + count - 1) // count, dtype.itemsize * 8
    if word == 32 and isinstance(groups, int) and groups * width < 32:
        word = 31
    elif word == 32 and not x.const:
        raise Refusal("limit", "its words may not fit int32", _WIDE)
    stream = _split_digits(b, _join_digits(b, rows, base, count, groups), 2, width)
    return b.move_axis(b.cast(_join_digits(b, stream, 2, word, (groups * width + word - 1) // word), dtype), -1, axis)


@rule("Unpack", 29, limits="groups of at most 31 bits")
def unpack(
    b: Builder, x: Value, count: Value, *, axis: int, bits: int | None, radix: int | None, group_size: int | None
) -> Value:
    base, size, width = _read_grouping(bits, radix, group_size)
    length = b.size(count)
    require(not isinstance(length, int) or length >= 0, "count must not be negative")
    length = b.greatest(length, 0)
    stream = _split_digits(b, b.cast(b.move_axis(x, axis, -1), INT32), 2, x.dtype.itemsize * 8)
    codes = _split_digits(b, _join_digits(b, stream, 2, width, (length + size - 1) // size), base, size)
    return b.move_axis(b.cast(b.take(codes, -1, 0, length), UINT8), -1, axis)


class _GgufBlocks:
    """Reads the fields of GGUF blocks, which are the rows of `data`."""

    def __init__(self, b: Builder, data: Value) -> None:
        self.b, self.data = b, data

    def bytes(self, start: int, count: int) -> Value:
        return self.b.cast(self.b.take(self.data, 1, start, count), INT32)

    def half(self, start: int) -> Value:
        bits = self.bytes(start, 1) | self.bytes(start + 1, 1) << 8
        return self.b.cast(decode_floats(self.b, bits, FLOAT16), FLOAT32)

    def nibbles(self, start: int) -> Value:
        pairs = self.bytes(start, 16)
        return self.b.concat([pairs & 15, pairs >> 4], 1)

    def five_bits(self, start: int) -> Value:
        return _split_digits(self.b, self.bytes(start, 4), 2, 8) << 4 | self.nibbles(start + 4)

    def dequantize(self, codes: Value, dtype: dtypes.DType, zero: int = 0) -> Value:
        """Dequantise codes by their block's scale. Constant codes stay as small as `dtype`."""
        scale = self.b.reshape(self.half(0), [self.b.dim(codes, 0)])
        return dequantize(self.b, self.b.cast(codes, dtype), scale, self.b.const(zero, dtype), axis=0)

    def look_up(self, table: Sequence[float], codes: Value) -> Value:
        return self.b.gather(self.b.const(table, FLOAT32), codes)


_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_POWERS = tuple(2.0 ** (exponent - 128) for exponent in range(256))
_DECODERS: dict[str, Callable[[_GgufBlocks], Value]] = {
    "gguf:q4_0": lambda x: x.dequantize(x.nibbles(2), UINT4, 8),
    "gguf:q4_1": lambda x: x.dequantize(x.nibbles(4), UINT4) + x.half(2),
    "gguf:q5_0": lambda x: x.dequantize(x.five_bits(2), UINT8, 16),
    "gguf:q5_1": lambda x: x.dequantize(x.five_bits(4), UINT8) + x.half(2),
    "gguf:q8_0": lambda x: x.dequantize(x.bytes(2, 32), INT8),
    "gguf:q8_1": lambda x: x.dequantize(x.bytes(4, 32), INT8),
    "gguf:iq4_nl": lambda x: x.look_up(_IQ4, x.nibbles(2)) * x.half(0),
    "gguf:mxfp4": lambda x: x.look_up(_FP4, x.nibbles(1)) * x.look_up(_POWERS, x.bytes(0, 1)),
}


class _DecodedBlocks(Lazy):
    """Decodes constant blocks of any format lazily, with the `onnx` package."""

    def __init__(self, blocks: Lazy, name: str, length: int) -> None:
        super().__init__((blocks.shape[0], length), FLOAT32, ("gguf", name, blocks.key))
        self.blocks, self.name = blocks, name

    def read(self) -> Array:
        return self.part(0, 0, self.shape[0])

    def part(self, axis: int, start: int, stop: int) -> Array:
        from onnx import helper
        from onnx.reference import ReferenceEvaluator

        if axis:
            return super().part(axis, start, stop)
        node = helper.make_node("DequantizePacked", ["x"], ["y"], format=self.name, shape=[stop - start, self.shape[1]])
        return np.asarray(ReferenceEvaluator(node).run(None, {"x": self.blocks.part(0, start, stop).ravel()})[0])  # type: ignore[index]


@rule("DequantizePacked", 29, limits="a computed operand must be Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1, IQ4_NL or MXFP4")
def dequantize_packed(b: Builder, x: Value, *, format: str, shape: list[int], output_dtype: int) -> Value:
    from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS

    require_supported("format", format, GGUF_FORMATS)
    (length, size), dtype = GGUF_BLOCK_SIZES[GGUF_FORMATS[format]], dtypes.from_onnx(output_dtype)
    require(shape and min(shape) >= 0 and shape[-1] % length == 0, f"the shape {shape} is not made of whole blocks")
    require(dtypes.is_float(dtype) and x.dtype == UINT8, "it must take bytes and give floats")
    count = math.prod(shape) // length
    common_size(b.with_rank(x, 1).dims[0], count * size)
    if not count:
        return b.fill(shape, 0, dtype)
    blocks = b.reshape(x, [count, size])
    if format in _DECODERS:
        return b.cast(b.reshape(_DECODERS[format](_GgufBlocks(b, blocks)), shape), dtype)
    if blocks.const is None:
        raise Refusal("not-constant", f"blocks of {format} must be a constant", "make them an initializer")
    return b.const(_DecodedBlocks(blocks.const, format, length).reshape(shape), dtype)
