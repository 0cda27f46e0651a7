"""These rules convert If and While. What MNN passes into a subgraph, ONNX reads from the graph around it."""

from __future__ import annotations

from collections.abc import Sequence

from onnx2mnn.schema import params
from onnx2mnn.schema.net import Subgraph
from onnx2mnn.transforms.ir.dtypes import BOOL, INT32, INT32_MAX, INT64, DType
from onnx2mnn.transforms.reverse import views
from onnx2mnn.transforms.reverse.builder import OnnxBuilder
from onnx2mnn.transforms.reverse.graph import OnnxGraph, OnnxValue, Sizes, TensorList, damaged, inexpressible
from onnx2mnn.transforms.reverse.op_shapes import unknown_sizes
from onnx2mnn.transforms.reverse.registry import Call, rule
from onnx2mnn.transforms.reverse.walker import GraphState, SubgraphRefused, Tagged


def _walk(b: OnnxBuilder, call: Call, source: Subgraph, inputs: Sequence[Tagged]) -> list[Tagged] | None:
    scope, origin = GraphState(source), b.origin
    scope.tensors.update(zip(source.inputs or (), inputs, strict=True))
    results = call.walker.walk(b, scope, source.outputs or ())
    b.origin = origin
    return results


def _to_condition(b: OnnxBuilder, x: OnnxValue) -> OnnxValue:
    return views.to_scalar(b, x if x.dtype == BOOL else b.op("Greater", b.to_number(x), 0))


def _common_type(x: OnnxValue, y: OnnxValue) -> DType:
    if x.is_float != y.is_float:
        raise inexpressible("a result is a float on one path and an integer on another")
    return x.dtype if x.dtype == y.dtype else INT64


def _common_shape(x: OnnxValue, y: OnnxValue) -> Sizes | None:
    if x.shape is None or y.shape is None or x.rank != y.rank:
        return None
    return [m if m == n else None for m, n in zip(x.shape, y.shape)]


@rule("If")
def branch(b: OnnxBuilder, call: Call, condition: OnnxValue, *rest: OnnxValue) -> list[Tagged]:
    table, flag = call.table(params.If), _to_condition(b, condition)
    given = map(Tagged, [condition, *rest], call.layouts)
    passed = {name: tensor for aliases, tensor in zip(table.input_aliases, given) for name in aliases.names}

    def results(inner: OnnxBuilder, side: int) -> list[Tagged] | None:
        source = call.walker.subgraphs[(table.then_graph, table.else_graph)[side]]
        found = _walk(inner, call, source, [passed[source.tensors[index]] for index in source.inputs or ()])
        if found is None or not table.output_aliases:
            return found
        by_name = {source.tensors[index]: result for index, result in zip(source.outputs or (), found)}
        return [by_name[aliases.names[side]] for aliases in table.output_aliases]

    if flag.const is not None:
        if (taken := results(b, 0 if flag.scalar else 1)) is None:
            raise SubgraphRefused
        return taken
    sides = [OnnxBuilder(OnnxGraph(name or "branch"), b.opset, b) for name in (table.then_graph, table.else_graph)]
    first, second = (results(inner, side) for side, inner in enumerate(sides))
    if first is None or second is None:
        raise SubgraphRefused
    outputs = [type(x)(_common_type(x, y), _common_shape(x, y)) for (x, _), (y, _) in zip(first, second, strict=True)]
    for inner, found in zip(sides, (first, second)):
        inner.finish([inner.cast(x, y.dtype) for (x, _), y in zip(found, outputs)])
    b.add("If", [flag], {"then_branch": sides[0].graph, "else_branch": sides[1].graph}, outputs)
    return [Tagged(y, x.layout) for x, y in zip(first, outputs)]


@rule("While")
def loop(b: OnnxBuilder, call: Call, trips: OnnxValue, condition: OnnxValue, *carried: OnnxValue) -> list[Tagged]:
    """Convert a loop.

    The body is built for the ranks that the loop starts with, and again for any rank if one changes.
    """
    if not isinstance(table := call.op.main, params.While) or table.cond_graph is not None:
        raise inexpressible("it is a loop over regions, or a loop in TensorFlow's form")
    source, reranked = call.walker.subgraphs[table.body_graph], call.walker.reranked
    starts = {k: _widen_carried(b, x) for k, x in enumerate(carried) if not _is_passed_on(source, k)}
    while True:
        body = OnnxBuilder(OnnxGraph(source.name or "body"), b.opset, b)
        states = {k: _make_placeholder(x, (source.name, k) not in reranked) for k, x in starts.items()}
        body.graph.inputs = [OnnxValue(INT64, ()), OnnxValue(BOOL, ()), *states.values()]
        inputs = [body.graph.inputs[0], condition, *(states.get(k, x) for k, x in enumerate(carried))]
        if (found := _walk(body, call, source, list(map(Tagged, inputs, call.layouts)))) is None:
            raise SubgraphRefused
        going, *results = (x for x, _ in found)
        moved = [k for k, x in states.items() if x.shape is not None and _common_shape(x, results[k]) is None]
        if not moved:
            break
        reranked.update((source.name, k) for k in moved)
    scans = results[len(carried) : call.output_count]
    if any((results[k].is_float, type(results[k])) != (x.is_float, type(x)) for k, x in states.items()):
        raise damaged("a carried value changes its type")
    body.finish([_to_condition(body, going), *(body.cast(results[k], x.dtype) for k, x in states.items()), *scans])
    finals = {k: _make_placeholder(results[k] if isinstance(x, TensorList) else x, True) for k, x in states.items()}
    stacks = [OnnxValue(x.dtype, unknown_sizes(x, 1)) for x in scans]
    limit = None if trips.scalar == INT32_MAX else views.to_int_scalar(b, trips)
    operands = [limit, _to_condition(b, condition), *starts.values()]
    b.add("Loop", operands, {"body": body.graph}, [*finals.values(), *stacks])
    outputs = [*(finals.get(k, x) for k, x in enumerate(carried)), *stacks]
    return [Tagged(y, x.layout) for x, y in zip(found[1:], outputs)]


def _widen_carried(b: OnnxBuilder, x: OnnxValue) -> OnnxValue:
    """Cast a carried value to a type that holds whatever the body makes of it."""
    return x if x.is_float or x.dtype == INT32 else b.to_index(x)


def _make_placeholder(x: OnnxValue, ranked: bool) -> OnnxValue:
    return type(x)(x.dtype, unknown_sizes(x) if ranked else None)


def _is_passed_on(body: Subgraph, position: int) -> bool:
    """Return whether the body returns a carried value as it got it."""
    return (body.inputs or ())[2 + position] == (body.outputs or ())[1 + position]
