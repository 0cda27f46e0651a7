"""Loops that carry tensors, sequences and optionals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnx2mnn.transforms.frontend.lib.containers import Form, assembled, disassembled, tensor
from onnx2mnn.transforms.ir import Builder, Size, Value, require
from onnx2mnn.transforms.ir.builder import control
from onnx2mnn.transforms.ir.iteration import Outcome, Step, repeat


def iterate(b: Builder, trips: Size | None, condition: Value | None, carried: Sequence[Any], step: Step) -> Outcome:
    """The last carried items and the stacked tensors. `step` may be called any number of times."""

    def checked(b: Builder, iteration: Value, items: list[Any]) -> tuple[Value | None, Sequence[Any], Sequence[Any]]:
        again, updated, rows = step(b, iteration, items)
        require(len(updated) == len(items), "the body gives another number of carried values than it takes")
        return again, updated, [tensor(row) for row in rows]

    return repeat(b, trips, condition, carried, checked, _rolled)


def iterate_value(b: Builder, trips: Size, start: Value, update: Callable[[Builder, Value, Value], Value]) -> Value:
    """Build a loop that carries one tensor, whose next value is `update(builder, iteration, value)`."""
    (final,), _ = iterate(b, trips, None, [start], lambda b, i, carried: (None, [update(b, i, carried[0])], []))
    return tensor(final)


class _FormsChanged(Exception):
    """The body gives items that the forms it was built for cannot hold."""


def _rolled(
    b: Builder, trips: Size | None, condition: Value | None, carried: Sequence[Any], step: Step, loose: bool
) -> Outcome:
    forms = [_carried_form(Form.of(item)) for item in carried]

    def body(b: Builder, iteration: Value, parts: list[Value]) -> control.Step:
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
        return assembled(forms, finals), stacks


def _carried_form(form: Form) -> Form:
    """The builder follows a plain tensor's shape by itself. A sequence's length is taken to change."""
    if form.kind == "tensor":
        return form if form.optional else form._replace(outline="any")
    return form._replace(kind="packed", length=0)
