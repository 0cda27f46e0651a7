"""Defines an operator as a provider declares it: a schema, a transform and a reference kernel."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import numpy as np
from onnx import AttributeProto

from onnx2mnn import limits
from onnx2mnn.errors import ProviderError, printable
from onnx2mnn.schema.naming import operator_label

_KINDS: dict[Any, int] = {
    int: AttributeProto.INT,
    float: AttributeProto.FLOAT,
    str: AttributeProto.STRING,
    list[int]: AttributeProto.INTS,
    list[float]: AttributeProto.FLOATS,
    list[str]: AttributeProto.STRINGS,
    np.ndarray: AttributeProto.TENSOR,
}
_RESERVED = ("draw", "node")


class InputSchema(NamedTuple):
    name: str
    types: tuple[np.dtype[Any], ...]
    """Empty if any type will do."""
    required: bool
    variadic: bool


class AttributeSchema(NamedTuple):
    kind: int
    """An `AttributeProto.AttributeType`."""
    required: bool
    default: Any = None


@dataclass(frozen=True, eq=False)
class ProvidedOperator:
    domain: str
    op_type: str
    opsets: range
    inputs: tuple[InputSchema, ...]
    attributes: Mapping[str, AttributeSchema]
    transform: Callable[..., Any]
    reference: Callable[..., Any]
    replaces: bool
    limits: str

    @property
    def label(self) -> str:
        return operator_label(self.domain, self.op_type)


def operator(
    op_type: str,
    *,
    inputs: Mapping[str, Sequence[str] | None],
    reference: Callable[..., Any],
    domain: str = "",
    opsets: int | range | None = None,
    attributes: Mapping[str, Any] | None = None,
    replaces: bool = False,
    limits: str = "",
) -> Callable[[Callable[..., Any]], ProvidedOperator]:
    """Declare an operator. The decorated function is its transform: `transform(b, *inputs, **attributes)`.

    `inputs` maps the transform's positional parameters to their element types, or to None for any. `attributes` maps
    each name to a default, to a type if it is required, or to `type | None` if it may be absent. `reference` computes
    the operator with NumPy. `opsets` defaults to 1, or in ONNX's own domain to every opset that onnx2mnn reads.
    """
    domain = "" if domain == "ai.onnx" else domain

    def declare(transform: Callable[..., Any]) -> ProvidedOperator:
        try:
            if not callable(reference):
                raise ValueError("its reference kernel must be a function")
            schema = {name: _parse_attribute(name, entry) for name, entry in (attributes or {}).items()}
            formal = _parse_inputs(inputs, transform, schema)
            return ProvidedOperator(
                domain, op_type, _parse_opsets(opsets, domain), formal, schema, transform, reference, replaces, limits
            )
        except (TypeError, ValueError) as error:
            raise ProviderError(printable(f"{operator_label(domain, op_type)}: {error}")) from error

    return declare


def _parse_opsets(given: int | range | None, domain: str) -> range:
    if given is None:
        return range(1, 2 if domain else limits.NEWEST_OPSET + 1)
    opsets = given if isinstance(given, range) else range(given, given + 1)
    if opsets.step != 1 or not 1 <= opsets.start < opsets.stop <= limits.MAX_PROVIDED_OPSET + 1:
        raise ValueError(f"opsets must be a number or an unbroken range, from 1 to {limits.MAX_PROVIDED_OPSET}")
    return opsets


def _parse_inputs(
    types: Mapping[str, Sequence[str] | None], transform: Callable[..., Any], attributes: Mapping[str, AttributeSchema]
) -> tuple[InputSchema, ...]:
    signature = inspect.signature(transform)
    formal = [p for p in signature.parameters.values() if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)][1:]
    if [p.name for p in formal] != list(types):
        raise ValueError(f"its inputs are {list(types)}, but its transform takes {[p.name for p in formal]} after b")
    try:
        signature.bind(None, *types, **attributes)
    except TypeError as error:
        raise ValueError(f"its transform does not fit the attributes {list(attributes)}: {error}") from None
    return tuple(
        InputSchema(p.name, _parse_types(types[p.name]), p.default is p.empty and not variadic, variadic)
        for p in formal
        for variadic in [p.kind == p.VAR_POSITIONAL]
    )


def _parse_types(names: Sequence[str] | None) -> tuple[np.dtype[Any], ...]:
    return tuple(map(np.dtype, [names] if isinstance(names, str) else names or ()))


def _parse_attribute(name: str, entry: Any) -> AttributeSchema:
    if name in _RESERVED:
        raise ValueError(f"an attribute cannot be named '{name}'")
    for kind, code in _KINDS.items():
        if _is_of(entry, kind):
            return AttributeSchema(code, False, entry)
        if not isinstance(entry, np.ndarray) and (entry == kind or entry == kind | None):
            return AttributeSchema(code, entry == kind)
    raise ValueError(
        f"the attribute {name} needs a default or a type: int, float, str, a list[...] of one of those, or np.ndarray"
    )


def _is_of(value: Any, kind: Any) -> bool:
    if item := get_args(kind):
        return isinstance(value, list) and bool(value) and all(isinstance(entry, item) for entry in value)
    return isinstance(value, kind)
