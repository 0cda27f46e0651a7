"""Sequences and optionals, which the runtime lacks, as Python objects that hold tensors.

None of them is a list or a tuple, which the lowering would take for several outputs.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from onnx2mnn.limits import MAX_RANK
from onnx2mnn.transforms.ir import Builder, Size, Value, invalid, require
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT64, DType

ShapePattern: TypeAlias = tuple[int | None, ...] | Literal["any", "nothing"]
"""What the shapes of some tensors have in common: `any` if not even the rank, and `nothing` if there is no tensor."""


@dataclass(frozen=True, eq=False)
class Listed:
    """A sequence whose length is known. Only an empty one may lack a type."""

    items: tuple[Value, ...]
    dtype: DType | None


@dataclass(frozen=True, eq=False)
class Packed:
    """Any sequence: its tensors flattened and joined, and a row for each with its rank and its sizes, padded with 1."""

    data: Value
    shapes: Value
    outline: ShapePattern


Tensors: TypeAlias = Listed | Packed


@dataclass(frozen=True, eq=False)
class Maybe:
    """An optional. When it is absent, `item` is a stand-in of the right type."""

    present: Value
    item: Value | Tensors


Item: TypeAlias = Value | Tensors | Maybe


def tensor(item: object) -> Value:
    if not isinstance(item, Value):
        raise invalid("a sequence or an optional stands where a tensor must")
    return item


def tensors(item: object) -> Tensors:
    if not isinstance(item, Listed | Packed):
        raise invalid("an operand must be a sequence")
    return item


def listed(items: Iterable[object], dtype: DType | None = None) -> Listed:
    values = tuple(map(tensor, items))
    return Listed(values, functools.reduce(_common_type, (value.dtype for value in values), dtype))


def _common_type(a: DType | None, z: DType | None) -> DType | None:
    require(a is None or z is None or a == z, f"the types {a} and {z} are mixed")
    return z if a is None else a


def outline_of(x: Value) -> ShapePattern:
    return "any" if x.shape is None else tuple(size if isinstance(size, int) else None for size in x.shape)


def _common_outline(a: ShapePattern, z: ShapePattern) -> ShapePattern:
    if "nothing" in (a, z):
        return z if a == "nothing" else a
    if isinstance(a, str) or isinstance(z, str) or len(a) != len(z):
        return "any"
    return tuple(m if m == n else None for m, n in zip(a, z))


def length(b: Builder, sequence: Tensors) -> Size:
    return len(sequence.items) if isinstance(sequence, Listed) else b.dim(sequence.shapes, 0)


def shape_row(b: Builder, x: Value) -> Value:
    """The row of `Packed.shapes` for `x`, of shape [1, 1 + MAX_RANK]."""
    shape = b.shape(x)
    row = b.concat([b.shape(shape), shape, b.vector([1] * MAX_RANK)], 0)
    return b.unsqueeze(b.take(row, 0, 0, 1 + MAX_RANK), 0)


def packed(b: Builder, sequence: Tensors, dtype: DType | None = None) -> Packed:
    """`dtype` is for a sequence that has none."""
    if isinstance(sequence, Packed):
        return sequence
    if not sequence.items:
        dtype = next(kind for kind in (sequence.dtype, dtype, FLOAT32) if kind is not None)
        return Packed(b.const([], dtype), b.const(np.zeros((0, 1 + MAX_RANK), INT64)), "nothing")
    return joined(b, [Packed(b.flatten(x), shape_row(b, x), outline_of(x)) for x in sequence.items])


def joined(b: Builder, parts: list[Packed]) -> Packed:
    parts = [part for part in parts if part.shapes.size != 0] or parts[:1]
    outline = functools.reduce(_common_outline, (part.outline for part in parts))
    return Packed(b.concat([part.data for part in parts], 0), b.concat([part.shapes for part in parts], 0), outline)


def section(b: Builder, sequence: Packed, start: Size, count: Size) -> Packed:
    """`count` tensors from position `start` on."""
    counts = b.reduce("prod", b.take(sequence.shapes, 1, 1, MAX_RANK), 1)
    offset, total = (b.as_size(b.reduce("sum", b.take(counts, 0, *span))) for span in ((0, start), (start, count)))
    return Packed(b.take(sequence.data, 0, offset, total), b.take(sequence.shapes, 0, start, count), sequence.outline)


def first_sizes(b: Builder, sequence: Packed) -> list[Size] | None:
    """The sizes of the first tensor, if the rank is known."""
    if isinstance(sequence.outline, str):
        return None
    row = b.flatten(b.take(sequence.shapes, 0, 0, 1))
    return [b.as_size(b.gather(row, 1 + i)) if size is None else size for i, size in enumerate(sequence.outline)]


def element(b: Builder, sequence: Tensors, position: Size) -> Value:
    """`position` is not negative."""
    if isinstance(sequence, Listed):
        if isinstance(position, int):
            return sequence.items[position]
        if len({x.shape for x in sequence.items}) == 1 and sequence.items[0].shape is not None:
            return b.gather(b.stack(sequence.items), position)
        sequence = packed(b, sequence)
    if not isinstance(sequence.outline, str) and None not in sequence.outline:
        stacked = b.reshape(sequence.data, [length(b, sequence), *(first_sizes(b, sequence) or ())])
        return b.gather(stacked, b.value(position))
    one = section(b, sequence, position, 1)
    if (sizes := first_sizes(b, one)) is not None:
        return b.reshape(one.data, sizes)
    row = b.flatten(one.shapes)
    shape = b.take(row, 0, 1, b.as_size(b.gather(row, 0)))
    return b.reshape_to(one.data, shape, shape.size)


class Form(NamedTuple):
    """How an item crosses the edge of a subgraph, as tensors. Both sides of a branch or a loop must agree on it."""

    kind: Literal["tensor", "listed", "packed"]
    dtype: DType | None
    outline: ShapePattern
    length: int = 0
    optional: bool = False

    @staticmethod
    def of(item: Item) -> Form:
        if isinstance(item, Maybe):
            form = Form.of(item.item)._replace(optional=True)
            return form._replace(outline="nothing") if item.present.scalar is False else form
        if isinstance(item, Value):
            return Form("tensor", item.dtype, outline_of(item))
        if isinstance(item, Packed):
            return Form("packed", item.data.dtype, item.outline)
        outline = functools.reduce(_common_outline, map(outline_of, item.items)) if item.items else "nothing"
        return Form("listed", item.dtype, outline, len(item.items))

    def join(self, other: Form) -> Form:
        """The form that holds items of both."""
        require((self.kind == "tensor") == (other.kind == "tensor"), "a value is both a tensor and a sequence")
        kind = self.kind if (self.kind, self.length) == (other.kind, other.length) else "packed"
        dtype = self.dtype if kind == "tensor" else _common_type(self.dtype, other.dtype)
        outline = _common_outline(self.outline, other.outline)
        return Form(kind, dtype, outline, self.length if kind == "listed" else 0, self.optional or other.optional)

    def parts(self, b: Builder, item: Item) -> list[Value]:
        present = item.present if isinstance(item, Maybe) else b.const(True)
        item = item.item if isinstance(item, Maybe) else item
        if isinstance(item, Value):
            if present.scalar is False and not isinstance(self.outline, str):  # so that it hides nothing of the shape
                item = b.fill([size or 0 for size in self.outline], 0, item.dtype)
            parts = [item]
        elif isinstance(item, Listed) and self.kind == "listed":
            parts = list(item.items)
        else:
            whole = packed(b, item, self.dtype)
            parts = [whole.data, whole.shapes]
        return [*parts, present] if self.optional else parts

    def assemble(self, parts: Iterator[Value]) -> Item:
        item: Value | Tensors
        if self.kind == "listed":
            item = Listed(tuple(next(parts) for _ in range(self.length)), self.dtype)
        else:
            item = next(parts) if self.kind == "tensor" else Packed(next(parts), next(parts), self.outline)
        return Maybe(next(parts), item) if self.optional else item


def disassembled(b: Builder, forms: Iterable[Form], items: Iterable[Item]) -> list[Value]:
    return [part for form, item in zip(forms, items) for part in form.parts(b, item)]


def assembled(forms: Iterable[Form], parts: Iterable[Value]) -> list[Item]:
    supply = iter(parts)
    return [form.assemble(supply) for form in forms]
