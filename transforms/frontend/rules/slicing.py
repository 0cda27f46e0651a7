"""Converts the operators that crop or pad."""

from __future__ import annotations

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Size, Value, require, require_supported
from onnx2mnn.transforms.ir.dtypes import INT32_MAX
from onnx2mnn.transforms.ir.ops import PadMode


def _fill_axes(b: Builder, axes: Value, rank: int, entries: list[Size], default: int) -> list[Size]:
    """Return one entry for every axis, from `entries` that belong to `axes`, which may be known only at run time."""
    result: list[Size] = [default] * rank
    listed = b.sizes(b.wrap(axes, rank), len(entries))
    require(len(listed) == len(entries), "there must be one entry for each of the axes")
    for axis, entry in zip(listed, entries):
        if isinstance(axis, int):
            result[axis] = entry
        else:
            result = [b.where(b.equal(axis, i), entry, old) for i, old in enumerate(result)]
    return result


def _pad_vector(b: Builder, vector: Value, length: int, filling: int) -> Value:
    return b.take(b.concat([b.with_rank(vector, 1), b.fill([length], filling, vector.dtype)], 0), 0, 0, length)


@rule("Slice")
def slice_(
    b: Builder, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    count = next((v.size for v in (starts, ends, axes, steps) if v is not None and v.size is not None), None)
    if count is None and axes is None:  # the bounds are for the first axes, however many
        count = x.rank
        starts, ends = _pad_vector(b, starts, count, 0), _pad_vector(b, ends, count, INT32_MAX)
        steps = None if steps is None else _pad_vector(b, steps, count, 1)
    first, last = b.sizes(starts, count), b.sizes(ends, count)
    strides: list[Size] = [1] * len(first) if steps is None else b.sizes(steps, count)
    listed = list(range(len(first))) if axes is None else axes.ints() if axes.const else list(range(x.rank))
    if axes is not None and not axes.const:
        first, last = _fill_axes(b, axes, x.rank, first, 0), _fill_axes(b, axes, x.rank, last, INT32_MAX)
        strides = [1] * x.rank if steps is None else _fill_axes(b, axes, x.rank, strides, 1)
    require(len(first) == len(last) == len(strides) == len(listed), "starts, ends, axes and steps differ in length")
    if x.shape is None and (needed := max((max(axis + 1, -axis) for axis in listed), default=0)):
        b.check(b.rank_of(x) < needed, "an axis is out of range")
    for axis, start, stop, step in zip(listed, first, last, strides):
        x = b.slice(x, axis, start, stop, step)
    return x


@rule("Pad", 2)
def pad(
    b: Builder, x: Value, pads: Value, value: Value | None = None, axes: Value | None = None, *, mode: PadMode
) -> Value:
    require_supported("mode", mode, ("constant", "edge", "reflect", "wrap"))
    counts = b.sizes(pads, 2 * x.rank if axes is None and pads.size is None else None)
    before, after = counts[: len(counts) // 2], counts[len(counts) // 2 :]
    if axes is not None:
        before, after = _fill_axes(b, axes, x.rank, before, 0), _fill_axes(b, axes, x.rank, after, 0)
    require(len(before) == len(after), "pads must have two entries for each axis")
    filling = 0 if value is None or value.size == 0 else b.cast(value, x.dtype)
    x, pairs = b.with_rank(x, len(before)), list(zip(before, after))
    return b.pad(x, pairs, mode, filling) if x.const else b.grow(x, pairs, mode, filling)


@rule("CenterCropPad", 18)
def center_crop_pad(b: Builder, x: Value, shape: Value, *, axes: list[int] | None) -> Value:
    listed = range(x.rank) if axes is None else [x.axis(axis) for axis in axes]
    pads: list[tuple[Size, Size]] = [(0, 0)] * x.rank
    for axis, target in zip(listed, b.sizes(shape, len(listed))):
        growth = target - b.dim(x, axis)
        before = b.greatest(growth, 0) // 2 - b.greatest(-growth, 0) // 2
        pads[axis] = before, growth - before
    return b.pad(x, pads)


@rule("Trilu", 14)
def trilu(b: Builder, x: Value, k: Value | None = None, *, upper: int) -> Value:
    diagonal = b.iota(b.dim(x, -1)) - b.unsqueeze(b.iota(b.dim(x, -2)), 1)
    offset = 0 if k is None else b.size(k)
    return b.where(diagonal >= offset if upper else diagonal <= offset, x, 0)
