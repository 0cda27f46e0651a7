"""Guards for the accuracy of sums and means."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnx2mnn.transforms.backend.guarding import apply_guarded, guard, shown_by
from onnx2mnn.transforms.backend.guards.reductions import append_neutral_element, reduce_unknown_rank
from onnx2mnn.transforms.backend.quirk import Quirk
from onnx2mnn.transforms.ir import Builder, Size, Value, dims, ops
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT32_MAX
from onnx2mnn.transforms.ir.facts import last_bit_matters
from onnx2mnn.transforms.ir.graph import Need
from onnx2mnn.transforms.ir.windows import Window, padded

LONGEST_RUN = 1 << 13
"""A running float32 sum of this many equal terms is off by at most 1.2e-4 of itself."""
LONGEST_HALF_RUN = 1 << 10
"""`Pooling` may sum in half precision, where the mean of this many terms is off by about 1%."""
_CHUNK = 1024
_TILE = 4, 64
"""Each tile has a fixed cost, and wide ones are the fewest on lines of text and on spectrograms."""


@guard(
    (ops.ReduceMean, ops.Pool),
    Quirk("mean-by-reciprocal", "A mean multiplies by the reciprocal of its count, so that 41 ones give less than 1."),
    "late",
)
@shown_by(
    "(float[41,4] x) => (y) <int64[1] axes = {0}> { m = ReduceMean(x, axes) y = Floor(m) }", {"x": [[1] * 4] * 41}
)
def divide_the_sum(b: Builder, y: Value) -> Value | None:
    """Divide the sum, where an op can tell."""
    (x,), prim = y.args, y.prim
    if not last_bit_matters(y, Need.EXACT):
        return None
    if isinstance(prim, ops.Pool) and prim.name == "average" and prim.kernel != (1, 1):
        return b.reduce("mean", x, (2, 3), keep=True) if prim.kernel is None else average_windows(b, x, prim)
    if isinstance(prim, ops.ReduceMean):
        return b.reduce("sum", x, prim.axes, prim.keep) / _count_terms(b, x, prim.axes)
    return None


def _count_terms(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    return b.maximum(b.cast(b.count([b.dim(x, axis) for axis in axes]), x.dtype), 1)


def average_windows(b: Builder, x: Value, prim: ops.Pool) -> Value:
    """Compute an average pool as a convolution by ones, divided by the number of terms in each window."""
    assert prim.kernel
    batch, channels, *sizes = b.dims(x)
    top, left, bottom, right = prim.pads
    down, across = (top, left) if prim.counts_padding else (0, 0)
    # A column of zeros keeps a square kernel from Winograd's method, whose sums are not exact.
    extra = int(prim.kernel[0] == prim.kernel[1] > 1 and prim.strides == (1, 1))
    box = np.pad(np.ones(prim.kernel, np.float32), ((0, 0), (0, extra)))
    conv = ops.Conv(strides=prim.strides, pads=(top, left, bottom, right + extra))
    operands = b.const(box[None, None]), b.const([0.0])
    slides = map(Window, prim.kernel, prim.strides, (1, 1), (top, left), (bottom, right), prim.slack)
    overhangs = [Window(after=slide.overhang(b, size)) for slide, size in zip(slides, sizes)]
    sums = b.apply(conv, padded(b, b.reshape(x, [batch * channels, 1, *sizes]), overhangs), *operands)
    counted = b.fill([1, 1, sizes[0] + down + min(down, bottom), sizes[1] + across + min(across, right)], 1.0)
    uncounted = top - down, left - across, max(bottom - down, 0), max(right - across, 0) + extra
    counts = b.apply(replace(conv, pads=uncounted), padded(b, counted, overhangs), *operands)
    return b.reshape(sums / b.maximum(counts, 1), [batch, channels, *b.dims(sums)[2:]])


@guard(
    (ops.ReduceSum, ops.ReduceMean, ops.Pool, ops.Softmax),
    Quirk("long-sum-drifts", "A sum adds its terms one after another in float32, and drifts if there are many."),
    "late",
)
@shown_by(
    "(float[1,1,1,1] v, int64[4] size) => (y) { x = Expand(v, size) y = GlobalAveragePool(x) }",
    {"v": [[[[0.7]]]], "size": [1, 1, 512, 512]},
)
def sum_in_two_steps(b: Builder, y: Value) -> Value | None:
    """Sum short runs, and then their sums. A Softmax that may be long is divided by such a sum.

    One that feeds only products is left alone unless it is known to be long: it would pay in every layer of attention.
    """
    (x,), prim = y.args, y.prim
    if isinstance(prim, ops.Pool):
        if prim.name != "average" or prim.kernel or dims.high(dims.product(x.dims[2:])) <= LONGEST_HALF_RUN:
            return None
        tiles = average_tiles(b, x, _TILE)
        batch, rows, columns, channels = b.dims(tiles)
        whole = ops.ReduceMean(axes=(1,), keep=True, guarded=(append_neutral_element.name,))  # a tile is certain
        means = b.apply(whole, b.reshape(tiles, [batch, rows * columns, channels]))
        return b.unsqueeze(b.squeeze(means, 1), 2, 3)
    if isinstance(prim, ops.Softmax):
        length = dims.unknown() if x.shape is None else x.shape[prim.axis]
        if dims.low(length) <= 4 * LONGEST_RUN and (dims.high(length) <= LONGEST_RUN or Need.CLOSE not in y.needs):
            return None
        (weights,) = apply_guarded(b, prim, x)
        total = b.reduce("sum", weights, prim.axis, keep=True)
        return b.assume(weights / b.maximum(total, 0.5), shape=y.shape)  # a row that is wholly masked may sum to 0
    prim = y.prim_as(ops.Reduce)
    if x.is_float and x.shape is None:
        return reduce_unknown_rank(b, x, prim)
    if not x.is_float or dims.high(dims.product(x.dims[axis] for axis in prim.axes)) <= LONGEST_RUN:
        return None
    for axis in reversed(prim.axes):
        x = _reduce_in_chunks(b, x, replace(prim, axes=(axis,), keep=False))
    return b.unsqueeze(x, *prim.axes) if prim.keep else x


def _reduce_in_chunks(b: Builder, x: Value, prim: ops.Reduce) -> Value:
    """Sum or average one axis in two steps. A mean is one of means, since the sum might not fit half precision."""
    (axis,) = prim.axes
    if dims.high(x.dims[axis]) <= LONGEST_RUN:
        return b.reduce(prim.name, x, axis)
    length = b.dim(x, axis)
    x, count, each = cut_into_runs(b, x, axis, _CHUNK)
    for at in axis + 1, axis:  # the axes are kept, because of `gpu-reduce-drops-axis`
        (x,) = apply_guarded(b, replace(prim, axes=(at,), keep=True), x)
    x = b.squeeze(x, axis, axis + 1)
    return x if prim.name == "sum" else x * b.cast(_divide_sizes(b, count * each, length), x.dtype)


def cut_into_runs(b: Builder, x: Value, axis: int, longest: int) -> tuple[Value, Size, Size]:
    """Pad an axis with zeros, and split it into runs of equal length. Also return their count and their length."""
    sizes = b.dims(x)
    length = sizes[axis]
    count = length // longest + 1
    each = length // count + 1
    spare = b.size(b.assume(b.value(count * each - length), bounds=(1, INT32_MAX)))
    x = b.grow(x, [(0, spare if at == axis else 0) for at in range(x.rank)], "constant")
    return b.reshape(x, [*sizes[:axis], count, each, *sizes[axis + 1 :]]), count, each


def _divide_sizes(b: Builder, padded: Size, size: Size) -> Value:
    """Divide a padded size by the true one.

    The ratio is near 1 if the sizes are large, and so it survives half precision, which clamps both.
    """
    return b.cast(b.value(padded), FLOAT32) / b.maximum(b.cast(b.value(size), FLOAT32), 1)


def average_tiles(b: Builder, x: Value, tile: tuple[int, int]) -> Value:
    """Return the means of an image's tiles, weighted so that their mean is that of the image.

    Their channels come last, where a `Reduction` adds up a vector of them at a time.
    The last tiles are cut short. Padding that counts, or that comes first, would be wrong on Vulkan.
    """
    area = math.prod(tile)
    rows, columns = (1, area) if x.dims[2] == 1 else (area, 1) if x.dims[3] == 1 else tile
    steps = [min(step, size) if isinstance(size, int) else step for step, size in zip((rows, columns), x.dims[2:])]
    down, across = (-size % step if isinstance(size, int) else step - 1 for step, size in zip(steps, x.dims[2:]))
    kernel = steps[0], steps[1]
    tiles = b.apply(ops.Pool(name="average", kernel=kernel, strides=kernel, pads=(0, 0, down, across)), x)
    mean = ops.ReduceMean(axes=(0,), keep=True, guarded=(sum_in_two_steps.name, append_neutral_element.name))
    weights = b.const(1, x.dtype)
    for axis, step, spare in (3, steps[1], across), (2, steps[0], down):
        if spare:
            left = b.dim(x, axis) - b.iota(b.dim(tiles, axis)) * step
            covered = b.cast(b.minimum(b.assume(left, bounds=(0, INT32_MAX)), step), FLOAT32)
            shares = covered / b.apply(mean, covered)  # these small whole numbers add up exactly
            weights *= b.unsqueeze(b.cast(shares, x.dtype), 0, 4 - axis, 3)
    means = b.transpose(tiles, [0, 2, 3, 1])
    return b.assume(means * weights, shape=means.shape)
