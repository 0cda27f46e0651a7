"""Building the `Conv` primitive from windows, and a transposed convolution from plain ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnx2mnn.transforms.ir import windows
from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.ops import Conv
from onnx2mnn.transforms.ir.windows import Window


def planar(b: Builder, x: Value, w: Value, bias: Value | None, slides: Sequence[Window], prim: Conv) -> Value:
    """The 1-D or 2-D convolution `prim`, with static `slides`."""
    plane = windows.as_plane(slides)
    pads = *windows.pair(plane, "before"), *windows.pair(plane, "after")
    prim = replace(prim, strides=windows.pair(plane, "stride"), dilations=windows.pair(plane, "dilation"), pads=pads)
    stored = bias is not None and bias.const is not None
    start = (
        b.ranked(bias, 1)
        if bias is not None and stored
        else b.const(np.broadcast_to(np.float32(0), prim.channels(w)[1]))
    )
    y = windows.from_image(b, b.apply(prim, windows.as_image(b, x), windows.as_image(b, w), start), x.rank)
    return y if stored else biased(b, y, bias)


def biased(b: Builder, y: Value, bias: Value | None) -> Value:
    return y if bias is None else y + windows.per_channel(b, bias, y)


def phase_filters(b: Builder, w: Value, slides: Sequence[Window], group: int) -> tuple[Value, list[Window]]:
    """The weight and the slides of a plain convolution that has a channel for each phase of each output channel.

    A phase is the outputs whose positions leave one remainder by the stride. They all use the same few taps.
    """
    inputs, filters = b.dim(w, 0) // group, b.dim(w, 1)
    w = b.move_axis(b.reshape(w, [group, inputs, *b.dims(w)[1:]]), 1, 2)
    w = b.reshape(w, [group * filters, *b.dims(w)[2:]])
    plain = []
    for axis, slide in enumerate(slides, 2):
        w = _phases(b, w, axis, slide)
        taps = Window(b.dim(w, axis), dilation=slide.dilation if slide.stride == 1 else 1)
        plain.append(taps._replace(before=taps.reach - 1, after=taps.reach - 1))
    return w, plain


def interleaved(b: Builder, y: Value, slides: Sequence[Window]) -> Value:
    """The uncut transposed convolution, and perhaps some zeros after it, from its phases."""
    (batch, channels, *sizes), strides = b.dims(y), [slide.stride for slide in slides]
    channels, rank = channels // math.prod(strides), len(slides)
    y = b.reshape(y, [batch * channels, *strides, *sizes])
    y = b.transpose(y, [0, *(axis + shift for axis in range(1, rank + 1) for shift in (rank, 0))])
    return b.reshape(y, [batch, channels, *(size * stride for size, stride in zip(sizes, strides))])


def _phases(b: Builder, w: Value, axis: int, slide: Window) -> Value:
    """Each filter as `stride` filters, which hold every `stride`-th tap along `axis` in reverse."""
    if slide.stride == 1:
        return b.flip(w, axis)
    count = (slide.reach - 1) // slide.stride + 1
    offsets = b.unsqueeze(b.iota(slide.stride), 1) + (count - 1 - b.iota(count)) * slide.stride
    taps = b.minimum(offsets // slide.dilation + offsets % slide.dilation * slide.kernel, slide.kernel)
    if taps.bounds[1] >= b.value(slide.kernel).bounds[0]:  # the gaps read a tap of zeros
        w = windows.padded(b, w, [Window(after=1), *[Window()] * (w.rank - 1 - axis)])
    w = b.move_axis(b.gather(w, windows.indices(b, taps), axis), axis, 1)
    return b.flatten(w, *range(2, w.rank))
