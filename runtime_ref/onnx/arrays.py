"""These are the small array helpers that many kernels need."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from onnx2mnn import limits, onnx_library

# NumPy's stubs lose track of ranks and element types in nearly every expression that a kernel writes.
Array: TypeAlias = Any
Ints: TypeAlias = "Sequence[int] | Array"


def numpy_type(onnx_type: int) -> np.dtype[Any]:
    return onnx_library.numpy_type(onnx_type)


def to_ints(values: Ints) -> list[int]:
    """Return an attribute or a tensor as Python integers, which cannot overflow."""
    return [int(value) for value in np.ravel(values).tolist()]


def check_size(shape: Iterable[int], dtype: DTypeLike) -> None:
    """Raise if a tensor that is about to be allocated is past the limit."""
    sizes = [int(size) for size in shape]
    if math.prod(sizes) * np.dtype(dtype).itemsize > limits.MAX_EXECUTOR_TENSOR_BYTES:
        raise MemoryError(f"a tensor of shape {sizes} is past the limit of {limits.MAX_EXECUTOR_TENSOR_BYTES} bytes")


def check_broadcast(*operands: Array) -> None:
    widest = max(x.itemsize for x in operands)
    if math.prod(x.size for x in operands) * widest > limits.MAX_EXECUTOR_TENSOR_BYTES:
        check_size(np.broadcast_shapes(*(x.shape for x in operands)), f"V{widest}")


def wrap_axis(x: Array, axis: int) -> int:
    return _check_axis(int(axis), x.ndim)


def lay_along(vector: Array, axis: int, rank: int) -> Array:
    """Reshape `vector` so that it broadcasts along one axis of a tensor of this rank."""
    return vector.reshape(vector.size, *[1] * (rank - 1 - _check_axis(axis, rank)))


def slice_axis(x: Array, axis: int, part: slice) -> Array:
    return x[(slice(None),) * wrap_axis(x, axis) + (part,)]


def add_optional(x: Array, *terms: Array | None) -> Array:
    """Add to `x` those of `terms` that are not None."""
    for term in terms:
        if term is not None:
            x = x + term
    return x


def lowest_of(dtype: np.dtype[Any]) -> Any:
    return False if dtype.kind == "b" else np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf


def highest_of(dtype: np.dtype[Any]) -> Any:
    return True if dtype.kind == "b" else np.iinfo(dtype).max if dtype.kind in "iu" else np.inf


def _check_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise np.exceptions.AxisError(axis, rank)
    return axis % rank
