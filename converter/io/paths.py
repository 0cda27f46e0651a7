"""Checks the paths that a caller gives."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeAlias

from onnx2mnn.errors import UsageError, printable

StrPath: TypeAlias = str | os.PathLike[str]


def as_path(given: object, what: str) -> Path:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str):
        raise UsageError(f"{what} must be a path, not {type(text).__name__}")
    if not text or "\0" in text:
        raise UsageError(f"{what} must be a path, not '{printable(text)}'")
    return Path(text)


def as_output_file(given: object, what: str = "the output") -> Path:
    """Check the path of an output. `Path` drops a final separator, which would turn a folder into a file."""
    path = as_path(given, what)
    if isinstance(given, str) and given.endswith(("/", os.sep)):
        raise UsageError(printable(f"{what} {given} is a folder; name a file"))
    if given == "-":
        raise UsageError(f"{what} cannot go to standard output; name a file")
    return path
