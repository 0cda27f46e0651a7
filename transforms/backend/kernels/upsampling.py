"""Chooses the kernels that enlarge an image, once the neighbours of each layer are folded into it."""

from __future__ import annotations

import math

import numpy as np

from onnx2mnn.transforms.backend.compilation import compilation_of
from onnx2mnn.transforms.backend.guarding import guard
from onnx2mnn.transforms.backend.kernels.costs import rounds_weights
from onnx2mnn.transforms.backend.quirk import ON_CPU, Quirk
from onnx2mnn.transforms.ir import Builder, Value
from onnx2mnn.transforms.ir.convolutions import apply_conv, interleave_phases, split_into_phases
from onnx2mnn.transforms.ir.facts import is_ordinary
from onnx2mnn.transforms.ir.graph import Need
from onnx2mnn.transforms.ir.ops import Conv, Interp
from onnx2mnn.transforms.ir.windows import Window

_VECTOR = 8
_MOST_REPEATS = 64
"""The weight of ones has an entry for each repeat of each channel."""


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


@guard(Interp, Quirk.slowness("slow-nearest", "`Interp` calls memcpy for each pixel in nearest mode.", on=ON_CPU))
def repeat_by_deconvolution(b: Builder, y: Value) -> Value | None:
    """Between two layers, repeat the pixels by a depthwise transposed convolution with weights of 1.

    The batch must be 1, since on Vulkan's images that kernel computes only the first sample.
    In half precision it is no faster.
    """
    (x, target), (batch, channels, *_) = y.args, y.dims
    if y.prim_as(Interp).mode != "nearest" or not (target.const and target.is_float) or not isinstance(channels, int):
        return None
    down, across = map(int, target.array()[2:])
    if (down, across) != tuple(target.array()[2:]) or not 1 < down * across <= _MOST_REPEATS or channels < _VECTOR:
        return None
    is_between_layers = is_ordinary(x) and not y.needs & (Need.CLOSE | Need.NAN)
    if batch != 1 or not is_between_layers or rounds_weights(b) or compilation_of(b).target.is_half:
        return None
    ones, zeros = np.ones((channels, 1, down, across), np.float32), np.zeros(channels, np.float32)
    prim = Conv(strides=(down, across), group=channels, transposed=True)
    return b.apply(prim, x, b.const(ones, y.dtype), b.const(zeros))
