"""Guards for the kernels of the GPU backends that convolve and pool images."""

from __future__ import annotations

from dataclasses import replace

from onnx2mnn.transforms.backend.guarding import guard, shown_by
from onnx2mnn.transforms.backend.guards.sums import average_windows
from onnx2mnn.transforms.backend.quirk import VULKAN, Quirk
from onnx2mnn.transforms.ir import Builder, Value, dims, ops


@guard(
    ops.Pool,
    Quirk(
        "gpu-pool-padding",
        "`Pooling` cuts its window to the size of the image but keeps its padding, and on images never counts padding.",
        on=VULKAN,
    ),
)
@shown_by("(float[1,1,2,2] x) => (y) { y = AveragePool<kernel_shape=[5,5], pads=[2,2,2,2], count_include_pad=1>(x) }")
def pad_before_pooling(b: Builder, y: Value) -> Value | None:
    """Pad the image first, or convolve it by ones."""
    prim, (x,) = y.prim_as(ops.Pool), y.args
    if not prim.kernel or not any(prim.pads):
        return None
    top, left, bottom, right = prim.pads
    may_be_cut = any(pad and dims.low(n) < size for pad, n, size in zip((top, left), x.dims[2:], prim.kernel))
    counts = prim.name == "average" and prim.counts_padding
    if not (may_be_cut or counts):
        return None
    if prim.name == "average" and not (counts and bottom <= top and right <= left):
        return average_windows(b, x, prim)
    padded = b.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)], "constant" if counts else "edge")
    return b.apply(replace(prim, pads=(0, 0, 0, 0), counts_padding=False), padded)
