"""Describes strided views of a tensor's memory, called boxes, and the regions that copy one box to another."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnx2mnn.schema.net import Region, View

_REGION_AXES = 3


class Box(NamedTuple):
    """A strided view of the tensor `origin`, as in NumPy. Offsets and strides count elements."""

    origin: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def whole(origin: int, shape: Sequence[int], offset: int = 0) -> Box:
        return Box(origin, tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), offset)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        dense = Box.whole(self.origin, self.shape).strides
        return all(size == 1 or own == stride for size, own, stride in zip(self.shape, self.strides, dense))

    def take(self, axis: int, start: int, count: int, step: int = 1) -> Box:
        """Take `count` entries along `axis`, from `start` on. The step may be 0 or negative."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return Box(self.origin, tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def permute(self, order: Sequence[int]) -> Box:
        return self._replace(shape=tuple(self.shape[i] for i in order), strides=tuple(self.strides[i] for i in order))

    def unsqueeze(self, axis: int) -> Box:
        shape, strides = self.shape, self.strides
        return self._replace(shape=(*shape[:axis], 1, *shape[axis:]), strides=(*strides[:axis], 0, *strides[axis:]))

    def broadcast(self, shape: Sequence[int]) -> Box:
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides)]
        return self._replace(shape=tuple(shape), strides=(*[0] * (len(shape) - len(own)), *own))


def merge_axes(boxes: Sequence[Box]) -> list[tuple[int, ...]]:
    """Merge the axes that all these boxes of one shape allow. Return each axis's size and every box's stride."""
    axes: list[tuple[int, ...]] = []
    for size, *strides in zip(boxes[0].shape, *(box.strides for box in boxes)):
        if axes and axes[-1][1:] == tuple(size * stride for stride in strides):
            axes[-1] = axes[-1][0] * size, *strides
        elif size > 1:
            axes.append((size, *strides))
    return axes


def make_regions(source: Box, target: Box) -> Iterator[Region]:
    """Yield the regions that copy one box to another of the same shape.

    A region has three axes, which are the last and the longest. Each position along the others needs its own region.
    """
    axes = merge_axes([source, target])
    longest = sorted(range(len(axes) - 1), key=lambda at: axes[at][0])[1 - _REGION_AXES :]
    inner = [axis for at, axis in enumerate(axes) if at in longest or at == len(axes) - 1]
    outer = [axis for at, axis in enumerate(axes[:-1]) if at not in longest]
    sizes, reads, writes = zip(*[(1, 1, 1)] * (_REGION_AXES - len(inner)), *inner)
    for place in itertools.product(*(range(size) for size, _, _ in outer)):
        read_at = source.offset + sum(at * read for at, (_, read, _) in zip(place, outer))
        write_at = target.offset + sum(at * write for at, (_, _, write) in zip(place, outer))
        read_view, write_view = View(offset=read_at, strides=reads), View(offset=write_at, strides=writes)
        yield Region(source=read_view, target=write_view, size=sizes, origin=source.origin)
