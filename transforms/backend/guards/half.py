"""Guards for the kernels of the ARM backend that computes in half precision."""

from __future__ import annotations

from onnx2mnn.transforms.backend.guarding import apply_guarded, guard, shown_by
from onnx2mnn.transforms.backend.guards.sums import average_tiles
from onnx2mnn.transforms.backend.half.ranges import MOST_TERMS
from onnx2mnn.transforms.backend.quirk import ARM_FP16, IN_HALF, Quirk
from onnx2mnn.transforms.ir import Builder, Value, dims, ops
from onnx2mnn.transforms.ir.dtypes import FLOAT32_MAX
from onnx2mnn.transforms.ir.facts import may
from onnx2mnn.transforms.ir.graph import May

_TILE = 2, MOST_TERMS // 2


@guard(
    ops.Pool,
    Quirk("half-pool-stalls", "`Pooling` sums in half precision, where a mean of many values stalls.", on=IN_HALF),
    "late",
)
@shown_by(
    "(float[1,1,1,1] v, int64[4] size) => (y) { x = Expand(v, size) y = GlobalAveragePool(x) }",
    {"v": [[[[0.7]]]], "size": [1, 1, 256, 256]},
)
def reduce_tile_means(b: Builder, y: Value) -> Value | None:
    """Pool small tiles of the image, and average those with a `Reduction`, which sums in float32."""
    (x,), prim = y.args, y.prim_as(ops.Pool)
    if prim.name != "average" or prim.kernel or dims.high(dims.product(x.dims[2:])) <= MOST_TERMS:
        return None
    x, guarded = average_tiles(b, x, _TILE), ("long-sum-drifts", "reduce-empty-axis")  # tiles are few, but never none
    for axis in 2, 1:
        x = x if x.dims[axis] == 1 else b.apply(ops.ReduceMean(axes=(axis,), keep=True, guarded=guarded), x)
    return b.transpose(x, [0, 3, 1, 2])


@guard(
    ops.GridSample,
    Quirk(
        "half-grid-sample-corners",
        "In two dimensions, `GridSample` reads `align_corners` from an unset register.",
        on=ARM_FP16,
    ),
    "late",
)
@shown_by(
    """(float[1,1,3,3] x, float[1,1,1,2] g) => (y, z) {
        y = GridSample<align_corners=0>(x, g) z = GridSample<align_corners=1>(x, g) }""",
    {"g": [[[[0.6, -0.5]]]]},
)
def sample_in_three_dimensions(b: Builder, y: Value) -> Value | None:
    """Sample a volume of depth 1."""
    x, grid = y.args
    if x.rank != 4:
        return None
    grid = b.concat([grid, b.fill([*b.dims(grid)[:3], 1], 0, grid.dtype)], 3)
    return b.squeeze(b.apply(y.prim, b.unsqueeze(x, 2), b.unsqueeze(grid, 1)), 2)


@guard(
    ops.Softmax,
    Quirk(
        "half-mask-overflows",
        "A score plus the lowest float overflows, so that a row which is wholly masked gives NaN.",
        on=ARM_FP16,
    ),
    "late",
)
@shown_by(
    """(float[8] x, bool[8] keep) => (y) <float zero = {0}, float lowest = {-3.4e38}> {
        mask = Where(keep, zero, lowest) scores = Add(x, mask) y = Softmax(scores) }""",
    {"x": [-40] * 8, "keep": [False] * 8},
)
def clamp_masked_scores(b: Builder, y: Value) -> Value | None:
    """Take the maximum with the lowest float, which is -65,504 in half precision and changes nothing in float32."""
    (x,) = y.args
    if May.MASKED not in may(x) or May.INFINITE in may(x):
        return None
    return apply_guarded(b, y.prim, b.maximum(x, -FLOAT32_MAX))[0]
