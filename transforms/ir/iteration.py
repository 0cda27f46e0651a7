"""Builds loops. Short ones are unrolled, so that the Session API runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnx2mnn import limits
from onnx2mnn.transforms.ir import Builder, Size, Value
from onnx2mnn.transforms.ir.ops import RandomDraw

LoopBody = Callable[[Builder, Value, list[Any]], tuple[Value | None, Sequence[Any], Sequence[Any]]]
"""Maps the iteration's number and the carried items to whether to go on, the next items and the tensors to stack."""
LoopResults = tuple[list[Any], list[Value]]


LoopBuilder = Callable[[Builder, "Size | None", Value | None, Sequence[Any], LoopBody, bool], LoopResults]
"""Builds a real loop. Its last argument says whether to take every carried size to change."""


def repeat(
    b: Builder,
    trips: Size | None,
    condition: Value | None,
    carried: Sequence[Any],
    step: LoopBody,
    roll: LoopBuilder = Builder.loop,
) -> LoopResults:
    """Build a loop, and return the last carried items and the stacked tensors.

    `step` may be called any number of times.
    """
    # Trying a body again at every level of nested loops would take exponential time.
    deep, outcome = b.context.loop_depth >= limits.MAX_REFINED_NESTING, None
    b.context.loop_depth += 1
    try:
        if isinstance(trips, int) and not deep and _is_true(condition) and _should_unroll(b, trips, carried, step):
            outcome = _unroll(b, trips, list(carried), step)
        return outcome or roll(b, trips, condition, carried, step, deep)
    finally:
        b.context.loop_depth -= 1


def _is_true(condition: Value | None) -> bool:
    return condition is None or bool(condition.scalar)


def _should_unroll(b: Builder, trips: int, carried: Sequence[Any], step: LoopBody) -> bool:
    """Return whether a loop is short enough to unroll, by building its body once on trial.

    A body that draws random numbers stays a loop: verification pairs its draws with iterations by their order.
    """
    if not 0 < trips <= limits.MAX_UNROLLED_TRIPS or b.context.op_count > limits.MAX_OPS_BEFORE_UNROLLING:
        return False
    with b.subgraph() as trial:
        again, _, _ = step(trial, b.const(0), list(carried))
    kinds = [type(op.prim) for op in trial.graph.walk()]
    known = again is None or again.scalar is not None
    return known and RandomDraw not in kinds and len(kinds) * trips <= limits.MAX_UNROLLED_OPS


def _unroll(b: Builder, trips: int, carried: list[Any], step: LoopBody) -> LoopResults | None:
    """Build each iteration in turn, or return None if the condition depends on data.

    What was built until then is dead code.
    """
    steps = []
    for iteration in range(trips):
        again, updated, rows = step(b, b.const(iteration), carried)
        carried = list(updated)
        steps.append(rows)
        if again is not None and again.scalar is None:
            return None
        if not _is_true(again):
            break
    return carried, [b.stack(column) for column in zip(*steps)]
