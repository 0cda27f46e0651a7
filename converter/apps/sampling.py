"""Chooses a bounded and varied sample of a model's calls, as they come."""

from __future__ import annotations

import random
import zlib
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from onnx2mnn import limits
from onnx2mnn.schema.lazy import Array

MOST_BYTES = 1 << 30
"""The most that the samples of one model may take."""


class _Kept(NamedTuple):
    name: str
    kind: Hashable
    shapes: Hashable
    rank: float
    """A random number, or less for the first call of its kind. The highest of a crowded kind goes first."""
    size: int
    checksum: int = 0


class CallSampler:
    """Keeps up to `count` different calls, shared evenly among the kinds of call and then among their shapes.

    Calls are of one kind if their sizes and their switches have the same powers of two. That sets a decoder's first
    step apart from its early and its late ones, and each branch from the others. Within a kind the sample is uniform.
    """

    def __init__(self, count: int) -> None:
        self._count, self._random = count, random.Random(0)
        self._kept, self._seen = list[_Kept](), set[Hashable]()

    def offer(self, name: str, feeds: Mapping[str, Array]) -> list[str]:
        """Consider a call, and return the names of those that are no longer kept. Its own may be among them."""
        arrays = sorted(feeds.items())
        kind = tuple((key, *(size.bit_length() for size in x.shape), _find_switch(x)) for key, x in arrays)
        rank = self._random.random() if kind in self._seen else -1 / (len(self._seen) + 1)
        self._seen.add(kind)
        new = _Kept(name, kind, tuple(x.shape for _, x in arrays), rank, sum(x.nbytes for _, x in arrays))
        kept, dropped = [*self._kept, new], list[str]()
        while len(kept) > self._count or sum(call.size for call in kept) > MOST_BYTES:
            kept.remove(surplus := _find_surplus(kept))
            dropped.append(surplus.name)
        if name in dropped or new.size > limits.MAX_DATA_SET_BYTES:
            return [name]
        checksum = 0
        for _, array in arrays:
            checksum = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, checksum)
        if any((call.shapes, call.checksum) == (new.shapes, checksum) for call in self._kept):
            return [name]
        self._kept = [*kept[:-1], new._replace(checksum=checksum)]
        return dropped


def _find_switch(array: Array) -> int | None:
    """Return the bit length of a single integer or boolean, which may choose a branch. A token has two axes."""
    is_switch = array.size == 1 and (array.dtype.kind == "b" or (array.dtype.kind in "iu" and array.ndim < 2))
    return int(array.item()).bit_length() if is_switch else None


def _find_surplus(calls: list[_Kept]) -> _Kept:
    kinds, shapes = Counter(call.kind for call in calls), Counter((call.kind, call.shapes) for call in calls)
    return max(calls, key=lambda call: (kinds[call.kind], shapes[call.kind, call.shapes], call.rank))
