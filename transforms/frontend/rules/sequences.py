"""Operators on sequences and optionals."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx import TypeProto

from onnx2mnn import limits
from onnx2mnn.transforms.frontend.lib import containers
from onnx2mnn.transforms.frontend.lib.containers import Item, Listed, Maybe, Packed, Tensors, listed, tensors
from onnx2mnn.transforms.frontend.lib.iteration import iterate, iterate_value
from onnx2mnn.transforms.frontend.lowering import Body
from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Refusal, Size, Value, dtypes, invalid, require
from onnx2mnn.transforms.ir.dtypes import INT32_MAX, INT64
from onnx2mnn.transforms.ir.refusal import FIX_SHAPES


def _position(b: Builder, sequence: Tensors, given: Size, beyond: int = 0) -> Size:
    """A position counted from the front. `beyond` is 1 if it may be the end."""
    position, count = b.size(given), containers.length(b, sequence)
    if isinstance(position, int) and isinstance(count, int):
        require(-count <= position < count + beyond, f"position {position} is outside a sequence of {count}")
    outside = (b.value(position) >= b.value(count) + beyond) | (b.value(position) < -b.value(count))
    b.check(outside, "a position is outside the sequence")
    if isinstance(position, int) and position >= 0:
        return position
    position = b.value(position)
    return b.as_size(b.where(position < 0, position + count, position))


def _spliced(b: Builder, sequence: Tensors, at: Size, removed: int, added: Sequence[Value]) -> Tensors:
    if isinstance(sequence, Listed) and isinstance(at, int):
        return listed([*sequence.items[:at], *added, *sequence.items[at + removed :]], sequence.dtype)
    whole = containers.packed(b, sequence)
    after = containers.section(b, whole, at + removed, containers.length(b, whole) - at - removed)
    return containers.joined(b, [containers.section(b, whole, 0, at), containers.packed(b, listed(added)), after])


@rule("SequenceEmpty", 11)
def sequence_empty(b: Builder, *, dtype: int = 1) -> Listed:
    return Listed((), dtypes.from_onnx(dtype))


@rule("SequenceConstruct", 11)
def sequence_construct(b: Builder, *items: Value) -> Listed:
    return listed(items)


@rule("SequenceLength", 11)
def sequence_length(b: Builder, sequence: Item) -> Value:
    return b.value(containers.length(b, tensors(sequence)))


@rule("SequenceAt", 11)
def sequence_at(b: Builder, sequence: Item, position: Value) -> Value:
    return containers.element(b, tensors(sequence), _position(b, tensors(sequence), position))


@rule("SequenceInsert", 11)
def sequence_insert(b: Builder, sequence: Item, x: Value, position: Value | None = None) -> Tensors:
    sequence = tensors(sequence)
    if position is not None:
        return _spliced(b, sequence, _position(b, sequence, position, 1), 0, [x])
    if isinstance(sequence, Listed):
        return listed([*sequence.items, x], sequence.dtype)
    if sequence.outline == "nothing":
        return containers.packed(b, listed([x]))
    return containers.joined(b, [sequence, containers.packed(b, listed([x]))])


@rule("SequenceErase", 11)
def sequence_erase(b: Builder, sequence: Item, position: Value | None = None) -> Tensors:
    sequence = tensors(sequence)
    return _spliced(b, sequence, _position(b, sequence, -1 if position is None else position), 1, [])


@rule("ConcatFromSequence", 11, limits="the rank of the tensors must be known")
def concat_from_sequence(b: Builder, sequence: Item, *, axis: int, new_axis: int) -> Value:
    whole = tensors(sequence)
    if isinstance(whole, Listed):
        require(whole.items, "the sequence is empty")
        return b.stack(whole.items, axis) if new_axis else b.concat(whole.items, axis)
    count, sizes = containers.length(b, whole), containers.first_sizes(b, whole)
    if sizes is None:
        raise Refusal("shape", "the rank of the sequence's tensors is known only at run time", FIX_SHAPES)
    if new_axis:
        return b.move_axis(b.reshape(whole.data, [count, *sizes]), 0, axis)
    require(-len(sizes) <= axis < len(sizes), f"axis {axis} is out of range for rank {len(sizes)}")
    axis %= len(sizes)
    total = b.as_size(b.reduce("sum", b.take(whole.shapes, 1, 1 + axis, 1)))
    result = [*sizes[:axis], total, *sizes[axis + 1 :]]
    if b.symbol(b.count(sizes[:axis])) == 1:
        return b.reshape(whole.data, result)
    if isinstance(whole.outline[axis], int):
        return b.reshape(b.move_axis(b.reshape(whole.data, [count, *sizes]), 0, axis), result)

    def append(b: Builder, i: Value, so_far: Value) -> Value:
        return b.concat([so_far, containers.element(b, whole, b.size(i + 1))], axis)

    return iterate_value(b, count - 1, containers.element(b, whole, 0), append)


def _generated(b: Builder, count: Size, width: int, make: Callable[[Builder, Size], Sequence[Item]]) -> list[Tensors]:
    """`width` sequences of `count` tensors, of which `make` gives those at one position."""
    if isinstance(count, int) and count <= limits.MAX_LISTED_TENSORS:
        rows = [make(b, position) for position in range(count)]
        return [listed(row[k] for row in rows) for k in range(width)]

    def step(b: Builder, i: Value, sequences: list[Item]) -> tuple[None, list[Item], list[Value]]:
        added = map(containers.tensor, make(b, i))
        return None, [sequence_insert(b, so_far, x) for so_far, x in zip(sequences, added)], []

    return iterate(b, count, None, [listed([])] * width, step)[0]


@rule("SplitToSequence", 11)
def split_to_sequence(b: Builder, x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> Tensors:
    axis = x.axis(axis)
    total, keep = b.dim(x, axis), keepdims or split is not None
    if split is None or split.rank == 0:
        chunk = 1 if split is None else b.size(split)
        require(isinstance(chunk, Value) or chunk > 0, "split must be positive")
        chunk = b.greatest(b.least(chunk, INT32_MAX), 1)
        count = (total - 1) // chunk + 1
        split = b.minimum(total - b.iota(count) * chunk, chunk)
        if b.symbol(chunk) == 1 and not (isinstance(count, int) and count <= limits.MAX_LISTED_TENSORS):
            return _slices(b, x, axis, bool(keep))
    split = b.as_count(b.cast(b.ranked(split, 1), INT64))
    if split.size is not None and split.size <= limits.MAX_LISTED_TENSORS:
        require(split.bounds[0] >= 0, "a part's size must not be negative")
        parts = b.split(x, axis, b.sizes(split)) if split.size else []
        return listed((part if keep else b.squeeze(part, axis) for part in parts), x.dtype)
    starts = b.as_count(b.cumsum(split, 0, exclusive=True))

    def part(b: Builder, i: Size) -> list[Value]:
        start, size = (b.size(b.gather(vector, b.value(i))) for vector in (starts, split))
        return [b.take(x, axis, start, size)]

    return _generated(b, b.dim(split, 0), 1, part)[0]


def _slices(b: Builder, x: Value, axis: int, keep: bool) -> Packed:
    """A tensor for each position along `axis`."""
    sizes = b.dims(x)
    like = b.fill([*sizes[:axis], *[1] * keep, *sizes[axis + 1 :]], 0)
    shapes = b.expand(containers.shape_row(b, like), [sizes[axis], 1])
    return Packed(b.flatten(b.move_axis(x, axis, 0)), shapes, containers.outline_of(like))


@rule("SequenceMap", 17)
def sequence_map(b: Builder, sequence: Item, *others: Item, body: Body) -> list[Tensors]:
    operands = [tensors(sequence), *(x if isinstance(x, Value) else tensors(x) for x in others)]
    counts = [containers.length(b, x) for x in operands if not isinstance(x, Value)]
    known = {count for count in counts if isinstance(count, int)}
    require(len(known) <= 1, "the sequences differ in length")

    def results(b: Builder, i: Size) -> list[Item]:
        return body(b, *(x if isinstance(x, Value) else containers.element(b, x, i) for x in operands))

    return _generated(b, known.pop() if known else counts[0], len(body.proto.output), results)


@rule("Optional", 15)
def optional(b: Builder, item: Item | None = None, *, type: TypeProto | None) -> Maybe:
    if item is not None:
        return Maybe(b.const(True), item if isinstance(item, Value) else tensors(item))
    if type is not None and type.HasField("tensor_type"):
        sizes = [max(dim.dim_value, 0) for dim in type.tensor_type.shape.dim]
        return Maybe(b.const(False), b.fill(sizes, 0, dtypes.from_onnx(type.tensor_type.elem_type)))
    if type is not None and type.HasField("sequence_type"):
        return Maybe(b.const(False), sequence_empty(b, dtype=type.sequence_type.elem_type.tensor_type.elem_type))
    raise invalid("an empty optional must have the type of a tensor or a sequence")


@rule("OptionalHasElement", 15)
def optional_has_element(b: Builder, item: Item | None = None) -> Value:
    return item.present if isinstance(item, Maybe) else b.const(item is not None)


@rule("OptionalGetElement", 15)
def optional_get_element(b: Builder, item: Item) -> Item:
    if not isinstance(item, Maybe):
        return item
    require(item.present.scalar is not False or b.parent is not None, "the optional is empty")
    return item.item
