"""Runs an app on ONNX Runtime, and records its models and a sample of their calls."""

from __future__ import annotations

import itertools
import os
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from onnx2mnn.converter.apps.launching import AppRun, AppServer, run_app
from onnx2mnn.converter.apps.recording import Recording
from onnx2mnn.converter.apps.sampling import CallSampler
from onnx2mnn.converter.samples.given import write_npz
from onnx2mnn.schema.lazy import Array


class RecordedModel(NamedTuple):
    """Says how often the app called a model, and how many samples of it the recording now has."""

    name: str
    calls: int
    samples: int


def record_app(command: Sequence[str], folder: Path, count: int) -> tuple[AppRun, list[RecordedModel]]:
    """Run a command, and add what its sessions are fed to the recording in `folder`."""
    recording = Recording(folder.absolute())
    recording.prepare()
    run = run_app(command, (__file__, "Recorder"), {"records": True, "folder": str(recording.folder), "count": count})
    calls = Counter[str]()
    for event in run.events:
        calls[event["model"]] += event["calls"]
    models = [RecordedModel(name, number, recording.thin_out(name, count)) for name, number in calls.items()]
    recording.update_manifest(list(calls))
    return run, models


class Recorder(AppServer):
    """Serves one process of the app. A sample is on disk before its call returns, since the app may end at any time."""

    def __init__(self) -> None:
        super().__init__()
        os.umask(0o077)
        self._recording, self._numbers = Recording(Path(self.settings["folder"])), itertools.count()
        self._samplers: dict[str, CallSampler] = defaultdict(lambda: CallSampler(self.settings["count"]))
        self._prefix = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.getpid()}"

    def open(self, model: str | bytes, graph_name: str) -> str:
        name = self._recording.add_model(model if isinstance(model, bytes) else Path(model), graph_name)
        self.log(model=name, calls=0)
        return name

    def add(self, name: str, feeds: dict[str, Array]) -> None:
        self.log(model=name, calls=1)
        folder, file = self._recording.locate_samples(name), f"{self._prefix}-{next(self._numbers):09}.npz"
        dropped = self._samplers[name].offer(file, feeds) if feeds else [file]
        if file not in dropped:
            write_npz(folder / file, feeds, ())
            for other in dropped:
                (folder / other).unlink(missing_ok=True)
