"""Models strided copies, and what becomes of two when the runtime fuses them into one.

The *writer* fills a part of a tensor, and the *reader* copies out of that tensor. The runtime describes both as boxes
on the same strides and keeps their intersection. A box that runs over the end of a row continues in the next row, and
the intersection misses that piece.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

MAX_AXES = 3


class CopyAxis(NamedTuple):
    size: int
    read: int
    write: int
    """`read` and `write` are strides, in elements."""


class Copy(NamedTuple):
    """Describes a box of elements that is read at one offset and written at another. No axis has size 1."""

    axes: tuple[CopyAxis, ...]
    read_at: int = 0
    write_at: int = 0
    loose: bool = False
    """Whether an unused stride is too long, so that the runtime does not see that the copy is contiguous."""

    @property
    def size(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def last_read(self) -> int:
        return self.read_at + sum((axis.size - 1) * axis.read for axis in self.axes)

    @property
    def last_written(self) -> int:
        return self.write_at + sum((axis.size - 1) * axis.write for axis in self.axes)

    @property
    def is_straight(self) -> bool:
        return all(axis.read == axis.write for axis in self.axes)


class Fused(NamedTuple):
    copy: Copy | None
    """It reads what the writer read, and writes what the reader wrote. None if the two do not meet."""
    loses: bool


class _SharedAxis(NamedTuple):
    """Holds one stride of the tensor between two copies, and the length of each copy's box along it."""

    stride: int
    written: int
    read: int


def make_copies(axes: Sequence[CopyAxis], read_at: int = 0, write_at: int = 0, loose: bool = False) -> list[Copy]:
    """Split a box of any rank as the runtime does.

    It copies the last three axes at once, for each position on the others.
    """
    if any(axis.size <= 0 for axis in axes):
        return []
    outer, inner = axes[:-MAX_AXES], tuple(axis for axis in axes[-MAX_AXES:] if axis.size > 1)
    places = [(read_at, write_at)]
    for size, read, write in outer:
        places = [(source + at * read, target + at * write) for source, target in places for at in range(size)]
    return [Copy(inner, source, target, loose) for source, target in places]


def fuse(writer: Copy, reader: Copy) -> Fused | None:
    """Fuse two copies as the runtime does, or return None where it leaves them apart."""
    if any(min(axis.read, axis.write) <= 0 for axis in writer.axes + reader.axes):
        return None
    if writer.is_straight and not writer.loose and _covers(writer, reader):
        return Fused(reader._replace(read_at=reader.read_at + writer.read_at - writer.write_at), False)
    pairs = _pair_axes(writer.axes, reader.axes)
    if pairs is None:
        return None
    shared = [_SharedAxis(read.read, written.size, read.size) for written, read in pairs]
    shifts = _corner_shifts(shared, writer.write_at, reader.read_at)
    if shifts is None or _detects_second_overlap(shared, shifts, writer.write_at, reader.read_at):
        return None
    spans = list(map(_overlap, shared, shifts))
    kept = math.prod(map(len, spans)) if spans else 0  # a copy without axes is taken for an empty one
    loses = kept < _count_common(sorted(shared, reverse=True), reader.read_at - writer.write_at)
    if not kept:
        return Fused(None, loses)
    read_at, write_at, axes = writer.read_at, reader.write_at, []
    for (written, read), shift, span in zip(pairs, shifts, spans):
        read_at += (span.start + shift) * written.read
        write_at += span.start * read.write
        axes += [CopyAxis(len(span), written.read, read.write)] * (len(span) > 1)
    return Fused(Copy(tuple(axes), read_at, write_at), loses)


def _covers(writer: Copy, reader: Copy) -> bool:
    return writer.write_at <= reader.read_at and reader.last_read <= writer.last_written and reader.size <= writer.size


@functools.lru_cache(1024)
def _pair_axes(written: tuple[CopyAxis, ...], read: tuple[CopyAxis, ...]) -> list[tuple[CopyAxis, CopyAxis]] | None:
    """Pair the axes that step alike through the tensor between two copies.

    Each side may split one axis to match the other.
    """
    backwards = [CopyAxis(size, write, source) for size, source, write in written]  # as if it read that tensor too
    turned = _split_axis(backwards, {axis.read for axis in read})
    finer = _split_axis(read, {axis.write for axis in written})
    if turned is None or finer is None or len(turned) != len(finer):
        return None
    by_stride = {stride: CopyAxis(size, source, stride) for size, stride, source in turned}
    return [(by_stride[axis.read], axis) for axis in finer]


def _split_axis(axes: Sequence[CopyAxis], strides: set[int]) -> list[CopyAxis] | None:
    """Cut one of `axes` in two, if that gives them the one of `strides` that they do not yet read with."""
    missing = strides - {axis.read for axis in axes}
    if not missing:
        return list(axes)
    if len(missing) > 1 or len(axes) == MAX_AXES:
        return None
    (stride,) = missing
    for at, (size, read, write) in reversed(list(enumerate(axes))):
        if not stride % read and not size % (inner := stride // read):
            pair = CopyAxis(size // inner, stride, inner * write), CopyAxis(inner, read, write)
            return [*axes[:at], *pair, *axes[at + 1 :]]
    return None


def _corner_shifts(shared: Sequence[_SharedAxis], write_at: int, read_at: int) -> list[int] | None:
    """Return how far the reader's corner lies from the writer's along each axis, or None if one is off the grid."""
    if not shared:
        return [] if write_at == read_at else None
    steps = {}
    for stride in sorted((axis.stride for axis in shared), reverse=True):
        down_written, down_read = int(write_at / stride), int(read_at / stride)
        write_at, read_at = write_at - down_written * stride, read_at - down_read * stride
        steps[stride] = down_read - down_written
    return None if write_at or read_at else [steps.get(axis.stride, 0) for axis in shared]


def _overlap(axis: _SharedAxis, shift: int) -> range:
    """Return the reader's positions along an axis that fall within the writer's."""
    return range(max(0, -shift), min(axis.written - shift, axis.read))


def _detects_second_overlap(shared: Sequence[_SharedAxis], shifts: Sequence[int], write_at: int, read_at: int) -> bool:
    """Return whether the runtime notices an overlap in several pieces.

    It only looks past the far corner of the first piece.
    """
    stops = [_overlap(axis, shift).stop for axis, shift in zip(shared, shifts)]
    unwritten = [at for at, axis in enumerate(shared) if stops[at] < axis.written]
    unread = [at for at, axis in enumerate(shared) if stops[at] < axis.read]
    for i, k in itertools.product(unread, unwritten):
        rest_read_at = read_at + stops[i] * shared[i].stride
        nearest, reach = min(shared[at].stride for at in unwritten), sum(axis.written * axis.stride for axis in shared)
        if not nearest <= rest_read_at - write_at < reach:
            continue
        rest = list(shared)
        rest[i] = rest[i]._replace(read=rest[i].read - stops[i])
        rest[k] = rest[k]._replace(written=rest[k].written - stops[k])
        moved = _corner_shifts(rest, write_at + stops[k] * shared[k].stride, rest_read_at)
        if moved is not None and all(map(_overlap, rest, moved)):
            return True
    return False


def _count_common(shared: Sequence[_SharedAxis], gap: int) -> int:
    """Count the elements that both boxes truly hold, if the reader starts `gap` later.

    The longest stride comes first.
    """
    if not shared:
        return int(not gap)
    first, *rest = shared
    ahead = sum((axis.written - 1) * axis.stride for axis in rest)
    behind = sum((axis.read - 1) * axis.stride for axis in rest)
    shifts = range(-((ahead - gap) // first.stride), (gap + behind) // first.stride + 1)
    return sum(len(_overlap(first, shift)) * _count_common(rest, gap - shift * first.stride) for shift in shifts)
