"""Guards for tiny errors that a later op magnifies."""

from __future__ import annotations

from onnx2mnn.transforms.backend.guarding import apply_guarded, guard, shown_by
from onnx2mnn.transforms.backend.guards.sums import LONGEST_RUN
from onnx2mnn.transforms.backend.quirk import Quirk
from onnx2mnn.transforms.ir import Builder, Value, dims, ops
from onnx2mnn.transforms.ir.facts import may
from onnx2mnn.transforms.ir.graph import May, Need

_NEAR_ZERO = 0.125
"""Below this the series have all of float32's digits, and above it the kernels lose at most one."""


@guard(
    (ops.Tanh, ops.Elu),
    Quirk("no-digits-near-zero", "`TANH` and `ELU` subtract an exponential from 1, which loses small results."),
    "late",
)
@shown_by("(float[8] x) => (y) { t = Tanh(x) y = Div(t, x) }", {"x": [1e-8] * 8})
def sum_series_near_zero(b: Builder, y: Value) -> Value | None:
    """Sum a series near 0, where an op magnifies the result or tests it for 0."""
    (x,) = y.args
    if not y.needs & (Need.SMALL | Need.ZERO):
        return None
    (rough,) = apply_guarded(b, y.prim, x)
    if isinstance(y.prim, ops.Elu):
        series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120))))) * y.prim.alpha
        return b.where((x < 0) & (x > -_NEAR_ZERO), series, rough)
    square = b.square(x)
    return b.where(square < _NEAR_ZERO**2, x * (1 + square * (-1 / 3 + square * (2 / 15))), rough)


@guard(
    ops.LayerNorm,
    Quirk("flat-row-drifts", "The mean of `LayerNorm` drifts, and on a flat row it then divides that by almost 0."),
    "late",
)
@shown_by(
    """(float[1,1] v, int64[2] size) => (y) <float one = {1}> {
        x = Expand(v, size) y = LayerNormalization(x, one) }""",
    {"v": [[-23.0259]], "size": [1, 16000]},
)
def subtract_first_entry(b: Builder, y: Value) -> Value | None:
    """Subtract the first entry of each row, if rows are long or come from the model's inputs."""
    prim, (x, *affine) = y.prim_as(ops.LayerNorm), y.args
    is_long = x.shape is None or dims.high(dims.product(x.shape[-prim.count :])) > LONGEST_RUN
    if prim.rms or not (is_long or may(x) & (May.FED | May.ROUNDED) == May.FED):
        return None
    first = x
    for axis in range(-prim.count, 0):
        first = _take_first(b, first, axis)
    return apply_guarded(b, prim, b.assume(x - first, shape=x.shape), *affine)[0]


def _take_first(b: Builder, x: Value, axis: int) -> Value:
    """Take at most one entry along an axis, by constant bounds. A bound that comes from data would split the model."""
    if x.shape is None or isinstance(x.shape[axis], int):
        return b.slice(x, axis, 0, 1)
    axis = x.axis(axis)
    shape = (*x.shape[:axis], dims.minimum(x.shape[axis], 1), *x.shape[axis + 1 :])
    return b.apply(ops.Slice(shape=shape), x, *(b.vector([n]) for n in (0, 1, axis, 1)))
