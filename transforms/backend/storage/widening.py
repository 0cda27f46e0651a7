"""Builds the ops that turn narrow constants back into floats. They are native, or the builder would fold them."""

from __future__ import annotations

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.encode import half_blob
from onnx2mnn.schema.enums import DataType
from onnx2mnn.schema.lazy import Array, Held, Lazy, Mapped, Sliced
from onnx2mnn.schema.net import Blob
from onnx2mnn.schema.quantized import Quantized
from onnx2mnn.transforms.backend.emit.ops import runtime_type
from onnx2mnn.transforms.ir import Builder, Value
from onnx2mnn.transforms.ir.dtypes import FLOAT16, FLOAT32, INT32, UINT8, DType
from onnx2mnn.transforms.ir.ops import Result


def widen_halves(b: Builder, halves: Lazy) -> Value:
    (stored,) = b.native("Const", half_blob(halves), [], Result(FLOAT32, halves.shape))
    return stored if halves.dtype == FLOAT16 else _cast(b, stored, FLOAT32)


def widen_rows(b: Builder, halves: Lazy, indices: Value) -> Value:
    """Widen the rows of a 16-bit matrix at a vector of `indices`, by looking up the bits of each entry."""

    def load_byte(shift: int) -> Value:
        data = Mapped(("byte", shift), lambda part: part.view(np.uint16) >> shift, [halves], UINT8)
        return _cast(b, _load_bytes(b, data, indices), INT32)

    every = Held(np.arange(1 << 16, dtype=np.uint16).view(halves.dtype))
    return b.gather(widen_halves(b, every), b.assume(load_byte(8) * 256 + load_byte(0), bounds=(0, every.size - 1)))


def dequantize_matrix(b: Builder, matrix: Quantized) -> Value:
    """Dequantise the whole matrix. Each axis of the result is split into tiles and their entries."""
    (height, width), (down, across) = matrix.tile, matrix.scale.shape
    codes = b.reshape(_load_codes(b, matrix, None), [down, height, across, width])
    scale, zero = (_load_floats(b, field.reshape([down, 1, across, 1])) for field in _scale_and_zero_point(matrix))
    return (codes - zero) * scale


def dequantize_rows(b: Builder, matrix: Quantized, indices: Value) -> Value:
    """Dequantise the rows at a vector of `indices`. Each is split into tiles and their entries."""
    (height, width), (down, across) = matrix.tile, matrix.scale.shape
    codes = b.reshape(_load_codes(b, matrix, indices), [b.dim(indices, 0), across, width])
    scale, zero = (field.reshape([down, across, 1]) for field in _scale_and_zero_point(matrix))
    middle = float(1 << matrix.bits - 1)

    def select(field: Value) -> Value:
        return b.gather(field, indices // height) if down > 1 else field

    if not matrix.half_scales:
        return (codes - (middle if matrix.is_centred() else select(_load_floats(b, zero)))) * select(
            _load_floats(b, scale)
        )
    rows = (codes - middle) * select(widen_halves(b, scale.astype(FLOAT16)))
    centre = Mapped(("centre", middle), lambda scale, zero: (middle - zero) * scale, [scale, zero], FLOAT16)
    return rows if matrix.is_centred() else rows + select(widen_halves(b, centre))


def _scale_and_zero_point(matrix: Quantized) -> tuple[Lazy, Lazy]:
    """Return the scale, and the zero point of codes that count from 0."""
    return matrix.scale, Mapped(("above", matrix.low), lambda zero: zero - matrix.low, [matrix.zero], np.float32)


def choose_table_bits(bits: int, length: int) -> int:
    """Return the bits that a code takes in a table whose rows have this length, since a row must end on a byte."""
    return next(width for width in range(bits, 9) if length * (width & -width) % 8 == 0)


def _load_codes(b: Builder, matrix: Quantized, indices: Value | None) -> Value:
    """Build the codes of some rows or of all, counted from 0. Their bits are stored as fields of 8, 4, 2 or 1."""
    data = Mapped(("above", matrix.low), lambda codes: codes - matrix.low, [matrix.codes], UINT8)
    bits = choose_table_bits(matrix.bits, matrix.shape[1])
    if bits == 8:
        return _cast(b, _load_bytes(b, data, indices), FLOAT32)
    widths = [width for width in (4, 2, 1) if bits & width]
    codes, *lower = (_load_field(b, data, indices, width, bits % width) for width in widths)
    for width, field in zip(widths[1:], lower):
        codes = (codes << width) + field
    return b.cast(codes, FLOAT32)


def _load_field(b: Builder, data: Lazy, indices: Value | None, width: int, lowest: int) -> Value:
    """Build `width` bits of each code, from bit `lowest`. A byte holds one field from each equal part of a row."""
    shifts, mask, length = range(8 - width, -1, -width), (1 << width) - 1, data.shape[1] * width // 8
    parts = [Sliced(data, 1, start, start + length) for start in range(0, data.shape[1], length)]

    def pack(*codes: Array) -> Array:
        return np.asarray(sum((part >> lowest & mask) << shift for part, shift in zip(codes, shifts)))

    packed = _cast(b, _load_bytes(b, Mapped(("fields", width, lowest), pack, parts, UINT8), indices), INT32)
    return b.concat([packed >> shifts[0], *(packed >> shift & mask for shift in shifts[1:-1]), packed & mask], 1)


def _load_bytes(b: Builder, data: Lazy, indices: Value | None) -> Value:
    blob = Blob(dims=data.shape, dtype=DataType.UINT8, uint8s=data)
    (stored,) = b.native("Const", blob, [], Result(UINT8, data.shape))
    return stored if indices is None else b.gather(stored, indices)


def _load_floats(b: Builder, data: Lazy) -> Value:
    """Build a float constant that no option will round."""
    return b.native("Const", Blob(dims=data.shape, float32s=data), [], Result(FLOAT32, data.shape))[0]


def _cast(b: Builder, x: Value, to: DType) -> Value:
    return b.native("Cast", params.Cast(target=runtime_type(to)), [x], Result(to, x.shape))[0]
