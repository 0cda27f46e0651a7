"""Finds models in a folder, and by wildcards, which no shell expands in a manifest or on Windows."""

from __future__ import annotations

import glob
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NoReturn

from onnx2mnn.errors import UsageError, printable
from onnx2mnn.option import need


def is_pattern(path: Path, folder: Path) -> bool:
    """Tell whether a path has wildcards to expand. A file that is really called `model[1].onnx` is no pattern."""
    return any(mark in str(path) for mark in "*?[") and not os.path.lexists(folder / path)


def expand_pattern(pattern: Path, folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the files with these suffixes, and the folders of models, that `pattern` matches in `folder`."""
    found = [Path(os.path.abspath(folder / name)) for name in glob.glob(str(pattern), root_dir=folder, recursive=True)]
    kept = {path for path in found if (any(find_models(path)) if path.is_dir() else path.suffix.lower() in suffixes)}
    need(kept, f"no model matches {pattern} in {folder}; check the pattern")
    return sorted(kept)


def find_models(folder: Path) -> Iterator[Path]:
    """Find a folder's models. Like a shell's `**/*.onnx`, it passes over hidden names and links to folders."""

    def fail(error: OSError) -> NoReturn:
        raise UsageError(printable(f"cannot search {error.filename}: {error.strerror}"))

    for place, folders, files in os.walk(folder, onerror=fail):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(place, name) for name in files if name.lower().endswith(".onnx") and not name.startswith("."))
