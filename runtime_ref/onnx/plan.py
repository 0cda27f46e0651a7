"""Works out the order of a graph's work, and when each value can be freed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, SparseTensorProto, TensorProto

from onnx2mnn import limits
from onnx2mnn.errors import CannotVerifyError


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


class NodeContext(NamedTuple):
    """Holds what a node's meaning depends on: the opsets, and the attributes of the function call around it."""

    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto]
    depth: int = 0

    def attributes_of(self, node: NodeProto) -> Iterator[tuple[str, AttributeProto]]:
        for attribute in node.attribute:
            if not attribute.ref_attr_name:
                yield attribute.name, attribute
            elif attribute.ref_attr_name in self.attributes:
                yield attribute.name, self.attributes[attribute.ref_attr_name]

    def nest(self) -> NodeContext:
        if self.depth >= limits.MAX_NESTING:
            raise CannotVerifyError(f"subgraphs and functions are nested more than {limits.MAX_NESTING} deep")
        return self._replace(depth=self.depth + 1)


@dataclass(slots=True)
class ScheduledNode:
    node: NodeProto
    inputs: list[str]
    outputs: list[str]
    bodies: dict[str, Schedule]
    dead: list[str] = field(default_factory=list)
    call: Callable[..., Any] | None = None  # bound at the first execution: a branch that never runs needs no kernels

    @classmethod
    def of(cls, node: NodeProto, context: NodeContext) -> ScheduledNode:
        graphs = ((name, a.g) for name, a in context.attributes_of(node) if a.type == AttributeProto.GRAPH)
        return cls(node, node.input[:], node.output[:], {name: Schedule(g, context.nest()) for name, g in graphs})

    @property
    def captures(self) -> list[str]:
        return list(dict.fromkeys(name for body in self.bodies.values() for name in body.captures))


class Schedule:
    """Lists the steps of a graph or a function body. `captures` are the names that it takes from enclosing graphs."""

    def __init__(self, graph: GraphProto | FunctionProto, context: NodeContext) -> None:
        self.graph, self.context = graph, context
        self.initializers: dict[str, TensorProto | SparseTensorProto] = {}
        self.inputs: Sequence[str]
        self.outputs: Sequence[str]
        if isinstance(graph, GraphProto):
            self.inputs, self.outputs = [v.name for v in graph.input], [v.name for v in graph.output]
            self.initializers.update((tensor.name, tensor) for tensor in graph.initializer)
            self.initializers.update((tensor.values.name, tensor) for tensor in graph.sparse_initializer)
        else:
            self.inputs, self.outputs = graph.input[:], graph.output[:]
        self.steps = [ScheduledNode.of(node, context) for node in graph.node]

        seen = dict.fromkeys(["", *self.outputs])
        for step in reversed(self.steps):
            for name in (*step.outputs, *step.inputs, *step.captures):
                if name not in seen:
                    seen[name] = None
                    step.dead.append(name)
        defined = {"", *self.inputs, *self.initializers, *(name for step in self.steps for name in step.outputs)}
        self.captures = [name for name in seen if name not in defined]
