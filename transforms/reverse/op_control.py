"""If and While. What MNN passes into a subgraph, ONNX reads from the graph around it."""

from __future__ import annotations

from collections.abc import Sequence

from onnx2mnn.schema import params
from onnx2mnn.schema.net import Subgraph
from onnx2mnn.transforms.ir.dtypes import BOOL, INT32, INT32_MAX, INT64, DType
from onnx2mnn.transforms.reverse import views
from onnx2mnn.transforms.reverse.builder import Builder
from onnx2mnn.transforms.reverse.graph import Graph, Sizes, TensorList, Value, damaged, inexpressible
from onnx2mnn.transforms.reverse.op_shapes import unknown_sizes
from onnx2mnn.transforms.reverse.registry import Call, rule
from onnx2mnn.transforms.reverse.walker import Failed, Scope, Tagged


def _walk(b: Builder, call: Call, source: Subgraph, inputs: Sequence[Tagged]) -> list[Tagged] | None:
    scope, origin = Scope(source), b.origin
    scope.tensors.update(zip(source.inputs or (), inputs, strict=True))
    results = call.walker.walk(b, scope, source.outputs or ())
    b.origin = origin
    return results


def _flag(b: Builder, x: Value) -> Value:
    return views.scalar(b, x if x.dtype == BOOL else b.op("Greater", b.number(x), 0))


def _common_type(x: Value, y: Value) -> DType:
    if x.is_float != y.is_float:
        raise inexpressible("a result is a float on one path and an integer on another")
    return x.dtype if x.dtype == y.dtype else INT64


def _common_shape(x: Value, y: Value) -> Sizes | None:
    if x.shape is None or y.shape is None or x.rank != y.rank:
        return None
    return [m if m == n else None for m, n in zip(x.shape, y.shape)]


@rule("If")
def branch(b: Builder, call: Call, condition: Value, *rest: Value) -> list[Tagged]:
    table, flag = call.table(params.If), _flag(b, condition)
    given = map(Tagged, [condition, *rest], call.layouts)
    passed = {name: tensor for aliases, tensor in zip(table.input_aliases, given) for name in aliases.names}

    def results(inner: Builder, side: int) -> list[Tagged] | None:
        source = call.walker.subgraphs[(table.then_graph, table.else_graph)[side]]
        found = _walk(inner, call, source, [passed[source.tensors[index]] for index in source.inputs or ()])
        if found is None or not table.output_aliases:
            return found
        by_name = {source.tensors[index]: result for index, result in zip(source.outputs or (), found)}
        return [by_name[aliases.names[side]] for aliases in table.output_aliases]

    if flag.const is not None:
        if (taken := results(b, 0 if flag.scalar else 1)) is None:
            raise Failed
        return taken
    sides = [Builder(Graph(name or "branch"), b.opset, b) for name in (table.then_graph, table.else_graph)]
    first, second = (results(inner, side) for side, inner in enumerate(sides))
    if first is None or second is None:
        raise Failed
    outputs = [type(x)(_common_type(x, y), _common_shape(x, y)) for (x, _), (y, _) in zip(first, second, strict=True)]
    for inner, found in zip(sides, (first, second)):
        inner.finish([inner.cast(x, y.dtype) for (x, _), y in zip(found, outputs)])
    b.add("If", [flag], {"then_branch": sides[0].graph, "else_branch": sides[1].graph}, outputs)
    return [Tagged(y, x.layout) for x, y in zip(first, outputs)]


@rule("While")
def loop(b: Builder, call: Call, trips: Value, condition: Value, *carried: Value) -> list[Tagged]:
    """The body is built for the ranks that the loop starts with, and again for any rank if one changes."""
    if not isinstance(table := call.op.main, params.While) or table.cond_graph is not None:
        raise inexpressible("it is a loop over regions, or a loop in TensorFlow's form")
    source, reranked = call.walker.subgraphs[table.body_graph], call.walker.reranked
    starts = {k: _widened(b, x) for k, x in enumerate(carried) if not _is_passed_on(source, k)}
    while True:
        body = Builder(Graph(source.name or "body"), b.opset, b)
        states = {k: _like(x, (source.name, k) not in reranked) for k, x in starts.items()}
        body.graph.inputs = [Value(INT64, ()), Value(BOOL, ()), *states.values()]
        inputs = [body.graph.inputs[0], condition, *(states.get(k, x) for k, x in enumerate(carried))]
        if (found := _walk(body, call, source, list(map(Tagged, inputs, call.layouts)))) is None:
            raise Failed
        going, *results = (x for x, _ in found)
        moved = [k for k, x in states.items() if x.shape is not None and _common_shape(x, results[k]) is None]
        if not moved:
            break
        reranked.update((source.name, k) for k in moved)
    scans = results[len(carried) : call.output_count]
    if any((results[k].is_float, type(results[k])) != (x.is_float, type(x)) for k, x in states.items()):
        raise damaged("a carried value changes its type")
    body.finish([_flag(body, going), *(body.cast(results[k], x.dtype) for k, x in states.items()), *scans])
    finals = {k: _like(results[k] if isinstance(x, TensorList) else x, True) for k, x in states.items()}
    stacks = [Value(x.dtype, unknown_sizes(x, 1)) for x in scans]
    limit = None if trips.scalar == INT32_MAX else views.integer(b, trips)
    b.add("Loop", [limit, _flag(b, condition), *starts.values()], {"body": body.graph}, [*finals.values(), *stacks])
    outputs = [*(finals.get(k, x) for k, x in enumerate(carried)), *stacks]
    return [Tagged(y, x.layout) for x, y in zip(found[1:], outputs)]


def _widened(b: Builder, x: Value) -> Value:
    """A carried value in a type that holds whatever the body makes of it."""
    return x if x.is_float or x.dtype == INT32 else b.index(x)


def _like(x: Value, ranked: bool) -> Value:
    return type(x)(x.dtype, unknown_sizes(x) if ranked else None)


def _is_passed_on(body: Subgraph, position: int) -> bool:
    """Whether the body returns a carried value as it got it."""
    return (body.inputs or ())[2 + position] == (body.outputs or ())[1 + position]
