"""These kernels compute convolutions of any rank and grouping, as matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from onnx2mnn.runtime_ref.onnx.arrays import Array, check_size, lay_along, to_ints
from onnx2mnn.runtime_ref.onnx.products import matmul
from onnx2mnn.runtime_ref.onnx.registry import kernel
from onnx2mnn.runtime_ref.onnx.window import WindowAxis, overlap_add, pad_for_windows, place_windows

_COLUMN_BYTES = 16 << 20  # how much of the unfolded input exists at a time


@kernel("Conv", widen=True)
def conv(
    x: Array, w: Array, bias: Array | None = None, *, group: int = 1, kernel_shape: Sequence[int] = (), **window: Any
) -> Array:
    if x.shape[1] != w.shape[1] * group:
        raise ValueError(f"the input has {x.shape[1]} channels, but the weights take {w.shape[1] * group}")
    axes = place_windows(x.shape[2:], w.shape[2:], **window)
    counts, depth = [axis.count for axis in axes], math.prod(w.shape[1:])
    check_size((len(x), len(w), *counts), x.dtype)
    y = np.empty((len(x), len(w), *counts), x.dtype)
    if y.size == 0:
        return y
    x = pad_for_windows(x, axes, 0)
    within = [step * axis.dilation for step, axis in zip(x.strides[2:], axes)]
    between = [step * axis.stride for step, axis in zip(x.strides[2:], axes)]
    windows = as_strided(x, (*x.shape[:2], *w.shape[2:], *counts), (*x.strides[:2], *within, *between), writeable=False)
    filters, row = w.reshape(group, len(w) // group, depth), math.prod(counts[1:])
    check_size((len(x), group, depth, row), x.dtype)
    rows = max(_COLUMN_BYTES // max(len(x) * group * depth * row * x.itemsize, 1), 1)
    for start in range(0, counts[0], rows):
        part: Any = (..., slice(start, start + rows), *[slice(None)] * (len(axes) - 1))
        target = y[part]
        columns = np.ascontiguousarray(windows[part]).reshape(len(x), group, depth, target.shape[2] * row)
        target[...] = (filters @ columns).reshape(target.shape)
    if bias is not None:
        y += lay_along(bias, 1, y.ndim)
    return y


@kernel("ConvTranspose", widen=True)
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Sequence[int] = (),
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    rank, axes = x.ndim - 2, []
    for i, (count, size) in enumerate(zip(x.shape[2:], w.shape[2:], strict=True)):
        stride, dilation = strides[i] if strides else 1, dilations[i] if dilations else 1
        full = (count - 1) * stride + (size - 1) * dilation + 1 + (output_padding[i] if output_padding else 0)
        begin, end = (pads[i], pads[rank + i]) if pads and auto_pad != "VALID" else (0, 0)
        if output_shape or auto_pad.startswith("SAME"):
            excess = full - (output_shape[i - rank] if output_shape else count * stride)
            begin = max(excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2, 0)
            end = excess - begin
        axes.append(WindowAxis(full - begin - end, size, stride, dilation, begin, end, count))
    filters = w.reshape(group, len(w) // group, math.prod(w.shape[1:])).swapaxes(1, 2)
    columns = matmul(filters, x.reshape(len(x), group, x.shape[1] // group, math.prod(x.shape[2:])))
    y = overlap_add(columns.reshape(len(x), group * w.shape[1], math.prod(w.shape[2:]), *x.shape[2:]), axes)
    return y if bias is None else y + lay_along(bias, 1, y.ndim)


@kernel("Col2Im", widen=True)
def col2im(x: Array, image_shape: Array, block_shape: Array, **window: Any) -> Array:
    axes, block = place_windows(to_ints(image_shape), to_ints(block_shape), **window), math.prod(to_ints(block_shape))
    return overlap_add(x.reshape(len(x), x.shape[1] // block, block, *(axis.count for axis in axes)), axes)
