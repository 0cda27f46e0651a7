"""Answers questions about a value that several passes ask."""

from __future__ import annotations

import math

import numpy as np

from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.facts import last_bit_matters
from onnx2mnn.transforms.ir.graph import Value


def is_power_of_two(number: float | None) -> bool:
    return number is not None and abs(math.frexp(number)[0]) == 0.5


def may_round_otherwise(y: Value, factor: Value | None = None) -> bool:
    """Return whether a rewrite may change the last bit of `y` by moving `factor`. A power of two changes nothing."""
    return not last_bit_matters(y) or (factor is not None and is_power_of_two(factor.scalar))


def is_moderate(const: Value) -> bool:
    """Return whether `const` is a small constant whose products and reciprocals stay far from over- or underflow."""
    if const.const is None or const.const.size > 1 << 16:
        return False
    sizes = abs(const.array())
    return bool(sizes.size and sizes.min() > 1e-12 and sizes.max() < 1e12)


def as_channel_vector(b: Builder, const: Value, x: Value, axis: int = 1) -> Value | None:
    """Return `const` as a vector, if it is finite and, broadcast against `x`, varies only along `axis`."""
    if const.const is None or x.shape is None or const.rank > x.rank or not isinstance(count := x.shape[axis], int):
        return None
    sizes = (1,) * (x.rank - const.rank) + const.dims
    if const.size not in (1, count) or sizes[axis] != const.size or not np.isfinite(const.array()).all():
        return None
    return b.const(np.broadcast_to(const.array().ravel(), count), x.dtype)


def is_from_image_op(x: Value, reach: int = 12) -> bool:
    """Return whether `x` comes from an image op, through elementwise ops at most, and so will be in packed layout."""
    while x.op and reach and x.shape is not None and x.rank == 4:
        if x.prim.layout != "either":
            return x.prim.layout == "packed"
        x, reach = next((arg for arg in x.args if not arg.const), x.args[0]), reach - 1
    return x.op is not None and not reach
