"""Guards for loops."""

from __future__ import annotations

from collections.abc import Sequence

from onnx2mnn.transforms.backend.guarding import apply_guarded, guard, shown_by
from onnx2mnn.transforms.backend.quirk import Quirk
from onnx2mnn.transforms.ir import Builder, Value
from onnx2mnn.transforms.ir.ops import Loop


@guard(Loop, Quirk("loop-nothing-to-stack", "A `While` that stacks its results crashes if it does not run."), "early")
@shown_by(
    """(int64 n, float[2] x) => (y) {
        y = Loop(n, "") <body = b (int64 i, bool c) => (bool go, float[2] row) { go = Identity(c) row = Neg(x) }> }""",
    {"n": 0},
)
def branch_around_loop(b: Builder, y: Value) -> Sequence[Value] | None:
    """Put a loop that may not run in a branch."""
    loop, (trips, start, *carried) = y.prim_as(Loop), y.args
    if len(loop.results) == len(carried):
        return None
    runs = (trips > 0) & start
    results = b.cond(runs, lambda b: apply_guarded(b, loop, *y.args), lambda b: b.without_trips(loop, carried))
    return [b.assume(value, shape=result.shape) for value, result in zip(results, loop.results)]
