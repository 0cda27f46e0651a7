"""Builds the convolutions that a GPU backend lacks from others, once their neighbours are folded into them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnx2mnn.transforms.backend.guarding import guard
from onnx2mnn.transforms.backend.quirk import Quirk
from onnx2mnn.transforms.backend.storage.weights import convolve_each_group
from onnx2mnn.transforms.ir import Builder, Value
from onnx2mnn.transforms.ir.ops import Conv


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
