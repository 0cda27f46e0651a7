"""Writes a folder so that it appears whole or not at all, and replaces only a folder that we wrote.

It is written in a locked scratch folder beside the output. An earlier one is moved in there just before the new one
moves out, so whoever holds the lock next can put it back after a kill between the two.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from onnx2mnn.converter.io.output import check_parent, explain_write_errors, open_scratch, scratch_path
from onnx2mnn.converter.io.syncing import create_synced, rename, sync_folder
from onnx2mnn.errors import UsageError, printable
from onnx2mnn.option import need

_NEW, _OLD, _DISCARDED = "v1-new-folder", "v1-old-folder", "v1-discarded-folder"
ListOurs = Callable[[Path], Iterable[str]]
"""Returns the names of the files that we wrote into an earlier folder."""
Chunks = Iterable[bytes | memoryview]

_LEFT_BY_FILE_MANAGERS = ".DS_Store", "Thumbs.db", "desktop.ini"


def check_folder(path: Path, list_ours: ListOurs) -> None:
    """Refuse an output that cannot or must not be written, and undo what a killed run has left."""
    with explain_write_errors(path):
        if path.name in ("", "..") or Path.cwd().is_relative_to(path.resolve()):
            raise UsageError(printable(f"the output {path} is or holds the current folder; name a new one"))
        check_parent(path)
        if scratch_path(path.resolve()).is_dir():
            with open_scratch(path.resolve(), _settle):
                pass
        _check_replaceable(path, list_ours)


def write_folder(
    path: Path,
    files: Mapping[str, Chunks],
    list_ours: ListOurs,
    progress: Callable[[str], None],
    before_commit: Callable[[], None],
) -> None:
    with explain_write_errors(path):
        target = path.resolve()  # a link to a folder stays a link
        with open_scratch(target, _settle) as scratch:
            (scratch / _NEW).mkdir()
            for name, chunks in files.items():
                with create_synced(scratch / _NEW / name) as file:
                    for chunk in chunks:
                        progress(f"writing {name}: {file.tell() >> 20} MiB")
                        file.write(chunk)
            sync_folder(scratch / _NEW)
            before_commit()
            _check_replaceable(path, list_ours)
            if target.exists():
                rename(target, scratch / _OLD)
            rename(scratch / _NEW, target)


def _check_replaceable(path: Path, list_ours: ListOurs) -> None:
    if not path.exists():
        return
    need(path.is_dir(), f"the output {path} is a file; name a folder")
    ours = [*_LEFT_BY_FILE_MANAGERS, *list_ours(path)]
    if others := sorted(name for name in os.listdir(path) if name not in ours or (path / name).is_dir()):
        cause = f"the output {path} holds {others[0]}, which onnx2mnn did not write"
        raise UsageError(printable(f"{cause}; name a new folder, or move that away"))


def _settle(scratch: Path, path: Path) -> None:
    """Undo an unfinished swap and empty `scratch`. The old folder is renamed first, so half of it never returns."""
    shutil.rmtree(scratch / _DISCARDED, ignore_errors=True)
    if (scratch / _OLD).exists():
        rename(scratch / _OLD, scratch / _DISCARDED if path.exists() else path)
    for name in _NEW, _DISCARDED:
        shutil.rmtree(scratch / name, ignore_errors=True)
