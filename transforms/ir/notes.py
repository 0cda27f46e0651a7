"""Collects the notes that a user is given about a model that converts."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from typing import Literal, NamedTuple

Topic = Literal[
    "module-api",
    "fp32-only",
    "random",
    "weights",
    "samples",
    "provider",
    "precision",
    "inputs",
    "half-precision",
    "gpu",
    "llm",
    "static",
    "budget",
    "state",
]


class Note(NamedTuple):
    """Tells a user something about a model that converts. `nodes` are those that cause it."""

    topic: Topic
    text: str
    nodes: tuple[str, ...] = ()


class Notes:
    """Collects notes in order. Those with the same text become one, which lists all their nodes."""

    def __init__(self, earlier: Iterable[Note] = ()) -> None:
        self._nodes: dict[tuple[Topic, str], dict[str, None]] = {}
        self.extend(earlier)

    def __iter__(self) -> Iterator[Note]:
        return (Note(topic, text, tuple(filter(None, nodes))) for (topic, text), nodes in self._nodes.items())

    def add(self, topic: Topic, text: str, node: str = "") -> None:
        self._nodes.setdefault((topic, text), {})[node] = None

    def extend(self, notes: Iterable[Note]) -> None:
        for topic, text, nodes in notes:
            self._nodes.setdefault((topic, text), {}).update(dict.fromkeys(nodes))

    def advise_float32(self, cause: str, node: str = "") -> None:
        self.add("fp32-only", f"run it with Precision_High, not in half precision, because of {cause}", node)

    def withdraw(self, topic: Topic, keeping: Container[str]) -> None:
        """Take back the notes of a topic, except on the nodes in `keeping`."""
        for key in [key for key in self._nodes if key[0] == topic]:
            if nodes := {node: None for node in self._nodes.pop(key) if node in keeping}:
                self._nodes[key] = nodes


def count_text(count: int, noun: str) -> str:
    """Spell a count with its noun, as in "1 op" and "1,200 ops"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
