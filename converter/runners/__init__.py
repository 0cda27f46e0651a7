"""The engines that run a model, and the protocol that each follows, in this process or behind a command."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from onnx2mnn.schema.lazy import Array

Feeds = dict[str, Array]
File = TypeVar("File", contravariant=True)


class RunSettings(NamedTuple):
    """How a model is run. `seed` is for the random ops of the bundled MNN executor."""

    precision: Literal["fp32", "fp16"] = "fp32"
    seed: int = 0
    threads: int | None = None
    """Given only when the model is timed. A real engine then runs as it would in an app, without our checks."""


class Runner(Protocol[File]):
    """An engine that runs one model. A real engine's failure is a `ChildFailure`."""

    @property
    def engine(self) -> Engine:
        """The name and version. Raises `CannotVerifyError` if the engine does not start."""

    def load(self, file: File, settings: RunSettings) -> None:
        """Take the model that later calls run."""

    def run(self, inputs: Feeds, fetch: Sequence[str]) -> dict[str, Any]:
        """Compute the values named in `fetch`."""


class Engine(NamedTuple):
    name: str
    version: str
