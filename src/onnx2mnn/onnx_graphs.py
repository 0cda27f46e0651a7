"""Walks the nodes and subgraphs of an ONNX graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from onnx import AttributeProto, GraphProto, NodeProto


def graphs_in(attribute: AttributeProto) -> Sequence[GraphProto]:
    kind = attribute.type
    return (attribute.g,) if kind == AttributeProto.GRAPH else attribute.graphs if kind == AttributeProto.GRAPHS else ()


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [graph for attribute in node.attribute[:] for graph in graphs_in(attribute)]


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """`nodes` and those of their subgraphs, at any depth."""
    pending = [nodes]
    while pending:
        for node in pending.pop():
            yield node
            pending += [graph.node for graph in subgraphs(node)]


def all_graphs(graph: GraphProto) -> list[GraphProto]:
    return [graph, *(inner for node in all_nodes(graph.node) for inner in subgraphs(node))]
