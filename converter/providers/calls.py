"""Calls a provider's functions: nodes are held to its schema, and its faults are named as its own."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from onnx import AttributeProto, NodeProto

from onnx2mnn.converter.providers.schema import ProvidedOperator
from onnx2mnn.errors import CannotVerifyError, Onnx2MnnError, ProviderError, did_you_mean, printable
from onnx2mnn.schema.naming import node_label
from onnx2mnn.transforms.frontend.lowering import NodeInfo
from onnx2mnn.transforms.frontend.registry import Rule
from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.refusal import Refusal

current_node: ContextVar[NodeInfo] = ContextVar("current_node")


def make_rule(operator: ProvidedOperator, source: str) -> Rule:
    def transform(b: Builder, *inputs: Any, node: NodeInfo, **given: Any) -> Any:
        remedy = f"correct the node, or the schema in {source}"
        _check_attributes(operator, node.proto, given, remedy)
        _check_inputs(operator, inputs, remedy)
        merged = _merge_attributes(operator, given)
        attributes = {name: x.array() if isinstance(x, Value) else x for name, x in merged.items()}
        if operator.replaces:
            b.note("provider", f"{operator.label} is converted by {source}, in place of the built-in rule")
        token = current_node.set(node)
        try:
            return _check_result(operator.transform(b, *inputs, **attributes))
        except (Refusal, Onnx2MnnError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            what = describe_exception(error, find_source_file(operator.transform))
            message = f"{source} failed on {operator.label} node {node_label(node.proto)}: {what}; correct the provider"
            raise ProviderError(printable(message)) from error
        finally:
            current_node.reset(token)

    return Rule(operator.domain, operator.op_type, operator.opsets, transform, operator.limits, source)


def make_kernel(operator: ProvidedOperator, source: str) -> Callable[..., Any]:
    """Wrap a reference kernel for the ONNX executor. It gets copies, since other nodes read the same arrays."""

    def kernel(*inputs: Any, draw: Callable[..., Any], **given: Any) -> Any:
        try:
            extra = {"draw": draw} if _takes_draw(operator.reference) else {}
            arrays = [None if x is None else x.copy() for x in inputs]
            result = operator.reference(*arrays, **_merge_attributes(operator, given), **extra)
            if result is None:
                raise TypeError("it returned nothing")
        except (Exception, SystemExit) as error:
            what = describe_exception(error, find_source_file(operator.reference))
            raise CannotVerifyError(printable(f"the reference kernel of {source} failed: {what}")) from error
        return tuple(result) if isinstance(result, list) else result

    return kernel


def describe_exception(error: BaseException, file: str | None) -> str:
    """Return the exception, and the last line of `file` that it passed through."""
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == file]
    kind = "" if isinstance(error, ProviderError) else f"{type(error).__name__}: "
    return f"{kind}{error}" + (f" (line {lines[-1]} of {file})" if lines else "")


def find_source_file(function: Callable[..., Any]) -> str | None:
    return getattr(getattr(function, "__code__", None), "co_filename", None)


def _takes_draw(function: Callable[..., Any]) -> bool:
    try:
        return "draw" in inspect.signature(function).parameters
    except ValueError:  # a builtin, such as a NumPy ufunc
        return False


def _merge_attributes(operator: ProvidedOperator, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes for a call, from the node's own and a standard operator's defaults, both in `given`."""
    return {name: given.get(name, attribute.default) for name, attribute in operator.attributes.items()}


def _check_attributes(operator: ProvidedOperator, node: NodeProto, given: Collection[str], remedy: str) -> None:
    for attribute in node.attribute:
        declared = operator.attributes.get(attribute.name)
        if declared is None:
            hint = did_you_mean(attribute.name, operator.attributes)
            raise Refusal("attribute", f"the attribute {attribute.name} is not supported{hint}", remedy)
        if attribute.type != declared.kind:
            kinds = {code: name.lower() for name, code in AttributeProto.AttributeType.items()}
            cause = f"the attribute {attribute.name} must be {kinds[declared.kind]}, not {kinds[attribute.type]}"
            raise Refusal("attribute", cause, remedy)
    for name, declared in operator.attributes.items():
        if declared.required and name not in given:
            raise Refusal("invalid", f"the attribute {name} is missing", remedy)


def _check_inputs(operator: ProvidedOperator, inputs: Sequence[Any], remedy: str) -> None:
    formal = list(operator.inputs)
    if formal and formal[-1].variadic:
        formal += formal[-1:] * (len(inputs) - len(formal))
    if len(inputs) > len(formal):
        raise Refusal("invalid", f"it has {len(inputs)} inputs, and takes at most {len(formal)}", remedy)
    for declared, x in zip(formal, [*inputs, *[None] * len(formal)]):
        if x is None:
            if declared.required:
                raise Refusal("invalid", f"its input {declared.name} is missing", remedy)
        elif not isinstance(x, Value):
            raise Refusal("input-type", f"its input {declared.name} is not a tensor", remedy)
        elif declared.types and x.dtype not in declared.types:
            allowed = " or ".join(map(str, declared.types))
            raise Refusal("input-type", f"its input {declared.name} must be {allowed}, not {x.dtype}", remedy)


def _check_result(result: Any) -> Any:
    many = type(result) in (list, tuple) and all(isinstance(item, Value | None) for item in result)
    if not (many or isinstance(result, Value)):
        raise TypeError(f"a transform returns a Value or a list of them, not {type(result).__name__}")
    return result
