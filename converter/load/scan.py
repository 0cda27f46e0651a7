"""Reads a model file without its weights, by walking the protobuf wire format.

A large tensor's data stays in the file, and the tensor is rewritten to refer to it as external data. Messages too
small to hold such a tensor are copied without a look inside.
"""

from __future__ import annotations

import re
from typing import Any

from onnx import AttributeProto, ModelProto, TensorProto

from onnx2mnn import limits
from onnx2mnn.converter.load.faults import FETCH_AGAIN, ReadFault, too_deep, too_large
from onnx2mnn.converter.load.sources import ByteSource, read
from onnx2mnn.onnx_library import encode_field_head

SMALL_BYTES = 4096
IN_MODEL_FILE = "\0"  # no file has this name

# The fields that can lead to a tensor, by number.
_CHILDREN: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
_DATA_TYPE, _FLOAT_DATA, _RAW_DATA, _DOUBLE_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 2, 4, 9, 10, 13, 14
_PACKED_AS_RAW = {
    _FLOAT_DATA: (TensorProto.FLOAT, TensorProto.COMPLEX64),
    _DOUBLE_DATA: (TensorProto.DOUBLE, TensorProto.COMPLEX128),
}
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_MESSAGE_TAGS = bytes(range(_SIZED, 256, 8))
_MAX_MESSAGE_DEPTH = 100  # as in protobuf
_BUFFER_BYTES = 8192
_LONGEST_HEADER = 20
_MAX_LEAF_FIELDS = 64  # a tensor or an attribute with more is a long list of numbers or strings
_LISTED_NUMBERS = re.compile(rb"(?:\x40[\x80-\xff]{0,9}[\x00-\x7f]|\x3d.{4})*", re.DOTALL)
"""A run of an attribute's `ints` and `floats`. A tree ensemble has millions, and they are not counted as entries."""


def damaged(detail: str = "") -> ReadFault:
    return ReadFault(f"it is damaged, or is not an ONNX model{detail}", FETCH_AGAIN)


def read_skeleton(source: ByteSource) -> bytes:
    """Return the serialised model, less the data of its large tensors."""
    data = _Scanner(source).scan_message("model", 0, source.size, 0)
    # Two bytes of an empty message become 200 in memory. Each starts with a tag, which gives a cheap upper bound.
    most = limits.MAX_STRUCTURE_FIELDS
    if len(data) > 2 * most and len(data) - len(data.translate(None, _MESSAGE_TAGS)) > most:
        audit(source)
    return data


def audit(source: ByteSource) -> None:
    """Walk every message, however small, and raise the first fault that shows."""
    _Scanner(source).audit(ModelProto.DESCRIPTOR, 0, source.size, 0)


class _Scanner:
    """Walks the fields of a serialised model, and counts them against the limits."""

    def __init__(self, source: ByteSource) -> None:
        self.source = source
        self.buffer, self.base = bytearray(), 0
        self.fields_left, self.bytes_left = limits.MAX_STRUCTURE_FIELDS, limits.MAX_STRUCTURE_BYTES

    def read_field(self, at: int, end: int) -> tuple[int, int, int, int]:
        """Read the field at `at`: its number, its wire type, its value or the start of its payload, and its end."""
        self.fields_left -= 1
        if self.fields_left < 0:
            raise too_large(f"{limits.MAX_STRUCTURE_FIELDS:,} nodes, values and other entries")
        if not 0 <= at - self.base <= len(self.buffer) - _LONGEST_HEADER:
            self.buffer, self.base = read(self.source, at, min(_BUFFER_BYTES, self.source.size - at)), at
            self.buffer += bytes(_LONGEST_HEADER if at + _BUFFER_BYTES >= self.source.size else 0)
        tag, index = _read_varint(self.buffer, at - self.base)
        wire = tag & 7
        if tag < 8 or wire not in (_SIZED, _VARINT, _FIXED32, _FIXED64):
            raise damaged(f" (at byte {at:,})")
        value, index = (
            _read_varint(self.buffer, index) if wire in (_SIZED, _VARINT) else (4 if wire == _FIXED32 else 8, index)
        )
        start = self.base + index
        value, stop = (value, start) if wire == _VARINT else (start, start + value)
        if stop > end:
            if end == self.source.size:
                raise ReadFault(f"it is truncated: it has {end:,} bytes of at least {stop:,}", FETCH_AGAIN)
            raise damaged(f" (at byte {at:,})")
        return tag >> 3, wire, value, stop

    def copy(self, start: int, stop: int) -> bytearray:
        self.bytes_left -= stop - start
        if self.bytes_left < 0:
            raise ReadFault(
                f"over {limits.MAX_STRUCTURE_BYTES >> 20} MiB of it is not plain tensor data, which is the limit",
                "save its weights as raw or external data",
            )
        if self.base <= start and stop <= min(self.base + len(self.buffer), self.source.size):
            return self.buffer[start - self.base : stop - self.base]
        return read(self.source, start, stop - start)

    def scan_message(self, kind: str, at: int, end: int, graphs: int) -> bytes:
        if kind == "tensor":
            return self.scan_tensor(at, end)
        if graphs > limits.MAX_NESTING + 1:
            raise too_deep()
        children, pieces, copied, count = _CHILDREN[kind], list[bytes | bytearray](), at, 0
        while at < end and (kind != "attribute" or count < _MAX_LEAF_FIELDS):
            number, wire, start, stop = self.read_field(at, end)
            if wire == _SIZED and stop - start > SMALL_BYTES and (child := children.get(number)):
                pieces.append(self.copy(copied, at))
                inner = self.scan_message(child, start, stop, graphs + (child == "graph"))
                pieces += encode_field_head(number, len(inner)), inner
                copied = stop
            at, count = stop, count + 1
        return b"".join([*pieces, self.copy(copied, end)])

    def audit(self, descriptor: Any, at: int, end: int, depth: int) -> None:
        if depth >= _MAX_MESSAGE_DEPTH:
            raise too_deep()
        fields = descriptor.fields_by_number
        while at < end:
            number, wire, start, at = self.read_field(at, end)
            if wire == _SIZED and start < at and number in fields and (inner := fields[number].message_type):
                self.audit(inner, start, at, depth + 1)
            elif wire != _SIZED and descriptor is AttributeProto.DESCRIPTOR:
                run = _LISTED_NUMBERS.match(self.buffer, at - self.base, end - self.base)
                at += len(run[0]) if run else 0

    def scan_tensor(self, first: int, end: int) -> bytes:
        """Cut the data out of a large tensor. An unusual one is kept whole, for protobuf and later checks to judge."""
        at, data_type, payloads = first, 0, []
        for _ in range(_MAX_LEAF_FIELDS):
            if at == end:
                break
            number, wire, value, stop = self.read_field(at, end)
            if number == _DATA_TYPE and wire == _VARINT:
                data_type = value
            elif number in (_RAW_DATA, *_PACKED_AS_RAW, _EXTERNAL_DATA) or (number == _DATA_LOCATION and value):
                payloads.append((number, wire, at, value, stop))
            at = stop
        if at == end and len(payloads) == 1:
            number, wire, header, start, stop = payloads[0]
            plain = number == _RAW_DATA or data_type in _PACKED_AS_RAW.get(number, ())
            if plain and wire == _SIZED and stop - start > SMALL_BYTES:
                place = set_external_data(TensorProto(), IN_MODEL_FILE, start, stop - start).SerializeToString()
                return b"".join([self.copy(first, header), self.copy(stop, end), place])
        return bytes(self.copy(first, end))


def set_external_data(tensor: TensorProto, location: str, offset: int, length: int) -> TensorProto:
    """Make `tensor` refer to external data."""
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in ("location", location), ("offset", offset), ("length", length):
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def _read_varint(data: bytearray, at: int) -> tuple[int, int]:
    value = data[at]
    if value < 128:
        return value, at + 1
    value &= 127
    for index in range(1, 10):
        value |= (data[at + index] & 127) << 7 * index
        if data[at + index] < 128:
            return value, at + index + 1
    raise damaged()
