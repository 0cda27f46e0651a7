"""Runs rewrites over a graph, in one sweep from inputs to outputs."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType

from onnx2mnn.schema.naming import RESHAPED
from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.context import Context
from onnx2mnn.transforms.ir.facts import infer_forwards
from onnx2mnn.transforms.ir.graph import Graph, Need, Op, Value
from onnx2mnn.transforms.ir.ops import Check, View
from onnx2mnn.transforms.ir.primitive import Input, Primitive

RewriteFunction = Callable[[Builder, Value], Value | Sequence[Value] | None]
Kinds = type[Primitive] | tuple[type[Primitive], ...]


@dataclass(frozen=True, eq=False)
class Rewrite:
    name: str
    kinds: Kinds
    function: RewriteFunction


def rewrite(kinds: Kinds) -> Callable[[RewriteFunction], Rewrite]:
    """Mark a function that is shown the first result of each op of these kinds, and returns equal results or None.

    The ops that it builds are offered to the sweep's rewrites in turn, so it must make progress.
    """
    return lambda function: Rewrite(function.__name__.replace("_", "-"), kinds, function)


def rewrites_in(*modules: ModuleType) -> list[Rewrite]:
    """Return the rewrites of some modules, in the order of their definition."""
    return [item for module in modules for item in vars(module).values() if isinstance(item, Rewrite)]


def has_one_use(*values: Value) -> bool:
    """Return whether each value has at most one user, so that absorbing it into that user saves its op."""
    return all(value.uses <= 1 for value in values)


def attribute_to(b: Builder, value: Value) -> None:
    """Name what this rewrite builds after the node of `value`, the main op of the pattern."""
    if value.op:
        b.context.origin = value.op.origin


def prune(graph: Graph) -> None:
    """Drop the ops that neither an output nor a check needs, and count each value's users."""
    for op in graph.walk():
        for value in (*op.inputs, *op.outputs):
            value.uses = 0
    _mark_live(graph, 1)


def _mark_live(graph: Graph, weight: int) -> None:
    """Keep the live ops of a graph, and count their uses of values.

    In a subgraph, a use of an outer value counts twice: absorbing it would move work into a loop.
    """
    own = {value for op in graph.ops for value in op.outputs} if weight > 1 else None
    for value in graph.outputs:
        value.uses += 2
    live = []
    for op in reversed(graph.ops):
        if op.outputs[0].uses or isinstance(op.prim, Check) or any(value.uses for value in op.outputs):
            live.append(op)
            for value in op.inputs:
                value.uses += 1 if own is None or value in own else weight
            for inner in op.prim.graphs:
                _mark_live(inner, 2)
        elif isinstance(op.prim, View):
            _pass_on_name(op.outputs[0], op.inputs[0])
    graph.ops = live[::-1]


def _pass_on_name(view: Value, source: Value) -> None:
    """Give a dropped view's name to the tensor under it, so that `verify` can still compare the value."""
    if view.name and view.replacement is None and source.name is None and source.op and source.is_float:
        source.name = RESHAPED + view.name.removeprefix(RESHAPED)


class Sweep:
    """Tries rewrites on every op, in their order, and counts how often each fires.

    If it `continues_lowering`, unused ops stay and sizes are still known, as if the rules had built what it builds.
    """

    def __init__(self, rewrites: Sequence[Rewrite], fired: Counter[str], continues_lowering: bool = False) -> None:
        self.fired, self.continues_lowering = fired, continues_lowering
        self._needs = Need(0)
        """The needs of the value that is being rewritten, which the ops built for it inherit."""
        self._for_kind: Callable[[type], list[Rewrite]] = functools.cache(
            lambda kind: [item for item in rewrites if issubclass(kind, item.kinds)]
        )

    def __call__(self, context: Context) -> None:
        context.progress(f"optimising {len(context.graph.ops):,} ops")
        if not self.continues_lowering:
            prune(context.graph)
        if any(self._for_kind(type(op.prim)) for op in context.graph.walk()):
            builder = Builder(context, context.graph)
            builder.rewriter = self._rewrite
            self._rebuild(builder)

    def _rebuild(self, b: Builder) -> None:
        ops, b.graph.ops = b.graph.ops, []
        for x in b.graph.inputs if self.continues_lowering else ():
            if x.entries is not None and x.shape == ():
                b.remember(x.entries.item(), x)
        with b:
            for op in ops:
                op.inputs[:] = _resolve(op.inputs)
                for graph in op.prim.graphs:
                    self._rebuild(Builder(b.context, graph, b))
                b.context.origin = op.origin
                results = b.keep(op)
                if results is not op.outputs:
                    for old, new in zip(op.outputs, results):
                        _replace(old, new)
        b.graph.outputs = _resolve(b.graph.outputs)

    def _rewrite(self, b: Builder, op: Op) -> Sequence[Value] | None:
        context, y = b.context, op.outputs[0]
        if y.facts is None and not self.continues_lowering:
            infer_forwards(op)
            for value in op.outputs:
                value.needs |= self._needs
        for item in self._for_kind(type(op.prim)):
            if item.name in op.prim.guarded:
                continue
            outer = context.origin, context.rewrite_name, self._needs
            context.rewrite_name, self._needs = item.name, y.needs
            results = item.function(b, y)
            context.origin, context.rewrite_name, self._needs = outer
            if results is not None:
                self.fired[item.name] += 1
                return list(map(_inherit_facts, [results] if isinstance(results, Value) else results, op.outputs))
        return None


def _resolve(values: Iterable[Value]) -> list[Value]:
    return [value if value.replacement is None else value.replacement for value in values]


def _inherit_facts(new: Value, old: Value) -> Value:
    """Give a value that a rewrite has just built what was known of the one that it replaces."""
    if new.op and not new.uses:
        new.shape, new.packed = old.shape, old.packed
        new.entries = old.entries
        new._bounds = max(new.bounds[0], old.bounds[0]), min(new.bounds[1], old.bounds[1])
    return new


def _replace(old: Value, new: Value) -> None:
    if new is not old:
        old.replacement = new
        new.uses += old.uses
        new.needs |= old.needs
        if new.name is None and not isinstance(new.prim, Input):
            new.name = old.name
