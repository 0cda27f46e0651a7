"""Writes tables with the flatbuffers library, and streams large vectors after them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import flatbuffers
import numpy as np

from onnx2mnn.schema.enums import OP_CODES
from onnx2mnn.schema.lazy import Held, Lazy, make_contiguous
from onnx2mnn.schema.table import Field, Table, fields_of

_INLINE_BYTES = 256
_ALIGNMENT = 8
_OFFSET = "I"
_SLOT_WRITERS = {
    "i": "PrependInt32Slot",
    "f": "PrependFloat32Slot",
    "?": "PrependBoolSlot",
    "b": "PrependInt8Slot",
    _OFFSET: "PrependUOffsetTRelativeSlot",
}


class _Template(NamedTuple):
    """Records how tables with the same slots lie in memory."""

    packer: struct.Struct
    places: list[tuple[int, tuple[int, str]]]
    vtable: int


class Encoded:
    """Lays out a root table as a file. Its size is known before any lazy vector is read."""

    def __init__(self, root: Table) -> None:
        self._builder = flatbuffers.Builder(1 << 16)
        self._shared: dict[Hashable, int] = {}
        self._templates: dict[Hashable, _Template] = {}
        self._appended: list[tuple[int, Lazy]] = []
        self._tail = 0
        self.table_count = 0
        offset = self._write_table(root)
        self._builder.Prep(_ALIGNMENT, 0)
        self._builder.Finish(offset)
        self._head = bytes(self._builder.Output())
        self.size = len(self._head) + self._tail

    def chunks(self) -> Iterator[bytes | memoryview]:
        """Yield the file's bytes, in order, reading one window of one vector at a time."""
        yield self._head
        for padding, data in self._appended:
            yield bytes(padding) + struct.pack("<I", data.size)
            yield from raw_chunks(data)
            yield _make_trailer(data)

    def _write_table(self, table: Table) -> int:
        self.table_count += 1
        fields = fields_of(type(table))
        slots: dict[tuple[int, str], Any] = {}
        for name, value in table.__dict__.items():
            field = fields[name]
            if field.kind == "scalar":
                if value != field.default:
                    slots[field.slot, field.code] = value
            elif value is not None:
                slots[field.slot, field.code if field.kind == "op" else _OFFSET] = self._write_field(field, value)
                if field.kind == "union":
                    slots[field.slot - 1, "b"] = value.tag
        return self._write_once((*slots.items(),), self._write_slots, slots)

    def _write_slots(self, slots: dict[tuple[int, str], Any]) -> int:
        """Write a table. The library lays out the first with these slots; copying that is twice as fast."""
        template = self._templates.get(shape := (*slots,))
        if template is None:
            self._templates[shape], offset = self._write_template(slots)
            return offset
        offset = self._builder.Offset() + template.packer.size
        values = [offset - at - slots[slot] if slot[1] == _OFFSET else slots[slot] for at, slot in template.places]
        return self._put(template.packer.pack(template.vtable - offset, *values))

    def _write_template(self, slots: dict[tuple[int, str], Any]) -> tuple[_Template, int]:
        builder, start = self._builder, self._builder.Offset()
        builder.StartObject(max([slot for slot, _ in slots], default=-1) + 1)
        ends = {}
        for slot, code in sorted(slots, key=lambda pair: (pair[1] in "?b", pair[0])):
            getattr(builder, _SLOT_WRITERS[code])(slot, slots[slot, code], None)
            ends[slot, code] = builder.Offset()
        offset = int(builder.EndObject())
        places = sorted((offset - end, slot) for slot, end in ends.items())
        codes = "".join(code for _, (_, code) in places)
        packer = struct.Struct(f"<i{offset - start - struct.calcsize('<i' + codes)}x{codes}")
        vtable = offset + struct.unpack_from("<i", builder.Bytes, len(builder.Bytes) - offset)[0]
        builder.Prep(4, 0)
        return _Template(packer, places, vtable), offset

    def _put(self, raw: bytes) -> int:
        """Write bytes, of which there must be a multiple of four so that what follows is aligned."""
        builder = self._builder
        if builder.head < len(raw):
            builder.Prep(4, len(raw))
        builder.head -= len(raw)
        builder.Bytes[builder.head : builder.head + len(raw)] = raw
        return len(builder.Bytes) - int(builder.head)

    def _write_field(self, field: Field, value: Any) -> int:
        match field.kind:
            case "op":
                return OP_CODES[value]
            case "list":
                return self._write_vector(struct.pack(f"<{len(value)}{field.code}", *value), len(value))
            case "string":
                return self._write_string(value)
            case "table" | "union":
                return self._write_table(value)
            case "strings":
                return self._write_offsets([self._write_string(text) for text in value])
            case "tables":
                return self._write_offsets([self._write_table(table) for table in value])
        data = (value if isinstance(value, Lazy) else Held(np.asarray(value))).astype("<" + field.code)
        if data.nbytes <= _INLINE_BYTES:
            return self._write_vector(data.read().tobytes() + _make_trailer(data), data.size)
        return self._write_once(data.reshape([data.size]).key, self._append, data)

    def _write_once(self, key: Hashable, build: Callable[..., int], *arguments: Any) -> int:
        """Write a string, vector or table unless an equal one was written: many places may point to one."""
        offset = self._shared.get(key)
        if offset is None:
            offset = self._shared[key] = build(*arguments)
        return offset

    def _write_string(self, text: str) -> int:
        raw = text.encode("utf-8", "surrogateescape")
        return self._write_vector(raw + b"\0", len(raw))

    def _write_vector(self, raw: bytes, count: int) -> int:
        return self._write_once((raw, count), self._place, raw, count)

    def _place(self, raw: bytes, count: int) -> int:
        if count and len(raw) == 8 * count:
            self._builder.Prep(8, len(raw))
        return self._put(count.to_bytes(4, "little") + raw + bytes(-len(raw) % 4))

    def _write_offsets(self, offsets: Sequence[int]) -> int:
        end = self._builder.Offset() + 4 * len(offsets)
        relative = end - 4 * np.arange(len(offsets)) - np.array(offsets, np.int64)
        return self._place(relative.astype("<u4").tobytes(), len(offsets))

    def _append(self, data: Lazy) -> int:
        """Reserve room after the tables. The builder counts offsets back from their end, so this one is negative."""
        padding = -(self._tail + 4) % _ALIGNMENT
        start = self._tail + padding
        self._appended.append((padding, data))
        self._tail = start + 4 + data.nbytes + len(_make_trailer(data))
        return -min(start, 2**31)  # a file past 2 GiB is never written, but its size must still be reported


def _make_trailer(data: Lazy) -> bytes:
    """Return the zeros that follow a vector of floats. They are the way round the quirk `gpu-bias-overreads`."""
    return bytes(-data.nbytes % 16 if data.dtype == np.float32 else 0)


def raw_chunks(data: Lazy) -> Iterator[memoryview]:
    """Yield the bytes of `data` in row-major order."""
    for window in data.windows():
        if window.size:
            yield make_contiguous(window).reshape(-1).view(np.uint8).data


def to_bytes(root: Table) -> bytes:
    """Serialise a small table, such as the metadata block, into a flatbuffer in memory."""
    return b"".join(Encoded(root).chunks())
