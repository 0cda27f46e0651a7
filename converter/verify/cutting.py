"""Parts of an ONNX model as models of their own."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from onnx2mnn.converter.load import LoadedModel
from onnx2mnn.converter.load.graphs import all_graphs, all_nodes, subgraphs
from onnx2mnn.schema.lazy import Array


def reads(node: NodeProto) -> list[str]:
    """The node's inputs, and every name that its subgraphs mention, since those may come from outside."""
    names = node.input[:]
    for graph in subgraphs(node):
        names += [name for inner in all_nodes(graph.node) for name in inner.input]
        names += [info.name for inner in all_graphs(graph) for info in inner.output]
    return [name for name in dict.fromkeys(names) if name]


def needed(nodes: Sequence[NodeProto], outputs: Iterable[str], known: Container[str] = ()) -> list[int]:
    """The positions of the nodes that compute `outputs` from the `known` values."""
    wanted, found = set(outputs), []
    for position in reversed(range(len(nodes))):
        if not wanted.isdisjoint(nodes[position].output):
            found.append(position)
            wanted.update(name for name in reads(nodes[position]) if name not in known)
    return found[::-1]


def cut(model: ModelProto, outputs: Sequence[str], known: Container[str] = ()) -> ModelProto:
    """The nodes that compute `outputs` from the `known` values, which the caller must declare as inputs."""
    source = model.graph
    nodes = [source.node[position] for position in needed(source.node, outputs, known)]
    used = {name for node in nodes for name in reads(node)}.union(outputs)
    weights = {tensor.name for tensor in source.initializer}
    graph = GraphProto(
        name=source.name or "part",
        node=nodes,
        input=[info for info in source.input if info.name in used or info.name not in weights],
        output=[ValueInfoProto(name=name) for name in outputs],
        initializer=[tensor for tensor in source.initializer if tensor.name in used],
    )
    return ModelProto(ir_version=max(model.ir_version, 4), opset_import=model.opset_import, graph=graph)


def described(values: Mapping[str, Array]) -> list[ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in values.items()
    ]


def embedded(part: ModelProto, model: LoadedModel) -> ModelProto:
    """A copy of `part` with its weights, which `model` has left in their files, inside it."""
    whole = ModelProto()
    whole.CopyFrom(part)
    for graph in all_graphs(whole.graph):
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        for tensor in (*graph.initializer, *(t for a in attributes for t in (a.t, *a.tensors))):
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.CopyFrom(numpy_helper.from_array(model.tensor(tensor).read(), tensor.name))
    return whole
