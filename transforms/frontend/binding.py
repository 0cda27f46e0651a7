"""Matches a node to its rule's signature, and checks it against the standard's schema."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, cast

import onnx
from onnx import AttributeProto, NodeProto
from onnx.defs import OpSchema

from onnx2mnn.transforms.ir import Refusal, Value, dtypes, invalid, unsupported


class Signature:
    """Holds the inputs and attributes that a rule's function takes."""

    def __init__(self, transform: Callable[..., Any]) -> None:
        parameters = list(inspect.signature(transform).parameters.values())[1:]
        inputs = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        keywords = [p for p in parameters if p.kind == p.KEYWORD_ONLY]
        self.inputs = tuple(p.name for p in inputs)
        self.required = frozenset(p.name for p in inputs if p.default is p.empty)
        self.variadic = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        self.attributes: dict[str, Any] = {p.name: None if p.default is p.empty else p.default for p in keywords}
        """The function's defaults, by name."""
        self.any_attribute = any(p.kind == p.VAR_KEYWORD for p in parameters)


class OnnxSchema:
    """Holds what the ONNX standard says of one version of an operator."""

    def __init__(self, schema: OpSchema) -> None:
        self.schema, attributes = schema, schema.attributes.items()
        self.defaults = {name: item.default_value for name, item in attributes if item.default_value.type}
        self.attribute_types: dict[str, int] = {name: cast(Any, item.type).value for name, item in attributes}
        self.required = frozenset(name for name, item in attributes if item.required)
        # A parameter's own `types` cannot be read in onnx 1.20.
        allowed = {item.type_param_str: item.allowed_type_strs for item in schema.type_constraints}
        self.input_types = [frozenset(allowed.get(formal.type_str, [formal.type_str])) for formal in schema.inputs]
        has_optional = any(formal.option == OpSchema.FormalParameterOption.Optional for formal in schema.inputs)
        self.fewest_inputs: int = schema.min_input - has_optional


signature_of = functools.cache(Signature)


@functools.cache
def find_standard(domain: str, op_type: str, opset: int) -> OnnxSchema | None:
    try:
        return OnnxSchema(onnx.defs.get_schema(op_type, opset, domain))
    except onnx.defs.SchemaError:
        return None


def read_attributes(node: NodeProto, signature: Signature, standard: OnnxSchema | None) -> dict[str, AttributeProto]:
    """Return the node's attributes with the standard's defaults. One that the rule would ignore is refused."""
    given = {attribute.name: attribute for attribute in node.attribute}
    for name, attribute in given.items():
        is_keyword = name in signature.attributes and name != "node"
        consumed = signature.any_attribute or name in signature.inputs or is_keyword
        if not consumed or (standard and name not in standard.attribute_types):
            raise Refusal("attribute", f"the attribute {name} is not supported", "export the model without it")
        if standard and attribute.type != standard.attribute_types[name]:
            raise invalid(f"the attribute {name} has the wrong type")
    if standard is None:
        return given
    if missing := standard.required - given.keys():
        raise invalid(f"the attribute {min(missing)} is missing")
    return standard.defaults | given


def require_known(attributes: dict[str, Any], known: str) -> dict[str, Any]:
    """Return the attributes of a rule that takes them as a whole, and refuse any that is not a word of `known`."""
    for name in sorted(attributes.keys() - known.split()):
        raise unsupported(name, attributes[name], "export the model without it")
    return attributes


def check_inputs(inputs: Sequence[Any], signature: Signature, standard: OnnxSchema | None) -> None:
    if len(inputs) > len(signature.inputs) and not signature.variadic:
        cause = f"it has {len(inputs)} inputs, and only the first {len(signature.inputs)} are supported"
        raise Refusal("attribute", cause, "export the model without the others")
    if standard is None:
        return
    if not standard.fewest_inputs <= len(inputs) <= standard.schema.max_input:
        raise invalid(f"it cannot take {len(inputs)} inputs")
    for position, item in enumerate(inputs):
        allowed = standard.input_types[min(position, len(standard.input_types) - 1)]
        if item is not None and not _is_allowed(allowed, item.dtype if isinstance(item, Value) else None):
            kind = dtypes.onnx_name(item.dtype) if isinstance(item, Value) else "a sequence or an optional"
            raise Refusal("input-type", f"input {position} cannot be {kind}", "cast it when you export the model")


@functools.cache
def _is_allowed(allowed: frozenset[str], dtype: dtypes.DType | None) -> bool:
    """Return whether an input's type is among the allowed ones.

    Types are matched by family, since exporters use operators on widths that only a later opset lists.
    """
    if dtype is None:
        return any(not name.startswith("tensor") for name in allowed)
    family = ("float", "double") if dtypes.is_float(dtype) else ("bool",) if dtype == dtypes.BOOL else ("int",)
    return any(part in name for name in allowed if name.startswith("tensor") for part in family)
