"""Represents sequences and optionals, which the runtime lacks, as Python objects that hold tensors.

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
class TensorList:
    """Holds a sequence whose length is known. Only an empty one may lack a type."""

    items: tuple[Value, ...]
    dtype: DType | None


@dataclass(frozen=True, eq=False)
class FlatSequence:
    """Holds any sequence as two tensors.

    `data` has its tensors flattened and joined, and `shapes` a row for each with its rank and its sizes, padded with 1.
    """

    data: Value
    shapes: Value
    pattern: ShapePattern


AnySequence: TypeAlias = TensorList | FlatSequence


@dataclass(frozen=True, eq=False)
class OptionalItem:
    """Holds an optional. When it is absent, `item` is a stand-in of the right type."""

    present: Value
    item: Value | AnySequence


Item: TypeAlias = Value | AnySequence | OptionalItem


def as_tensor(item: object) -> Value:
    if not isinstance(item, Value):
        raise invalid("a sequence or an optional stands where a tensor must")
    return item


def as_sequence(item: object) -> AnySequence:
    if not isinstance(item, TensorList | FlatSequence):
        raise invalid("an operand must be a sequence")
    return item


def make_list(items: Iterable[object], dtype: DType | None = None) -> TensorList:
    values = tuple(map(as_tensor, items))
    return TensorList(values, functools.reduce(_merge_types, (value.dtype for value in values), dtype))


def _merge_types(a: DType | None, z: DType | None) -> DType | None:
    require(a is None or z is None or a == z, f"the types {a} and {z} are mixed")
    return z if a is None else a


def get_pattern(x: Value) -> ShapePattern:
    return "any" if x.shape is None else tuple(size if isinstance(size, int) else None for size in x.shape)


def _merge_patterns(a: ShapePattern, z: ShapePattern) -> ShapePattern:
    if "nothing" in (a, z):
        return z if a == "nothing" else a
    if isinstance(a, str) or isinstance(z, str) or len(a) != len(z):
        return "any"
    return tuple(m if m == n else None for m, n in zip(a, z))


def length(b: Builder, sequence: AnySequence) -> Size:
    return len(sequence.items) if isinstance(sequence, TensorList) else b.dim(sequence.shapes, 0)


def make_shape_row(b: Builder, x: Value) -> Value:
    """Return the row of `FlatSequence.shapes` for `x`, of shape [1, 1 + MAX_RANK]."""
    shape = b.shape(x)
    row = b.concat([b.shape(shape), shape, b.vector([1] * MAX_RANK)], 0)
    return b.unsqueeze(b.take(row, 0, 0, 1 + MAX_RANK), 0)


def flatten_sequence(b: Builder, sequence: AnySequence, dtype: DType | None = None) -> FlatSequence:
    """Return a sequence as a `FlatSequence`. `dtype` is the type of an empty one that has none."""
    if isinstance(sequence, FlatSequence):
        return sequence
    if not sequence.items:
        dtype = next(kind for kind in (sequence.dtype, dtype, FLOAT32) if kind is not None)
        return FlatSequence(b.const([], dtype), b.const(np.zeros((0, 1 + MAX_RANK), INT64)), "nothing")
    singles = [FlatSequence(b.flatten(x), make_shape_row(b, x), get_pattern(x)) for x in sequence.items]
    return concat_sequences(b, singles)


def concat_sequences(b: Builder, parts: list[FlatSequence]) -> FlatSequence:
    parts = [part for part in parts if part.shapes.size != 0] or parts[:1]
    pattern = functools.reduce(_merge_patterns, (part.pattern for part in parts))
    data, shapes = b.concat([part.data for part in parts], 0), b.concat([part.shapes for part in parts], 0)
    return FlatSequence(data, shapes, pattern)


def slice_sequence(b: Builder, sequence: FlatSequence, start: Size, count: Size) -> FlatSequence:
    """Return the `count` tensors from position `start` on."""
    counts = b.reduce("prod", b.take(sequence.shapes, 1, 1, MAX_RANK), 1)
    offset, total = (b.as_size(b.reduce("sum", b.take(counts, 0, *span))) for span in ((0, start), (start, count)))
    data, shapes = b.take(sequence.data, 0, offset, total), b.take(sequence.shapes, 0, start, count)
    return FlatSequence(data, shapes, sequence.pattern)


def read_first_sizes(b: Builder, sequence: FlatSequence) -> list[Size] | None:
    """Return the sizes of the first tensor, if the rank is known."""
    if isinstance(sequence.pattern, str):
        return None
    row = b.flatten(b.take(sequence.shapes, 0, 0, 1))
    return [b.as_size(b.gather(row, 1 + i)) if size is None else size for i, size in enumerate(sequence.pattern)]


def get_element(b: Builder, sequence: AnySequence, position: Size) -> Value:
    """Return the tensor at `position`, which must not be negative."""
    if isinstance(sequence, TensorList):
        if isinstance(position, int):
            return sequence.items[position]
        if len({x.shape for x in sequence.items}) == 1 and sequence.items[0].shape is not None:
            return b.gather(b.stack(sequence.items), position)
        sequence = flatten_sequence(b, sequence)
    if not isinstance(sequence.pattern, str) and None not in sequence.pattern:
        stacked = b.reshape(sequence.data, [length(b, sequence), *(read_first_sizes(b, sequence) or ())])
        return b.gather(stacked, b.value(position))
    one = slice_sequence(b, sequence, position, 1)
    if (sizes := read_first_sizes(b, one)) is not None:
        return b.reshape(one.data, sizes)
    row = b.flatten(one.shapes)
    shape = b.take(row, 0, 1, b.as_size(b.gather(row, 0)))
    return b.reshape_to(one.data, shape, shape.size)


class Form(NamedTuple):
    """Says how an item is passed into or out of a subgraph, as tensors.

    Both sides of a branch or a loop must agree on it.
    """

    kind: Literal["tensor", "listed", "packed"]
    dtype: DType | None
    pattern: ShapePattern
    length: int = 0
    optional: bool = False

    @staticmethod
    def of(item: Item) -> Form:
        if isinstance(item, OptionalItem):
            form = Form.of(item.item)._replace(optional=True)
            return form._replace(pattern="nothing") if item.present.scalar is False else form
        if isinstance(item, Value):
            return Form("tensor", item.dtype, get_pattern(item))
        if isinstance(item, FlatSequence):
            return Form("packed", item.data.dtype, item.pattern)
        pattern = functools.reduce(_merge_patterns, map(get_pattern, item.items)) if item.items else "nothing"
        return Form("listed", item.dtype, pattern, len(item.items))

    def join(self, other: Form) -> Form:
        """Return the form that holds items of both."""
        require((self.kind == "tensor") == (other.kind == "tensor"), "a value is both a tensor and a sequence")
        kind = self.kind if (self.kind, self.length) == (other.kind, other.length) else "packed"
        dtype = self.dtype if kind == "tensor" else _merge_types(self.dtype, other.dtype)
        pattern = _merge_patterns(self.pattern, other.pattern)
        return Form(kind, dtype, pattern, self.length if kind == "listed" else 0, self.optional or other.optional)

    def disassemble(self, b: Builder, item: Item) -> list[Value]:
        present = item.present if isinstance(item, OptionalItem) else b.const(True)
        item = item.item if isinstance(item, OptionalItem) else item
        if isinstance(item, Value):
            if present.scalar is False and not isinstance(self.pattern, str):  # so that it hides nothing of the shape
                item = b.fill([size or 0 for size in self.pattern], 0, item.dtype)
            parts = [item]
        elif isinstance(item, TensorList) and self.kind == "listed":
            parts = list(item.items)
        else:
            whole = flatten_sequence(b, item, self.dtype)
            parts = [whole.data, whole.shapes]
        return [*parts, present] if self.optional else parts

    def assemble(self, parts: Iterator[Value]) -> Item:
        item: Value | AnySequence
        if self.kind == "listed":
            item = TensorList(tuple(next(parts) for _ in range(self.length)), self.dtype)
        else:
            item = next(parts) if self.kind == "tensor" else FlatSequence(next(parts), next(parts), self.pattern)
        return OptionalItem(next(parts), item) if self.optional else item


def disassemble(b: Builder, forms: Iterable[Form], items: Iterable[Item]) -> list[Value]:
    """Return the tensors that carry some items into or out of a subgraph."""
    return [part for form, item in zip(forms, items) for part in form.disassemble(b, item)]


def assemble(forms: Iterable[Form], parts: Iterable[Value]) -> list[Item]:
    """Rebuild the items from the tensors that `disassemble` gave."""
    supply = iter(parts)
    return [form.assemble(supply) for form in forms]
