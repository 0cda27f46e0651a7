"""Checks that every value of a graph is defined once, and puts its nodes in an order in which they can run."""

from __future__ import annotations

from collections.abc import Container, Sequence

from onnx import GraphProto, NodeProto, ValueInfoProto

from onnx2mnn import limits
from onnx2mnn.converter.load.faults import ReadFault, describe_node, quote, too_deep
from onnx2mnn.onnx_graphs import all_graphs, subgraphs

_GIVEN = -1


def list_defined_names(graph: GraphProto) -> list[str]:
    given = [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]
    return given + [name for node in graph.node for name in node.output]


class NameAllocator:
    """Makes names that `graph` mentions nowhere, so that they give no meaning to an undefined or a stale one either."""

    def __init__(self, graph: GraphProto) -> None:
        self._taken: set[str] = set()
        for inner in all_graphs(graph):
            self._taken.update(list_defined_names(inner), (value.name for value in (*inner.output, *inner.value_info)))
            self._taken.update(name for node in inner.node for name in node.input)

    def allocate(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            name = f"{wanted}_{len(self._taken)}" if name == wanted else name + "_"
        self._taken.add(name)
        return name


def sort_graph(graph: GraphProto, outer: Sequence[Container[str]] = ()) -> dict[str, None]:
    """Sort `graph` and its subgraphs in place. Returns the names that it takes from the `outer` scopes, in order."""
    if len(outer) > limits.MAX_NESTING:
        raise too_deep()
    nodes = graph.node[:]
    producers = _find_producers(graph, nodes)
    captured: dict[str, None] = {}

    def capture(name: str, user: str) -> None:
        if not any(name in scope for scope in outer):
            raise ReadFault(f"{user} {quote(name)}, which is undefined: no node, input or initializer gives it")
        captured[name] = None

    needs, in_order, scopes = [], True, (*outer, producers)
    for index, node in enumerate(nodes):
        names = node.input[:]
        for subgraph in subgraphs(node):
            names += sort_graph(subgraph, scopes)
        for name in names:
            producer = producers.get(name)
            if producer is None:
                if name and name not in captured:
                    capture(name, f"{describe_node(node)} reads")
            elif producer >= index:
                if any(name in scope for scope in outer):  # the order of the nodes would decide which one is meant
                    where = f"by {describe_node(nodes[producer])} and outside its subgraph"
                    raise ReadFault(f"{quote(name)} is defined twice, {where}")
                in_order = False
        needs.append(names)
    for output in graph.output:
        if output.name not in producers:
            capture(output.name, f"the graph {quote(graph.name)} has the output")
    if not in_order:
        ranks = {id(nodes[index]): rank for rank, index in enumerate(_sort_nodes(nodes, needs, producers))}
        graph.node.sort(key=lambda node: ranks[id(node)])
    return captured


def _find_producers(graph: GraphProto, nodes: Sequence[NodeProto]) -> dict[str, int]:
    producers: dict[str, int] = {}
    for kind, values in ("an input", graph.input), ("an initializer", graph.initializer):
        names: set[str] = set()
        for value in values:
            if value.name in names:
                raise ReadFault(f"{quote(value.name)} is defined twice as {kind}")
            names.add(value.name)
        producers.update(dict.fromkeys(names - {""}, _GIVEN))
    for index, node in enumerate(nodes):
        for name in node.output[:]:
            if name in producers:
                earlier = producers[name]
                first = "an input or initializer" if earlier == _GIVEN else describe_node(nodes[earlier])
                raise ReadFault(f"{quote(name)} is defined twice, by {first} and by {describe_node(node)}")
            if name:
                producers[name] = index
    return producers


def _sort_nodes(nodes: Sequence[NodeProto], needs: Sequence[Sequence[str]], producers: dict[str, int]) -> list[int]:
    """Sort the nodes topologically, depth first, so that a node moves only when an earlier one needs it."""
    done = {_GIVEN: None}
    for root in range(len(nodes)):
        path = {} if root in done else {root: iter(needs[root])}
        stack = list(path)
        while stack:
            for name in path[stack[-1]]:
                producer = producers.get(name, _GIVEN)
                if producer in path:
                    cycle = f"{describe_node(nodes[producer])} depends on itself, by {quote(name)}"
                    raise ReadFault(f"its graph has a cycle: {cycle}")
                if producer not in done:
                    path[producer] = iter(needs[producer])
                    stack.append(producer)
                    break
            else:
                del path[stack[-1]]
                done[stack.pop()] = None
    return list(done)[1:]


def list_required_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """Return the inputs that a caller must feed: those that no initializer gives a default."""
    weights = {tensor.name for tensor in graph.initializer}
    return [info for info in graph.input if info.name not in weights]
