"""Builds running totals along an axis, from shifts and an elementwise function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx2mnn.transforms.ir import Builder, Value, dims
from onnx2mnn.transforms.ir.dtypes import INT32_MAX


def shift_along(b: Builder, x: Value, axis: int, by: int, reverse: bool, filling: float) -> Value:
    """Move `x` by `by` places later along `axis`, or earlier if `reverse`, and fill the gap."""
    pads = [((0, by) if reverse else (by, 0)) if i == axis else (0, 0) for i in range(x.rank)]
    return b.take(b.pad(x, pads, filling=filling), axis, by if reverse else 0, b.dim(x, axis))


def scan_by_doubling(
    b: Builder, x: Value, axis: int, reverse: bool, filling: float, combine: Callable[[Any, Any], Value]
) -> Value:
    """Build a running total by shifts that double in length.

    If the axis's length is unknown, a step past it shifts by that length.
    """
    length = b.dim(x, axis)
    for step in range(max(min(dims.high(x.dims[axis]), INT32_MAX) - 1, 0).bit_length()):
        by: Any = b.least(1 << step, length)
        x = combine(x, shift_along(b, x, axis, by, reverse, filling))
    return x
