"""Runs an app with each session of ONNX Runtime replaced by the model's converted file."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from onnx2mnn.converter.accuracy.relative_error import RelativeError, summarise_sample
from onnx2mnn.converter.apps.launching import AppRun, AppServer, run_app
from onnx2mnn.converter.apps.session import InferenceSession
from onnx2mnn.converter.load import list_model_files
from onnx2mnn.converter.load.fingerprint import fingerprint_model
from onnx2mnn.errors import Onnx2MnnError, UsageError, printable
from onnx2mnn.option import need
from onnx2mnn.schema.file import read_model
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.metadata import Metadata, metadata_of

_OTHER_INTERFACE = {"outputs": "--outputs", "image_inputs": "--image-input"}
"""The options after which a file no longer takes and gives what the app's model does."""


class ModelUse(NamedTuple):
    """Says how an app has used one file. With a comparison, `errors` has the relative error of each output."""

    file: str
    metadata: Metadata
    calls: int
    seconds: float
    errors: dict[str, float]


def run_on_mnn(command: Sequence[str], folder: Path, compare: bool) -> tuple[AppRun, list[ModelUse]]:
    """Run a command on the files in `folder`, and return how it used each."""
    files, index = dict(_read_files(folder)), defaultdict[str, list[str]](list)
    for name, metadata in files.items():
        if metadata.source and not metadata.options.keys() & _OTHER_INTERFACE:
            index[metadata.source].append(name)
    others = " or ".join(_OTHER_INTERFACE.values())
    need(
        index, f"{folder} has no .mnn file that can stand in for its model; convert the models again, without {others}"
    )
    run = run_app(
        command, (__file__, "ModelServer"), {"compares": compare, "folder": str(folder.absolute()), "files": index}
    )
    events = defaultdict[str, list[dict[str, Any]]](list)
    for event in run.events:
        events[event["file"]] += [event] if "seconds" in event else []
    return run, [_sum_up(name, files[name], calls) for name, calls in events.items()]


def _read_files(folder: Path) -> Iterator[tuple[str, Metadata]]:
    need(folder.is_dir(), f"{folder} is not a folder; give --models the one that batch has written")
    for path in sorted(folder.rglob("*.[mM][nN][nN]")):
        name = path.relative_to(folder)
        if path.is_file() and not any(part.startswith(".") for part in name.parts):
            with (file := read_model(path)).blamed():
                metadata = metadata_of(file.net)
            if metadata:
                yield name.as_posix(), metadata


def _sum_up(name: str, metadata: Metadata, calls: Sequence[dict[str, Any]]) -> ModelUse:
    samples = defaultdict(list)
    for call in calls:
        for output, summary in call["errors"].items():
            samples[output].append(summary)
    errors = {output: RelativeError(summaries).value() for output, summaries in samples.items()}
    return ModelUse(name, metadata, len(calls), sum(call["seconds"] for call in calls), errors)


class ModelServer(AppServer):
    """Serves one process of the app. A key names a session, so that a forked process's server can make it again."""

    def __init__(self) -> None:
        super().__init__()
        self._folder, self._sessions = Path(self.settings["folder"]), dict[tuple[str, int], InferenceSession]()

    def open(self, model: str | bytes, threads: int) -> dict[str, Any]:
        """Find a model's file, and return what the app may ask of its session."""
        key = self._find_file(model), threads
        session = self._load(*key)
        self.log(file=key[0])
        ports = {
            "inputs": session.get_inputs(),
            "outputs": session.get_outputs(),
            "optional": session.get_overridable_initializers(),
        }
        facts = {"key": key, "metadata": session.get_modelmeta()._asdict(), "providers": session.get_providers()}
        return facts | {kind: [port._asdict() for port in listed] for kind, listed in ports.items()}

    def _find_file(self, model: str | bytes) -> str:
        label = f"a model of {len(model):,} bytes in memory" if isinstance(model, bytes) else model
        found = self.settings["files"].get(
            fingerprint_model([model] if isinstance(model, bytes) else list_model_files(model))
        )
        if not found:
            others = " or ".join(_OTHER_INTERFACE.values())
            remedy = f"if it is new or retrained, record and convert again, without {others}"
            raise UsageError(printable(f"{self._folder} has no file that was converted from {label}; {remedy}"))
        need(len(found) == 1, f"{' and '.join(found)} in {self._folder} were all converted from {label}; keep one")
        return str(found[0])

    def _load(self, file: str, threads: int) -> InferenceSession:
        if (file, threads) not in self._sessions:
            options = SimpleNamespace(intra_op_num_threads=min(threads, os.cpu_count() or 1))
            self._sessions[file, threads] = InferenceSession(self._folder / file, options)
        return self._sessions[file, threads]

    def run(
        self, key: tuple[str, int], names: list[str], feeds: dict[str, Array], expected: list[Array] | None
    ) -> list[Array]:
        session, start = self._load(*key), time.perf_counter()
        try:
            session.reset_state()  # the app carries the state itself
            outputs = session.run(names, feeds)
        except Onnx2MnnError as error:
            raise type(error)(f"{printable(key[0])}: {error}") from None
        seconds = time.perf_counter() - start
        pairs = zip(names or [port.name for port in session.get_outputs()], outputs, expected or ())
        errors = {name: summarise_sample(got.astype(np.float64), want) for name, got, want in pairs}
        self.log(file=key[0], seconds=seconds, errors=errors)
        return outputs
