"""Loops that carry tensors, sequences and optionals. Short ones are unrolled, so that the Session API runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnx2mnn import limits
from onnx2mnn.transforms.frontend.lib.containers import Form, assembled, disassembled, tensor
from onnx2mnn.transforms.ir import Builder, Size, Value, require
from onnx2mnn.transforms.ir.builder import control
from onnx2mnn.transforms.ir.ops import RandomDraw

Step = Callable[[Builder, Value, list[Any]], tuple[Value | None, Sequence[Any], Sequence[Any]]]
"""From the iteration's number and the carried items: whether to go on, the next items, and the tensors to stack."""
Outcome = tuple[list[Any], list[Value]]


def iterate(b: Builder, trips: Size | None, condition: Value | None, carried: Sequence[Any], step: Step) -> Outcome:
    """The last carried items and the stacked tensors. `step` may be called any number of times."""

    def checked(b: Builder, iteration: Value, items: list[Any]) -> tuple[Value | None, Sequence[Any], Sequence[Any]]:
        again, updated, rows = step(b, iteration, items)
        require(len(updated) == len(items), "the body gives another number of carried values than it takes")
        return again, updated, [tensor(row) for row in rows]

    depth = b.context.state.get(_Nesting, 0)
    b.context.state[_Nesting] = depth + 1
    try:
        deep, outcome = depth >= limits.MAX_REFINED_NESTING, None
        if isinstance(trips, int) and not deep and _holds(condition) and _worth_unrolling(b, trips, carried, checked):
            outcome = _unrolled(b, trips, list(carried), checked)
        return outcome or _rolled(b, trips, condition, carried, checked, deep)
    finally:
        b.context.state[_Nesting] = depth


class _Nesting:
    """The key of how many loops are being built. Trying a body again at every level would take exponential time."""


def _holds(condition: Value | None) -> bool:
    return condition is None or bool(condition.scalar)


def _worth_unrolling(b: Builder, trips: int, carried: Sequence[Any], step: Step) -> bool:
    """A body that draws random numbers stays a loop: verification pairs its draws with iterations by their order."""
    if not 0 < trips <= limits.MAX_UNROLLED_TRIPS or b.context.op_count > limits.MAX_OPS_BEFORE_UNROLLING:
        return False
    with b.subgraph() as trial:
        again, _, _ = step(trial, b.const(0), list(carried))
    kinds = [type(op.prim) for op in trial.graph.walk()]
    known = again is None or again.scalar is not None
    return known and RandomDraw not in kinds and len(kinds) * trips <= limits.MAX_UNROLLED_OPS


def _unrolled(b: Builder, trips: int, carried: list[Any], step: Step) -> Outcome | None:
    """None if the condition turns out to depend on data. What was built until then is dead code."""
    steps = []
    for iteration in range(trips):
        again, updated, rows = step(b, b.const(iteration), carried)
        carried = list(updated)
        steps.append(rows)
        if again is not None and again.scalar is None:
            return None
        if not _holds(again):
            break
    return carried, [b.stack(column) for column in zip(*steps)]


class _FormsChanged(Exception):
    """The body gives items that the forms it was built for cannot hold."""


def _rolled(
    b: Builder, trips: Size | None, condition: Value | None, carried: Sequence[Any], step: Step, loose: bool
) -> Outcome:
    forms = [_carried_form(Form.of(item)) for item in carried]

    def body(b: Builder, iteration: Value, _: Value, parts: list[Value]) -> control.Step:
        again, updated, rows = step(b, iteration, assembled(forms, parts))
        wider = [_carried_form(form.join(Form.of(item))) for form, item in zip(forms, updated)]
        if wider != forms:
            forms[:] = wider
            raise _FormsChanged
        return again, disassembled(b, forms, updated), rows

    while True:
        try:
            finals, stacks = b.loop(trips, condition, disassembled(b, forms, carried), body, loose)
        except _FormsChanged:
            continue
        return assembled(forms, finals), list(stacks)


def _carried_form(form: Form) -> Form:
    """The builder follows a plain tensor's shape by itself. A sequence's length is taken to change."""
    if form.kind == "tensor":
        return form if form.optional else form._replace(outline="any")
    return form._replace(kind="packed", length=0)
