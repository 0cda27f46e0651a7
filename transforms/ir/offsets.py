"""Computes positions in flattened tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx2mnn.transforms.ir import Builder, Size, Value, dims
from onnx2mnn.transforms.ir.dtypes import INT32_MAX
from onnx2mnn.transforms.ir.ops import NonZero


def assume_inside(b: Builder, indices: Value, length: Size) -> Value:
    """Return `indices`, assumed to be in `0 .. length - 1`."""
    return b.assume(indices, bounds=(0, max(min(dims.high(b.symbol(length)), INT32_MAX) - 1, 0)))


def row_major_offsets(b: Builder, coordinates: Sequence[Value], sizes: Sequence[Size], varying: Sequence[int]) -> Value:
    """Return the offsets of coordinates in a flattened tensor of `sizes`.

    The axes that are not `varying` are added first, since their coordinates are the same in every run.
    """
    total = b.const(0)
    for axis in sorted(range(len(sizes)), key=varying.__contains__):
        if dims.high(b.symbol(sizes[axis])) != 1 or axis in varying:
            total = total + coordinates[axis] * b.count(sizes[axis + 1 :])
    return assume_inside(b, total, b.count(sizes))


def axis_positions(b: Builder, indices: Value, axis: int, rank: int) -> Value:
    """Return 0, 1, ... for the positions along `axis` of `indices`, shaped to broadcast at `rank`."""
    return b.along(b.iota(b.dim(indices, axis)), axis, rank)


def find_true(b: Builder, mask: Value) -> Value:
    """Return the coordinates of the true entries, as [count, rank]."""
    if mask.const:
        return b.const(np.argwhere(mask.array()))
    return b.apply(NonZero(), mask)


def element_offsets(b: Builder, x: Value, indices: Value, axis: int) -> Value:
    """Return where in the flattened `x` each of `indices` points, when it replaces its own coordinate along `axis`."""
    coordinates = [indices if other == axis else axis_positions(b, indices, other, x.rank) for other in range(x.rank)]
    return b.assume(row_major_offsets(b, coordinates, b.dims(x), [axis]), shape=indices.shape)
