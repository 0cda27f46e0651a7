"""Operators that spread windows over an image: ConvTranspose and Col2Im."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.frontend.rules.convolution import biased, correlate, operands, planar
from onnx2mnn.transforms.frontend.rules.scattering import scatter
from onnx2mnn.transforms.ir import windows
from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.graph import Size, Value
from onnx2mnn.transforms.ir.ops.linear import Conv
from onnx2mnn.transforms.ir.ops.shaping import common_size
from onnx2mnn.transforms.ir.refusal import require
from onnx2mnn.transforms.ir.windows import Ints, Slide


@rule("ConvTranspose", limits="at most four spatial axes")
def conv_transpose(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    x, w = operands(b, x, w, group, kernel_shape)
    common_size(x.dims[1], w.dims[0])
    sizes = windows.spatial(b, x)
    slides = windows.explicit_slides(b.dims(w)[2:], auto_pad, dilations, pads, strides)
    extras = windows.listed("output_padding", output_padding, len(sizes), 0)
    wanted = windows.listed("output_shape", output_shape and output_shape[-len(sizes) :], len(sizes), 0)
    for axis, (slide, size, extra) in enumerate(zip(slides, sizes, extras)):
        if output_shape or auto_pad.startswith("SAME"):
            excess = _covered(slide, size) + extra - (wanted[axis] if output_shape else size * slide.stride)
            slide = windows.share(b, slide, excess, auto_pad)
        slides[axis] = slide._replace(after=b.size(slide.after - extra))
    return _spread(b, x, w, bias, slides, group)


def _covered(slide: Slide, count: Size) -> Size:
    return (count - 1) * slide.stride + slide.reach


def _spread(b: Builder, x: Value, w: Value, bias: Value | None, slides: Sequence[Slide], group: int) -> Value:
    """The slides' padding is cut off the result, or added to it where it is negative."""
    sizes = [_covered(slide, size) - slide.before - slide.after for slide, size in zip(slides, windows.spatial(b, x))]
    if x.size == 0 or w.size == 0:
        return biased(b, b.fill([b.dim(x, 0), b.dim(w, 1) * group, *sizes], 0, x.dtype), bias)
    depthwise = w.dims[:2] == (group, 1)
    if len(slides) > 2 or not w.const or not (group == 1 or depthwise):
        filters, plain = phase_filters(b, w, slides, group)
        y = interleaved(b, correlate(b, x, filters, None, plain, group), slides)
    elif all(slide.is_static for slide in slides):
        extras = windows.pair([s._replace(after=b.greatest(-s.after, 0)) for s in windows.as_plane(slides)], "after")
        cut = [slide._replace(after=b.greatest(slide.after, 0)) for slide in slides]
        return planar(b, x, w, bias, cut, Conv(group=group, transposed=True, output_pads=extras))
    else:
        y = planar(b, x, w, None, [slide.unpadded() for slide in slides], Conv(group=group, transposed=True))
    margins = [
        Slide(before=-s.before, after=size + s.before - has) for s, size, has in zip(slides, sizes, b.dims(y)[2:])
    ]
    return biased(b, windows.padded(b, y, margins), bias)


def phase_filters(b: Builder, w: Value, slides: Sequence[Slide], group: int) -> tuple[Value, list[Slide]]:
    """The weight and the slides of a plain convolution that has a channel for each phase of each output channel.

    A phase is the outputs whose positions leave one remainder by the stride. They all use the same few taps.
    """
    inputs, filters = b.dim(w, 0) // group, b.dim(w, 1)
    w = b.move_axis(b.reshape(w, [group, inputs, *b.dims(w)[1:]]), 1, 2)
    w = b.reshape(w, [group * filters, *b.dims(w)[2:]])
    plain = []
    for axis, slide in enumerate(slides, 2):
        w = _phases(b, w, axis, slide)
        taps = Slide(b.dim(w, axis), dilation=slide.dilation if slide.stride == 1 else 1)
        plain.append(taps._replace(before=taps.reach - 1, after=taps.reach - 1))
    return w, plain


def interleaved(b: Builder, y: Value, slides: Sequence[Slide]) -> Value:
    """The uncut transposed convolution, and perhaps some zeros after it, from its phases."""
    (batch, channels, *sizes), strides = b.dims(y), [slide.stride for slide in slides]
    channels, rank = channels // math.prod(strides), len(slides)
    y = b.reshape(y, [batch * channels, *strides, *sizes])
    y = b.transpose(y, [0, *(axis + shift for axis in range(1, rank + 1) for shift in (rank, 0))])
    return b.reshape(y, [batch, channels, *(size * stride for size, stride in zip(sizes, strides))])


def _phases(b: Builder, w: Value, axis: int, slide: Slide) -> Value:
    """Each filter as `stride` filters, which hold every `stride`-th tap along `axis` in reverse."""
    if slide.stride == 1:
        return b.flip(w, axis)
    count = (slide.reach - 1) // slide.stride + 1
    offsets = b.unsqueeze(b.iota(slide.stride), 1) + (count - 1 - b.iota(count)) * slide.stride
    taps = b.minimum(offsets // slide.dilation + offsets % slide.dilation * slide.kernel, slide.kernel)
    if taps.bounds[1] >= b.value(slide.kernel).bounds[0]:  # the gaps read a tap of zeros
        w = windows.padded(b, w, [Slide(after=1), *[Slide()] * (w.rank - 1 - axis)])
    w = b.move_axis(b.gather(w, windows.indices(b, taps), axis), axis, 1)
    return b.flatten(w, *range(2, w.rank))


@rule("Col2Im", 18)
def col2im(
    b: Builder, x: Value, image_shape: Value, block_shape: Value, *, dilations: Ints, pads: Ints, strides: Ints
) -> Value:
    x, sizes = b.ranked(x, 3), b.sizes(image_shape, block_shape.size)
    require(sizes, "image_shape must not be empty")
    slides = windows.slides_over(b, sizes, b.sizes(block_shape, len(sizes)), "", dilations, pads, strides)
    rows = windows.places(b, sizes, slides)
    batch, channels = b.dim(x, 0), b.dim(x, 1) // b.greatest(b.dim(rows, 0), 1)
    frame = [size + slide.before + slide.after for size, slide in zip(sizes, slides)]
    updates = b.transpose(b.reshape(x, [batch * channels, b.count(b.dims(rows))]), (1, 0))
    sums = scatter(b, b.fill([b.count(frame), batch * channels], 0, x.dtype), b.flatten(rows), updates, "add")
    image = b.reshape(b.transpose(sums, (1, 0)), [batch, channels, *frame])
    return windows.padded(b, image, [Slide(before=-slide.before, after=-slide.after) for slide in slides])
