"""Defines the protocol that every runner follows, in this process or behind a command."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.target import BackendName, Target

Feeds = dict[str, Array]
File = TypeVar("File", contravariant=True)


class Engine(NamedTuple):
    """Names the engine that a report shows, with its version."""

    name: str
    version: str


class RunSettings(NamedTuple):
    """Says how a model is run: in the precision of `target`, on MNN's `backend`.

    `seed` is for the bundled executor.
    """

    target: Target = Target()
    seed: int = 0
    threads: int | None = None
    """Given only when the model is timed. A real engine then runs as it would in an app, without our checks."""
    backend: BackendName = "cpu"


class Runner(Protocol[File]):
    """Runs one model on some engine. A real engine's failure is a `ChildFailure`."""

    @property
    def engine(self) -> Engine:
        """The name and version. Raises `CannotVerifyError` if the engine does not start."""

    def load(self, file: File, settings: RunSettings) -> None:
        """Take the model that later calls run."""

    def run(self, inputs: Feeds, fetch: Sequence[str]) -> dict[str, Any]:
        """Compute the values named in `fetch`."""
