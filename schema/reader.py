"""Reads tables from bytes that may be damaged, so it checks every offset before it follows it."""

from __future__ import annotations

import struct
from typing import Any, TypeVar

import numpy as np

from onnx2mnn import limits
from onnx2mnn.errors import BadFileError
from onnx2mnn.schema import params  # noqa: F401  (declares the tables that ops refer to by tag)
from onnx2mnn.schema.enums import OP_NAMES
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.table import Field, Table, UnknownTable, fields_of

T = TypeVar("T", bound=Table)

_MAX_DEPTH = 64


def from_bytes(root: type[T], data: bytes | memoryview) -> T:
    """Parse a flatbuffer. Data vectors are views into `data`."""
    reader = _Reader(data)
    return reader.read_table(root, reader.follow(0), 0)


class _Reader:
    def __init__(self, data: bytes | memoryview) -> None:
        self.data = data
        self.tables_left = limits.MAX_TABLES
        self.entries_left = 16 * len(data)  # many tables may point to one long list
        self.strings: dict[int, str] = {}

    def read_scalar(self, code: str, at: int) -> Any:
        if not 0 <= at <= len(self.data) - struct.calcsize(code):
            raise BadFileError("an offset points outside the file, which is truncated or damaged")
        return struct.unpack_from("<" + code, self.data, at)[0]

    def follow(self, at: int) -> int:
        return at + int(self.read_scalar("I", at))

    def read_vector(self, code: str, at: int) -> Array:
        count = self.read_scalar("I", at)
        if at + 4 + count * struct.calcsize(code) > len(self.data):
            raise BadFileError("a vector runs past the end of the file, which is truncated or damaged")
        return np.frombuffer(self.data, "<" + code, count, at + 4)

    def read_list(self, code: str, at: int) -> list[int]:
        vector = self.read_vector(code, at)
        self.spend(len(vector))
        return list(vector.tolist())

    def spend(self, entries: int) -> None:
        self.entries_left -= entries
        if self.entries_left < 0:
            raise BadFileError("its lists overlap far more than a model's do, so it is damaged")

    def read_offsets(self, at: int) -> list[int]:
        return [at + 4 + 4 * i + offset for i, offset in enumerate(self.read_list("I", at))]

    def read_string(self, at: int) -> str:
        if at not in self.strings:
            raw = self.read_vector("B", at)
            self.spend(len(raw))
            self.strings[at] = raw.tobytes().decode("utf-8", "surrogateescape")
        return self.strings[at]

    def read_table(self, table: type[T], at: int, depth: int) -> T:
        self.tables_left -= 1
        if self.tables_left < 0 or depth > _MAX_DEPTH:
            raise BadFileError("it has more tables, or nests them deeper, than the runtime accepts")
        vtable = at - self.read_scalar("i", at)
        slots = (self.read_scalar("H", vtable) - 4) // 2

        def place(slot: int) -> int:
            offset = self.read_scalar("H", vtable + 4 + 2 * slot) if slot < slots else 0
            return at + offset if offset else 0

        values = {}
        for field in fields_of(table).values():
            if where := place(field.slot):
                if field.kind != "union":
                    values[field.name] = self.read_field(field, where, depth + 1)
                elif (tag_at := place(field.slot - 1)) and (tag := self.read_scalar("B", tag_at)):
                    known = Table.by_tag.get(tag)
                    target = self.follow(where)
                    main = self.read_table(known, target, depth + 1) if known else UnknownTable(number=tag)
                    values[field.name] = main
        return table(**values)

    def read_field(self, field: Field, at: int, depth: int) -> Any:
        if field.kind == "scalar":
            value = self.read_scalar(field.code, at)
            return field.target._value2member_map_.get(value, value) if field.target else value
        if field.kind == "op":
            code = self.read_scalar("i", at)
            return OP_NAMES.get(code, f"Op{code}")
        at = self.follow(at)
        match field.kind:
            case "string":
                return self.read_string(at)
            case "strings":
                return [self.read_string(target) for target in self.read_offsets(at)]
            case "list":
                return self.read_list(field.code, at)
            case "data":
                return self.read_vector(field.code, at)
            case "table":
                return self.read_table(field.target, at, depth)
        return [self.read_table(field.target, target, depth) for target in self.read_offsets(at)]
