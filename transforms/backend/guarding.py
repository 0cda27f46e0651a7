"""Defines guards: rewrites that each avoid one quirk of the runtime, and run only for the targets that have it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from onnx2mnn.schema.table import Table
from onnx2mnn.transforms.backend.quirk import Quirk
from onnx2mnn.transforms.ir import Builder, Primitive, Value
from onnx2mnn.transforms.ir.ops import Conv, Result
from onnx2mnn.transforms.ir.rewriting import Kinds, Rewrite, RewriteFunction

Stage = Literal["first", "early", "late", "last", "laid-out"]


@dataclass(frozen=True, eq=False)
class Guard(Rewrite):
    quirk: Quirk
    stage: Stage
    """`first` sees the graph as the rules built it, so what it adds may use wide numbers.
    `early` runs before simplification, which then tidies what it adds, and again with `last`. `late` sees what
    the other passes have made, before any of the last guards has changed it. `laid-out` sees the final graph."""


def guard(kinds: Kinds, quirk: Quirk, stage: Stage = "last") -> Callable[[RewriteFunction], Guard]:
    """Make a function the guard of `quirk`. It is shown each op of these kinds, as by `rewrite`, whoever built it."""
    return lambda function: Guard(quirk.name, kinds, function, quirk._replace(**vars(function)), stage)


def shown_by(model: str, *calls: Mapping[str, Any], **options: Any) -> Callable[[RewriteFunction], RewriteFunction]:
    """Give the quirk of the guard above it its smallest model, and the calls that show it. See `Quirk`."""

    def mark(function: RewriteFunction) -> RewriteFunction:
        vars(function).update(shown_by=model, at=calls or [{}], options=options)
        return function

    return mark


def apply_guarded(b: Builder, prim: Primitive, *inputs: Value) -> Sequence[Value]:
    """Apply a primitive that the running guard has made safe, so that this guard is not shown it again."""
    return b.apply_all(replace(prim, guarded=(*prim.guarded, b.context.rewrite_name)), *inputs)


def apply_native_like(b: Builder, y: Value, op_type: str, table: Table | None, *inputs: Value) -> Value:
    """Apply an MNN op directly, and give its result the type, shape and bounds of `y`."""
    return b.native(op_type, table, inputs, Result(y.dtype, y.shape, y.bounds))[0]


def apply_activation(b: Builder, x: Value, conv: Conv) -> Value:
    """Apply the activation that is fused into `conv` to `x`, as an op of its own."""
    return b.relu(x) if conv.activation == "relu" else b.clip(x, 0, 6) if conv.activation else x
