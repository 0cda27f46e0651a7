"""Builds convolutions of any rank on the 2-D `Conv` primitive, and transposed convolutions from plain ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnx2mnn.transforms.ir import windows
from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.graph import Size, Value
from onnx2mnn.transforms.ir.ops import Conv
from onnx2mnn.transforms.ir.windows import Window


def apply_conv(b: Builder, x: Value, w: Value, bias: Value | None, slides: Sequence[Window], prim: Conv) -> Value:
    """Apply the convolution `prim` to a 1-D or 2-D input, with the strides, dilations and padding of static windows."""
    plane = windows.as_plane(slides)
    pads = *windows.get_pair(plane, "before"), *windows.get_pair(plane, "after")
    strides, dilations = windows.get_pair(plane, "stride"), windows.get_pair(plane, "dilation")
    prim = replace(prim, strides=strides, dilations=dilations, pads=pads)
    stored = b.with_rank(bias, 1) if bias is not None and bias.const else None
    start = b.const(np.broadcast_to(np.float32(0), prim.channels(w)[1])) if stored is None else stored
    y = windows.from_image(b, b.apply(prim, windows.as_image(b, x), windows.as_image(b, w), start), x.rank)
    return add_bias(b, y, bias) if stored is None else y


def add_bias(b: Builder, y: Value, bias: Value | None) -> Value:
    """Add a bias, if there is one, to each channel of `y`."""
    return y if bias is None else y + windows.per_channel(b, bias, y)


def split_into_phases(b: Builder, w: Value, slides: Sequence[Window], group: int) -> tuple[Value, list[Window]]:
    """Return the weight and windows of a plain convolution that has a channel for each phase of a transposed one.

    A phase is the outputs whose positions leave one remainder by the stride. They all use the same few taps.
    """
    inputs, filters = b.dim(w, 0) // group, b.dim(w, 1)
    w = b.move_axis(b.reshape(w, [group, inputs, *b.dims(w)[1:]]), 1, 2)
    w = b.reshape(w, [group * filters, *b.dims(w)[2:]])
    plain = []
    for axis, slide in enumerate(slides, 2):
        w = _split_phases(b, w, axis, slide)
        taps = Window(b.dim(w, axis), dilation=slide.dilation if slide.stride == 1 else 1)
        plain.append(taps._replace(before=taps.reach - 1, after=taps.reach - 1))
    return w, plain


def interleave_phases(b: Builder, y: Value, slides: Sequence[Window]) -> Value:
    """Interleave the phases of a transposed convolution into its uncut result, which may end in extra zeros."""
    (batch, channels, *sizes), strides = b.dims(y), [slide.stride for slide in slides]
    channels, rank = channels // math.prod(strides), len(slides)
    y = b.reshape(y, [batch * channels, *strides, *sizes])
    y = b.transpose(y, [0, *(axis + shift for axis in range(1, rank + 1) for shift in (rank, 0))])
    return b.reshape(y, [batch, channels, *(size * stride for size, stride in zip(sizes, strides))])


def _split_phases(b: Builder, w: Value, axis: int, slide: Window) -> Value:
    """Split each filter into `stride` filters, which hold every `stride`-th tap along `axis` in reverse."""
    if slide.stride == 1:
        return b.flip(w, axis)
    count = (slide.reach - 1) // slide.stride + 1
    offsets = b.unsqueeze(b.iota(slide.stride), 1) + (count - 1 - b.iota(count)) * slide.stride
    taps = b.minimum(offsets // slide.dilation + offsets % slide.dilation * slide.kernel, slide.kernel)
    if taps.bounds[1] >= b.value(slide.kernel).bounds[0]:  # the gaps read a tap of zeros
        w = windows.padded(b, w, [Window(after=1), *[Window()] * (w.rank - 1 - axis)])
    w = b.move_axis(b.gather(w, b.as_count(taps), axis), axis, 1)
    return b.flatten(w, *range(2, w.rank))


def correlate(
    b: Builder, x: Value, w: Value, bias: Value | None, slides: Sequence[Window], group: int, direct: bool = False
) -> Value:
    """Build a convolution of any rank and grouping, on the 2-D primitive wherever it fits."""

    def sizes() -> list[Size]:  # the primitive itself needs none, and dynamic ones take time to build
        return [b.dim(x, 0), b.dim(w, 0), *windows.count_positions(b, x, slides)]

    known = [slide.positions(b, size) for slide, size in zip(slides, x.dims[2:]) if isinstance(size, int)]
    if x.size == 0 or w.size == 0 or 0 in (x.dims[0], w.dims[0], *known):
        return add_bias(b, b.fill(sizes(), 0, x.dtype), bias)
    if w.size is not None and len(slides) > 2:
        y, (batch, channels, depth, *others) = _convolve_slices(b, x, w, bias, slides, group, direct), sizes()
        return b.move_axis(b.reshape(y, [batch, depth, channels, *others]), 1, 2)
    if w.size is None:
        return add_bias(b, b.reshape(multiply_windows(b, windows.unfold(b, x, slides), w, group), sizes()), bias)
    filters, inputs = w.length(0), w.length(1)
    if group > 1 and inputs == 1:  # a depthwise `Conv` has no channel multiplier
        x, group = x if filters == group else b.gather(x, b.iota(filters) // (filters // group), 1), filters
    elif 1 < group == filters and w.const:  # and is far faster than many groups of one filter
        y = correlate(b, x, b.unsqueeze(b.flatten(w, *range(2, w.rank)), 1), None, slides, group * inputs)
        return add_bias(b, b.reduce("sum", b.reshape(y, [sizes()[0], group, inputs, *sizes()[2:]]), 2), bias)
    if not all(slide.is_static for slide in slides):
        x, slides = windows.padded(b, x, slides), [slide.unpadded() for slide in slides]
    return apply_conv(b, x, w, bias, slides, Conv(group=group, direct=direct))


def _convolve_slices(
    b: Builder, x: Value, w: Value, bias: Value | None, slides: Sequence[Window], group: int, direct: bool
) -> Value:
    """Convolve with one axis less: the window's positions on the first join the batch, its taps the channels."""
    depth = b.transpose(windows.unfold_axis(b, b.flatten(x, 1, 2, 3), 2, slides[0]), (0, 3, 1, 2, 4))
    x = b.reshape(depth, [b.count(b.dims(depth)[:2]), b.count(b.dims(depth)[2:4]), *b.dims(x)[3:]])
    return correlate(b, x, b.flatten(w, 1, *range(3, w.rank)), bias, slides[1:], group, direct)


def multiply_windows(b: Builder, columns: Value, w: Value, group: int) -> Value:
    """Multiply the windows [N, C, window elements, positions] by the weight, into [N, group, filters, positions]."""
    depth = b.count(b.dims(w)[1:])
    columns = b.reshape(columns, [b.dim(columns, 0), group, depth, b.dim(columns, 3)])
    return b.matmul(b.reshape(w, [group, b.dim(w, 0) // group, depth]), columns)


def measure_span(slide: Window, count: Size) -> Size:
    """Return the length that `count` positions of a window cover."""
    return (count - 1) * slide.stride + slide.reach


def measure_transposed(b: Builder, x: Value, slides: Sequence[Window]) -> list[Size]:
    """Return the spatial sizes of a transposed convolution."""
    return [measure_span(slide, n) - slide.before - slide.after for slide, n in zip(slides, windows.spatial(b, x))]


def cut_to_sizes(b: Builder, y: Value, slides: Sequence[Window], sizes: Sequence[Size]) -> Value:
    """Cut the padding off a transposed convolution, or add zeros to it, so that it has these spatial sizes."""
    axes = zip(slides, sizes, b.dims(y)[2:])
    return windows.padded(b, y, [Window(before=-s.before, after=size + s.before - has) for s, size, has in axes])


def transpose_by_phases(b: Builder, x: Value, w: Value, slides: Sequence[Window], group: int) -> Value:
    """Build a transposed convolution from a plain one that computes each phase."""
    sizes, (filters, plain) = measure_transposed(b, x, slides), split_into_phases(b, w, slides, group)
    phases = correlate(b, x, filters, None, plain, group, direct=True)
    return cut_to_sizes(b, interleave_phases(b, phases, slides), slides, sizes)


def windows_of(prim: Conv, weight: Value) -> list[Window]:
    """Return the windows of the primitive's rows and columns."""
    afters = [pad - extra for pad, extra in zip(prim.pads[2:], prim.output_pads)]
    kernel = weight.length(2), weight.length(3)
    return list(map(Window, kernel, prim.strides, prim.dilations, prim.pads[:2], afters))
