"""Leaning on the standard's own definitions: its function bodies, and its verdict on whether a node is valid."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import FunctionProto, NodeProto, TypeProto, helper, numpy_helper

from onnx2mnn.transforms import binding, dtypes
from onnx2mnn.transforms.builder import Builder
from onnx2mnn.transforms.graph import Value
from onnx2mnn.transforms.lowering import Node
from onnx2mnn.transforms.refusal import invalid


def _type_of(value: Value | None) -> TypeProto:
    if value is None:
        return TypeProto()
    shape = None if value.shape is None else [dim if isinstance(dim, int) else None for dim in value.shape]
    return helper.make_tensor_type_proto(dtypes.to_onnx(value.dtype), shape)


def function_body(b: Builder, node: Node, inputs: Sequence[Value | None]) -> list[Any]:
    """Convert a node as the function that the standard defines it by. Use it only where tests show the body right."""
    standard = binding.standard_of(node.proto.domain, node.proto.op_type, node.opset)
    assert standard is not None
    schema: Any = standard.schema
    if schema.has_context_dependent_function:
        version = max(v for v in schema.context_dependent_function_opset_versions if v <= node.opset)
        types = [_type_of(value).SerializeToString() for value in inputs]
        raw = schema.get_context_dependent_function_with_opset_version(version, node.proto.SerializeToString(), types)
    else:
        raw = schema.get_function_with_opset_version(max(v for v in schema.function_opset_versions if v <= node.opset))
    function = FunctionProto.FromString(raw)
    if not function.node:
        raise invalid("the standard does not define it for these operands and attributes")
    attributes = standard.defaults | {attribute.name: attribute for attribute in node.proto.attribute}
    absent = {name for i, name in enumerate(function.input) if i >= len(inputs) or inputs[i] is None}
    for inner in function.node:
        _bind(inner, attributes, absent)
    names = {name: value for name, value in zip(function.input, inputs) if value is not None}
    wanted = [name for index, name in enumerate(function.output) if node.wants(index)]
    results = dict(zip(wanted, node.lowering.expand(b, function.node, names, wanted)))
    return [results.get(name) for name in function.output]


def _bind(node: NodeProto, attributes: Mapping[str, onnx.AttributeProto], absent: set[str]) -> None:
    node.input[:] = ["" if name in absent else name for name in node.input]
    for attribute in list(node.attribute):
        if attribute.ref_attr_name in attributes:
            name = attribute.name
            attribute.CopyFrom(attributes[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            node.attribute.remove(attribute)
        for inner in attribute.g.node:
            _bind(inner, attributes, absent)


def violation(node: NodeProto, opsets: Mapping[str, int], operands: Mapping[str, Any]) -> str | None:
    """Why the standard's type and shape inference rejects the node, or None if it does not."""
    standard = binding.standard_of(node.domain, node.op_type, opsets.get(node.domain, 0))
    if standard is None or not all(isinstance(value, Value) for value in operands.values()):
        return None
    types = {name: _type_of(value) for name, value in operands.items()}
    small = {name: value for name, value in operands.items() if value.const and value.const.size <= 64}
    data = {name: numpy_helper.from_array(value.array().astype(value.dtype)) for name, value in small.items()}
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    try:
        onnx.shape_inference.infer_node_outputs(standard.schema, node, types, data, opset_imports=imports)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError) as error:
        return str(error).strip().splitlines()[0].rpartition("] ")[2]
    return None
