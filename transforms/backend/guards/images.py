"""Guards for the kernels that sample images."""

from __future__ import annotations

from onnx2mnn.transforms.backend.guarding import guard, settled, shown_by
from onnx2mnn.transforms.backend.target import Quirk
from onnx2mnn.transforms.ir import Builder, Value
from onnx2mnn.transforms.ir.ops import GridSample, RoiAlign

_OUTSIDE = [-4.0, -4.0, -3.0, -3.0]


@guard(
    GridSample,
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


@guard(RoiAlign, Quirk("roi-align-empty-box", "`ROIAlign` crashes on a box without samples."), "early")
@shown_by(
    "(float[1,1,4,4] x, float[1,4] boxes, int64[1] i) => (y) { y = RoiAlign(x, boxes, i) }",
    {"boxes": [[1, 1, 1, 1]], "i": [0]},
)
def move_empty_boxes(b: Builder, y: Value) -> Value | None:
    """Move such a box off the image."""
    prim, (x, boxes, images) = y.prim_as(RoiAlign), y.args
    if prim.sampling_ratio or not prim.aligned:
        return None
    starts, ends = b.split(boxes - 0.5, 1, [2, 2])
    has_samples = b.reduce("min", ends - starts, 1, keep=True) > 0
    return settled(b, prim, x, b.where(has_samples, boxes, b.const(_OUTSIDE)), images)[0]
