"""Reads a model's bytes from its own file, from the data files in its folder, or from a caller's message."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Protocol

from onnx2mnn.converter.load.faults import ReadFault, make_read_error, quote
from onnx2mnn.errors import BadFileError
from onnx2mnn.schema.sniff import open_regular

_MAX_OPEN_FILES = 32  # a model may have a file per tensor, and macOS allows a process 256


class ByteSource(Protocol):
    """Gives access to bytes that can be read at any offset."""

    size: int

    def read_into(self, buffer: memoryview, offsets: Iterable[int], length: int) -> None:
        """Fill `buffer` with the `length` bytes at each of `offsets` in turn."""


def read(source: ByteSource, offset: int, length: int) -> bytearray:
    data = bytearray(length)
    source.read_into(memoryview(data), (offset,), length)
    return data


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class SourceFile:
    """Reads one file of a model, and notices if it has changed since it was first seen."""

    def __init__(self, path: Path, files: SourceFiles) -> None:
        self.path, self._files = path, files
        status = path.stat()
        self.size, self._version = status.st_size, _stamp(status)

    def read_into(self, buffer: memoryview, offsets: Iterable[int], length: int) -> None:
        try:
            with self._files.lock:
                handle = self._files.handle(self)
                for index, offset in enumerate(offsets):
                    handle.seek(offset)
                    rest = buffer[index * length : (index + 1) * length]
                    while (count := handle.readinto(rest)) != len(rest):
                        if not count:
                            raise self._changed()
                        rest = rest[count:]
        except OSError as error:
            raise make_read_error(str(self.path), f"{error.strerror or error}; check the file and its disk") from error

    def assert_unchanged(self) -> None:
        with suppress(OSError):
            if _stamp(self.path.stat()) == self._version:
                return
        raise self._changed()

    def _changed(self) -> BadFileError:
        return make_read_error(str(self.path), "it changed while it was being read; run again once it is complete")


class SourceFiles:
    """Tracks the files of one model, and keeps only a few open at a time."""

    def __init__(self) -> None:
        self.known: dict[str, SourceFile] = {}
        self.lock = threading.Lock()
        self._handles: dict[SourceFile, io.FileIO] = {}

    def add(self, path: Path) -> SourceFile:
        real = os.path.realpath(path)
        if real not in self.known:
            file = SourceFile(path.absolute(), self)
            self.handle(file)
            self.known[real] = file
        return self.known[real]

    def handle(self, file: SourceFile) -> io.FileIO:
        if file not in self._handles:
            if len(self._handles) >= _MAX_OPEN_FILES:
                self._handles.pop(next(iter(self._handles))).close()
            file.assert_unchanged()
            self._handles[file] = open_regular(file.path)
        return self._handles[file]

    def add_external(self, model: Path, location: str) -> SourceFile:
        """Add the data file that `model` calls `location`, if that lies in the model's folder."""
        what = f"its external data file {quote(location)}"
        try:
            return self.add(_confine(model, location, what))
        except (FileNotFoundError, NotADirectoryError):
            raise ReadFault(f"{what} is missing", "download or copy it into the model's folder") from None
        except OSError as error:
            raise ReadFault(f"{what} cannot be opened: {error.strerror or error}", "put the real file there") from None

    def close(self) -> None:
        with self.lock:
            while self._handles:
                self._handles.popitem()[1].close()


def _confine(model: Path, location: str, what: str) -> Path:
    remedy = "put the data in the model's folder, as a plain file, and refer to it by a relative path"
    spelled = PureWindowsPath(location)  # splits at both kinds of slash, and knows drives and shares
    if not spelled.parts or "\0" in location:
        raise ReadFault(f"{what} is not a file name")
    if spelled.anchor:
        raise ReadFault(f"{what} is an absolute path, which may lead outside the model's folder", remedy)
    if ".." in spelled.parts:
        raise ReadFault(f"{what} uses '..', which leads outside the model's folder", remedy)
    path = model.parent.joinpath(*spelled.parts)
    real, folder = Path(os.path.realpath(path)), Path(os.path.realpath(model.parent))
    if not real.is_relative_to(folder) and real.parent not in _list_blob_folders(folder):
        raise ReadFault(f"{what} is a link that leads outside the model's folder", remedy)
    return path


def _list_blob_folders(folder: Path) -> list[Path]:
    """Return the folders that links may lead to. A Hugging Face cache links REPO/snapshots/REVISION into REPO/blobs."""
    return [up.parent / "blobs" for up in folder.parents if up.name == "snapshots" and "--" in up.parent.name]
