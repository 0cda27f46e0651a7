"""Converts the operators on sequences and optionals."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx import TypeProto

from onnx2mnn import limits
from onnx2mnn.transforms.frontend.lib import containers
from onnx2mnn.transforms.frontend.lib.containers import AnySequence, FlatSequence, Item, OptionalItem, TensorList
from onnx2mnn.transforms.frontend.lib.iteration import iterate, iterate_value
from onnx2mnn.transforms.frontend.lowering import Subgraph
from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Refusal, Size, Value, dtypes, invalid, require
from onnx2mnn.transforms.ir.dtypes import INT32_MAX, INT64
from onnx2mnn.transforms.ir.refusal import FIX_SHAPES


def _wrap_position(b: Builder, sequence: AnySequence, given: Size, beyond: int = 0) -> Size:
    """Check a position in a sequence, and count it from the front. `beyond` is 1 if it may be the end."""
    position, count = b.size(given), containers.length(b, sequence)
    if isinstance(position, int) and isinstance(count, int):
        require(-count <= position < count + beyond, f"position {position} is outside a sequence of {count}")
    outside = (b.value(position) >= b.value(count) + beyond) | (b.value(position) < -b.value(count))
    b.check(outside, "a position is outside the sequence")
    if isinstance(position, int) and position >= 0:
        return position
    position = b.value(position)
    return b.as_size(b.where(position < 0, position + count, position))


def _splice(b: Builder, sequence: AnySequence, at: Size, removed: int, added: Sequence[Value]) -> AnySequence:
    if isinstance(sequence, TensorList) and isinstance(at, int):
        return containers.make_list([*sequence.items[:at], *added, *sequence.items[at + removed :]], sequence.dtype)
    whole = containers.flatten_sequence(b, sequence)
    after = containers.slice_sequence(b, whole, at + removed, containers.length(b, whole) - at - removed)
    before = containers.slice_sequence(b, whole, 0, at)
    return containers.concat_sequences(b, [before, containers.flatten_sequence(b, containers.make_list(added)), after])


@rule("SequenceEmpty", 11)
def sequence_empty(b: Builder, *, dtype: int = 1) -> TensorList:
    return TensorList((), dtypes.from_onnx(dtype))


@rule("SequenceConstruct", 11)
def sequence_construct(b: Builder, *items: Value) -> TensorList:
    return containers.make_list(items)


@rule("SequenceLength", 11)
def sequence_length(b: Builder, sequence: Item) -> Value:
    return b.value(containers.length(b, containers.as_sequence(sequence)))


@rule("SequenceAt", 11)
def sequence_at(b: Builder, sequence: Item, position: Value) -> Value:
    return containers.get_element(
        b, containers.as_sequence(sequence), _wrap_position(b, containers.as_sequence(sequence), position)
    )


@rule("SequenceInsert", 11)
def sequence_insert(b: Builder, sequence: Item, x: Value, position: Value | None = None) -> AnySequence:
    sequence = containers.as_sequence(sequence)
    if position is not None:
        return _splice(b, sequence, _wrap_position(b, sequence, position, 1), 0, [x])
    if isinstance(sequence, TensorList):
        return containers.make_list([*sequence.items, x], sequence.dtype)
    if sequence.pattern == "nothing":
        return containers.flatten_sequence(b, containers.make_list([x]))
    return containers.concat_sequences(b, [sequence, containers.flatten_sequence(b, containers.make_list([x]))])


@rule("SequenceErase", 11)
def sequence_erase(b: Builder, sequence: Item, position: Value | None = None) -> AnySequence:
    sequence = containers.as_sequence(sequence)
    return _splice(b, sequence, _wrap_position(b, sequence, -1 if position is None else position), 1, [])


@rule("ConcatFromSequence", 11, limits="the rank of the tensors must be known")
def concat_from_sequence(b: Builder, sequence: Item, *, axis: int, new_axis: int) -> Value:
    whole = containers.as_sequence(sequence)
    if isinstance(whole, TensorList):
        require(whole.items, "the sequence is empty")
        return b.stack(whole.items, axis) if new_axis else b.concat(whole.items, axis)
    count, sizes = containers.length(b, whole), containers.read_first_sizes(b, whole)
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
    if isinstance(whole.pattern[axis], int):
        return b.reshape(b.move_axis(b.reshape(whole.data, [count, *sizes]), 0, axis), result)

    def append(b: Builder, i: Value, so_far: Value) -> Value:
        return b.concat([so_far, containers.get_element(b, whole, b.size(i + 1))], axis)

    return iterate_value(b, count - 1, containers.get_element(b, whole, 0), append)


def _generate(
    b: Builder, count: Size, width: int, make: Callable[[Builder, Size], Sequence[Item]]
) -> list[AnySequence]:
    """Build `width` sequences of `count` tensors. `make` gives the tensors at one position."""
    if isinstance(count, int) and count <= limits.MAX_LISTED_TENSORS:
        rows = [make(b, position) for position in range(count)]
        return [containers.make_list(row[k] for row in rows) for k in range(width)]

    def step(b: Builder, i: Value, sequences: list[Item]) -> tuple[None, list[Item], list[Value]]:
        added = map(containers.as_tensor, make(b, i))
        return None, [sequence_insert(b, so_far, x) for so_far, x in zip(sequences, added)], []

    return iterate(b, count, None, [containers.make_list([])] * width, step)[0]


@rule("SplitToSequence", 11)
def split_to_sequence(b: Builder, x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> AnySequence:
    axis = x.axis(axis)
    total, keep = b.dim(x, axis), keepdims or split is not None
    if split is None or split.rank == 0:
        chunk = 1 if split is None else b.size(split)
        require(isinstance(chunk, Value) or chunk > 0, "split must be positive")
        chunk = b.greatest(b.least(chunk, INT32_MAX), 1)
        count = (total - 1) // chunk + 1
        split = b.minimum(total - b.iota(count) * chunk, chunk)
        if b.symbol(chunk) == 1 and not (isinstance(count, int) and count <= limits.MAX_LISTED_TENSORS):
            return _unstack(b, x, axis, bool(keep))
    split = b.as_count(b.cast(b.with_rank(split, 1), INT64))
    if split.size is not None and split.size <= limits.MAX_LISTED_TENSORS:
        require(split.bounds[0] >= 0, "a part's size must not be negative")
        parts = b.split(x, axis, b.sizes(split)) if split.size else []
        return containers.make_list((part if keep else b.squeeze(part, axis) for part in parts), x.dtype)
    starts = b.as_count(b.cumsum(split, 0, exclusive=True))

    def part(b: Builder, i: Size) -> list[Value]:
        start, size = (b.size(b.gather(vector, b.value(i))) for vector in (starts, split))
        return [b.take(x, axis, start, size)]

    return _generate(b, b.dim(split, 0), 1, part)[0]


def _unstack(b: Builder, x: Value, axis: int, keep: bool) -> FlatSequence:
    """Return a sequence with a tensor for each position along `axis`."""
    sizes = b.dims(x)
    like = b.fill([*sizes[:axis], *[1] * keep, *sizes[axis + 1 :]], 0)
    shapes = b.expand(containers.make_shape_row(b, like), [sizes[axis], 1])
    return FlatSequence(b.flatten(b.move_axis(x, axis, 0)), shapes, containers.get_pattern(like))


@rule("SequenceMap", 17)
def sequence_map(b: Builder, sequence: Item, *others: Item, body: Subgraph) -> list[AnySequence]:
    operands = [
        containers.as_sequence(sequence),
        *(x if isinstance(x, Value) else containers.as_sequence(x) for x in others),
    ]
    counts = [containers.length(b, x) for x in operands if not isinstance(x, Value)]
    known = {count for count in counts if isinstance(count, int)}
    require(len(known) <= 1, "the sequences differ in length")

    def results(b: Builder, i: Size) -> list[Item]:
        return body(b, *(x if isinstance(x, Value) else containers.get_element(b, x, i) for x in operands))

    return _generate(b, known.pop() if known else counts[0], len(body.proto.output), results)


@rule("Optional", 15)
def optional(b: Builder, item: Item | None = None, *, type: TypeProto | None) -> OptionalItem:
    if item is not None:
        return OptionalItem(b.const(True), item if isinstance(item, Value) else containers.as_sequence(item))
    if type is not None and type.HasField("tensor_type"):
        sizes = [max(dim.dim_value, 0) for dim in type.tensor_type.shape.dim]
        return OptionalItem(b.const(False), b.fill(sizes, 0, dtypes.from_onnx(type.tensor_type.elem_type)))
    if type is not None and type.HasField("sequence_type"):
        return OptionalItem(b.const(False), sequence_empty(b, dtype=type.sequence_type.elem_type.tensor_type.elem_type))
    raise invalid("an empty optional must have the type of a tensor or a sequence")


@rule("OptionalHasElement", 15)
def optional_has_element(b: Builder, item: Item | None = None) -> Value:
    return item.present if isinstance(item, OptionalItem) else b.const(item is not None)


@rule("OptionalGetElement", 15)
def optional_get_element(b: Builder, item: Item) -> Item:
    if not isinstance(item, OptionalItem):
        return item
    require(item.present.scalar is not False or b.parent is not None, "the optional is empty")
    return item.item
