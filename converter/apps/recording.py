"""Defines the folder that `record` writes: each model, a sample of its calls, and a manifest for `batch`.

A later recording into the same folder adds to it.
"""

from __future__ import annotations

import itertools
import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import tomli_w

from onnx2mnn.converter.apps.sampling import CallSampler
from onnx2mnn.converter.io.locking import lock_folder
from onnx2mnn.converter.io.output import explain_write_errors, write_file
from onnx2mnn.converter.io.toml_files import locate_errors, read_toml
from onnx2mnn.converter.load import list_model_files
from onnx2mnn.converter.load.fingerprint import fingerprint_model
from onnx2mnn.converter.samples.arrays import read_arrays
from onnx2mnn.errors import BadFileError, printable
from onnx2mnn.option import need

FORMAT_VERSION = 1
MANIFEST = "models.toml"
_INDEX, _SAMPLE_NAME = "recording.json", re.compile(r"\d{8}-\d{6}-\d+-\d+\.npz")
_EXPORTERS_NAME = re.compile(r".?|(main_)?graph|torch.jit.*|tf2onnx", re.IGNORECASE)
_NEED_SAMPLES = "max_error", "int8"
"""The keys of the options that a model without samples is spared."""


class Recording:
    """Reads and writes a recording. Several processes may do so at once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def prepare(self) -> None:
        """Create the folder, or check that it is a recording. Only its owner may then look into it."""
        with explain_write_errors(self.folder):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            is_empty = all(path.name.startswith(".") for path in self.folder.iterdir())
            cause = f"{self.folder} holds files and is not a recording; name a new folder"
            need((self.folder / _INDEX).exists() or (is_empty and not self.folder.samefile(".")), cause)
            self.folder.chmod(0o700)
            with lock_folder(self.folder / ".lock"):
                self._write_index(self.read_index())
                write_file(self.folder / ".gitignore", b"*\n")
        self._read_manifest()

    def read_index(self) -> dict[str, str]:
        """Return the name of each model, by its fingerprint."""
        try:
            index = json.loads((path := self.folder / _INDEX).read_bytes())
            if index["format"] > FORMAT_VERSION:
                raise BadFileError(printable(f"{path} is from a later onnx2mnn; upgrade, or name a new folder"))
            return {str(key): _make_name(name) for key, name in index["models"].items()}
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise BadFileError(printable(f"{path} is damaged; record into a new folder")) from None

    def _write_index(self, names: dict[str, str]) -> None:
        write_file(self.folder / _INDEX, json.dumps({"format": FORMAT_VERSION, "models": names}, indent=1).encode())

    def add_model(self, model: Path | bytes, graph_name: str) -> str:
        """Copy a model into the recording, unless it is there already, and return its name."""
        parts: Sequence[Path | bytes] = [model] if isinstance(model, bytes) else list_model_files(model)
        fingerprint = fingerprint_model(parts)
        with lock_folder(self.folder / ".lock"), explain_write_errors(self.folder):
            names = self.read_index()
            taken = [name.casefold() for name in names.values()]
            name = names.setdefault(fingerprint, _choose_name(model, graph_name, taken))
            if not (path := self.folder / _locate_model(name)).exists():
                _copy_model(parts, path)
            self._write_index(names)
        return name

    def locate_samples(self, name: str) -> Path:
        return self.folder / "samples" / name

    def thin_out(self, name: str, count: int) -> int:
        """Keep `count` of the samples of all processes and earlier recordings, and return how many remain."""
        folder = self.locate_samples(name)
        files, sampler = (
            sorted(path.name for path in folder.glob("*.npz") if _SAMPLE_NAME.fullmatch(path.name)),
            CallSampler(count),
        )
        for file in files:
            for dropped in sampler.offer(file, read_arrays(folder / file, "", lambda *_: None)):
                (folder / dropped).unlink()
        return sum(1 for _ in folder.glob("*.npz"))

    def _read_manifest(self) -> dict[str, Any]:
        path = self.folder / MANIFEST
        with locate_errors(str(path)):
            manifest: dict[str, Any] = read_toml(path, "split it") if path.exists() else {"format": 1}
            tables = manifest.setdefault("models", [])
            need(
                isinstance(tables, list) and all(isinstance(x, dict) for x in tables),
                "models must be [[models]] tables",
            )
        return manifest

    def update_manifest(self, names: Sequence[str]) -> None:
        """List these models and their samples in the manifest. The options that the user has put there stay."""
        with lock_folder(self.folder / ".lock"):
            manifest = self._read_manifest()
            tables, before = manifest["models"], repr(manifest)
            for name in names:
                path = str(_locate_model(name))
                if not (table := next((x for x in tables if x.get("path") == path), None)):
                    tables.append(
                        table := {"path": path, "output": f"{name}.mnn", **dict.fromkeys(_NEED_SAMPLES, False)}
                    )
                if "inputs" not in table and any(self.locate_samples(name).glob("*.npz")):
                    table["inputs"] = f"samples/{name}"
                    for key in [key for key in _NEED_SAMPLES if table.get(key) is False]:
                        del table[key]
            if repr(manifest) != before:
                rest = tomli_w.dumps({key: value for key, value in manifest.items() if key != "models"})
                write_file(self.folder / MANIFEST, "\n[[models]]\n".join([rest, *map(_format_table, tables)]).encode())


def _format_table(table: dict[str, Any]) -> str:
    """Return the keys of one [[models]] table. The library would write a short one inline, which is hard to edit."""
    return tomli_w.dumps({"models": table}).removeprefix("[models]\n")


def _locate_model(name: str) -> PurePosixPath:
    return PurePosixPath("models", name, f"{name}.onnx")


def _make_name(text: str) -> str:
    """Return a name that is safe as a file's, and that a manifest does not take for a pattern."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", text)[:60].strip("._-") or "model"


def _choose_name(model: Path | bytes, graph_name: str, taken: Sequence[str]) -> str:
    """Name a model after its file, and after its folder too if that is taken. One from bytes has only a graph."""
    if isinstance(model, bytes):
        stems = ["model" if _EXPORTERS_NAME.fullmatch(graph_name) else _make_name(graph_name)]
    else:
        stems = [_make_name(model.stem), _make_name(f"{model.parent.name}-{model.stem}")]
    names = itertools.chain(stems, (f"{stems[0]}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name.casefold() not in taken)


def _copy_model(parts: Sequence[Path | bytes], path: Path) -> None:
    """Write a model to `path`, after its files of external data, so that it is there only once it is whole."""
    main, *external = parts
    path.parent.mkdir(parents=True, exist_ok=True)
    for file in external:
        assert isinstance(file, Path) and isinstance(main, Path)
        (copy := path.parent / file.relative_to(main.parent)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    partial = path.with_suffix(".partial")
    if isinstance(main, bytes):
        partial.write_bytes(main)
    else:
        shutil.copyfile(main, partial)
    partial.replace(path)
