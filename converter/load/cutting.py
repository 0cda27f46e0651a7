"""Cuts parts out of an ONNX model, as models of their own."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from onnx2mnn import onnx_library
from onnx2mnn.onnx_graphs import all_graphs, all_nodes, subgraphs
from onnx2mnn.schema.lazy import Array


def list_reads(node: NodeProto) -> list[str]:
    """Return the node's inputs, and every name that its subgraphs mention, since those may come from outside."""
    names = node.input[:]
    for graph in subgraphs(node):
        names += [name for inner in all_nodes(graph.node) for name in inner.input]
        names += [info.name for inner in all_graphs(graph) for info in inner.output]
    return [name for name in dict.fromkeys(names) if name]


def find_needed_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str], known: Container[str] = ()) -> list[int]:
    """Return the positions of the nodes that compute `outputs` from the `known` values."""
    wanted, found = set(outputs), []
    for position in reversed(range(len(nodes))):
        if not wanted.isdisjoint(nodes[position].output):
            found.append(position)
            wanted.update(name for name in list_reads(nodes[position]) if name not in known)
    return found[::-1]


def cut_model(model: ModelProto, outputs: Sequence[str], known: Container[str] = ()) -> ModelProto:
    """Return a model that computes `outputs` from the `known` values, which the caller must declare as inputs."""
    source = model.graph
    nodes = [source.node[position] for position in find_needed_nodes(source.node, outputs, known)]
    used = {name for node in nodes for name in list_reads(node)}.union(outputs)
    weights = {tensor.name for tensor in source.initializer}
    graph = GraphProto(
        name=source.name or "part",
        node=nodes,
        input=[info for info in source.input if info.name in used or info.name not in weights],
        output=[ValueInfoProto(name=name) for name in outputs],
        initializer=[tensor for tensor in source.initializer if tensor.name in used],
    )
    return ModelProto(ir_version=max(model.ir_version, 4), opset_import=model.opset_import, graph=graph)


def make_value_infos(values: Mapping[str, Array]) -> list[ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, onnx_library.type_code(array.dtype), array.shape)
        for name, array in values.items()
    ]
