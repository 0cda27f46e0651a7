"""What the builders of one conversion share."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable
from typing import Any, Literal, NamedTuple, TypeVar, cast

from onnx2mnn.transforms.ir.graph import Graph, Origin, Value
from onnx2mnn.transforms.ir.primitive import Primitive
from onnx2mnn.transforms.options import Options

T = TypeVar("T")
Topic = Literal[
    "module-api",
    "fp32-only",
    "random",
    "weights",
    "provider",
    "precision",
    "inputs",
    "half-precision",
    "gpu",
    "llm",
    "static",
    "budget",
]


class Note(NamedTuple):
    """Something that a user should know about a model that converts. `nodes` are those that cause it."""

    topic: Topic
    text: str
    nodes: tuple[str, ...] = ()


class Context:
    def __init__(self, options: Options, progress: Callable[[str], None] | None = None) -> None:
        self.options = options
        self.progress = progress or (lambda text: None)
        self.graph = Graph()
        self.origin = Origin()
        """The node that new ops are attributed to."""
        self.constants: dict[Hashable, Value] = {}
        self.op_count = 0
        self.port_names: set[str] = set()
        """The names of the model's inputs and outputs."""
        self.defaults: dict[Value, Value] = {}
        """The inputs that an app may leave out, each with the constant that it then is."""
        self.state: dict[type, Any] = {}
        """What a family of rules or passes keeps from node to node, by its class."""
        self.withheld: frozenset[type[Primitive]] = frozenset()
        """The primitives that the back end cannot write for this conversion."""
        self.rewrite_name = ""
        """The rewrite that is running."""
        self._notes: dict[tuple[Topic, str], dict[str, None]] = {}

    def restart(self) -> None:
        """Forget the model and the notes, so that it can be built again in another way."""
        vars(self).update(vars(Context(self.options, self.progress)))

    def shared(self, kind: type[T]) -> T:
        """This conversion's one object of a class, which is made on first use unless `state` has it."""
        return cast(T, self.state[kind] if kind in self.state else self.state.setdefault(kind, kind()))

    def note(self, topic: Topic, text: str, node: str = "") -> None:
        self._notes.setdefault((topic, text), {})[node] = None

    def needs_float32(self, what: str, node: str) -> None:
        """Note that the node would go wrong in the runtime's half-precision mode, because of `what`."""
        self.note("fp32-only", f"run it with Precision_High, not in half precision, because of {what}", node)

    def withdraw(self, topic: Topic, keeping: Container[str] = ()) -> None:
        """Take back the notes of a topic, except on the nodes in `keeping`."""
        for key in [key for key in self._notes if key[0] == topic]:
            if nodes := {node: None for node in self._notes.pop(key) if node in keeping}:
                self._notes[key] = nodes

    @property
    def notes(self) -> list[Note]:
        return [Note(topic, text, tuple(filter(None, nodes))) for (topic, text), nodes in self._notes.items()]
