"""ONNX Runtime and the MNN runtime as runners. Each runs in a child process, which serves a class of `engines.py`."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from onnx2mnn.converter.io.child import Child, ChildFailure, command_for
from onnx2mnn.converter.runners import Engine, Feeds, RunSettings
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.schema.naming import weights_of

ENGINES = Path(__file__).with_name("engines.py")
_PACKAGES = {"onnxruntime": ("onnxruntime", "OnnxRuntime"), "mnn": ("MNN", "Mnn")}  # and the class in `ENGINES`
START_SECONDS, _LOG_TAIL = 60, 2000


def start_engine(name: str, asked: str | None, timeout: float) -> RealEngine | None:
    """Start the engine `name`, unless the bundled one was asked for or, with neither asked for, it is not installed."""
    package, server = _PACKAGES[name]
    if asked != "reference" and importlib.util.find_spec(package):
        return RealEngine(name, command_for(ENGINES, server), timeout)
    if asked == name:
        raise CannotVerifyError(f"{package} is not installed; get it with: pip install {package}")
    return None


class RealEngine:
    """An engine behind `command`. It starts at once, so that it is imported while we work, and again after a crash."""

    def __init__(self, name: str, command: Sequence[str], timeout: float) -> None:
        self._name, self._timeout, self._version = name, timeout, ""
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115  (closed by `close`)
        self._child = self._child_for(command)
        self._copies = ExitStack()
        self._model: tuple[str | bytes, dict[str, Any]] | None = None
        with suppress(ChildFailure):  # the first call tries again, and reports it
            self._child.start()

    def _child_for(self, command: Sequence[str]) -> Child:
        return Child(command, log=self._log)

    @property
    def engine(self) -> Engine:
        if not self._version:
            self._ready()
        return Engine(self._name, self._version)

    def load(self, file: str | bytes, settings: RunSettings) -> None:
        """Load a model from its path or, on ONNX Runtime, from its bytes."""
        self._ready()
        if sys.platform == "win32" and self._name == "mnn" and isinstance(file, str) and not file.isascii():
            file = self._with_an_ascii_name(Path(file).absolute())
        self._call("load", file, settings._asdict())
        self._model = file, settings._asdict()

    def _with_an_ascii_name(self, model: Path) -> str:
        """The model, or a copy. On Windows MNN misreads any other path; the engine gets round the folder's part."""
        if model.name.isascii():
            return str(model)
        copy = Path(self._copies.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)), "model.mnn")
        shutil.copyfile(model, copy)
        if weights_of(model).is_file():
            shutil.copyfile(weights_of(model), weights_of(copy))
        return str(copy)

    def run(self, inputs: Feeds, fetch: Sequence[str]) -> dict[str, Any]:
        self._ready()
        try:
            return dict(zip(fetch, self._call("run", inputs, list(fetch))))
        except ChildFailure:
            if self._name == "mnn":
                self._child.stop()  # its heap may be corrupt
            raise

    def measure(self, method: str, *arguments: object) -> Any:
        """Call one of the engine's methods for timing. Raises `ChildFailure`."""
        self._ready()
        return self._call(method, *arguments)

    def reset(self) -> None:
        """End the process, so that the next model is loaded in a fresh one."""
        self._child.stop()
        self._model, self._version = None, ""

    def close(self) -> None:
        self._child.stop()
        self._log.close()
        self._copies.close()

    def _ready(self) -> None:
        """Wait for the engine to start, and give a fresh process the model. Failing to start says nothing of it."""
        if self._version and self._child.is_running:
            return
        self._start()
        if self._model:
            self._call("load", *self._model)

    def _start(self) -> None:
        try:
            if not self._child.is_running:
                self._child.start()
            self._version = self._call("start", at_least=START_SECONDS)
        except ChildFailure as failure:
            raise CannotVerifyError(f"the {self._name} package does not start: {failure}") from None

    def _call(self, method: str, *arguments: object, at_least: float = 0) -> Any:
        """Call the engine. A failure quotes the first line that it printed during the call."""
        start = self._log.seek(0, os.SEEK_END)
        try:
            return self._child.call(method, *arguments, timeout=max(self._timeout, at_least))
        except ChildFailure as failure:
            lines = self._printed(start)
            said = f" (it printed: {lines[0][:200]})" if lines else ""
            raise ChildFailure(" ".join(str(failure).split())[:600] + said, failure.hung) from None

    def _printed(self, start: int) -> list[str]:
        """The last lines of the log from the offset `start` on, without MNN's greeting."""
        self._log.seek(max(start, self._log.seek(0, os.SEEK_END) - _LOG_TAIL))
        lines = [line.strip() for line in self._log.read().decode(errors="replace").splitlines()]
        return [line for line in lines if line and not line.startswith(("The device supports", "CPU Group"))]
