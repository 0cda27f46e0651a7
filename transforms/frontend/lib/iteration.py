"""Builds loops that carry tensors, sequences and optionals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnx2mnn.transforms.frontend.lib.containers import Form, as_tensor, assemble, disassemble
from onnx2mnn.transforms.ir import Builder, Size, Value, require
from onnx2mnn.transforms.ir.builder import control
from onnx2mnn.transforms.ir.iteration import LoopBody, LoopResults, repeat


def iterate(
    b: Builder, trips: Size | None, condition: Value | None, carried: Sequence[Any], step: LoopBody
) -> LoopResults:
    """Build a loop, and return the last carried items and the stacked tensors.

    `step` may be called any number of times.
    """

    def check_step(b: Builder, iteration: Value, items: list[Any]) -> tuple[Value | None, Sequence[Any], Sequence[Any]]:
        again, updated, rows = step(b, iteration, items)
        require(len(updated) == len(items), "the body gives another number of carried values than it takes")
        return again, updated, [as_tensor(row) for row in rows]

    return repeat(b, trips, condition, carried, check_step, _build_loop)


def iterate_value(b: Builder, trips: Size, start: Value, update: Callable[[Builder, Value, Value], Value]) -> Value:
    """Build a loop that carries one tensor, whose next value is `update(builder, iteration, value)`."""
    (final,), _ = iterate(b, trips, None, [start], lambda b, i, carried: (None, [update(b, i, carried[0])], []))
    return as_tensor(final)


class _FormsChanged(Exception):
    """Says that a loop's body gives items which the forms that it was built for cannot hold."""


def _build_loop(
    b: Builder, trips: Size | None, condition: Value | None, carried: Sequence[Any], step: LoopBody, loose: bool
) -> LoopResults:
    """Build a real loop, again and again until the forms of the carried items hold what its body gives."""
    forms = [_widen_form(Form.of(item)) for item in carried]

    def body(b: Builder, iteration: Value, parts: list[Value]) -> control.IterationResults:
        again, updated, rows = step(b, iteration, assemble(forms, parts))
        wider = [_widen_form(form.join(Form.of(item))) for form, item in zip(forms, updated)]
        if wider != forms:
            forms[:] = wider
            raise _FormsChanged
        return again, disassemble(b, forms, updated), rows

    while True:
        try:
            finals, stacks = b.loop(trips, condition, disassemble(b, forms, carried), body, loose)
        except _FormsChanged:
            continue
        return assemble(forms, finals), stacks


def _widen_form(form: Form) -> Form:
    """Return the form in which a loop carries an item.

    The builder follows a plain tensor's shape by itself. A sequence's length is taken to change.
    """
    if form.kind == "tensor":
        return form if form.optional else form._replace(pattern="any")
    return form._replace(kind="packed", length=0)
