"""Replaces calls of model-local functions with their bodies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, ValueInfoProto, defs, helper

from onnx2mnn import limits
from onnx2mnn.converter.load.faults import ReadFault, describe_node, quote, too_deep, too_large
from onnx2mnn.converter.load.graphs import NameAllocator, list_defined_names, sort_graph
from onnx2mnn.converter.load.opsets import read_imports
from onnx2mnn.onnx_graphs import all_nodes, graphs_in, subgraphs

FunctionKey = tuple[str, str, str]


class _InlinedSize(NamedTuple):
    nodes: int
    nbytes: int
    depth: int


def inline_functions(model: ModelProto) -> None:
    """Inline every call, in place, and drop the functions."""
    if model.functions:
        inliner = _Inliner(model)
        inliner.measure(model.graph.node, ())
        inliner.expand(model.graph, 0)
        del model.functions[:]


class _Inliner:
    def __init__(self, model: ModelProto) -> None:
        self.model, self.opsets = model, read_imports(model.opset_import)
        self.functions: dict[FunctionKey, FunctionProto] = {}
        for function in model.functions:
            key = function.domain, function.name, function.overload
            if self.functions.setdefault(key, function) != function:
                raise ReadFault(f"the function {quote(function.name)} is defined twice")
        # As in ONNX Runtime, a standard operator wins over a function of the same name.
        for key in [key for key in self.functions if not key[0] and defs.has(key[1], self.opsets.get("", 1))]:
            del self.functions[key]
        self.costs: dict[FunctionKey, _InlinedSize] = {}
        self.names = NameAllocator(model.graph)
        self.nodes_made = self.bytes_made = 0

    def measure(self, nodes: Iterable[NodeProto], callers: tuple[FunctionKey, ...]) -> _InlinedSize:
        """Return the size that `nodes` grow to when they are inlined.

        Each function is measured once, so a call tree of any size is refused quickly.
        """
        count = nbytes = depth = 0
        for node in all_nodes(nodes):
            key = node.domain, node.op_type, node.overload
            if key not in self.functions:
                count += 1
                continue
            if key in callers:
                raise ReadFault(f"the function {quote(node.op_type)} is recursive: it calls itself", "use a Loop")
            if len(callers) >= limits.MAX_NESTING:
                raise too_deep()
            if key not in self.costs:
                function = self.functions[key]
                _check_body(function)
                defaults = [graph for attribute in function.attribute_proto for graph in graphs_in(attribute)]
                inside = [*function.node, *(inner for graph in defaults for inner in graph.node)]
                self.adopt_opsets(function, inside)
                body = self.measure(inside, (*callers, key))
                self.costs[key] = _InlinedSize(body.nodes + 1, body.nbytes + function.ByteSize(), body.depth + 1)
            cost = self.costs[key]
            count, nbytes, depth = count + cost.nodes, nbytes + cost.nbytes, max(depth, cost.depth)
        if depth > limits.MAX_NESTING:
            raise too_deep()
        _check_size(count, nbytes)
        return _InlinedSize(count, nbytes, depth)

    def adopt_opsets(self, function: FunctionProto, nodes: Iterable[NodeProto]) -> None:
        """Add the opsets that a body imports. They may differ from the model's, if its operators mean the same."""
        imports = read_imports(function.opset_import)
        for node in all_nodes(nodes):
            theirs = imports.get(node.domain)
            if theirs is None or (node.domain, node.op_type, node.overload) in self.functions:
                continue
            if node.domain not in self.opsets:
                self.opsets[node.domain] = theirs
                self.model.opset_import.add(domain=node.domain, version=theirs)
            ours = self.opsets[node.domain]
            if ours != theirs and not _is_same_operator(node, ours, theirs):
                cause = f"the function {quote(function.name)} uses {node.op_type} of opset {theirs}"
                raise ReadFault(
                    f"{cause}, which differs in the model's opset {ours}", "export it with one opset throughout"
                )

    def expand(self, graph: GraphProto, depth: int) -> None:
        nodes = list(self.expand_nodes(graph.node[:], depth))
        del graph.node[:]
        graph.node.extend(nodes)

    def expand_nodes(self, nodes: Iterable[NodeProto], depth: int) -> Iterator[NodeProto]:
        if depth > 2 * limits.MAX_NESTING:  # functions and subgraphs together; graphs passed as attributes add to it
            raise too_deep()
        for node in nodes:
            if function := self.functions.get((node.domain, node.op_type, node.overload)):
                yield from self.expand_nodes(_FunctionCall(self, node, function).make_body(), depth + 1)
            else:
                for graph in subgraphs(node):
                    self.expand(graph, depth + 1)
                yield node

    def spend(self, nodes: int, nbytes: int) -> None:
        """Count bytes against the limit: attributes and names multiply in ways that `measure` does not follow."""
        self.nodes_made, self.bytes_made = self.nodes_made + nodes, self.bytes_made + nbytes
        _check_size(self.nodes_made, self.bytes_made)


class _FunctionCall:
    """Instantiates a function's body under the names and attributes of one call."""

    def __init__(self, inliner: _Inliner, call: NodeProto, function: FunctionProto) -> None:
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise ReadFault(f"{describe_node(call)} has more inputs or outputs than its function")
        self.inliner, self.call, self.function = inliner, call, function
        self.prefix = (call.name or f"{call.op_type}_{next(iter(call.output), '')}")[-400:] + "/"
        self.given = {attribute.name: attribute for attribute in call.attribute}
        self.defaults = {attribute.name: attribute for attribute in function.attribute_proto}

    def make_body(self) -> list[NodeProto]:
        call, function = self.call, self.function
        names = dict.fromkeys(function.input, "") | dict(zip(function.input, call.input))
        produced = {name for node in function.node for name in node.output}
        self.inliner.spend(0, function.ByteSize() + len(self.prefix) * len(function.output))
        aliases = []
        for formal, actual in zip(function.output, call.output):
            if actual and formal in produced and formal not in names:
                names[formal] = actual
            elif actual:  # the function returns one of its inputs, or one value twice
                aliases.append(helper.make_node("Identity", [formal], [actual], self.prefix + formal))
        nodes = [NodeProto() for _ in function.node]
        for node, original in zip(nodes, function.node):
            node.CopyFrom(original)
        scopes = [self.add_fresh_names(names, (name for node in nodes for name in node.output))]
        self.bind(nodes, scopes)
        for alias in aliases:
            alias.input[0] = self.lookup(alias.input[0], scopes)
        return nodes + aliases

    def add_fresh_names(self, names: dict[str, str], local: Iterable[str]) -> dict[str, str]:
        for name in local:
            if name and name not in names:
                names[name] = self.inliner.names.allocate(self.prefix + name)
        return names

    def lookup(self, name: str, scopes: Sequence[Mapping[str, str]]) -> str:
        for scope in reversed(scopes):
            if name in scope:
                self.inliner.spend(0, len(scope[name]))
                return scope[name]
        if name:
            raise ReadFault(f"the function {quote(self.function.name)} reads {quote(name)}, which is undefined")
        return name

    def bind(self, nodes: Sequence[NodeProto], scopes: Sequence[Mapping[str, str]]) -> None:
        if len(scopes) > limits.MAX_NESTING + 1:
            raise too_deep()
        for node in nodes:
            node.name = self.prefix + (node.name or f"{node.op_type}_{next(iter(node.output), '')}")
            self.inliner.spend(1, len(self.prefix))
            node.input[:] = [self.lookup(name, scopes) for name in node.input]
            node.output[:] = [self.lookup(name, scopes) for name in node.output]
            for index in reversed(range(len(node.attribute))):
                if not self.bind_attribute(node.attribute[index], scopes):
                    del node.attribute[index]

    def bind_attribute(self, attribute: AttributeProto, scopes: Sequence[Mapping[str, str]]) -> bool:
        """Resolve a reference to the call's attribute. False if the call does not give it and it has no default."""
        if reference := attribute.ref_attr_name:
            value = self.given.get(reference) or self.defaults.get(reference)
            if value is None:
                return False
            self.inliner.spend(sum(1 for graph in graphs_in(value) for _ in all_nodes(graph.node)), value.ByteSize())
            name = attribute.name
            attribute.CopyFrom(value)
            attribute.name = name
            if reference in self.given:  # a graph from the caller already speaks in the caller's names
                return True
        for graph in graphs_in(attribute):
            inner = [*scopes, self.add_fresh_names({}, list_defined_names(graph))]
            self.bind(graph.node, inner)
            for values in graph.input, graph.output, graph.initializer:
                for item in values:
                    item.name = self.lookup(item.name, inner)
            del graph.value_info[:]
        return True


def _check_body(function: FunctionProto) -> None:
    """Check a function's body as a graph, before renaming can hide its faults."""
    inputs, outputs = ([ValueInfoProto(name=name) for name in names] for names in (function.input, function.output))
    sort_graph(GraphProto(name=function.name, node=function.node, input=inputs, output=outputs))


def _check_size(nodes: int, nbytes: int) -> None:
    if nodes > limits.MAX_NODES:
        raise too_large(f"{limits.MAX_NODES:,} nodes once its functions are inlined")
    if nbytes > limits.MAX_STRUCTURE_BYTES:
        raise too_large(f"{limits.MAX_STRUCTURE_BYTES >> 20} MiB of nodes once its functions are inlined")


def _is_same_operator(node: NodeProto, one: int, other: int) -> bool:
    if max(one, other) > limits.NEWEST_OPSET:
        return False
    try:
        first, second = (defs.get_schema(node.op_type, opset, node.domain).since_version for opset in (one, other))
    except defs.SchemaError:
        return False
    return first == second
