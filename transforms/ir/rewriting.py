"""Running rewrites over a graph, in one sweep from inputs to outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import TypeVar

from onnx2mnn.schema.naming import RESHAPED
from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.context import Context
from onnx2mnn.transforms.ir.graph import Graph, Op, Value
from onnx2mnn.transforms.ir.ops.shaping import View

Rewrite = Callable[[Builder, Value], Value | None]
R = TypeVar("R", bound=Rewrite)


def rewrite(*kinds: str) -> Callable[[R], R]:
    """Mark a function that is shown the result of each op of these kinds, and returns an equal value or None.

    The ops that it builds are offered to the sweep's rewrites in turn, so it must make progress.
    """

    def mark(function: R) -> R:
        function.__dict__["kinds"] = kinds
        return function

    return mark


def sole(*values: Value) -> bool:
    """Whether each has one user, so that absorbing it saves its op."""
    return all(value.uses <= 1 for value in values)


def credit(b: Builder, value: Value) -> None:
    """Name what this rewrite builds after the node of `value`, the heart of the pattern."""
    if value.op:
        b.context.origin = value.op.origin


def prune(graph: Graph) -> None:
    """Drop the ops that no output needs, and count each value's users."""
    for op in graph.walk():
        for value in (*op.inputs, *op.outputs):
            value.uses = 0
    _mark(graph, 1)


def _mark(graph: Graph, weight: int) -> None:
    """In a subgraph, a use of an outer value counts twice: absorbing it would move work into a loop."""
    own = {value for op in graph.ops for value in op.outputs} if weight > 1 else None
    for value in graph.outputs:
        value.uses += 2
    live = []
    for op in reversed(graph.ops):
        if op.outputs[0].uses or any(value.uses for value in op.outputs):
            live.append(op)
            for value in op.inputs:
                value.uses += 1 if own is None or value in own else weight
            for inner in op.prim.graphs:
                _mark(inner, 2)
        elif isinstance(op.prim, View):
            _bequeath_name(op.outputs[0], op.inputs[0])
    graph.ops = live[::-1]


def _bequeath_name(view: Value, source: Value) -> None:
    """The tensor under a view that is dropped stands in for it, so that `verify` can still compare the value."""
    if view.name and view.replacement is None and source.name is None and source.op and source.is_float:
        source.name = RESHAPED + view.name.removeprefix(RESHAPED)


class Sweep:
    """The rewrites of some modules, each tried in the order of its definition."""

    def __init__(self, *modules: ModuleType) -> None:
        self._by_kind: dict[str, list[Rewrite]] = {}
        for module in modules:
            for function in vars(module).values():
                if getattr(function, "__module__", None) == module.__name__:
                    for kind in getattr(function, "kinds", ()):
                        self._by_kind.setdefault(kind, []).append(function)

    def __call__(self, context: Context) -> None:
        context.progress(f"optimising {len(context.graph.ops):,} ops")
        prune(context.graph)
        if any(op.prim.kind in self._by_kind for op in context.graph.walk()):
            builder = Builder(context, context.graph)
            builder.rewriter = self._rewrite
            self._rebuild(builder)

    def _rebuild(self, b: Builder) -> None:
        ops, b.graph.ops = b.graph.ops, []
        with b:
            for op in ops:
                op.inputs[:] = _current(op.inputs)
                for graph in op.prim.graphs:
                    self._rebuild(Builder(b.context, graph, b))
                b.context.origin = op.origin
                results = b.keep(op)
                if results is not op.outputs:
                    for old, new in zip(op.outputs, results):
                        _replace(old, new)
        b.graph.outputs = _current(b.graph.outputs)

    def _rewrite(self, b: Builder, op: Op) -> Sequence[Value] | None:
        for function in self._by_kind.get(op.prim.kind, ()):
            origin, result = b.context.origin, function(b, op.outputs[0])
            b.context.origin = origin
            if result is not None:
                return [_informed(result, op.outputs[0])]
        return None


def _current(values: Iterable[Value]) -> list[Value]:
    return [value if value.replacement is None else value.replacement for value in values]


def _informed(new: Value, old: Value) -> Value:
    """A value that a rewrite has just built knows what was known of the one that it replaces."""
    if new.op and not new.uses:
        new.shape = old.shape
        new.entries = old.entries
        new._bounds = max(new.bounds[0], old.bounds[0]), min(new.bounds[1], old.bounds[1])
    return new


def _replace(old: Value, new: Value) -> None:
    if new is not old:
        old.replacement = new
        new.uses += old.uses
        if new.name is None and new.kind != "input":
            new.name = old.name
