"""Defines one model's job in a batch, and its outcome. Both cross between processes and machines."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal, NamedTuple

from onnx2mnn.converter.samples.settings import SampleSettings
from onnx2mnn.converter.verify.settings import Settings
from onnx2mnn.errors import Problem
from onnx2mnn.option import from_keywords, to_keywords
from onnx2mnn.transforms.options import Options

JobStatus = Literal[
    "converted", "up-to-date", "refused", "differs", "unverified", "error", "crashed", "timeout", "not-run"
]


class Job(NamedTuple):
    """Describes the conversion of one model. Its paths are absolute, since a worker may have another working folder."""

    name: str
    """The model's path below the sources' common folder."""
    model: Path
    folder: Path
    target: str
    """The output's path below `folder`."""
    options: Options
    providers: tuple[str, ...]
    verification: Settings | None
    timeout: float
    samples: SampleSettings | None = None
    """The samples that the conversion is given, if they change the file."""
    plan: Path | None = None
    debug: bool = False
    version: str = ""
    """The `code_version` that the worker must have."""

    @property
    def output(self) -> Path:
        return self.folder / self.target

    def to_wire(self) -> dict[str, Any]:
        tables = {"options": self.options, "verification": self.verification, "samples": self.samples}
        return self._asdict() | {name: table and to_keywords(table) for name, table in tables.items()}

    @classmethod
    def from_wire(cls, fields: dict[str, Any]) -> Job:
        kinds = {"options": Options, "verification": Settings, "samples": SampleSettings}
        return cls(
            **fields | {name: fields[name] and from_keywords(kind, fields[name]) for name, kind in kinds.items()}
        )


class JobOutcome(NamedTuple):
    status: JobStatus
    message: str = ""
    problems: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()
    bytes: int | None = None
    verification: dict[str, Any] | None = None
    """What `verify --json` writes, if the model was verified in this run."""
    seconds: float = 0.0

    @classmethod
    def from_wire(cls, fields: list[Any]) -> JobOutcome:
        sent = cls(*fields)
        return sent._replace(problems=tuple(Problem(*problem) for problem in sent.problems), notes=tuple(sent.notes))

    @property
    def message_lines(self) -> list[str]:
        return self.message.split("\n") if self.message else []

    @property
    def verdict(self) -> Literal["pass", "fail", "unverified"]:
        if self.status in ("converted", "up-to-date"):
            return "pass"
        return "unverified" if self.status in ("unverified", "not-run") else "fail"
