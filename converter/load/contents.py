"""One walk over everything that a model holds: its nodes, attributes and tensors."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from onnx2mnn import limits
from onnx2mnn.converter.load.faults import Fault, label, quoted, too_large
from onnx2mnn.converter.load.graphs import graphs_in
from onnx2mnn.converter.load.opsets import DEFAULT_DOMAIN_ALIAS
from onnx2mnn.converter.load.tensors import Tensors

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


def tidy_tensors(model: ModelProto, tensors: Tensors) -> Iterator[tuple[TensorProto, str]]:
    """Yield every tensor with its name. On the way, make sparse ones dense and give each thing one spelling."""
    pending: list[GraphProto] = [model.graph]
    nodes: list[NodeProto] = []
    for function in model.functions:
        if function.domain == DEFAULT_DOMAIN_ALIAS:
            function.domain = ""
        nodes += function.node
        for attribute in function.attribute_proto:
            yield from _tidy_attribute(attribute, NodeProto(name=function.name), tensors, pending)
    count = 0
    while pending:
        graph = pending.pop()
        count += len(nodes) + len(graph.node)
        if count > limits.MAX_NODES:
            raise too_large(f"{limits.MAX_NODES:,} nodes")
        graph.initializer.extend(tensors.densify(sparse, sparse.values.name) for sparse in graph.sparse_initializer)
        del graph.sparse_initializer[:]
        for tensor in graph.initializer:
            yield tensor, tensor.name
        for node in nodes + graph.node[:]:
            if node.domain == DEFAULT_DOMAIN_ALIAS:
                node.domain = ""
            attributes = node.attribute[:]
            if len(attributes) > 1 and len({attribute.name for attribute in attributes}) < len(attributes):
                raise Fault(f"{label(node)} has an attribute that is given twice")
            for attribute in attributes:
                if attribute.type not in (AttributeProto.INT, AttributeProto.INTS):
                    yield from _tidy_attribute(attribute, node, tensors, pending)
        nodes = []


def _tidy_attribute(
    attribute: AttributeProto, node: NodeProto, tensors: Tensors, pending: list[GraphProto]
) -> Iterator[tuple[TensorProto, str]]:
    if attribute.ref_attr_name:
        if node.op_type == "Constant" and attribute.name == "sparse_value":
            attribute.name = "value"  # what it refers to is made dense where it is given
        return
    if not attribute.type:  # the first IR version had no such field
        kinds = [_TYPE_OF_FIELD[field.name] for field, _ in attribute.ListFields() if field.name in _TYPE_OF_FIELD]
        if len(kinds) != 1:
            raise Fault(f"the attribute {quoted(attribute.name)} of {label(node)} has no type")
        attribute.type = kinds[0]
    name = node.output[0] if node.output else node.name
    if attribute.type == AttributeProto.SPARSE_TENSOR:
        attribute.t.CopyFrom(tensors.densify(attribute.sparse_tensor, name))
        attribute.ClearField("sparse_tensor")
        attribute.type = AttributeProto.TENSOR
        if node.op_type == "Constant" and attribute.name == "sparse_value":
            attribute.name = "value"
    if attribute.type == AttributeProto.TENSOR:
        yield attribute.t, name
    elif attribute.type == AttributeProto.TENSORS:
        yield from ((tensor, name) for tensor in attribute.tensors)
    else:
        pending += graphs_in(attribute)
