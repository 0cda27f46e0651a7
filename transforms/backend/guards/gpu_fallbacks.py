"""Guards the ops that fall back to the CPU at some sizes, and run on the GPU at others."""

from __future__ import annotations

from onnx2mnn.transforms.backend.compilation import may_run_on_gpu
from onnx2mnn.transforms.backend.guarding import apply_guarded, apply_native_like, guard, shown_by
from onnx2mnn.transforms.backend.quirk import VULKAN, Quirk
from onnx2mnn.transforms.ir import Builder, Value, dims, ops

_MOST_RUNS = 3
"""A broadcast of more runs takes several commands, and those fall back."""


@guard(
    (ops.Binary, ops.MatMul),
    Quirk(
        "gpu-result-returns",
        "If an op falls back in one call and runs on the GPU in the next, copying its result to the CPU crashes.",
        on=VULKAN,
    ),
    "laid-out",
)
@shown_by(
    "(float[2,2,2,N] a, float[2,1,2,1] b, bool c) => (y) { s = Sub(a, b) y = Where(c, s, a) }", {"N": 3}, {"N": 1}
)
def copy_on_the_gpu(b: Builder, y: Value) -> Value | None:
    """Read the result through a plain copy: after a broadcast of many runs, or a product that may have no terms."""
    if y.packed or not y.args[0].is_float or not may_run_on_gpu(b, y) or not _may_change_sides(y):
        return None
    return apply_native_like(b, y, "Identity", None, apply_guarded(b, y.prim, *y.args)[0])


def _may_change_sides(y: Value) -> bool:
    x, z = y.args
    if y.shape is None or x.shape is None or z.shape is None:
        return True
    if isinstance(y.prim, ops.MatMul):
        return dims.low(x.dims[-2 if y.prim.transpose_a else -1]) < 1
    return y.size is None and max(_count_runs(x, y), _count_runs(z, y)) > _MOST_RUNS


def _count_runs(x: Value, y: Value) -> int:
    """Count the most runs that the axes of `y` can form. `x` repeats along all axes of a run, or along none."""
    repeating = whole = 0  # the most runs so far, by the kind of the last
    for own, size in zip((1,) * (y.rank - x.rank) + x.dims, y.dims):
        if size != 1:
            may_repeat, may_be_whole = own != size and dims.may_equal(own, 1), own != 1
            repeating, whole = max(repeating, (whole + 1) * may_repeat), max(whole, (repeating + 1) * may_be_whole)
    return max(repeating, whole)
