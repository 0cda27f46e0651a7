"""Replaces the convolutions that a GPU backend lacks or gets wrong, once their neighbours are folded into them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnx2mnn.transforms.backend.guarding import guard, shown_by
from onnx2mnn.transforms.backend.quirk import OPENCL, VULKAN_BUFFERS, VULKAN_IMAGES, Quirk, on_backends
from onnx2mnn.transforms.backend.storage import recipes
from onnx2mnn.transforms.backend.storage.weights import convolve_each_group
from onnx2mnn.transforms.ir import Builder, Value
from onnx2mnn.transforms.ir.ops import Conv
from onnx2mnn.transforms.target import Backend


def _append_zeros(b: Builder, x: Value, axis: int, count: int) -> Value:
    """Append zeros along an axis. A constant stays one, since few backends take computed weights."""
    if x.const:
        return b.const(recipes.append_zeros(x.const, axis, count), x.dtype)
    return b.pad(x, [(0, count * (at == axis)) for at in range(x.rank)])


@guard(Conv, Quirk.missing_on_gpus("gpu-no-groups", "OpenCL and Metal have no `Convolution` in groups."))
def remove_groups(b: Builder, y: Value) -> Value | None:
    """Convolve each group alone. Where a group has one channel, repeat the channels for a depthwise convolution."""
    prim, (x, weight, bias) = y.prim_as(Conv), y.args
    inputs, outputs = prim.channels(weight)
    if prim.transposed or prim.group == 1 or prim.group == inputs == outputs:
        return None
    if prim.group < inputs:
        return convolve_each_group(b, y)
    repeated = b.gather(x, b.const(np.arange(outputs) // (outputs // inputs)), 1)
    return b.apply(replace(prim, group=outputs), repeated, weight, bias)


@guard(
    Conv, Quirk.missing_on_gpus("gpu-no-depthwise-deconvolution", "OpenCL has no `DeconvolutionDepthwise` on buffers.")
)
def convolve_spread_image(b: Builder, y: Value) -> Value | None:
    """Put zeros between the pixels, and convolve by the mirrored filters."""
    prim, (x, weight, bias) = y.prim_as(Conv), y.args
    if not prim.transposed or prim.group == 1:
        return None
    (batch, channels, height, width), (down, across) = b.dims(x), prim.strides
    pixels = b.reshape(x, [b.count([batch, channels, height]), 1, width, 1])
    spread = b.pad(pixels, [(0, 0), (0, down - 1), (0, 0), (0, across - 1)])
    margins = []
    for axis in 0, 1:
        reach = (weight.length(2 + axis) - 1) * prim.dilations[axis]
        already_after = prim.strides[axis] - 1
        margins.append((reach - prim.pads[axis], reach - prim.pads[axis + 2] + prim.output_pads[axis] - already_after))
    image = b.pad(b.reshape(spread, [batch, channels, height * down, width * across]), [(0, 0), (0, 0), *margins])
    mirrored = b.const(weight.array()[:, :, ::-1, ::-1].copy(), weight.dtype)
    return b.apply(Conv(group=prim.group, dilations=prim.dilations, activation=prim.activation), image, mirrored, bias)


@guard(
    Conv,
    Quirk(
        "gpu-winograd-batch",
        "Winograd's kernel is chosen for a batch of 1, and kept when a later call has more.",
        on=VULKAN_IMAGES,
    ),
)
@shown_by(
    """(float[N,1,10,10] x) => (y) <float[1,1,3,3] w = {1,2,3,4,5,6,7,8,9}> {
        a = Conv(x, w) b = Conv(a, w) y = Conv(b, w) }""",
    {"N": 1},
    {"N": 3},
)
def widen_kernel(b: Builder, y: Value) -> Value | None:
    """Widen a 3x3 kernel by a column of zeros, if the batch may vary."""
    prim, (x, weight, bias) = y.prim_as(Conv), y.args
    suits_winograd = prim.is_standard and prim.strides == prim.dilations == (1, 1)
    if not suits_winograd or weight.dims[2:] != (3, 3) or isinstance(x.dims[0], int) or weight.const is None:
        return None
    top, left, bottom, right = prim.pads
    wider = _append_zeros(b, weight, 3, 1)
    return b.apply(replace(prim, pads=(top, left, bottom, right + 1)), x, wider, bias)


@guard(
    Conv,
    Quirk(
        "gpu-deconvolution-overreads",
        "`Deconvolution` reads past its weights, unless its input channels are a multiple of 4.",
        on=on_backends(Backend.OPENCL_BUFFERS),
        is_erratic=True,
    ),
)
@shown_by("(float[1,3,4,4] x) => (y) <float[3,1,1,2] w = {1,2,3,4,5,6}> { y = ConvTranspose(x, w) }")
def add_zero_channels(b: Builder, y: Value) -> Value | None:
    """Add channels of zeros."""
    prim, (x, weight, bias) = y.prim_as(Conv), y.args
    if not prim.transposed or prim.group > 1 or not (missing := -weight.length(0) % 4):
        return None
    return b.apply(prim, _append_zeros(b, x, 1, missing), _append_zeros(b, weight, 0, missing), bias)


@guard(
    Conv,
    Quirk(
        "gpu-pointwise-keeps-size",
        "A 1x1 `Convolution` computes only as many positions as its first call had.",
        on=VULKAN_IMAGES,
    ),
)
@shown_by(
    "(float[1,2,H,9] x) => (y) <float[2,2,1,1] w = {1,2,3,4}> { y = Conv(x, w) }",
    {"H": 2},
    {"H": 9},
)
def leave_pointwise_kernel(b: Builder, y: Value) -> Value | None:
    """If sizes may vary, get the general kernel: by a stride along an axis of 1. Make each row a sample if need be."""
    prim, (x, weight, bias) = y.prim_as(Conv), y.args
    keeps_size = prim.is_standard and prim.strides == (1, 1) and not any(prim.pads)
    if not keeps_size or weight.dims[2:] != (1, 1) or x.size is not None or weight.const is None:
        return None
    if 1 in x.dims[2:]:
        return b.apply(replace(prim, strides=(2, 1) if x.dims[2] == 1 else (1, 2)), *y.args)
    (batch, _, height, width), (outputs, inputs) = b.dims(x), map(weight.length, (0, 1))
    rows = b.reshape(b.transpose(x, [0, 2, 1, 3]), [b.count([batch, height]), inputs, 1, width])
    rows = b.apply(replace(prim, strides=(2, 1)), rows, weight, bias)
    return b.transpose(b.reshape(rows, [batch, height, outputs, width]), [0, 2, 1, 3])


@guard(Conv, Quirk("gpu-deconvolution-dilation", "`Deconvolution` ignores dilation.", on=OPENCL))
@shown_by(
    "(float[1,4,1,3] x) => (y) <float[4,1,1,2] w = {1,2,3,4,5,6,7,8}> { y = ConvTranspose<dilations=[1,2]>(x, w) }"
)
def spread_kernel(b: Builder, y: Value) -> Value | None:
    """Put zeros between the weights."""
    prim, (x, weight, bias) = y.prim_as(Conv), y.args
    if not prim.transposed or prim.dilations == (1, 1):
        return None
    (down, across), (inputs, outputs, height, width) = prim.dilations, (values := weight.array()).shape
    spread = np.zeros((inputs, outputs, (height - 1) * down + 1, (width - 1) * across + 1), values.dtype)
    spread[:, :, ::down, ::across] = values
    return b.apply(replace(prim, dilations=(1, 1)), x, b.const(spread, weight.dtype), bias)


@guard(
    Conv,
    Quirk(
        "gpu-computed-bias-overreads",
        "With computed weights, a `Convolution` fills its last group of four channels from unset memory. A NaN there "
        "spoils the next convolution.",
        on=VULKAN_BUFFERS,
        is_erratic=True,
    ),
)
@shown_by("""(float[1,1,2,2] x, float[1,1,1,1] w) => (y) <float[1,1,1,1] k = {2}> { a = Conv(x, w) y = Conv(a, k) }""")
def add_zero_filters(b: Builder, y: Value) -> Value | None:
    """Add filters of zeros, and drop their results."""
    prim, (x, weight, bias) = y.prim_as(Conv), y.args
    if (weight.const and bias.const) or prim.transposed or prim.group > 1 or not (missing := -weight.length(0) % 4):
        return None
    more = b.apply(prim, x, _append_zeros(b, weight, 0, missing), _append_zeros(b, bias, 0, missing))
    return b.take(more, 1, 0, weight.length(0))
