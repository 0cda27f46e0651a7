"""These kernels read an image at computed, fractional positions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, check_size, lay_along, to_ints
from onnx2mnn.runtime_ref.onnx.registry import kernel
from onnx2mnn.runtime_ref.onnx.resize import cubic_weight
from onnx2mnn.runtime_ref.onnx.window import place_windows


def _find_neighbours(at: Array, size: int, mode: str, padding: str, align_corners: int) -> list[tuple[Array, Array]]:
    """Return the indices and weights that interpolate one axis."""
    base = np.rint(at) if mode == "nearest" else np.floor(at)
    result = []
    for step in {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}[mode]:
        distance, index = at - base - step, base + step
        weight = cubic_weight(distance, -0.75) if mode == "cubic" else 1 - np.abs(distance) * (mode == "linear")
        if padding == "zeros":
            weight = np.where((index < 0) | (index >= size), 0, weight)
        elif padding == "reflection":
            period = max(2 * size - 2, 1) if align_corners else 2 * size
            index = np.mod(index, period)
            index = np.where(index < size, index, period - index - (not align_corners))
        result.append((np.clip(np.nan_to_num(index), 0, size - 1).astype(np.intp), weight))
    return result


def sample(image: Array, positions: Sequence[Array], mode: str, padding: str, align_corners: int = 0) -> Array:
    """Sample a (C, *spatial) image at `positions`, which has an array of pixel coordinates for each spatial axis."""
    shape = (len(image), *np.broadcast_shapes(*(at.shape for at in positions)))
    check_size(shape, image.dtype)
    sides = zip(positions, image.shape[1:], strict=True)
    axes = [_find_neighbours(at, size, mode, padding, align_corners) for at, size in sides]
    flat = image.reshape(len(image), math.prod(image.shape[1:]))
    y = np.zeros(shape, np.result_type(image, np.float32))
    for corner in itertools.product(*axes):
        indices, weights = zip(*corner)
        y += flat.take(np.ravel_multi_index(indices, image.shape[1:]), 1) * math.prod(weights)
    return y


@kernel("GridSample", widen=True)
def grid_sample(x: Array, grid: Array, *, align_corners: int, mode: str, padding_mode: str) -> Array:
    shape = (*x.shape[:2], *grid.shape[1:-1])
    check_size(shape, x.dtype)
    y = np.empty(shape, x.dtype)
    for n, points in enumerate(grid):
        axes = zip(np.moveaxis(points, -1, 0)[::-1], x.shape[2:])
        positions = [(p + 1) / 2 * (size - 1) if align_corners else ((p + 1) * size - 1) / 2 for p, size in axes]
        y[n] = sample(x[n], positions, mode.removeprefix("bi"), padding_mode, align_corners)
    return y


@kernel("AffineGrid", widen=True)
def affine_grid(theta: Array, size: Array, *, align_corners: int) -> Array:
    sizes = to_ints(size)[2:]
    check_size((len(theta), *sizes, len(sizes) + 1), np.float64)
    lines = [np.linspace(-1, 1, n) if align_corners else (2 * np.arange(n) + 1) / n - 1 for n in sizes]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(sizes)], -1)
    return np.moveaxis(np.tensordot(theta, points, (2, -1)), 1, -1).astype(theta.dtype)


@kernel("DeformConv", widen=True)
def deform_conv(
    x: Array,
    w: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Sequence[int] = (),
    **window: Any,
) -> Array:
    axes = place_windows(x.shape[2:], w.shape[2:], **window)
    rank, elements, counts = len(axes), math.prod(w.shape[2:]), [axis.count for axis in axes]
    within = np.indices(w.shape[2:]).reshape(rank, elements)
    starts = [np.arange(axis.count) * axis.stride - axis.begin for axis in axes]
    regular = [
        lay_along(k * axis.dilation, 0, rank + 1) + lay_along(starts[i], i + 1, rank + 1)
        for i, (axis, k) in enumerate(zip(axes, within))
    ]
    shape = (len(x), offset_group, x.shape[1] // offset_group, elements, *counts)
    check_size(shape, x.dtype)
    columns = np.empty(shape, x.dtype)
    offset, images = offset.reshape(*shape[:2], elements, rank, *counts), x.reshape(*shape[:3], *x.shape[2:])
    for part in np.ndindex(*shape[:2]):
        positions = [at.astype(x.dtype) + offset[part][:, i] for i, at in enumerate(regular)]
        columns[part] = sample(images[part], positions, "linear", "zeros")
    if mask is not None:
        columns *= mask.reshape(*shape[:2], 1, *shape[3:])
    depth = w.shape[1] * elements
    y = w.reshape(group, len(w) // group, depth) @ columns.reshape(len(x), group, depth, math.prod(counts))
    y = y.reshape(len(x), len(w), *counts)
    return y if bias is None else y + lay_along(bias, 1, y.ndim)
