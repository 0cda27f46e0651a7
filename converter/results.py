"""Defines what `check` and `convert` return."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx2mnn.converter.reports.json_report import make_report
from onnx2mnn.errors import Problem
from onnx2mnn.transforms.ir.notes import Note

FORMAT_VERSION = 1


class _Noted:
    notes: tuple[Note, ...]

    @property
    def needs_module_api(self) -> bool:
        return any(note.topic == "module-api" for note in self.notes)


@dataclass(frozen=True)
class CheckResult(_Noted):
    """Says whether a model converts: it does exactly when there are no `problems`."""

    problems: tuple[Problem, ...]
    notes: tuple[Note, ...]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return make_report(FORMAT_VERSION, {"ok": self.ok, "needs_module_api": self.needs_module_api, **vars(self)})


@dataclass(frozen=True)
class Conversion(_Noted):
    """Describes a .mnn file that has been written.

    `files` has its path, then that of its weights if they are external.
    """

    files: tuple[Path, ...]
    notes: tuple[Note, ...]
    source_nodes: int
    source_bytes: int
    ops: int
    bytes: int

    @property
    def path(self) -> Path:
        return self.files[0]
