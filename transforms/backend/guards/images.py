"""Guards for the kernels that convolve and pool images."""

from __future__ import annotations

import math
from dataclasses import replace

from onnx2mnn.transforms.backend.guarding import apply_guarded, guard, shown_by
from onnx2mnn.transforms.backend.quirk import REARRANGED, Quirk
from onnx2mnn.transforms.ir import Builder, Value, convolutions, dims, ops, windows


@guard(ops.Conv, Quirk("computed-groups", "A grouped convolution is wrong unless its weight is stored."), "early")
@shown_by("(float[1,4,3,3] x, float[4,2,1,1] w) => (y) { y = Conv<group=2>(x, w) }")
def multiply_unfolded_windows(b: Builder, y: Value) -> Value | None:
    """Multiply unfolded windows, unless it is depthwise."""
    prim, (x, weight, bias) = y.prim_as(ops.Conv), y.args
    if prim.transposed or prim.group == 1 or weight.const or weight.dims[1] == 1:
        return None
    columns = windows.unfold(b, x, convolutions.windows_of(prim, weight))
    return convolutions.add_bias(
        b, b.reshape(convolutions.multiply_windows(b, columns, weight, prim.group), b.dims(y)), bias
    )


@guard(ops.Conv, Quirk("deconvolution-groups", "`Deconvolution` is wrong for groups, unless it is depthwise."), "early")
@shown_by("(float[1,4,2,2] x) => (y) <float[4,1,1,1] w = {1,2,3,4}> { y = ConvTranspose<group=2>(x, w) }")
def convolve_by_phases(b: Builder, y: Value) -> Value | None:
    """Convolve by phases, as also where the weight is computed."""
    prim, (x, weight, bias) = y.prim_as(ops.Conv), y.args
    if not prim.transposed or (weight.const and (prim.group == 1 or weight.dims[:2] == (prim.group, 1))):
        return None
    slides = convolutions.windows_of(prim, weight)
    return convolutions.add_bias(b, convolutions.transpose_by_phases(b, x, weight, slides, prim.group), bias)


@guard(
    ops.Pool,
    Quirk("pool-padding", "`Pooling` pads a maximum with the edge, and its indices miss padded windows."),
    "early",
)
@shown_by("(float[1,1,1,2] x) => (y) { y = MaxPool<kernel_shape=[1,2], pads=[0,2,0,0]>(x) }")
def gather_windows(b: Builder, y: Value) -> Value | None:
    """Gather the windows, where one of them may hold only padding."""
    prim, (x,) = y.prim_as(ops.Pool), y.args
    if prim.name != "max" or not prim.kernel or all(pad < size for pad, size in zip(prim.pads, prim.kernel * 2)):
        return None
    for axis, size in enumerate(prim.kernel):
        slide = windows.Window(size, prim.strides[axis], 1, prim.pads[axis], prim.pads[axis + 2], prim.slack[axis])
        unfolded = windows.unfold_axis(b, x, 2 + axis, slide.without_slack(b, b.dim(x, 2 + axis)), -math.inf)
        x = b.reduce("max", unfolded, 2 + axis)
    return x


@guard(
    ops.Conv,
    Quirk("convolve-only-padding", "A convolution of an empty image writes nothing, however it is padded."),
    "early",
)
@shown_by("(float[1,1,H,2] x) => (y) <float[1,1,2,1] w = {2,3}> { y = Conv<pads=[1,0,1,0]>(x, w) }", {"H": 0})
def pad_first(b: Builder, y: Value) -> Value | None:
    """Pad it first."""
    return _pad_and_convolve(b, y) if y.prim_as(ops.Conv).may_see_only_padding(*y.args[:2]) else None


@guard(
    ops.Conv,
    Quirk(
        "pointwise-ignores-padding",
        "The kernel is chosen without the padding, so a 1x1 `Convolution` gets one that cannot pad.",
        on=REARRANGED,
    ),
    "early",
)
@shown_by("(float[1,2,3,3] x) => (y) <float[2,2,1,1] w = {1,2,3,4}> { y = Conv<pads=[1,0,0,2]>(x, w) }")
def pad_before_pointwise(b: Builder, y: Value) -> Value | None:
    """Pad it first."""
    prim, weight = y.prim_as(ops.Conv), y.args[1]
    is_pointwise = not prim.transposed and weight.dims[2:] == prim.strides == (1, 1)
    return _pad_and_convolve(b, y) if is_pointwise and any(prim.pads) else None


def _pad_and_convolve(b: Builder, y: Value) -> Value:
    prim, (x, weight, bias) = y.prim_as(ops.Conv), y.args
    top, left, bottom, right = prim.pads
    padded = b.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)])
    return apply_guarded(b, replace(prim, pads=(0, 0, 0, 0)), padded, weight, bias)[0]


@guard(
    ops.Conv,
    Quirk("depthwise-crop", "`DeconvolutionDepthwise` crashes if it crops more than its kernel covers."),
    "early",
)
@shown_by("(float[1,2,8] x) => (y) <float[2,1,2] w = {1,2,3,4}> { y = ConvTranspose<group=2, pads=[0,3]>(x, w) }")
def crop_afterwards(b: Builder, y: Value) -> Value | None:
    """Crop the result with a slice."""
    prim, weight = y.prim_as(ops.Conv), y.args[1]
    reach = [(weight.length(2 + axis) - 1) * prim.dilations[axis] for axis in (0, 1, 0, 1)]
    if not prim.transposed or prim.group == 1 or all(pad <= most for pad, most in zip(prim.pads, reach)):
        return None
    top, left, bottom, right = prim.pads
    return b.pad(b.apply(replace(prim, pads=(0, 0, 0, 0)), *y.args), [(0, 0), (0, 0), (-top, -bottom), (-left, -right)])


@guard(
    ops.Pool,
    Quirk("pool-never-empty", "`Pooling` shrinks its window to a smaller image, so that it gives a row for none."),
    "late",
)
@shown_by("(float[1,1,H,4] x) => (y) { y = MaxPool<kernel_shape=[2,2]>(x) }", {"H": 1})
def empty_by_broadcasting(b: Builder, y: Value) -> Value | None:
    """Multiply by a 1 that has no rows or columns where the result has none.

    An image that is itself empty is no valid input of a pool.
    """
    prim, (x,) = y.prim_as(ops.Pool), y.args
    if prim.kernel is None:
        return None
    fewest = [prim.kernel[axis] - prim.slack[axis] - sum(prim.pads[axis::2]) for axis in (0, 1)]
    if all(max(dims.low(size), 1) >= least for size, least in zip(x.dims[2:], fewest)):
        return None
    sizes = [b.least(b.greatest(size - least + 1, 0), 1) for size, least in zip(b.dims(x)[2:], fewest)]
    return b.apply(ops.Mul(), apply_guarded(b, prim, x)[0], b.fill([1, 1, *sizes], 1, y.dtype))
