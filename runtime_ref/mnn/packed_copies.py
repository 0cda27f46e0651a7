"""Where a strided copy that reads or writes a packed tensor goes wrong."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx2mnn.runtime_ref.mnn.call import LANES
from onnx2mnn.runtime_ref.mnn.strided import Axis, Copy, copies, fuse
from onnx2mnn.schema.lazy import Array


class Image(NamedTuple):
    """The sizes of a packed tensor. In memory the order is: vector of channels, batch, pixel, lane."""

    batch: int
    channels: int
    area: int

    @classmethod
    def of(cls, shape: Sequence[int]) -> Image:
        return cls(math.prod(shape[:1]), math.prod(shape[1:2]), math.prod(shape[2:]))

    def place(self, offset: Any) -> tuple[Any, Any, Any]:
        """The image, the channel and the pixel at a row-major offset."""
        plane, pixel = divmod(offset, self.area)
        return *divmod(plane, self.channels), pixel

    def vector(self, offset: Any) -> Any:
        """The number of the vector that holds the element at a row-major offset."""
        image, channel, pixel = self.place(offset)
        return (channel // LANES * self.batch + image) * self.area + pixel


def unpacking_loses(copy: Copy, source: Image) -> bool:
    """One image of whole vectors is unpacked by a strided copy, which is fused with `copy` like any other."""
    batch, channels, area = source
    if batch != 1 or channels % LANES or copy.size == channels * area:
        return False
    axes = Axis(channels // LANES, area * LANES, area * LANES), Axis(LANES, 1, area), Axis(area, LANES, 1)
    return any((fused := fuse(unpack, copy)) and fused.loses for unpack in copies(axes))


def is_mistaken_for_nhwc(copy: Copy, image: Image, packs: bool) -> bool:
    """Whether a copy of a whole tensor has the sizes of a change to or from NHWC, and is another transposition."""
    batch, channels, area = image
    across = [axis for axis in copy.axes if axis.read == 1]
    down = [axis for axis in copy.axes if axis.write == 1]
    if len(across) != 1 or len(down) != 1 or across == down or {across[0].size, down[0].size} != {channels, area}:
        return False
    axes = Axis(batch, channels * area, channels * area), Axis(area, 1, channels), Axis(channels, area, 1)
    (to_nhwc,) = copies(axes)
    expected = {(size, write, read) if packs else (size, read, write) for size, read, write in to_nhwc.axes}
    return set(copy.axes) != expected


def moves_vectors(copy: Copy, source: Image, target: Image) -> bool:
    """Whether the runtime would do a copy between packed tensors in whole vectors. It looks at each axis's far end."""
    if source.place(copy.read_at)[1] % LANES or target.place(copy.write_at)[1] % LANES:
        return False
    batched = max(source.batch, target.batch) > 1
    for size, read, write in copy.axes:
        ends = source.place((size - 1) * read), target.place((size - 1) * write)
        if min(read, write) < 0 or ends[0][1] != ends[1][1]:
            return False
        for (image, channel, pixel), side in zip(ends, (source, target)):
            if channel and ((pixel and batched) or (image and image + 1 != side.batch)):
                return False
    return True


def vectors_go_astray(copy: Copy, source: Image, target: Image) -> bool:
    """Whether such a copy leaves an element with another value than it should have."""
    sizes, reads, writes = ([axis[field] for axis in copy.axes] for field in range(3))
    if _keeps_to_axes(copy.read_at, sizes, reads, source) and _keeps_to_axes(copy.write_at, sizes, writes, target):
        return False
    if source == target and copy.is_straight and copy.size == math.prod(source):
        return False
    channels = [target.place((size - 1) * write)[1] + 1 for size, write in zip(sizes, writes)]
    counts = [size // count * -(-count // LANES) for size, count in zip(sizes, channels)]
    taken, put = (
        _grid(side.vector(at), counts, [_vector_step(size, stride, side) for size, stride in zip(sizes, strides)])
        for side, at, strides in ((source, copy.read_at, reads), (target, copy.write_at, writes))
    )
    held = np.full(-(-target.channels // LANES) * target.batch * target.area, -1)
    if put.max(initial=0) >= len(held):
        return True
    held[put] = taken
    read, written = _grid(copy.read_at, sizes, reads), _grid(copy.write_at, sizes, writes)
    changes_lane = (source.place(read)[1] - target.place(written)[1]) % LANES
    return bool((held[target.vector(written)] != source.vector(read)).any() or changes_lane.any())


def _keeps_to_axes(offset: int, sizes: Sequence[int], strides: Sequence[int], image: Image) -> bool:
    """Whether each axis runs within the batch, within the pixels or channel by channel, and none carries over."""
    steps = [image.place(stride) for stride in strides]
    far = [sum((size - 1) * step[at] for size, step in zip(sizes, steps)) for at in range(3)]
    inside = all(start + reach < size for start, reach, size in zip(image.place(offset), far, image))
    return inside and all(sum(map(bool, step)) < 2 and step[1] < 2 for step in steps)


def _vector_step(size: int, stride: int, side: Image) -> int:
    """The runtime's stride in vectors, which it derives from where an axis ends."""
    image, channel, pixel = side.place((size - 1) * stride)
    if image and channel:
        return int(stride // side.area * side.area + pixel // (size - 1))
    if pixel and (image or channel):
        return stride
    return int((channel // (size - 1) * side.batch + image // (size - 1)) * side.area + pixel // (size - 1))


def _grid(offset: int, sizes: Sequence[int], strides: Sequence[int]) -> Array:
    return np.ravel(sum(np.ix_(*(np.arange(size) * stride for size, stride in zip(sizes, strides))), np.array(offset)))
