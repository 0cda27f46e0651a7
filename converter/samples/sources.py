"""Lists where the user's samples are, from what `inputs` names and without knowing the model."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

from onnx2mnn.converter.io.paths import as_path
from onnx2mnn.errors import UsageError, printable
from onnx2mnn.option import need

SourceKind = Literal["arrays", "array", "image", "sound", "zoo", "testdir", "function", "feeds"]

TENSOR_FILE = r"(?:in|out)put_(\d+)\.pb"
_DATA_SET = r"test_data_set_(\d+)"
_IMAGES = [".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"]
_UNREAD_IMAGES = ".avif", ".heic", ".heif"
_KINDS: dict[str, SourceKind] = {".npz": "arrays", ".npy": "array", ".wav": "sound", ".flac": "sound"}
_KINDS.update((suffix, "image") for suffix in _IMAGES)
_FUNCTION = re.compile(r"(.+\.py):([^:/\\]*)", re.IGNORECASE | re.DOTALL)


class SampleSource(NamedTuple):
    """Names a file or a folder that holds one sample, or a function or Python object that gives any number."""

    kind: SourceKind
    path: str = ""
    """Text, since a `Path` takes several times the memory and a folder may be large."""
    item: Any = None
    """The name of the function in `path`, or the object."""


class Listing:
    """Lists the sources that `inputs` names, in order. It reads no sample and runs no code."""

    def __init__(self, inputs: object) -> None:
        self.sources: list[SampleSource] = []
        self.strays: list[str] = []
        """The files in folders that are not samples, and the folders that were not searched."""
        homes = []
        for given in _list_items(inputs):
            if isinstance(given, str | os.PathLike):
                homes.append(self._add(as_path(given, "inputs")))
            elif isinstance(given, Mapping):
                self.sources.append(SampleSource("feeds", item=given))
            elif callable(given) or (isinstance(given, Iterable) and not _looks_like_values(given)):
                self.sources.append(SampleSource("function", item=given))
            else:
                kinds = "a path, a mapping from names to arrays, a function that yields such mappings"
                raise UsageError(f"inputs must be {kinds}, or a list of those; not {type(given).__name__}")
        self._root = None
        with suppress(ValueError):  # there are no paths, or they are on different drives
            self._root = os.path.commonpath(list(map(os.path.abspath, homes)))

    def name_of(self, path: str) -> str:
        """Return a path from the sources' common folder, so that a sample has the same name on every machine."""
        return printable((os.path.relpath(path, self._root) if self._root else path).replace(os.sep, "/"))

    def files(self) -> Iterator[Path]:
        """Yield every file that reading the samples may open."""
        for source in self.sources:
            if source.kind == "testdir":
                found = [Path(source.path, "input.json"), *sorted(Path(source.path).rglob("*.txt"))]
                yield from filter(Path.is_file, found)
            elif source.kind == "zoo":
                yield from (path for _, path in list_numbered(Path(source.path), TENSOR_FILE) if path.is_file())
            elif source.path:
                yield Path(source.path)

    def find_files_among(self, outputs: Iterable[Path]) -> list[Path]:
        """Return the sample files that writing data sets to `outputs` could replace, so a write need not check all."""
        found = (path for top in outputs for path in chain([top], top.glob("*.*"), top.glob("test_data_set_*/*")))
        taken = set(map(_identify_file, found)) - {None}
        return [file for file in self.files() if _identify_file(file) in taken] if taken else []

    def _add(self, path: Path) -> Path:
        """List what a path names, and return the folder from which its samples are named."""
        text, count = str(path), len(self.sources)
        call = None if os.path.exists(path) else _FUNCTION.fullmatch(text)
        if not os.path.exists(file := call[1] if call else text):
            raise UsageError(printable(f"{file} does not exist; check the path"))
        if call and call[2]:
            self.sources.append(SampleSource("function", file, call[2]))
        elif os.path.isdir(path):
            self._search(text, frozenset())
            if len(self.sources) == count:
                kinds = ".npz, .npy, image or WAV file, and no test_data_set_N folder, no input_N.pb and no input.json"
                found = f"; it has such files as {os.path.relpath(self.strays[-1], path)}" if self.strays else ""
                raise UsageError(printable(f"{path} has no {kinds}{found}"))
            return Path(os.path.abspath(path)).parent if self.sources[-1].path == text else path
        elif file.lower().endswith(".py"):
            raise UsageError(printable(f"name the function that yields the samples, as in {file}:samples"))
        else:
            other: SourceKind = "image" if path.suffix.lower() in _UNREAD_IMAGES else "arrays"
            self.sources.append(SampleSource(_KINDS.get(path.suffix.lower(), other), text))
        return Path(file).parent

    def _search(self, folder: str, above: frozenset[str]) -> None:
        """Add a folder's samples. One in the zoo's layout or MNN's has no others, whatever else is in it."""
        if (real := os.path.realpath(folder)) in above:  # a link back to a folder that is being searched
            return
        names = [name for name in _list_folder(folder) if not name.startswith(".") and name != "__MACOSX"]
        if "input.json" in names:
            self.sources.append(SampleSource("testdir", folder))
        elif any(re.fullmatch(TENSOR_FILE, name, re.IGNORECASE) for name in names):
            self.sources.append(SampleSource("zoo", folder))
        else:
            data_sets = {path.name for _, path in list_numbered(Path(folder), _DATA_SET) if path.is_dir()}
            for name in sorted(names, key=_natural_key):
                path, kind = os.path.join(folder, name), _KINDS.get(os.path.splitext(name)[1].lower())
                if name in data_sets:
                    self.sources.append(SampleSource("zoo", path))
                elif not data_sets and os.path.isdir(path):
                    self._search(path, above | {real})
                elif not data_sets and kind:
                    self.sources.append(SampleSource(kind, path))
                else:
                    self.strays.append(path)


def _identify_file(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def _list_items(inputs: object) -> Sequence[object]:
    if not isinstance(inputs, Sequence) or isinstance(inputs, str | bytes):
        return [inputs]
    need(inputs, "inputs must be a path, a mapping from names to arrays, or a list of those that is not empty")
    return inputs


def _looks_like_values(given: object) -> bool:
    return isinstance(given, Sequence) or hasattr(given, "shape")


def _natural_key(name: str) -> tuple[str, str]:
    """Return a key that sorts 2.png before 10.png, in any letter case."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()), name


def _list_folder(folder: str | Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        raise UsageError(printable(f"cannot list {folder}: {error.strerror or error}")) from error


def list_numbered(folder: Path, pattern: str, flags: int = re.IGNORECASE) -> list[tuple[int, Path]]:
    """Return the entries of `folder` that match `pattern`, in the order of the number that its one group finds."""
    matches = (re.fullmatch(pattern, name, flags) for name in _list_folder(folder))
    return sorted((int(match[1]), folder / match[0]) for match in matches if match)
