"""Holds weights as narrow codes with scales, and keeps them so when they are rearranged."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from onnx2mnn.schema.lazy import Array, Held, Joined, Lazy, Mapped, Sliced, Taken, cut


class Repeated(Lazy):
    """Repeats each entry of `source` `counts` times along each axis, and cuts the result to `shape`."""

    def __init__(self, source: Lazy, counts: Sequence[int], shape: Sequence[int]) -> None:
        super().__init__(shape, source.dtype, ("repeat", source.key, tuple(counts), tuple(shape)))
        self.source, self.counts = source, tuple(counts)

    def read(self) -> Array:
        return self.part(0, 0, self.shape[0])

    def part(self, axis: int, start: int, stop: int) -> Array:
        step = self.counts[axis]
        array = self.source.part(axis, start // step, -(-stop // step))
        for at, count in enumerate(self.counts):
            first, length = (start % step, stop - start) if at == axis else (0, self.shape[at])
            if array.shape[at] == 1:
                array = np.broadcast_to(array, (*array.shape[:at], length, *array.shape[at + 1 :]))
            elif count > 1:
                array = cut(array.repeat(count, at), at, first, first + length)
        return array


class Unpacked(Lazy):
    """Gives the numbers of `bits` bits in the bytes of the last axis, lowest bits first."""

    def __init__(self, source: Lazy, bits: int) -> None:
        super().__init__((*source.shape[:-1], source.shape[-1] * 8 // bits), np.uint8, ("unpack", source.key, bits))
        self.source, self.bits = source, bits

    def read(self) -> Array:
        return self._split(self.source.read())

    def part(self, axis: int, start: int, stop: int) -> Array:
        if axis == len(self.shape) - 1:
            return super().part(axis, start, stop)
        return self._split(self.source.part(axis, start, stop))

    def _split(self, data: Array) -> Array:
        fields = [data >> shift & (1 << self.bits) - 1 for shift in range(0, 8, self.bits)]
        return np.stack(fields, -1).reshape(*data.shape[:-1], self.shape[-1])


class Quantized(Lazy):
    """Stands for `(codes - zero) * scale`, with integer codes of `bits` bits from `low` up. None of its axes is empty.

    The float32 `scale` and `zero` have one shape, which divides that of the codes into equal tiles.
    """

    half_scales = False
    """Whether float16 holds each scale, and each tile's value at the middle code, so that they are stored as such."""

    def __init__(self, codes: Lazy, scale: Lazy, zero: Lazy, bits: int, low: int) -> None:
        super().__init__(codes.shape, np.float32, ("quantized", codes.key, scale.key, zero.key))
        self.codes, self.scale, self.zero, self.bits, self.low = codes, scale, zero, bits, low
        self.tile = tuple(size // count for size, count in zip(codes.shape, scale.shape))

    @classmethod
    def in_blocks(cls, codes: Lazy, scale: Lazy, zero: Lazy, bits: int, low: int, block: Sequence[int]) -> Quantized:
        """Build an array from a scale and a zero point for each block.

        The last block of an axis may be short, and one entry may stand for a whole axis.
        """
        block = [min(step, size) for step, size in zip(block, codes.shape)]
        tile = [math.gcd(step, size) for step, size in zip(block, codes.shape)]
        shape = [size // step for size, step in zip(codes.shape, tile)]

        def spread(parameter: Lazy) -> Lazy:
            counts = [n if own == 1 else a // z for own, n, a, z in zip(parameter.shape, shape, block, tile)]
            return _repeat(parameter.astype(np.float32), counts, shape)

        return cls(codes, spread(scale), spread(zero), bits, low)

    @classmethod
    def whole(cls, codes: Lazy, bits: int, low: int) -> Quantized:
        """Build an array whose values are the codes themselves."""
        one, zero = (Held(np.full((1,) * len(codes.shape), number, np.float32)) for number in (1, 0))
        return cls(codes, one, zero, bits, low)

    @classmethod
    def joined(cls, parts: Sequence[Quantized], axis: int) -> Quantized:
        tile = [math.gcd(*sizes) for sizes in zip(*(part.tile for part in parts))]
        fields = zip(*((p.codes, p.scale, p.zero) for p in (part.tiled(tile) for part in parts)))
        codes, scale, zero = (Joined(field, axis) for field in fields)
        return cls(codes, scale, zero, parts[0].bits, parts[0].low)

    def read(self) -> Array:
        return self.part(0, 0, self.shape[0])

    def part(self, axis: int, start: int, stop: int) -> Array:
        scale, zero = (Repeated(p, self.tile, self.shape).part(axis, start, stop) for p in (self.scale, self.zero))
        with np.errstate(all="ignore"):
            return np.asarray((self.codes.part(axis, start, stop) - zero) * scale)

    def tiled(self, tile: Sequence[int]) -> Quantized:
        """Return the same array, with tiles that also divide `tile`."""
        finer = [math.gcd(*sizes) for sizes in zip(self.tile, tile)]
        counts = [own // step for own, step in zip(self.tile, finer)]
        shape = [size // step for size, step in zip(self.shape, finer)]
        return self.with_fields(self.codes, _repeat(self.scale, counts, shape), _repeat(self.zero, counts, shape))

    def transpose(self, perm: Sequence[int]) -> Quantized:
        return self.with_fields(*(field.transpose(perm) for field in (self.codes, self.scale, self.zero)))

    def reshape(self, shape: Sequence[int]) -> Quantized:
        """Reshape the array. In each group of axes that is regrouped, a tile keeps only its longest contiguous run."""
        old_tile: list[int] = []
        new_tile: list[int] = []
        for old, new in _match_axis_groups(self.shape, shape):
            tile = _run_as_tile(_run_length(self.shape[old], self.tile[old]), shape[new])
            while math.prod(kept := _run_as_tile(math.prod(tile), self.shape[old])) != math.prod(tile):
                tile = _run_as_tile(math.prod(kept), shape[new])
            old_tile += kept
            new_tile += tile
        finer, counts = self.tiled(old_tile), [size // step for size, step in zip(shape, new_tile)]
        return self.with_fields(self.codes.reshape(shape), finer.scale.reshape(counts), finer.zero.reshape(counts))

    def sliced(self, axis: int, start: int, stop: int) -> Quantized:
        finer = self.tiled([math.gcd(start, stop) if at == axis else 0 for at in range(len(self.shape))])
        step = finer.tile[axis]
        scale, zero = (Sliced(field, axis, start // step, stop // step) for field in (finer.scale, finer.zero))
        return self.with_fields(Sliced(self.codes, axis, start, stop), scale, zero)

    def taken(self, axis: int, positions: Array) -> Quantized:
        if self.scale.shape[axis] == 1:
            return self.with_fields(Taken(self.codes, axis, positions), self.scale, self.zero)
        finer = self.tiled([int(at == axis) for at in range(len(self.shape))])
        return self.with_fields(*(Taken(field, axis, positions) for field in (self.codes, finer.scale, finer.zero)))

    def times(self, factor: Lazy) -> Quantized:
        """Multiply the array by `factor`, which has the same rank and broadcasts to this shape."""
        finer = self.tiled([size // count for size, count in zip(self.shape, factor.shape)])
        scale = Mapped("times", np.multiply, [finer.scale, factor], np.float32)
        return type(self)(self.codes, scale, finer.zero, self.bits, self.low)

    def as_matrix(self, cut: int) -> Quantized:
        """Return the array as a matrix, with the axes before `cut` as rows."""
        return self.reshape([math.prod(self.shape[:cut]), math.prod(self.shape[cut:])])

    def in_rows(self) -> Quantized:
        """Return the array as a matrix whose rows are the first axis, with tiles that lie within a row."""
        return self.as_matrix(1).tiled([1, 0])

    def is_centred(self) -> bool:
        """Return whether every zero point is in the middle of the codes' range.

        With very many zero points it returns False without reading them.
        """
        return self.zero.size <= 1 << 20 and bool((self.zero.read() == self.low + (1 << self.bits - 1)).all())

    def with_fields(self, codes: Lazy, scale: Lazy, zero: Lazy) -> Quantized:
        result = type(self)(codes, scale, zero, self.bits, self.low)
        result.half_scales = self.half_scales
        return result


def _repeat(source: Lazy, counts: Sequence[int], shape: Sequence[int]) -> Lazy:
    return source if source.shape == tuple(shape) else Repeated(source, counts, shape)


def _match_axis_groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Yield the shortest runs of axes that hold the same elements in two shapes."""
    i = j = 0
    while i < len(old) or j < len(new):
        k, m = min(i + 1, len(old)), min(j + 1, len(new))
        while (ours := math.prod(old[i:k])) != (theirs := math.prod(new[j:m])):
            k, m = (k + 1, m) if ours < theirs else (k, m + 1)
        yield slice(i, k), slice(j, m)
        i, j = k, m


def _run_length(shape: Sequence[int], tile: Sequence[int]) -> int:
    """Return how many consecutive elements always lie in one tile."""
    run = 1
    for size, step in zip(reversed(shape), reversed(tile)):
        run *= step
        if step != size:
            break
    return run


def _run_as_tile(run: int, shape: Sequence[int]) -> list[int]:
    """Return the largest contiguous tile of `shape` whose size divides `run`."""
    tile = []
    for size in reversed(shape):
        tile.append(math.gcd(run, size))
        run = run // size if tile[-1] == size else 1
    return tile[::-1]
