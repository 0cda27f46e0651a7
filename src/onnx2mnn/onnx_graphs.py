"""Walks the nodes and subgraphs of an ONNX graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from onnx import AttributeProto, GraphProto, NodeProto, ValueInfoProto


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


def read_declared_dims(info: ValueInfoProto) -> list[int | str | None] | None:
    """Return the size or the name of each axis, and None for one that has neither. None if even the rank is unknown."""
    tensor = info.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else str(dim.dim_param) or None
        for dim in tensor.shape.dim
    ]
