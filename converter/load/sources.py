"""Where a model's bytes come from: its own file, the data files in its folder, or a caller's message."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Protocol

from onnx2mnn.converter.load.faults import Fault, bad_file, quoted
from onnx2mnn.errors import BadFileError
from onnx2mnn.schema.sniff import open_regular

_MAX_OPEN_FILES = 32  # a model may have a file per tensor, and macOS allows a process 256


class Source(Protocol):
    """Bytes that can be read at any offset."""

    size: int

    def read_into(self, buffer: memoryview, offsets: Iterable[int], length: int) -> None:
        """Fill `buffer` with the `length` bytes at each of `offsets` in turn."""


def read(source: Source, offset: int, length: int) -> bytearray:
    data = bytearray(length)
    source.read_into(memoryview(data), (offset,), length)
    return data


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class File:
    """A file as it was when first seen."""

    def __init__(self, path: Path, files: Files) -> None:
        self.path, self._files = path, files
        status = path.stat()
        self.size, self._version = status.st_size, _version(status)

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
            raise bad_file(str(self.path), f"{error.strerror or error}; check the file and its disk") from error

    def assert_unchanged(self) -> None:
        with suppress(OSError):
            if _version(self.path.stat()) == self._version:
                return
        raise self._changed()

    def _changed(self) -> BadFileError:
        return bad_file(str(self.path), "it changed while it was being read; run again once it is complete")


class Files:
    """The files of one model, of which only a few are open at a time."""

    def __init__(self) -> None:
        self.known: dict[str, File] = {}
        self.lock = threading.Lock()
        self._handles: dict[File, io.FileIO] = {}

    def add(self, path: Path) -> File:
        real = os.path.realpath(path)
        if real not in self.known:
            file = File(path.absolute(), self)
            self.handle(file)
            self.known[real] = file
        return self.known[real]

    def handle(self, file: File) -> io.FileIO:
        if file not in self._handles:
            if len(self._handles) >= _MAX_OPEN_FILES:
                self._handles.pop(next(iter(self._handles))).close()
            file.assert_unchanged()
            self._handles[file] = open_regular(file.path)
        return self._handles[file]

    def add_external(self, model: Path, location: str) -> File:
        """The data file that `model` calls `location`, if that lies in the model's folder."""
        what = f"its external data file {quoted(location)}"
        try:
            return self.add(_confine(model, location, what))
        except (FileNotFoundError, NotADirectoryError):
            raise Fault(f"{what} is missing", "download or copy it into the model's folder") from None
        except OSError as error:
            raise Fault(f"{what} cannot be opened: {error.strerror or error}", "put the real file there") from None

    def close(self) -> None:
        with self.lock:
            while self._handles:
                self._handles.popitem()[1].close()


def _confine(model: Path, location: str, what: str) -> Path:
    remedy = "put the data in the model's folder, as a plain file, and refer to it by a relative path"
    spelled = PureWindowsPath(location)  # splits at both kinds of slash, and knows drives and shares
    if not spelled.parts or "\0" in location:
        raise Fault(f"{what} is not a file name")
    if spelled.anchor:
        raise Fault(f"{what} is an absolute path, which may lead outside the model's folder", remedy)
    if ".." in spelled.parts:
        raise Fault(f"{what} uses '..', which leads outside the model's folder", remedy)
    path = model.parent.joinpath(*spelled.parts)
    real, folder = Path(os.path.realpath(path)), Path(os.path.realpath(model.parent))
    if not real.is_relative_to(folder) and real.parent not in _blob_folders(folder):
        raise Fault(f"{what} is a link that leads outside the model's folder", remedy)
    return path


def _blob_folders(folder: Path) -> list[Path]:
    """The folders that links may lead to. A Hugging Face cache links REPO/snapshots/REVISION into REPO/blobs."""
    return [up.parent / "blobs" for up in folder.parents if up.name == "snapshots" and "--" in up.parent.name]
