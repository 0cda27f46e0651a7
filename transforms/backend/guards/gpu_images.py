"""Guards for the kernels of the GPU backends that pool images, and that store every tensor as one."""

from __future__ import annotations

from dataclasses import replace

from onnx2mnn.transforms.backend.compilation import may_run_on_gpu
from onnx2mnn.transforms.backend.guarding import apply_guarded, guard, shown_by
from onnx2mnn.transforms.backend.guards.sums import average_windows
from onnx2mnn.transforms.backend.quirk import OPENCL_IMAGES, VULKAN_IMAGES, Quirk, on_backends
from onnx2mnn.transforms.ir import Builder, Value, dims, ops
from onnx2mnn.transforms.target import Backend


@guard(
    ops.Pool,
    Quirk(
        "gpu-pool-padding",
        "`Pooling` cuts its window to the size of the image but keeps its padding, and may never count padding.",
        on=on_backends(Backend.METAL, Backend.VULKAN_BUFFERS, Backend.VULKAN_IMAGES),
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


@guard(
    (ops.Binary, ops.AddRelu, ops.Where),
    Quirk(
        "gpu-broadcast-adds-axes",
        "An elementwise op misplaces elements, if an operand has fewer axes than the result and as many elements.",
        on=on_backends(Backend.OPENCL_IMAGES, Backend.VULKAN_IMAGES),
    ),
)
@shown_by("(float[8] a, float[1,1,1] b) => (y) { y = Add(a, b) }")
def align_ranks(b: Builder, y: Value) -> Value | None:
    """Give it as many axes."""
    if y.shape is None or any(x.shape is None for x in y.args):
        return None
    short = [x for x in y.args if x.rank < y.rank and x.size != 1]
    may_be_single = any(x.rank == y.rank and all(dims.low(n) <= 1 for n in x.dims) for x in y.args)
    if not short or not (may_be_single or isinstance(y.prim, ops.Where)):
        return None
    return apply_guarded(b, y.prim, *(b.unsqueeze(x, *range(y.rank - x.rank)) if x in short else x for x in y.args))[0]


@guard(
    ops.MatMul,
    Quirk(
        "gpu-product-reads-padding", "`MatMul` of matrices adds up the unused channels of a pixel.", on=VULKAN_IMAGES
    ),
)
@shown_by("(float[1,1] a, float[1,1] b) => (y) { p = Exp(a) q = Exp(b) y = MatMul(p, q) }")
def copy_operands(b: Builder, y: Value) -> Value | None:
    """Give the operands a batch axis, so that each is copied without them."""
    x, z = y.args
    if y.shape is None or y.rank > 2 or not may_run_on_gpu(b, y):
        return None
    length = x.dims[-2 if y.prim_as(ops.MatMul).transpose_a else -1]
    if isinstance(length, int) and length % 4 == 0:
        return None
    return b.squeeze(b.apply(y.prim, b.unsqueeze(x, 0), b.unsqueeze(z, 0)), 0)


@guard(
    ops.Pool,
    Quirk("gpu-pool-of-one-pixel", "A global `Pooling` of one pixel has no kernel, and crashes.", on=OPENCL_IMAGES),
    "late",
)
@shown_by("(float[1,2,H,W] x) => (y) { y = GlobalMaxPool(x) }", {"H": 1, "W": 1})
def reduce_the_image(b: Builder, y: Value) -> Value | None:
    """Use a `Reduction`, if the image may be that small."""
    prim, (x,) = y.prim_as(ops.Pool), y.args
    if prim.kernel or any(dims.low(size) > 1 for size in x.dims[2:]):
        return None
    return b.reduce("max" if prim.name == "max" else "mean", x, (2, 3), keep=True)
