"""Declares flatbuffer tables as classes: the fields' order gives slots, and annotations wire types."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar, dataclass_transform

from onnx2mnn.schema.enums import ByteEnum
from onnx2mnn.schema.lazy import Array, Lazy

# A vector that is None is absent from the file, which the runtime tells from an empty one.
# Index vectors are read as lists. Data vectors are read as arrays, and may be written from lazy ones.
Ints: TypeAlias = Sequence[int] | None
Longs: TypeAlias = Sequence[int] | None
FloatData: TypeAlias = Array | Lazy | None
IntData: TypeAlias = Array | Lazy | None
LongData: TypeAlias = Array | Lazy | None
ByteData: TypeAlias = Array | Lazy | None
UByteData: TypeAlias = Array | Lazy | None
HalfData: TypeAlias = Array | Lazy | None
Byte: TypeAlias = int
OpName: TypeAlias = str
"""An op's type: a key of `OP_CODES` here, and its number in the file."""
Unused: TypeAlias = None
"""A slot that is neither read nor written."""

FieldKind = Literal["scalar", "op", "string", "strings", "list", "data", "table", "tables", "union"]

_STRUCT_CODES: dict[FieldKind, dict[str, str]] = {
    "scalar": {"int": "i", "float": "f", "bool": "?", "Byte": "b"},
    "list": {"Ints": "i", "Longs": "q"},
    "data": {"FloatData": "f", "IntData": "i", "LongData": "q", "ByteData": "b", "UByteData": "B", "HalfData": "e"},
    "op": {"OpName": "i"},
    "string": {"str": ""},
    "strings": {"Sequence[str]": ""},
    "union": {"Table": ""},
}
"""The annotations that declare each kind of field, with their `struct` codes."""


class Field(NamedTuple):
    name: str
    slot: int
    kind: FieldKind
    code: str = ""
    """The `struct` code of a scalar, or of a vector's elements."""
    target: Any = None
    """The class of a nested table or of an enumeration."""
    default: Any = None


@dataclass_transform(kw_only_default=True, eq_default=False)
class Table:
    """Holds the fields of a flatbuffer table, which a subclass declares.

    Only the fields that were given are written; `tag` is its number as an op's parameter.
    """

    tag: ClassVar[int] = 0
    by_tag: ClassVar[dict[int, type[Table]]] = {}

    def __init_subclass__(cls, tag: int = 0) -> None:
        if tag:
            cls.tag = tag
            Table.by_tag[tag] = cls

    def __init__(self, **fields: Any) -> None:
        self.__dict__ = fields

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


class UnknownTable(Table):
    """Stands for an op's parameter of a type that is not declared here."""

    number: int = 0


T = TypeVar("T", bound=Table)


def changed(table: T, **fields: Any) -> T:
    """Return a copy of a table with other values in these fields. Ops may share the original."""
    return type(table)(**vars(table) | fields)


_LAYOUTS: dict[type[Table], dict[str, Field]] = {}


def fields_of(table: type[Table]) -> dict[str, Field]:
    """Return the wire layout of `table`, by field name."""
    if table not in _LAYOUTS:
        scope = vars(sys.modules[table.__module__])
        fields, slot = {}, 0
        for name, annotation in table.__annotations__.items():
            if annotation != "Unused":
                kind, code, target = _parse_annotation(annotation.removesuffix(" | None"), scope)
                slot += kind == "union"  # the slot before a union holds its tag
                fields[name] = Field(name, slot, kind, code, target, getattr(table, name))
            slot += 1
        _LAYOUTS[table] = fields
    return _LAYOUTS[table]


def _parse_annotation(annotation: str, scope: dict[str, Any]) -> tuple[FieldKind, str, Any]:
    for kind, codes in _STRUCT_CODES.items():
        if annotation in codes:
            return kind, codes[annotation], None
    if annotation.startswith("Sequence["):
        return "tables", "", scope[annotation[len("Sequence[") : -1]]
    target = scope[annotation]
    if issubclass(target, IntEnum):
        return "scalar", "b" if issubclass(target, ByteEnum) else "i", target
    return "table", "", target
