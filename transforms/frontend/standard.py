"""Asks the standard's own inference whether a node is valid."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx
from onnx import NodeProto, TypeProto, helper

from onnx2mnn import onnx_library
from onnx2mnn.transforms.frontend import binding
from onnx2mnn.transforms.ir import Value, dtypes


def _make_type(value: Value | None) -> TypeProto:
    if value is None:
        return TypeProto()
    shape = None if value.shape is None else [dim if isinstance(dim, int) else None for dim in value.shape]
    return helper.make_tensor_type_proto(dtypes.to_onnx(value.dtype), shape)


def find_violation(node: NodeProto, opsets: Mapping[str, int], operands: Mapping[str, Any]) -> str | None:
    """Return why the standard's type and shape inference rejects the node, or None if it does not."""
    standard = binding.find_standard(node.domain, node.op_type, opsets.get(node.domain, 0))
    if standard is None or not all(isinstance(value, Value) for value in operands.values()):
        return None
    types = {name: _make_type(value) for name, value in operands.items()}
    small = {name: value for name, value in operands.items() if value.const and value.const.size <= 64}
    data = {name: onnx_library.from_array(value.array().astype(value.dtype)) for name, value in small.items()}
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    try:
        onnx.shape_inference.infer_node_outputs(standard.schema, node, types, data, opset_imports=imports)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError) as error:
        return str(error).strip().splitlines()[0].rpartition("] ")[2]
    return None
