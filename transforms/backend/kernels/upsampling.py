"""Runs a strided transposed convolution as a plain one and a shuffle, once its neighbours are folded into it."""

from __future__ import annotations

import math

from onnx2mnn.transforms.backend.guarding import guard
from onnx2mnn.transforms.backend.quirk import Quirk
from onnx2mnn.transforms.ir import Builder, Value
from onnx2mnn.transforms.ir.convolutions import apply_conv, interleave_phases, split_into_phases
from onnx2mnn.transforms.ir.ops import Conv
from onnx2mnn.transforms.ir.windows import Window

_VECTOR = 8


@guard(
    Conv,
    Quirk.slowness(
        "slow-deconvolution",
        "`Deconvolution` stores every tap's product before it adds them, and rounds few filters up to a vector.",
    ),
)
def upsample_by_phases(b: Builder, y: Value) -> Value | None:
    """Convolve by phases, and interleave them.

    Where the stride divides the kernel, the phases need no more weights and no more arithmetic. On a signal with
    many channels, the shuffle costs what they gain.
    """
    (x, weight, bias), prim = y.args, y.prim_as(Conv)
    if not prim.transposed or prim.group > 1 or any(prim.output_pads) or prim.dilations != (1, 1):
        return None
    slides = [Window(kernel, stride) for kernel, stride in zip(b.dims(weight)[2:], prim.strides)]
    gains = min(prim.strides) > 1 or (max(prim.strides) > 1 and weight.length(1) < _VECTOR)
    if not gains or any(slide.kernel % slide.stride for slide in slides):
        return None
    filters, plain = split_into_phases(b, weight, slides, 1)
    if not filters.const or not bias.const:
        return None
    biases = b.const(bias.array().repeat(math.prod(prim.strides)), bias.dtype)
    result = interleave_phases(b, apply_conv(b, x, filters, biases, plain, Conv(activation=prim.activation)), slides)
    for axis in 2, 3:
        before, after = prim.pads[axis - 2 :: 2]
        result = b.take(result, axis, before, b.dim(result, axis) - before - after)
    return result
