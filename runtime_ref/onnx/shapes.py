"""These kernels make tensors, or move their elements without looking at them."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, Ints, check_size, lay_along, slice_axis, to_ints, wrap_axis
from onnx2mnn.runtime_ref.onnx.halves import wide
from onnx2mnn.runtime_ref.onnx.registry import kernel


@kernel("Identity")
def identity(x: Any) -> Any:
    return x


@kernel("Constant")
def constant(**attributes: Any) -> Array:
    ((name, value),) = attributes.items()
    types = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
    return np.asarray(value, types.get(name.removesuffix("s")))


@kernel("ConstantOfShape")
def constant_of_shape(shape: Array, *, value: Array | None = None) -> Array:
    return expand(np.zeros((), np.float32) if value is None else value.reshape(()), shape)


@kernel("Range")
def range_(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    if start.dtype.kind in "iu":
        count = -((start.item() - limit.item()) // delta.item())
    else:
        count = math.ceil((float(limit.item()) - float(start.item())) / float(delta.item()))
    check_size([count], np.int64)
    return (start.item() + np.arange(max(count, 0)).astype(wide(start).dtype) * delta.item()).astype(start.dtype)


@kernel("Shape")
def shape_(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@kernel("Size")
def size(x: Array) -> Array:
    return np.array(x.size, np.int64)


@kernel("Reshape", widen=True)
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    return x.reshape([x.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(to_ints(shape))])


@kernel("Flatten", widen=True)
def flatten(x: Array, *, axis: int) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@kernel("Squeeze", widen=True)
def squeeze(x: Array, axes: Ints | None = None) -> Array:
    return x.squeeze(None if axes is None else tuple({wrap_axis(x, axis) for axis in to_ints(axes)}) or None)


@kernel("Unsqueeze", widen=True)
def unsqueeze(x: Array, axes: Ints) -> Array:
    return np.expand_dims(x, to_ints(axes))


@kernel("Transpose", widen=True)
def transpose(x: Array, *, perm: list[int] | None = None) -> Array:
    return x.transpose(perm)


@kernel("Expand", widen=True)
def expand(x: Array, shape: Array) -> Array:
    target = np.broadcast_shapes(x.shape, tuple(to_ints(shape)))
    check_size(target, x.dtype)
    return np.broadcast_to(x, target).copy()


@kernel("Tile", widen=True)
def tile(x: Array, repeats: Array) -> Array:
    check_size([size * count for size, count in zip(x.shape, to_ints(repeats), strict=True)], x.dtype)
    return np.tile(x, to_ints(repeats))


@kernel("Concat", widen=True)
def concat(*parts: Array, axis: int) -> Array:
    check_size([sum(part.size for part in parts)], parts[0].dtype)
    filled = [part for part in parts if part.size]  # ONNX Runtime does not look at the shape of an empty operand
    return np.concatenate(filled or parts, axis, casting="no")


@kernel("Split", widen=True)
def split(
    x: Array, split: Ints | None = None, *, axis: int, num_outputs: int | None = None, output_count: int = 0
) -> tuple[Array, ...]:
    length = x.shape[axis]
    if split is None or (len(split) == 0 and output_count):
        count = num_outputs or output_count
        chunk = -(-length // count)
        split = [max(min(chunk, length - i * chunk), 0) for i in range(count)]
    edges = [0, *itertools.accumulate(to_ints(split))]
    if edges[-1] != length or edges != sorted(edges):
        raise ValueError(f"the sizes {to_ints(split)} do not divide an axis of {length}")
    return tuple(slice_axis(x, axis, slice(start, end)) for start, end in itertools.pairwise(edges))


@kernel("Slice", "DynamicSlice", widen=True)
def slice_(x: Array, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Array:
    index = [slice(None)] * x.ndim
    chosen = range(len(to_ints(starts))) if axes is None else to_ints(axes)
    strides = [1] * len(chosen) if steps is None else to_ints(steps)
    for axis, start, end, step in zip(chosen, to_ints(starts), to_ints(ends), strides, strict=True):
        # Going backwards from before the first element, Python takes nothing, but ONNX starts at the first.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


@kernel("Pad", widen=True)
def pad(x: Array, pads: Ints, value: Array | None = None, axes: Ints | None = None, *, mode: Any = "constant") -> Array:
    amounts, widths = to_ints(pads), [(0, 0)] * x.ndim
    chosen = range(x.ndim) if axes is None else to_ints(axes)
    for axis, begin, end in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        widths[axis] = (begin, end)
    shape = [size + begin + end for size, (begin, end) in zip(x.shape, widths)]
    check_size(shape, x.dtype)
    kept = x[tuple(slice(max(-begin, 0), max(size + min(end, 0), 0)) for size, (begin, end) in zip(x.shape, widths))]
    if mode != "constant":
        return np.pad(kept, [(max(begin, 0), max(end, 0)) for begin, end in widths], mode) if x.ndim else x
    if value is None or np.size(value) == 0:
        value = "" if x.dtype == object else 0
    y = np.full(shape, np.ravel(value)[0], x.dtype)
    if kept.size:
        y[tuple(slice(max(begin, 0), max(begin, 0) + size) for size, (begin, _) in zip(kept.shape, widths))] = kept
    return y


@kernel("CenterCropPad")
def center_crop_pad(x: Array, shape: Array, *, axes: list[int] | None = None) -> Array:
    chosen = axes or list(range(x.ndim))
    growth = [size - x.shape[axis] for axis, size in zip(chosen, to_ints(shape), strict=True)]
    begins = [math.trunc(amount / 2) for amount in growth]
    return pad(x, begins + [amount - begin for amount, begin in zip(growth, begins)], None, chosen)


@kernel("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int, time_axis: int) -> Array:
    time, ends = lay_along(np.arange(x.shape[time_axis]), time_axis, x.ndim), lay_along(lengths, batch_axis, x.ndim)
    index = np.where(time < ends, ends - 1 - time, time)
    return np.take_along_axis(x, index, time_axis)
