"""Writing tables. The flatbuffers library builds them; large vectors bypass it and are streamed after them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import flatbuffers
import numpy as np

from onnx2mnn.schema.lazy import Array, Held, Lazy
from onnx2mnn.schema.table import Field, Table, fields_of

_INLINE_BYTES = 256
_ALIGNMENT = 8
_SLOT_WRITERS = {"i": "PrependInt32Slot", "f": "PrependFloat32Slot", "?": "PrependBoolSlot", "b": "PrependInt8Slot"}


class Encoded:
    """A root table laid out as a file. Its size is known before any lazy vector is read."""

    def __init__(self, root: Table) -> None:
        self._builder = flatbuffers.Builder(1 << 16)
        self._shared: dict[Hashable, int] = {}
        self._appended: list[tuple[int, Lazy]] = []
        self._tail = 0
        self.table_count = 0
        offset = self._table(root)
        self._builder.Prep(_ALIGNMENT, 0)
        self._builder.Finish(offset)
        self._head = bytes(self._builder.Output())
        self.size = len(self._head) + self._tail

    def chunks(self) -> Iterator[bytes | memoryview]:
        """The file's bytes, in order, reading one window of one vector at a time."""
        yield self._head
        for padding, data in self._appended:
            yield bytes(padding) + struct.pack("<I", data.size)
            yield from raw_chunks(data)

    def _table(self, table: Table) -> int:
        self.table_count += 1
        fields = fields_of(type(table))
        slots: list[tuple[Field, Any]] = []
        for name, value in vars(table).items():
            field = fields[name]
            if field.kind == "scalar":
                if value != field.default:
                    slots.append((field, value))
            elif value is not None:
                slots.append((field, self._reference(field, value)))
                if field.kind == "union":
                    slots.append((Field("", field.slot - 1, "scalar", "b"), value.tag))
        return self._once((type(table), *[(field.slot, value) for field, value in slots]), self._finish_table, slots)

    def _finish_table(self, slots: list[tuple[Field, Any]]) -> int:
        builder = self._builder
        builder.StartObject(max([field.slot for field, _ in slots], default=-1) + 1)
        for field, value in sorted(slots, key=_widest_first):
            if field.kind in ("scalar", "op"):
                getattr(builder, _SLOT_WRITERS[field.code])(field.slot, value, None)
            else:
                builder.PrependUOffsetTRelativeSlot(field.slot, value, None)
        return int(builder.EndObject())

    def _reference(self, field: Field, value: Any) -> int:
        match field.kind:
            case "op":
                return int(field.target[value])
            case "list":
                return self._vector(struct.pack(f"<{len(value)}{field.code}", *value), len(value), field.code)
            case "string":
                return self._string(value)
            case "table" | "union":
                return self._table(value)
            case "strings":
                return self._offsets([self._string(text) for text in value])
            case "tables":
                return self._offsets([self._table(table) for table in value])
        data = (value if isinstance(value, Lazy) else Held(np.asarray(value))).astype("<" + field.code)
        if data.nbytes <= _INLINE_BYTES:
            return self._vector(data.read().tobytes(), data.size, field.code)
        return self._once(data.reshape([data.size]).key, self._append, data)

    def _once(self, key: Hashable, build: Callable[..., int], *arguments: Any) -> int:
        """Equal strings, vectors and tables are stored once: a flatbuffer may point to one from many places."""
        offset = self._shared.get(key)
        if offset is None:
            offset = self._shared[key] = build(*arguments)
        return offset

    def _string(self, text: str) -> int:
        return self._once(text, self._builder.CreateString, text, "utf-8", "surrogateescape")

    def _vector(self, raw: bytes, count: int, code: str) -> int:
        return self._once((raw, count), self._place, raw, count, struct.calcsize(code))

    def _place(self, raw: bytes, count: int, width: int) -> int:
        builder = self._builder
        builder.StartVector(width, count, width)
        builder.head -= len(raw)
        builder.Bytes[builder.head : builder.head + len(raw)] = raw
        return int(builder.EndVector())

    def _offsets(self, offsets: Sequence[int]) -> int:
        self._builder.Prep(4, 4 * len(offsets))
        end = self._builder.Offset() + 4 * len(offsets)
        relative = end - 4 * np.arange(len(offsets)) - np.array(offsets, np.int64)
        return self._place(relative.astype("<u4").tobytes(), len(offsets), 4)

    def _append(self, data: Lazy) -> int:
        """Reserve room after the tables. The builder counts offsets back from their end, so this one is negative."""
        padding = -(self._tail + 4) % _ALIGNMENT
        start = self._tail + padding
        self._appended.append((padding, data))
        self._tail = start + 4 + data.nbytes
        return -min(start, 2**31)  # a file past 2 GiB is never written, but its size must still be reported


def _widest_first(slot: tuple[Field, Any]) -> tuple[bool, int]:
    return slot[0].kind == "scalar" and slot[0].code in "?b", slot[0].slot


def raw_chunks(data: Lazy) -> Iterator[memoryview]:
    """The bytes of `data` in row-major order."""
    for window in data.windows():
        if window.size:
            yield _contiguous(window).reshape(-1).view(np.uint8).data


def _contiguous(array: Array) -> Array:
    """`np.ascontiguousarray`, in strips: copying a transposed matrix in one go misses the cache on every element."""
    matrix = array.squeeze()
    if matrix.ndim != 2 or array.flags.c_contiguous:
        return np.ascontiguousarray(array)
    result = np.empty(matrix.shape, matrix.dtype)
    for start in range(0, matrix.shape[1], 64):
        result[:, start : start + 64] = matrix[:, start : start + 64]
    return result


def to_bytes(root: Table) -> bytes:
    """A small table, such as the metadata block, as a flatbuffer in memory."""
    return b"".join(Encoded(root).chunks())
