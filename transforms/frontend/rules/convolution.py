"""Converts convolutions of any rank and grouping, on the 2-D primitive wherever they fit it."""

from __future__ import annotations

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Value, dims, require, require_supported, windows
from onnx2mnn.transforms.ir.convolutions import add_bias, correlate
from onnx2mnn.transforms.ir.ops import common_size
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
    x, w = check_operands(b, x, w, group, kernel_shape)
    common_size(x.dims[1], w.dims[1] * group)
    slides = windows.place_windows(b, windows.spatial(b, x), b.dims(w)[2:], auto_pad, dilations, pads, strides)
    return correlate(b, x, w, bias, slides, group)


def check_operands(b: Builder, x: Value, w: Value, group: int, kernel_shape: Ints) -> tuple[Value, Value]:
    """Check a convolution's input and weight, and return them with the rank and sizes that the node gives them."""
    rank = len(kernel_shape) + 2 if kernel_shape else w.rank if x.shape is None else x.rank
    x, w = b.with_rank(x, rank), b.with_rank(w, rank)
    if kernel_shape:
        kernel = map(common_size, windows.read_ints("kernel_shape", kernel_shape, rank - 2, 1), w.dims[2:])
        w = b.assume(w, shape=(*w.dims[:2], *kernel))
    require(0 < group <= max(dims.high(w.dims[0]), 1), f"group={group} is out of range")
    require(not isinstance(w.dims[0], int) or w.dims[0] % group == 0, f"the filters do not form {group} groups")
    return x, w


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
    require_supported("activation", activation, ("none", "silu", "swish"))
    x, w = b.with_rank(x, 3), b.with_rank(w, 3)
    (slide,) = windows.read_windows([b.dim(w, 2)], "", [dilation], None, None)
    history, length = slide.reach - 1, b.dim(x, 2)
    if past is None:
        signal = windows.padded(b, x, [Window(before=history)])
    else:
        common_size(b.with_rank(past, 3).dims[2], b.symbol(history))
        signal = b.concat([past, x], 2)
    if isinstance(w.dims[0], int):
        y = convolve(b, signal, w, bias, dilations=[dilation], group=max(w.dims[0], 1))
    else:
        y = add_bias(b, b.reduce("sum", windows.unfold(b, signal, [slide]) * b.move_axis(w, 1, 2), 2), bias)
    return y if activation == "none" else y * b.sigmoid(y), b.take(signal, 2, length, history)
