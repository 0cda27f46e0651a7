"""Defines a model in the IR, and the state that the builders which work on it share."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from onnx2mnn.schema.metadata import Port
from onnx2mnn.transforms.ir.graph import Graph, Origin, Value
from onnx2mnn.transforms.ir.notes import Notes, Topic
from onnx2mnn.transforms.options import Options

Progress: TypeAlias = Callable[[str], None]


def ignore_progress(text: str) -> None:
    """Stand in for a display of progress where there is none."""


@dataclass(eq=False)
class Program:
    """Holds a lowered model: its graph, its interface, and what has been found out about it so far."""

    options: Options
    name: str = ""
    """The model's name in messages."""
    graph: Graph = field(default_factory=Graph)
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    properties: Mapping[str, str] = field(default_factory=dict)
    """The model's own metadata, which the file keeps."""
    defaults: dict[Value, Value] = field(default_factory=dict)
    """The inputs that an app may leave out, each with the constant that it then is."""
    constants: dict[Hashable, Value] = field(default_factory=dict)
    checks_calls: bool = True
    """Whether the file tests its inputs. It need not if the runtime makes them itself."""
    notes: Notes = field(default_factory=Notes)
    float32_nodes: set[str] = field(default_factory=set)
    """The nodes that are known to go wrong in half precision."""
    values: list[Value] = field(default_factory=list)
    """The values that have an id, by that id."""
    op_count: int = 0

    def assign_ids(self) -> None:
        """Give an id to each value of the graph that has none yet. The same graph always gets the same ids."""
        for graph in self.graph.nested():
            for value in (*graph.inputs, *(x for op in graph.ops for x in (*op.inputs, *op.outputs))):
                if value.id < 0:
                    value.id = len(self.values)
                    self.values.append(value)


@dataclass(eq=False)
class Context(Program):
    """Holds a program while rules or passes change it."""

    progress: Progress = ignore_progress
    origin: Origin = field(default_factory=Origin)
    """The node that new ops are attributed to."""
    rewrite_name: str = ""
    """The rewrite that is running."""
    loop_depth: int = 0
    """How many loops are being built, one inside the other."""
    copied_inputs: Mapping[Value, Value] = field(default_factory=dict)
    """If the program is a copy: its own input for each of the original's, which symbolic sizes still refer to."""

    def note(self, topic: Topic, text: str, node: str = "") -> None:
        self.notes.add(topic, text, node)

    def needs_float32(self, cause: str, node: str) -> None:
        """Record that the node would go wrong in the runtime's half-precision mode, and tell the user the cause."""
        self.float32_nodes.add(node)
        self.notes.advise_float32(cause, node)
