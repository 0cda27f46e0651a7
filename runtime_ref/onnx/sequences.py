"""These kernels work on sequences, which are lists, and on optionals, which are their element or None."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, to_ints
from onnx2mnn.runtime_ref.onnx.registry import kernel
from onnx2mnn.runtime_ref.onnx.shapes import concat, split


@kernel("SequenceConstruct", "SequenceEmpty")
def sequence_construct(*items: Array, dtype: int | None = None) -> list[Array]:
    return list(items)


@kernel("SequenceAt")
def sequence_at(sequence: list[Array], position: Array) -> Array:
    return sequence[position.item()]


@kernel("SequenceLength")
def sequence_length(sequence: list[Array]) -> Array:
    return np.array(len(sequence), np.int64)


@kernel("SequenceInsert")
def sequence_insert(sequence: list[Array], item: Array, position: Array | None = None) -> list[Array]:
    at = len(sequence) if position is None else position.item()
    if abs(at) > len(sequence):
        raise IndexError(f"position {at} is outside a sequence of {len(sequence)}")
    return [*sequence[:at], item, *sequence[at:]]


@kernel("SequenceErase")
def sequence_erase(sequence: list[Array], position: Array | None = None) -> list[Array]:
    rest = list(sequence)
    del rest[-1 if position is None else position.item()]
    return rest


@kernel("ConcatFromSequence")
def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: int) -> Array:
    return concat(*(np.expand_dims(x, axis) if new_axis else x for x in sequence), axis=axis)


@kernel("SplitToSequence")
def split_to_sequence(x: Array, sizes: Array | None = None, *, axis: int, keepdims: int) -> list[Array]:
    if sizes is not None and sizes.ndim:
        return list(split(x, sizes, axis=axis))
    length, chunk = x.shape[axis], 1 if sizes is None else to_ints(sizes)[0]
    parts = split(x, [min(chunk, length - start) for start in range(0, length, chunk)], axis=axis)
    return [part.squeeze(axis) if sizes is None and not keepdims else part for part in parts]


@kernel("Optional")
def optional(element: Any = None, *, type: Any = None) -> Any:
    return element


@kernel("OptionalHasElement")
def optional_has_element(element: Any = None) -> Array:
    return np.array(element is not None)


@kernel("OptionalGetElement")
def optional_get_element(element: Any) -> Any:
    if element is None:
        raise ValueError("the optional is empty")
    return element
