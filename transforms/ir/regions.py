"""Takes maxima over the bins of boxes, by gathering."""

from __future__ import annotations

from collections.abc import Callable

from onnx2mnn.transforms.ir import Builder, Value, require
from onnx2mnn.transforms.ir.dtypes import INT64
from onnx2mnn.transforms.ir.resizing import clamp_index, float_iota, to_float

Taps = Callable[[int, Value], tuple[Value, Value]]
"""Maps a side (0 for x, 1 for y) and the image's length along it to places and weights, as [taps, boxes, bins]."""


def count_steps(b: Builder, counts: Value) -> Value:
    """Return 0, 1, ... along the first of three axes, up to the greatest of `counts`.

    A smaller count repeats its last step.
    """
    most = b.reduce("max", b.concat([b.flatten(counts), b.const([1.0])], 0))
    require(not most.const or most.scalar < 2**31, "a box is too large")
    return b.minimum(b.along(float_iota(b, b.size(b.cast(most, INT64))), 0, 3), counts - 1)


def max_pool_bins(b: Builder, x: Value, images: Value, taps: Taps) -> Value:
    """Return the greatest weighted tap of each bin.

    No weight is negative, so the rows can go first and then the columns.
    """
    y = b.transpose(x, (0, 2, 1, 3))
    for side, owners in (1, b.cast(images, INT64)), (0, b.iota(b.dim(images, 0))):
        length = b.dim(y, 1)
        places, weights = taps(side, to_float(b, length))
        rows = b.as_count(b.unsqueeze(owners * length, 1) + clamp_index(b, places, length))
        weighted = b.gather(b.flatten(y, 2, 3), rows) * b.unsqueeze(weights, 3, 4)
        y = b.transpose(b.reduce("max", weighted, 0), (0, 3, 2, 1))
    return b.transpose(y, (0, 2, 1, 3))
