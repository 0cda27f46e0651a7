"""Defines lazy arrays, which are computed only when they are read, and can be read in windows."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]

WINDOW_BYTES = 4 << 20
_LONGEST_BIAS = 1 << 16


class Lazy:
    """Stands for an array whose shape and type are known without its data. Equal keys mean equal contents."""

    def __init__(self, shape: Sequence[int], dtype: DTypeLike, key: Hashable) -> None:
        self.shape = tuple(shape)
        self.dtype = np.dtype(dtype)
        self.key = key
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def read(self) -> Array:
        """Return the whole array. Callers must not write to it."""
        raise NotImplementedError

    def part(self, axis: int, start: int, stop: int) -> Array:
        """Return the entries `start:stop` along `axis`. Subclasses read no more than that needs."""
        return cut(self.read(), axis, start, stop)

    def windows(self) -> Iterator[Array]:
        """Yield the array in row-major order, as runs of whole rows of about `WINDOW_BYTES`."""
        if self.nbytes <= WINDOW_BYTES or not self.shape:
            yield self.read()
            return
        rows = self.shape[0]
        step = max(1, WINDOW_BYTES * rows // self.nbytes)
        for start in range(0, rows, step):
            yield self.part(0, start, min(start + step, rows))

    def identify(self) -> Hashable:
        """Return a key that equal vectors share. Each use of a weight may have its own array of the same biases."""
        is_bias = self.nbytes <= _LONGEST_BIAS or (isinstance(self, Held) and len(self.shape) == 1)
        return (self.dtype, self.read().tobytes()) if is_bias else self.reshape([self.size]).key

    def reshape(self, shape: Sequence[int]) -> Lazy:
        return self if tuple(shape) == self.shape else Reshaped(self, shape)

    def transpose(self, perm: Sequence[int]) -> Lazy:
        return self if list(perm) == sorted(perm) else Transposed(self, perm)

    def astype(self, dtype: DTypeLike) -> Lazy:
        return self if np.dtype(dtype) == self.dtype else Converted(self, dtype)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return (np.array if copy else np.asarray)(self.read(), dtype)


def cut(array: Array, axis: int, start: int, stop: int) -> Array:
    return array[(slice(None),) * axis + (slice(start, stop),)]


def make_contiguous(array: Array) -> Array:
    """Do what `np.ascontiguousarray` does, but in strips.

    Copying a transposed matrix in one go misses the cache on every element.
    """
    matrix = array.squeeze()
    if matrix.ndim != 2 or array.flags.c_contiguous:
        return np.ascontiguousarray(array)
    result = np.empty(matrix.shape, matrix.dtype)
    for start in range(0, matrix.shape[1], 64):
        result[:, start : start + 64] = matrix[:, start : start + 64]
    return result


class Held(Lazy):
    """Wraps an array that is already in memory."""

    def __init__(self, array: Array) -> None:
        small = array.nbytes <= 4096
        # With `self` for its key it would be a cycle, and stay in memory while the collector is paused.
        super().__init__(array.shape, array.dtype, (array.dtype, array.shape, array.tobytes()) if small else object())
        self.array = array

    def read(self) -> Array:
        return self.array


class Computed(Lazy):
    """Stands for an array that can only be made whole."""

    def __init__(self, shape: Sequence[int], dtype: DTypeLike, key: Hashable, make: Callable[[], Array]) -> None:
        super().__init__(shape, dtype, key)
        self.make = make

    def read(self) -> Array:
        return np.asarray(self.make(), self.dtype).reshape(self.shape)

    def windows(self) -> Iterator[Array]:
        yield self.read()


class Converted(Lazy):
    """Casts `source` to another element type."""

    def __init__(self, source: Lazy, dtype: DTypeLike) -> None:
        super().__init__(source.shape, dtype, ("astype", source.key, np.dtype(dtype)))
        self.source = source

    def read(self) -> Array:
        return self._convert(self.source.read())

    def part(self, axis: int, start: int, stop: int) -> Array:
        return self._convert(self.source.part(axis, start, stop))

    def windows(self) -> Iterator[Array]:
        return map(self._convert, self.source.windows())

    def reshape(self, shape: Sequence[int]) -> Lazy:
        return Converted(self.source.reshape(shape), self.dtype)

    def transpose(self, perm: Sequence[int]) -> Lazy:
        return Converted(self.source.transpose(perm), self.dtype)

    def astype(self, dtype: DTypeLike) -> Lazy:
        undone = np.dtype(dtype) == self.source.dtype and np.can_cast(self.source.dtype, self.dtype)
        return self.source if undone else super().astype(dtype)

    def _convert(self, array: Array) -> Array:
        with np.errstate(all="ignore"):
            return array.astype(self.dtype)


class Reshaped(Lazy):
    """Gives the elements of `source`, in the same order, under another shape."""

    def __init__(self, source: Lazy, shape: Sequence[int]) -> None:
        super().__init__(shape, source.dtype, ("reshape", source.key, tuple(shape)))
        self.source = source

    def read(self) -> Array:
        return self.source.read().reshape(self.shape)

    def part(self, axis: int, start: int, stop: int) -> Array:
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        outer, inner = math.prod(self.shape[:axis]), math.prod(self.shape[axis + 1 :])
        for twin in reversed(range(len(self.source.shape))):
            if self.size and math.prod(self.source.shape[:twin]) == outer:
                row = math.prod(self.source.shape[twin + 1 :])
                first, last = start * inner // row, -(-stop * inner // row)
                flat = make_contiguous(self.source.part(twin, first, last)).reshape(outer, -1)
                return flat[:, start * inner - first * row : stop * inner - first * row].reshape(shape)
        return super().part(axis, start, stop)

    def reshape(self, shape: Sequence[int]) -> Lazy:
        return self.source.reshape(shape)


class Transposed(Lazy):
    """Permutes the axes of `source`."""

    def __init__(self, source: Lazy, perm: Sequence[int]) -> None:
        super().__init__([source.shape[axis] for axis in perm], source.dtype, ("transpose", source.key, tuple(perm)))
        self.source, self.perm = source, tuple(perm)

    def read(self) -> Array:
        return self.source.read().transpose(self.perm)

    def part(self, axis: int, start: int, stop: int) -> Array:
        return self.source.part(self.perm[axis], start, stop).transpose(self.perm)

    def transpose(self, perm: Sequence[int]) -> Lazy:
        return self.source.transpose([self.perm[axis] for axis in perm])


class Sliced(Lazy):
    """Gives the entries `start:stop` of `source` along one axis."""

    def __init__(self, source: Lazy, axis: int, start: int, stop: int) -> None:
        shape = (*source.shape[:axis], stop - start, *source.shape[axis + 1 :])
        super().__init__(shape, source.dtype, ("slice", source.key, axis, start, stop))
        self.source, self.axis, self.start, self.stop = source, axis, start, stop

    def read(self) -> Array:
        return self.source.part(self.axis, self.start, self.stop)

    def part(self, axis: int, start: int, stop: int) -> Array:
        if axis == self.axis:
            return self.source.part(axis, self.start + start, self.start + stop)
        return cut(self.source.part(axis, start, stop), self.axis, self.start, self.stop)


class Taken(Lazy):
    """Gives the entries of `source` at a vector of `positions` along one axis."""

    def __init__(self, source: Lazy, axis: int, positions: Array) -> None:
        shape = (*source.shape[:axis], len(positions), *source.shape[axis + 1 :])
        super().__init__(shape, source.dtype, ("take", source.key, axis, positions.astype(np.int64).tobytes()))
        self.source, self.axis, self.positions = source, axis, positions

    def read(self) -> Array:
        return self.part(self.axis, 0, len(self.positions))

    def part(self, axis: int, start: int, stop: int) -> Array:
        if axis != self.axis:
            return self.source.part(axis, start, stop).take(self.positions, self.axis)
        wanted = self.positions[start:stop]
        first, last = (int(wanted.min()), int(wanted.max())) if wanted.size else (0, -1)
        return self.source.part(axis, first, last + 1).take(wanted - first, axis)


class Joined(Lazy):
    """Concatenates several arrays along one axis."""

    def __init__(self, sources: Sequence[Lazy], axis: int) -> None:
        shape = list(sources[0].shape)
        shape[axis] = sum(source.shape[axis] for source in sources)
        super().__init__(shape, sources[0].dtype, ("join", axis, *(source.key for source in sources)))
        self.sources, self.axis = tuple(sources), axis

    def read(self) -> Array:
        return np.concatenate([source.read() for source in self.sources], self.axis)

    def part(self, axis: int, start: int, stop: int) -> Array:
        if axis != self.axis:
            return np.concatenate([source.part(axis, start, stop) for source in self.sources], self.axis)
        pieces, offset = [], 0
        for source in self.sources:
            low, high = max(start - offset, 0), min(stop - offset, source.shape[axis])
            if low < high:
                pieces.append(source.part(axis, low, high))
            offset += source.shape[axis]
        return np.concatenate(pieces, axis) if pieces else super().part(axis, start, stop)


class Mapped(Lazy):
    """Applies an elementwise function to arrays that broadcast together. `name` identifies the function."""

    def __init__(self, name: Hashable, function: Callable[..., Any], sources: Sequence[Lazy], dtype: DTypeLike) -> None:
        shape = np.broadcast_shapes(*(source.shape for source in sources))
        super().__init__(shape, dtype, ("map", name, *(source.key for source in sources)))
        self.name, self.function = name, function
        self.sources = tuple(s.reshape((1,) * (len(shape) - len(s.shape)) + s.shape) for s in sources)

    def read(self) -> Array:
        return self._apply([source.read() for source in self.sources])

    def part(self, axis: int, start: int, stop: int) -> Array:
        return self._apply([s.read() if s.shape[axis] == 1 else s.part(axis, start, stop) for s in self.sources])

    def _apply(self, arrays: list[Array]) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(self.function(*arrays)).astype(self.dtype, copy=False)
