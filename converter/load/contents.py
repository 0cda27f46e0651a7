"""Walks once over everything that a model holds: its nodes, attributes and tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from onnx2mnn import limits
from onnx2mnn.converter.load.faults import ReadFault, describe_node, quote, too_deep, too_large
from onnx2mnn.converter.load.opsets import DEFAULT_DOMAIN_ALIAS
from onnx2mnn.converter.load.tensors import TensorStore
from onnx2mnn.onnx_graphs import graphs_in

Found = Iterator[tuple[TensorProto, str]]

_NUMBERS = {AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.FLOATS}
_TYPE_OF_FIELD = {
    "f": AttributeProto.FLOAT,
    "i": AttributeProto.INT,
    "s": AttributeProto.STRING,
    "t": AttributeProto.TENSOR,
    "g": AttributeProto.GRAPH,
    "floats": AttributeProto.FLOATS,
    "ints": AttributeProto.INTS,
    "strings": AttributeProto.STRINGS,
    "tensors": AttributeProto.TENSORS,
    "graphs": AttributeProto.GRAPHS,
}


def tidy_tensors(model: ModelProto, tensors: TensorStore) -> Found:
    """Yield every tensor with its name. On the way, make sparse ones dense and give each thing one spelling."""
    walk = _TensorFinder(tensors)
    yield from walk.visit_graph(model.graph, 0)
    walk.in_function = True
    for function in model.functions:
        if function.domain == DEFAULT_DOMAIN_ALIAS:
            function.domain = ""
        for attribute in function.attribute_proto:
            yield from walk.visit_attribute(attribute, NodeProto(name=function.name), 0)
        yield from walk.visit_nodes(function.node, 0)


class _TensorFinder:
    def __init__(self, tensors: TensorStore) -> None:
        self.tensors, self.nodes_left, self.in_function = tensors, limits.MAX_NODES, False

    def visit_graph(self, graph: GraphProto, depth: int) -> Found:
        if depth > limits.MAX_NESTING:
            raise too_deep()
        graph.initializer.extend(
            [self.tensors.densify(sparse, sparse.values.name) for sparse in graph.sparse_initializer]
        )
        del graph.sparse_initializer[:]
        for tensor in graph.initializer:
            yield tensor, tensor.name
        yield from self.visit_nodes(graph.node, depth)

    def visit_nodes(self, nodes: Sequence[NodeProto], depth: int) -> Found:
        self.nodes_left -= len(nodes)
        if self.nodes_left < 0:
            raise too_large(f"{limits.MAX_NODES:,} nodes")
        for node in nodes:
            if node.domain == DEFAULT_DOMAIN_ALIAS:
                node.domain = ""
            attributes = node.attribute[:]
            if len(attributes) > 1 and len({attribute.name for attribute in attributes}) < len(attributes):
                raise ReadFault(f"{describe_node(node)} has an attribute that is given twice")
            for attribute in attributes:
                if attribute.type not in _NUMBERS or attribute.ref_attr_name:
                    yield from self.visit_attribute(attribute, node, depth)

    def visit_attribute(self, attribute: AttributeProto, node: NodeProto, depth: int) -> Found:
        if node.op_type == "Constant" and attribute.name == "sparse_value":
            attribute.name = "value"
        if attribute.ref_attr_name:
            if not self.in_function:
                raise ReadFault(f"{describe_node(node)} refers to an attribute of a function, but is not in one")
            return
        if not attribute.type:  # the first IR version had no such field
            kinds = [_TYPE_OF_FIELD[field.name] for field, _ in attribute.ListFields() if field.name in _TYPE_OF_FIELD]
            if len(kinds) != 1:
                raise ReadFault(f"the attribute {quote(attribute.name)} of {describe_node(node)} has no type")
            attribute.type = kinds[0]
        name = node.output[0] if node.output else node.name
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            attribute.t.CopyFrom(self.tensors.densify(attribute.sparse_tensor, name))
            attribute.ClearField("sparse_tensor")
            attribute.type = AttributeProto.TENSOR
        if attribute.type == AttributeProto.TENSOR:
            yield attribute.t, name
        elif attribute.type == AttributeProto.TENSORS:
            yield from ((tensor, name) for tensor in attribute.tensors)
        for graph in graphs_in(attribute):
            yield from self.visit_graph(graph, depth + 1)
