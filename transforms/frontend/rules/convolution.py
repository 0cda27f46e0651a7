"""Convolutions of any rank and grouping, on the 2-D primitive wherever they fit it."""

from __future__ import annotations

from collections.abc import Sequence

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Size, Value, dims, require, unsupported, windows
from onnx2mnn.transforms.ir.convolutions import biased, planar
from onnx2mnn.transforms.ir.ops import Conv, common_size
from onnx2mnn.transforms.ir.windows import Ints, Window


@rule("Conv")
def convolve(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    x, w = operands(b, x, w, group, kernel_shape)
    common_size(x.dims[1], w.dims[1] * group)
    slides = windows.windows_over(b, windows.spatial(b, x), b.dims(w)[2:], auto_pad, dilations, pads, strides)
    return correlate(b, x, w, bias, slides, group)


def operands(b: Builder, x: Value, w: Value, group: int, kernel_shape: Ints) -> tuple[Value, Value]:
    """The input and the weight, checked, with the rank and sizes that the node gives them."""
    rank = len(kernel_shape) + 2 if kernel_shape else w.rank if x.shape is None else x.rank
    x, w = b.ranked(x, rank), b.ranked(w, rank)
    if kernel_shape:
        kernel = map(common_size, windows.listed("kernel_shape", kernel_shape, rank - 2, 1), w.dims[2:])
        w = b.assume(w, shape=(*w.dims[:2], *kernel))
    require(0 < group <= max(dims.high(w.dims[0]), 1), f"group={group} is out of range")
    require(not isinstance(w.dims[0], int) or w.dims[0] % group == 0, f"the filters do not form {group} groups")
    return x, w


def correlate(
    b: Builder, x: Value, w: Value, bias: Value | None, slides: Sequence[Window], group: int, direct: bool = False
) -> Value:
    def sizes() -> list[Size]:  # the primitive itself needs none, and dynamic ones take time to build
        return [b.dim(x, 0), b.dim(w, 0), *windows.positions(b, x, slides)]

    known = [slide.positions(b, size) for slide, size in zip(slides, x.dims[2:]) if isinstance(size, int)]
    if x.size == 0 or w.size == 0 or 0 in (x.dims[0], w.dims[0], *known):
        return biased(b, b.fill(sizes(), 0, x.dtype), bias)
    if w.size is not None and len(slides) > 2:
        return b.move_axis(b.reshape(_slices(b, x, w, bias, slides, group, direct), _swapped(sizes())), 1, 2)
    if w.size is None or (group > 1 and not w.const and w.dims[1] != 1):  # groups of `Conv` need a constant weight
        return biased(b, b.reshape(filtered(b, windows.unfold(b, x, slides), w, group), sizes()), bias)
    filters, inputs = w.length(0), w.length(1)
    if group > 1 and inputs == 1:  # a depthwise `Conv` has no channel multiplier
        x, group = x if filters == group else b.gather(x, b.iota(filters) // (filters // group), 1), filters
    elif 1 < group == filters:  # and is far faster than many groups of one filter
        y = correlate(b, x, b.unsqueeze(b.flatten(w, *range(2, w.rank)), 1), None, slides, group * inputs)
        return biased(b, b.reduce("sum", b.reshape(y, [sizes()[0], group, inputs, *sizes()[2:]]), 2), bias)
    if not all(slide.is_static for slide in slides):
        x, slides = windows.padded(b, x, slides), [slide.unpadded() for slide in slides]
    return planar(b, x, w, bias, slides, Conv(group=group, direct=direct))


def _swapped(sizes: Sequence[Size]) -> list[Size]:
    return [sizes[0], sizes[2], sizes[1], *sizes[3:]]


def _slices(
    b: Builder, x: Value, w: Value, bias: Value | None, slides: Sequence[Window], group: int, direct: bool
) -> Value:
    """A convolution of one axis less: the window's positions on the first join the batch, its elements the channels."""
    depth = b.transpose(windows.unfold_axis(b, b.flatten(x, 1, 2, 3), 2, slides[0]), (0, 3, 1, 2, 4))
    x = b.reshape(depth, [b.count(b.dims(depth)[:2]), b.count(b.dims(depth)[2:4]), *b.dims(x)[3:]])
    return correlate(b, x, b.flatten(w, 1, *range(3, w.rank)), bias, slides[1:], group, direct)


def filtered(b: Builder, columns: Value, w: Value, group: int) -> Value:
    """The weight times the windows [N, C, window elements, positions], as [N, group, filters, positions]."""
    depth = b.count(b.dims(w)[1:])
    columns = b.reshape(columns, [b.dim(columns, 0), group, depth, b.dim(columns, 3)])
    return b.matmul(b.reshape(w, [group, b.dim(w, 0) // group, depth]), columns)


@rule("CausalConvWithState", 27)
def causal_conv(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str,
    dilation: int = 1,
) -> tuple[Value, Value]:
    if activation not in ("none", "silu", "swish"):
        raise unsupported("activation", activation)
    x, w = b.ranked(x, 3), b.ranked(w, 3)
    (slide,) = windows.explicit_windows([b.dim(w, 2)], "", [dilation], None, None)
    history, length = slide.reach - 1, b.dim(x, 2)
    if past is None:
        signal = windows.padded(b, x, [Window(before=history)])
    else:
        common_size(b.ranked(past, 3).dims[2], b.symbol(history))
        signal = b.concat([past, x], 2)
    if isinstance(w.dims[0], int):
        y = convolve(b, signal, w, bias, dilations=[dilation], group=max(w.dims[0], 1))
    else:
        y = biased(b, b.reduce("sum", windows.unfold(b, signal, [slide]) * b.move_axis(w, 1, 2), 2), bias)
    return y if activation == "none" else y * b.sigmoid(y), b.take(signal, 2, length, history)
