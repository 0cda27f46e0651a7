"""Guards for the kernels that convolve, pool and sample images."""

from __future__ import annotations

from dataclasses import replace

from onnx2mnn.transforms.backend.guarding import guard, settled, shown_by
from onnx2mnn.transforms.backend.quirk import Quirk
from onnx2mnn.transforms.ir import Builder, Value, dims, ops

_OUTSIDE = [-4.0, -4.0, -3.0, -3.0]


@guard(
    ops.GridSample,
    Quirk("grid-sample-far-points", "`GridSample` takes the wrong edge for a position beyond int32."),
    "early",
)
@shown_by(
    '(float[1,1,2,2] x, float[1,1,1,2] g) => (y) { y = GridSample<padding_mode="border">(x, g) }',
    {"g": [[[[1e10, 1e10]]]]},
)
def clip_grid(b: Builder, y: Value) -> Value:
    """Clip the grid."""
    return settled(b, y.prim, y.args[0], b.clip(y.args[1], -1e6, 1e6))[0]


@guard(ops.RoiAlign, Quirk("roi-align-empty-box", "`ROIAlign` crashes on a box without samples."), "early")
@shown_by(
    "(float[1,1,4,4] x, float[1,4] boxes, int64[1] i) => (y) { y = RoiAlign(x, boxes, i) }",
    {"boxes": [[1, 1, 1, 1]], "i": [0]},
)
def move_empty_boxes(b: Builder, y: Value) -> Value | None:
    """Move such a box off the image."""
    prim, (x, boxes, images) = y.prim_as(ops.RoiAlign), y.args
    if prim.sampling_ratio or not prim.aligned:
        return None
    starts, ends = b.split(boxes - 0.5, 1, [2, 2])
    has_samples = b.reduce("min", ends - starts, 1, keep=True) > 0
    return settled(b, prim, x, b.where(has_samples, boxes, b.const(_OUTSIDE)), images)[0]


@guard(
    ops.Conv,
    Quirk("convolve-only-padding", "A convolution of an empty image writes nothing, however it is padded."),
    "early",
)
@shown_by("(float[1,1,H,2] x) => (y) <float[1,1,1,1] w = {2}> { y = Conv<pads=[1,0,1,0]>(x, w) }", {"H": 0})
def pad_first(b: Builder, y: Value) -> Value | None:
    """Pad it first."""
    prim, (x, weight, bias) = y.prim_as(ops.Conv), y.args
    if not prim.may_see_only_padding(x, weight):
        return None
    top, left, bottom, right = prim.pads
    padded = b.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)])
    return settled(b, replace(prim, pads=(0, 0, 0, 0)), padded, weight, bias)[0]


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
    return b.apply(ops.Mul(), settled(b, prim, x)[0], b.fill([1, 1, *sizes], 1, y.dtype))
