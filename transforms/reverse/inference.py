"""Infers the types and shapes of a node's results from ONNX's own definitions."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TypeProto, defs, helper, shape_inference

from onnx2mnn import onnx_library
from onnx2mnn.limits import NEWEST_OPSET
from onnx2mnn.transforms.ir import dtypes
from onnx2mnn.transforms.ir.refusal import Refusal
from onnx2mnn.transforms.reverse.graph import MOST_ENTRIES, OnnxValue, Sizes, TensorList

_SIZES_AS_FLOATS = ("Range", "Resize")


class NeedsOpset(Refusal):
    def __init__(self, what: str, opset: int) -> None:
        super().__init__("opset", f"{what} needs opset {opset}", f"pass --opset {opset} or higher, or leave it out")
        self.opset = opset


@functools.cache
def schema_of(op_type: str, opset: int) -> defs.OpSchema:
    if not defs.has(op_type, opset):
        if not defs.has(op_type, NEWEST_OPSET):
            raise Refusal("opset", f"{op_type} is newer than the installed onnx", onnx_library.UPGRADE)
        raise NeedsOpset(op_type, next(n for n in range(opset, NEWEST_OPSET + 1) if defs.has(op_type, n)))
    return defs.get_schema(op_type, opset)


def require_type(dtype: dtypes.DType, opset: int) -> None:
    """Refuse a type that is newer than the opset."""
    name = dtypes.onnx_name(dtype)
    for first in range(opset, NEWEST_OPSET + 1):
        if f"tensor({name})" in defs.get_schema("Cast", first).type_constraints[0].allowed_type_strs:
            if first > opset:
                raise NeedsOpset(f"the type {name}", first)
            return


def type_of(x: OnnxValue, shape: Sizes | None) -> TypeProto:
    if isinstance(x, TensorList):
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(dtypes.to_onnx(x.dtype), None))
    return helper.make_tensor_type_proto(dtypes.to_onnx(x.dtype), shape)


def make_proto(op_type: str, inputs: Sequence[str], outputs: Sequence[str], attributes: Mapping[str, Any]) -> NodeProto:
    ready: dict[str, Any] = {
        key: onnx_library.from_array(x) if isinstance(x, np.ndarray) else x for key, x in attributes.items()
    }
    return helper.make_node(op_type, inputs, outputs, **ready)


def infer(
    op_type: str, inputs: Sequence[OnnxValue | None], attributes: Mapping[str, Any], count: int, opset: int
) -> list[OnnxValue]:
    """Return the results of a node, with their types and shapes.

    Raises ONNX's own errors for a node that is not valid.
    """
    given = {f"i{position}": x for position, x in enumerate(inputs) if x}
    results = [f"o{position}" for position in range(count)]
    node = make_proto(op_type, [f"i{k}" if x else "" for k, x in enumerate(inputs)], results, attributes)
    data = {
        name: onnx_library.from_array(x.const, name)
        for name, x in given.items()
        if x.const is not None and x.const.size <= MOST_ENTRIES and (not x.is_float or op_type in _SIZES_AS_FLOATS)
    }
    types = {name: type_of(x, x.shape) for name, x in given.items()}
    opsets = [helper.make_opsetid("", opset)]
    schema = schema_of(op_type, opset)
    if not schema.has_type_and_shape_inference_function and op_type.endswith("OrEqual"):  # in older releases of onnx
        node.op_type = op_type.removesuffix("OrEqual")
        schema = schema_of(node.op_type, opset)
    found = shape_inference.infer_node_outputs(schema, node, types, data, None, opsets)
    return [_to_value(found[name].tensor_type) for name in results]


def _to_value(tensor: TypeProto.Tensor) -> OnnxValue:
    sizes = [dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in tensor.shape.dim]
    return OnnxValue(dtypes.from_onnx(tensor.elem_type), sizes if tensor.HasField("shape") else None)
