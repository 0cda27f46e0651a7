"""Finds where a strided copy that reads or writes a packed (NC4HW4) tensor goes wrong."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx2mnn.runtime_ref.mnn.call import LANES
from onnx2mnn.runtime_ref.mnn.strided import Copy, CopyAxis, fuse, make_copies
from onnx2mnn.schema.lazy import Array


class PackedSizes(NamedTuple):
    """Holds the sizes of a packed tensor. In memory the order is: vector of channels, batch, pixel, lane."""

    batch: int
    channels: int
    area: int

    @classmethod
    def of(cls, shape: Sequence[int]) -> PackedSizes:
        return cls(math.prod(shape[:1]), math.prod(shape[1:2]), math.prod(shape[2:]))

    def locate(self, offset: Any) -> tuple[Any, Any, Any]:
        """Return the image, the channel and the pixel at a row-major offset."""
        plane, pixel = divmod(offset, self.area)
        return *divmod(plane, self.channels), pixel

    def vector_index(self, offset: Any) -> Any:
        """Return the number of the vector that holds the element at a row-major offset."""
        image, channel, pixel = self.locate(offset)
        return (channel // LANES * self.batch + image) * self.area + pixel

    def vector_step(self, size: int, stride: int) -> int:
        """Return the runtime's stride in vectors, which it derives from where an axis ends."""
        image, channel, pixel = self.locate((size - 1) * stride)
        if image and channel:
            return int(stride // self.area * self.area + pixel // (size - 1))
        if pixel and (image or channel):
            return stride
        return int((channel // (size - 1) * self.batch + image // (size - 1)) * self.area + pixel // (size - 1))


def loses_when_unpacked(copy: Copy, source: PackedSizes) -> bool:
    """Return whether `copy` loses elements when it is fused with the copy that unpacks its source.

    One image of whole vectors is unpacked by a strided copy, which is fused like any other.
    """
    batch, channels, area = source
    if batch != 1 or channels % LANES or copy.size == channels * area:
        return False
    axes = CopyAxis(channels // LANES, area * LANES, area * LANES), CopyAxis(LANES, 1, area), CopyAxis(area, LANES, 1)
    return any((fused := fuse(unpack, copy)) and fused.loses for unpack in make_copies(axes))


def is_mistaken_for_nhwc(copy: Copy, image: PackedSizes, packs: bool) -> bool:
    """Return whether a copy of a whole tensor has the sizes of a change to or from NHWC, but transposes otherwise."""
    batch, channels, area = image
    across = [axis for axis in copy.axes if axis.read == 1]
    down = [axis for axis in copy.axes if axis.write == 1]
    if len(across) != 1 or len(down) != 1 or across == down or {across[0].size, down[0].size} != {channels, area}:
        return False
    axes = CopyAxis(batch, channels * area, channels * area), CopyAxis(area, 1, channels), CopyAxis(channels, area, 1)
    (to_nhwc,) = make_copies(axes)
    expected = {(size, write, read) if packs else (size, read, write) for size, read, write in to_nhwc.axes}
    return set(copy.axes) != expected


def moves_vectors(copy: Copy, source: PackedSizes, target: PackedSizes) -> bool:
    """Return whether the runtime would copy between packed tensors in whole vectors.

    It judges by the far end of each axis.
    """
    if source.locate(copy.read_at)[1] % LANES or target.locate(copy.write_at)[1] % LANES:
        return False
    batched = max(source.batch, target.batch) > 1
    for size, read, write in copy.axes:
        ends = source.locate((size - 1) * read), target.locate((size - 1) * write)
        if min(read, write) < 0 or ends[0][1] != ends[1][1]:
            return False
        for (image, channel, pixel), side in zip(ends, (source, target)):
            if channel and ((pixel and batched) or (image and image + 1 != side.batch)):
                return False
    return True


def misplaces_vectors(copy: Copy, source: PackedSizes, target: PackedSizes) -> bool:
    """Return whether a copy in whole vectors leaves an element with another value than it should have."""
    sizes, reads, writes = ([axis[field] for axis in copy.axes] for field in range(3))
    if _keeps_to_axes(copy.read_at, sizes, reads, source) and _keeps_to_axes(copy.write_at, sizes, writes, target):
        return False
    if source == target and copy.is_straight and copy.size == math.prod(source):
        return False
    channels = [target.locate((size - 1) * write)[1] + 1 for size, write in zip(sizes, writes)]
    counts = [size // count * -(-count // LANES) for size, count in zip(sizes, channels)]
    taken = _list_offsets(source.vector_index(copy.read_at), counts, list(map(source.vector_step, sizes, reads)))
    put = _list_offsets(target.vector_index(copy.write_at), counts, list(map(target.vector_step, sizes, writes)))
    held = np.full(-(-target.channels // LANES) * target.batch * target.area, -1)
    if put.max(initial=0) >= len(held):
        return True
    held[put] = taken
    read, written = _list_offsets(copy.read_at, sizes, reads), _list_offsets(copy.write_at, sizes, writes)
    changes_lane = (source.locate(read)[1] - target.locate(written)[1]) % LANES
    return bool((held[target.vector_index(written)] != source.vector_index(read)).any() or changes_lane.any())


def _keeps_to_axes(offset: int, sizes: Sequence[int], strides: Sequence[int], image: PackedSizes) -> bool:
    """Return whether each axis runs within the batch, within the pixels or channel by channel, with no carry."""
    steps = [image.locate(stride) for stride in strides]
    far = [sum((size - 1) * step[at] for size, step in zip(sizes, steps)) for at in range(3)]
    inside = all(start + reach < size for start, reach, size in zip(image.locate(offset), far, image))
    return inside and all(sum(map(bool, step)) < 2 and step[1] < 2 for step in steps)


def _list_offsets(offset: int, sizes: Sequence[int], strides: Sequence[int]) -> Array:
    return np.ravel(sum(np.ix_(*(np.arange(size) * stride for size, stride in zip(sizes, strides))), np.array(offset)))
