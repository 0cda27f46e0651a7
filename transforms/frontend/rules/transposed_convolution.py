"""Converts the operators that spread windows over an image: ConvTranspose and Col2Im."""

from __future__ import annotations

from collections.abc import Sequence

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.frontend.rules.convolution import check_operands
from onnx2mnn.transforms.frontend.rules.scattering import scatter
from onnx2mnn.transforms.ir import Builder, Value, convolutions, require, windows
from onnx2mnn.transforms.ir.ops import Conv, common_size
from onnx2mnn.transforms.ir.windows import Ints, Window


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
    x, w = check_operands(b, x, w, group, kernel_shape)
    common_size(x.dims[1], w.dims[0])
    sizes = windows.spatial(b, x)
    slides = windows.read_windows(b.dims(w)[2:], auto_pad, dilations, pads, strides)
    extras = windows.read_ints("output_padding", output_padding, len(sizes), 0)
    wanted = windows.read_ints("output_shape", output_shape and output_shape[-len(sizes) :], len(sizes), 0)
    for axis, (slide, size, extra) in enumerate(zip(slides, sizes, extras)):
        if output_shape or auto_pad.startswith("SAME"):
            full = convolutions.measure_span(slide, size) + extra
            excess = full - (wanted[axis] if output_shape else size * slide.stride)
            slide = windows.split_padding(b, slide, excess, auto_pad)
        slides[axis] = slide._replace(after=b.size(slide.after - extra))
    return _convolve_transposed(b, x, w, bias, slides, group)


def _convolve_transposed(
    b: Builder, x: Value, w: Value, bias: Value | None, slides: Sequence[Window], group: int
) -> Value:
    """Build a transposed convolution.

    The windows' padding is cut off the result, or added to it where it is negative.
    """
    sizes = convolutions.measure_transposed(b, x, slides)
    if x.size == 0 or w.size == 0:
        return convolutions.add_bias(b, b.fill([b.dim(x, 0), b.dim(w, 1) * group, *sizes], 0, x.dtype), bias)
    if len(slides) > 2 or w.size is None:
        return convolutions.add_bias(b, convolutions.transpose_by_phases(b, x, w, slides, group), bias)
    if all(slide.is_static for slide in slides):
        grown = [slide._replace(after=b.greatest(-slide.after, 0)) for slide in windows.as_plane(slides)]
        extras = windows.get_pair(grown, "after")
        cut = [slide._replace(after=b.greatest(slide.after, 0)) for slide in slides]
        return convolutions.apply_conv(b, x, w, bias, cut, Conv(group=group, transposed=True, output_pads=extras))
    y = convolutions.apply_conv(
        b, x, w, None, [slide.unpadded() for slide in slides], Conv(group=group, transposed=True)
    )
    return convolutions.add_bias(b, convolutions.cut_to_sizes(b, y, slides, sizes), bias)


@rule("Col2Im", 18)
def col2im(
    b: Builder, x: Value, image_shape: Value, block_shape: Value, *, dilations: Ints, pads: Ints, strides: Ints
) -> Value:
    x, sizes = b.with_rank(x, 3), b.sizes(image_shape, block_shape.size)
    require(sizes, "image_shape must not be empty")
    slides = windows.place_windows(b, sizes, b.sizes(block_shape, len(sizes)), "", dilations, pads, strides)
    rows = windows.index_windows(b, sizes, slides)
    batch, channels = b.dim(x, 0), b.dim(x, 1) // b.greatest(b.dim(rows, 0), 1)
    frame = [size + slide.before + slide.after for size, slide in zip(sizes, slides)]
    updates = b.transpose(b.reshape(x, [batch * channels, b.count(b.dims(rows))]), (1, 0))
    sums = scatter(b, b.fill([b.count(frame), batch * channels], 0, x.dtype), b.flatten(rows), updates, "add")
    image = b.reshape(b.transpose(sums, (1, 0)), [batch, channels, *frame])
    return windows.padded(b, image, [Window(before=-slide.before, after=-slide.after) for slide in slides])
