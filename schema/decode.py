"""Decodes the weights of constants and convolutions into arrays, whichever way the file stores them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from onnx2mnn import limits
from onnx2mnn.errors import BadFileError
from onnx2mnn.schema.encode import BYTES, DENSE, FLOAT16_SCALES, HALVES, SPARSE
from onnx2mnn.schema.enums import DataType, member_name
from onnx2mnn.schema.lazy import Array, Lazy
from onnx2mnn.schema.net import Blob, is_external
from onnx2mnn.schema.params import SWAPPED_GATES, CodedWeights, Conv, Conv3D, Lstm

if TYPE_CHECKING:
    from onnx2mnn.schema.file import ModelFile

_BLOB_STORAGE = {
    DataType.FLOAT: ("float32s", "<f4"),
    DataType.INT32: ("int32s", "<i4"),
    DataType.INT8: ("int8s", "i1"),
    DataType.UINT8: ("uint8s", "u1"),
    DataType.HALF: ("uint8s", "<f2"),
    DataType.BFLOAT16: ("uint8s", "<u2"),
}


class ConvWeights(NamedTuple):
    """Holds a convolution's weight and bias as flat float32 arrays.

    The weight is in OIHW order (IOHW for a deconvolution). An absent one is empty.
    """

    weight: Array
    bias: Array


def decode_blob(blob: Blob, file: ModelFile) -> Array:
    """Decode a constant into an array of its shape.

    Halves and bfloat16 are widened to float32; other types are views of the file.
    """
    if blob.dtype not in _BLOB_STORAGE:
        raise BadFileError(f"the runtime cannot load a constant of type {member_name(blob.dtype)}")
    field, dtype = _BLOB_STORAGE[blob.dtype]
    shape = tuple(blob.dims or ())
    data = _read_external(blob.external, file)[0] if is_external(blob.external) else getattr(blob, field)
    values = _view_as(data, dtype)
    if len(shape) > limits.MAX_RANK or min(shape, default=0) < 0 or values.size < math.prod(shape):
        raise BadFileError(f"a constant of shape {list(shape)} holds {values.size} values")
    values = values[: math.prod(shape)].reshape(shape)
    if blob.dtype == DataType.BFLOAT16:
        return np.asarray(values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32) if blob.dtype == DataType.HALF else values


def decode_lstm(table: Lstm, file: ModelFile) -> list[Array]:
    """Decode the weights in an LSTM's table as the operands W, R and B that the op would otherwise have."""
    size = table.hidden_size
    arrays = [decode_blob(blob, file) for blob in (table.weight, table.recurrence, table.bias) if blob]
    counts = [array.size for array in arrays]
    if size < 1 or counts[1:] != [4 * size * size, 4 * size] or not counts[0] or counts[0] % (4 * size):
        raise BadFileError("the table of an LSTM does not hold its three weights, each on its own")
    weight, recurrence, bias = (array.reshape(4, -1)[list(SWAPPED_GATES)].reshape(1, 4 * size, -1) for array in arrays)
    return [weight, recurrence, bias[..., 0]]


def decode_pair(
    first: Array | Lazy | None, second: Array | Lazy | None, external: Sequence[int] | None, file: ModelFile
) -> tuple[Array, Array]:
    """Return the two vectors of a Scale, a LayerNorm or a float convolution, from the table or the `.weight` file."""
    if is_external(external):
        first, second = _read_external(external, file)[:2]
    return _view_as(first, "<f4"), _view_as(second, "<f4")


def decode_conv_weights(conv: Conv | Conv3D, file: ModelFile) -> ConvWeights:
    """Decode a convolution's weight and bias, as the runtime expands them at load."""
    if isinstance(conv, Conv3D) or conv.coded is None:
        return ConvWeights(*decode_pair(conv.weight, conv.bias, conv.external, file))
    coded = conv.coded
    halved_scales = coded.scale_storage == FLOAT16_SCALES
    buffer, bias, index = coded.buffer, conv.bias, coded.index
    alpha = coded.alpha_fp16 if halved_scales else coded.alpha
    if is_external(conv.external) and buffer is None:
        buffer, alpha, outer_bias, outer_index = _read_external(conv.external, file)
        bias = bias if _view_as(bias, "<f4").size else outer_bias
        index = outer_index if outer_index.size else index
    raw, scales = _view_as(buffer, "u1"), _view_as(alpha, "<f2" if halved_scales else "<f4").astype(np.float32)
    if index is not None:
        weight = _expand_sparse(coded.weight_size, _view_as(index, "<u4"), scales)
    elif coded.type == HALVES:
        weight = _view_as(raw, "<f2").astype(np.float32)
    elif raw.size or conv.weight is None:
        weight = _dequantize(coded, _decode_integers(coded, raw, scales), scales)
    else:
        weight = _view_as(conv.weight, "<f4")
    return ConvWeights(weight, _view_as(bias, "<f4"))


def weight_bits(conv: Conv, file: ModelFile) -> int:
    """Return the width of a convolution's stored weights. Sparse codings count as bytes."""
    coded = conv.coded
    if coded is None or coded.type != DENSE:
        return 32 if coded is None or coded.index is not None else 16 if coded.type == HALVES else 8
    outside = coded.buffer is None and is_external(conv.external)
    stream = _Cursor(_view_as(_read_external(conv.external, file)[0] if outside else coded.buffer, "u1"))
    stream.take(stream.take_number("u1"), "<u4" if coded.shape_int32 else "<u2")
    return max(1, ((stream.take_number("u1") or 256) - 1).bit_length())


def _read_external(external: Sequence[int] | None, file: ModelFile) -> list[Array]:
    """Read the four consecutive byte runs that `external` lists after its offset. Absent ones are empty."""
    offset, *sizes = external or (0,)
    parts = []
    for size in [*sizes, 0, 0, 0][:4]:
        parts.append(file.external(offset, size) if size else np.empty(0, np.uint8))
        offset += size
    return parts


def _view_as(data: Array | Lazy | None, dtype: DTypeLike) -> Array:
    """View the bytes of `data` as a flat array of `dtype`."""
    raw = np.empty(0, np.uint8) if data is None else np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    return raw[: raw.size - raw.size % np.dtype(dtype).itemsize].view(dtype)


def _check_count(count: int) -> int:
    if not 0 < count <= limits.MAX_EXECUTOR_TENSOR_BYTES // 4:
        raise BadFileError(f"a convolution claims {count} weights")
    return count


def _expand_sparse(count: int, places: Array, values: Array) -> Array:
    if places.size != values.size or places.max(initial=0) >= _check_count(count):
        raise BadFileError("the positions of a convolution's sparse weights do not fit their values")
    weight = np.zeros(count, np.float32)
    weight[places] = values
    return weight


def _dequantize(coded: CodedWeights, integers: Array, alpha: Array) -> Array:
    """Compute `integer * scale + offset`, with one scale, or one (minimum, scale) pair, for each block."""
    legacy = coded.type == BYTES and coded.min == 0 and abs(coded.quant_scale) < 1e-6
    asymmetric = coded.read_type != 0 or legacy
    blocks = alpha.size // (2 if asymmetric else 1)
    if not blocks or integers.size % blocks:
        raise BadFileError(f"{integers.size} coded weights do not divide into {blocks} blocks")
    factor = np.float32(1 if legacy or coded.has_int_scale else coded.quant_scale)
    weight = integers.reshape(blocks, -1).astype(np.float32)
    if asymmetric:
        minimum, scale = alpha[0 : 2 * blocks : 2, None], alpha[1::2, None]
        weight *= scale * factor
        weight += (minimum - np.float32(min(coded.min or -128, 0)) * scale) * factor
    else:
        weight *= alpha[:, None] * factor
    return weight.reshape(-1)


def _decode_integers(coded: CodedWeights, raw: Array, alpha: Array) -> Array:
    if coded.type == BYTES:
        return raw.view(np.int8)
    if coded.type not in (DENSE, SPARSE):
        raise BadFileError(f"a convolution's weights have the unknown coding {coded.type}")
    stream = _Cursor(raw)
    shape = stream.take(stream.take_number("u1"), "<u4" if coded.shape_int32 else "<u2").tolist() or [0]
    count = _check_count(math.prod(shape))
    if coded.type == DENSE:
        return stream.take_coded(count)[0]
    stored = stream.take_number("<u4")
    places = np.cumsum(stream.take_bits(stored, stream.take_number("u1")), dtype=np.int64)
    values, bits = stream.take_coded(stored)
    if places.max(initial=0) >= count:
        raise BadFileError("a convolution's sparse weights lie outside its shape")
    integers = np.zeros((shape[0], count // shape[0]), np.int8)
    if alpha.size == 2 * shape[0]:  # the gaps hold the integer that stands for zero in their block
        with np.errstate(all="ignore"):
            steps = np.where(alpha[1::2] > 1e-6, -alpha[0::2] / alpha[1::2], 0)
            integers[:] = (np.trunc(steps + np.copysign(0.5, steps)) - (1 << bits - 1)).astype(np.int64)[:, None]
    integers.reshape(-1)[places] = values
    return integers.reshape(-1)


class _Cursor:
    """Reads a buffer of coded weights from front to back."""

    def __init__(self, raw: Array) -> None:
        self.rest = raw

    def take(self, count: int, dtype: DTypeLike) -> Array:
        size = count * np.dtype(dtype).itemsize
        if size > self.rest.size:
            raise BadFileError("a convolution's coded weights are truncated")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken.view(dtype)

    def take_number(self, dtype: DTypeLike) -> int:
        return int(self.take(1, dtype)[0])

    def take_bits(self, count: int, width: int) -> Array:
        """Read `count` unsigned numbers of `width` bits each, most significant bit first."""
        if not 1 <= width <= 8:
            raise BadFileError(f"a convolution's weights are coded in {width} bits")
        raw = self.take(-(-count * width // 8), "u1")
        if width == 8:
            return raw
        groups = np.pad(raw, (0, -raw.size % width)).reshape(-1, width)  # `width` bytes hold eight numbers
        numbers = np.empty((len(groups), 8), np.uint8)
        for position in range(8):
            byte, skipped = divmod(position * width, 8)
            aligned = groups[:, byte] << skipped
            if skipped + width > 8:
                aligned |= groups[:, byte + 1] >> 8 - skipped
            numbers[:, position] = aligned >> 8 - width
        return numbers.reshape(-1)[:count]

    def take_coded(self, count: int) -> tuple[Array, int]:
        """Read a codebook and then `count` positions in it, and return the values and the width of a position."""
        book = np.sort(self.take(self.take_number("u1") or 256, "i1"))
        width = max(1, (book.size - 1).bit_length())
        positions = self.take_bits(count, width)
        if positions.max(initial=0) >= book.size:
            raise BadFileError("a convolution's coded weights point outside their codebook")
        if (np.diff(book) == 1).all():  # an addition is several times faster than a look-up
            return positions.view(np.int8) + book[0], width
        return book[positions], width
