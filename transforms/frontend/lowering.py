"""Converts an ONNX model's nodes by the rules of a registry, and collects every reason to refuse it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeVar

from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, helper

from onnx2mnn.errors import Onnx2MnnError, Problem
from onnx2mnn.schema.lazy import Lazy
from onnx2mnn.schema.naming import ALARM, CHECKED, node_label, operator_label
from onnx2mnn.transforms.frontend import advice, binding, ranks
from onnx2mnn.transforms.frontend.registry import Registry, Rule
from onnx2mnn.transforms.ir import Builder, Context, Origin, Refusal, Value, invalid, require
from onnx2mnn.transforms.ir.primitive import Input

Bindings = MutableMapping[str, Any]
"""What each ONNX name stands for: a value, a rule's object for a sequence or an optional, or an unread tensor."""

T = TypeVar("T")

FAILED = object()
"""Stands for the output of a refused node."""


class _OperandFailed(Exception):
    """Says that a node depends on a refused one, so that nothing more can be learnt about it."""


class NodeInfo(NamedTuple):
    """Gives a rule what it may ask about its node, beyond inputs and attributes."""

    proto: NodeProto
    opset: int
    lowering: Lowering

    @property
    def output_count(self) -> int:
        return len(self.proto.output)

    def wants(self, index: int) -> bool:
        """Return whether the node has output `index`. A rule may return None for one that it does not have."""
        return index < len(self.proto.output) and bool(self.proto.output[index])


class Subgraph(NamedTuple):
    """Holds a graph attribute. Calling it converts its nodes with a builder, and gives its outputs."""

    proto: GraphProto
    names: Bindings
    lowering: Lowering

    def __call__(self, b: Builder, *inputs: Any) -> list[Any]:
        formal = [item.name for item in self.proto.input]
        names: Bindings = ChainMap({item.name: item for item in self.proto.initializer}, self.names)
        require(all(name in names for name in formal[len(inputs) :]), "a subgraph has more inputs than it is given")
        require(len(inputs) <= len(formal), "a subgraph has fewer inputs than it is given")
        names.update(zip(formal, inputs))
        return self.lowering.lower_body(b, self.proto.node, names, [item.name for item in self.proto.output])


class Lowering:
    """Converts nodes by their rules, and collects the problems of those that are refused."""

    def __init__(
        self, context: Context, registry: Registry, opsets: Mapping[str, int], read: Callable[[TensorProto], Lazy]
    ) -> None:
        self.context, self.registry, self.opsets, self.read = context, registry, dict(opsets), read
        self.problems: list[Problem] = []
        self._expanding = False

    def lower_body(self, b: Builder, nodes: Sequence[NodeProto], names: Bindings, outputs: Sequence[str]) -> list[Any]:
        """Convert the nodes that `outputs` need, and give what those names then stand for."""
        self.walk(b, nodes, names, outputs)
        return [self.resolve(b, names, name) for name in outputs]

    def walk(self, b: Builder, nodes: Sequence[NodeProto], names: Bindings, outputs: Sequence[str]) -> None:
        outer = self.context.origin
        for count, node in enumerate(_drop_unused(nodes, outputs), 1):
            if not count % 500:
                self.context.progress(f"converting node {count:,} of {len(nodes):,}")
            self._lower_node(b, node, names)
        self.context.origin = outer

    def expand(self, b: Builder, nodes: Sequence[NodeProto], names: Bindings, outputs: Sequence[str]) -> list[Any]:
        """Convert a function's body as `lower_body` does, but attribute its ops and problems to the calling node."""
        outer, self._expanding = self._expanding, True
        try:
            return self.lower_body(b, nodes, names, outputs)
        finally:
            self._expanding = outer

    def resolve(self, b: Builder, names: Bindings, name: str) -> Any:
        """Return what an ONNX name stands for. An initializer becomes a constant on first use."""
        item = names.get(name)
        if item is FAILED:
            raise _OperandFailed
        if item is None:
            raise invalid(f"the value '{name}' is not defined")
        if isinstance(item, Refusal):  # a rule gives one for an output that it refuses only if that is read
            raise item
        if isinstance(item, TensorProto):
            item = names[name] = b.const(self.read(item))
            item.name = item.name or name
        return item

    def build_if_valid(self, build: Callable[[], T]) -> T | None:
        """Return what `build` gives, or None if running its nodes would be an error in ONNX.

        That is then not reported.
        """
        problems = self.problems
        count = len(problems)
        try:
            return build()
        except _OperandFailed:
            if {problem.reason for problem in problems[count:]} != {"invalid"}:
                raise
        del problems[count:]
        return None

    def report(self, refusal: Refusal, origin: Origin) -> None:
        problem = Problem(refusal.reason, refusal.cause, refusal.remedy, *origin)
        if problem not in self.problems[-64:]:  # a loop's body may be converted more than once
            self.problems.append(problem)

    def _lower_node(self, b: Builder, node: NodeProto, names: Bindings) -> None:
        if self._expanding:
            return self._define(node, names, self._convert_at_any_rank(b, node, names))
        origin = Origin(node_label(node), operator_label(node.domain, node.op_type), self.opsets.get(node.domain))
        self.context.origin = origin
        try:
            return self._define(node, names, self._convert_at_any_rank(b, node, names))
        except Refusal as refusal:
            self.report(refusal, origin)
        except _OperandFailed:
            pass
        except (Onnx2MnnError, MemoryError, OSError):
            raise
        except Exception as error:
            self.report(self._diagnose(node, names, origin, error), origin)
        names.update(dict.fromkeys(node.output, FAILED))

    def _diagnose(self, node: NodeProto, names: Bindings, origin: Origin, error: Exception) -> Refusal:
        """Explain an exception in a rule. It is our bug, unless the standard's own inference rejects the node."""
        from onnx2mnn.transforms.frontend.standard import find_violation

        cause = find_violation(node, self.opsets, {name: names.get(name) for name in node.input if name})
        if cause is None:
            raise origin.bug(error) from error
        return invalid(cause)

    def _convert_at_any_rank(self, b: Builder, node: NodeProto, names: Bindings) -> Sequence[Any]:
        """Convert a node. If its rule needs a rank that a squeeze has hidden, branch on that rank."""
        try:
            return self._convert(b, node, names)
        except Refusal as refusal:
            hidden = [name for name in node.input if isinstance(x := names.get(name), Value) and x.shape is None]
            if refusal.reason != "shape" or not hidden:
                raise

            def convert(inner: Builder, ranked: Value) -> Sequence[Value]:
                results = self._convert_at_any_rank(inner, node, ChainMap({hidden[0]: ranked}, names))
                results = results[: len(node.output)]
                require(all(isinstance(result, Value) for result in results), "it does not give tensors")
                return results

            x = names[hidden[0]]
            if (results := ranks.branch_on_rank(b, x, ranks.find_ranks(x), convert)) is None:
                raise
            return results

    def _convert(self, b: Builder, node: NodeProto, names: Bindings) -> Sequence[Any]:
        rule, opset = self._find_rule(node)
        signature = binding.signature_of(rule.transform)
        standard = binding.find_standard(node.domain, node.op_type, opset)
        attributes = binding.read_attributes(node, signature, standard)
        inputs = [self.resolve(b, names, name) if name else None for name in node.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        binding.check_inputs(inputs, signature, standard)
        inputs += [None] * (len(signature.inputs) - len(inputs))
        keywords = dict(signature.attributes)
        for name, attribute in attributes.items():
            value = self._decode(b, attribute, names)
            if name in signature.inputs:
                inputs[signature.inputs.index(name)] = b.const(value, None if value != [] else "int64")
            elif name in keywords or signature.any_attribute:
                keywords[name] = value
        for name, item in zip(signature.inputs, inputs):
            if item is None and name in signature.required:
                raise invalid(f"its input {name} is missing")
        if "node" in keywords:
            keywords["node"] = NodeInfo(node, opset, self)
        results = rule.transform(b, *inputs, **keywords)
        return results if type(results) in (list, tuple) else [results]

    def _find_rule(self, node: NodeProto) -> tuple[Rule, int]:
        claims = self.registry.claims(node.domain, node.op_type)
        if not claims:
            raise Refusal("unknown-operator", "no transform is registered", advice.suggest_remedy(node))
        opset = self.opsets.get(node.domain)
        if opset is None:
            raise invalid(f"the model imports no opset of the domain '{node.domain or 'ai.onnx'}'")
        for rule in claims:
            if opset in rule.opsets:
                return rule, opset
        first, last = min(rule.opsets[0] for rule in claims), max(rule.opsets[-1] for rule in claims)
        cause = f"only opsets {first} to {last} of this operator are supported"
        raise Refusal("opset", cause, "export the model at one of those opsets, or upgrade onnx2mnn")

    def _decode(self, b: Builder, attribute: AttributeProto, names: Bindings) -> Any:
        match attribute.type:
            case AttributeProto.TENSOR:
                return b.const(self.read(attribute.t))
            case AttributeProto.GRAPH:
                return Subgraph(attribute.g, names, self)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
        return helper.get_attribute_value(attribute)

    def _define(self, node: NodeProto, names: Bindings, results: Sequence[Any]) -> None:
        for index, name in enumerate(node.output):
            if not name:
                continue
            result = results[index] if index < len(results) else None
            if result is None:
                raise Refusal("attribute", f"its output {index} is not supported", "export the model without it")
            is_unnamed = isinstance(result, Value) and result.name is None and not isinstance(result.prim, Input)
            if is_unnamed and not self._expanding and not name.startswith((ALARM, CHECKED)):
                result.name = name
            names[name] = result


def _drop_unused(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            kept.append(node)
            wanted.update(_list_reads(node))
            wanted.discard("")
    return kept[::-1]


def _list_reads(node: NodeProto) -> list[str]:
    """Return the node's inputs, and every name that its subgraphs read."""
    names = list(node.input)
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            names += [name for inner in attribute.g.node for name in _list_reads(inner)]
            names += [output.name for output in attribute.g.output]
    return names
