"""Runs a convolution that hops along a signal, such as a short-time Fourier transform, on frames of that signal."""

from __future__ import annotations

from dataclasses import replace

from onnx2mnn.transforms.backend.guarding import guard
from onnx2mnn.transforms.backend.quirk import ON_CPU, Quirk
from onnx2mnn.transforms.ir import Builder, Value, has_one_use
from onnx2mnn.transforms.ir.ops import Conv

_SHORTEST_HOP = 32
"""A shorter one gains too little to pay for the copy."""
_SHARED_FRAME = 4
"""One vector, which divides the most hops."""


@guard(
    Conv,
    Quirk.slowness(
        "slow-single-channel",
        "A convolution pads one input channel to a vector, and gathers each tap on its own.",
        on=ON_CPU,
    ),
)
def convolve_frames(b: Builder, y: Value) -> Value | None:
    """Where a long stride divides the kernel, make the samples of one stride the channels.

    A shared kernel gets short frames whatever its strides are, so that the file still holds it once.
    """
    prim, (x, weight, bias) = y.prim_as(Conv), y.args
    hop, taps, is_shared = prim.strides[1], weight.length(3), not has_one_use(weight)
    frame = _SHARED_FRAME if is_shared else max(hop, _SHORTEST_HOP)
    is_signal = x.dims[1:3] == weight.dims[1:3] == (1, 1) and not prim.transposed and prim.dilations == (1, 1)
    if not is_signal or any(prim.pads) or hop % frame or taps % frame or taps < _SHORTEST_HOP or not weight.const:
        return None
    if not (filters := _cut_into_frames(b, weight, frame)).const:
        return None
    return b.apply(replace(prim, strides=(1, hop // frame)), _cut_into_frames(b, x, frame), filters, bias)


def _cut_into_frames(b: Builder, x: Value, hop: int) -> Value:
    """Rearrange [N, 1, 1, length] as [N, hop, 1, frames]. The samples after the last whole frame reach no result."""
    frames = b.dim(x, 3) // hop
    rows = b.reshape(b.take(x, 3, 0, frames * hop), [b.dim(x, 0), 1, frames, hop])
    return b.transpose(rows, [0, 3, 1, 2])
