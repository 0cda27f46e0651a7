"""Wraps ONNX Runtime and the MNN runtime as runners.

Each runs in a child process, which serves a class of `servers/`.
"""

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

from onnx2mnn.converter.io.child import Child, ChildFailure, make_server_command
from onnx2mnn.converter.runners.protocol import Engine, Feeds, RunSettings
from onnx2mnn.errors import CannotVerifyError, printable
from onnx2mnn.schema.naming import weights_of

SERVERS = Path(__file__).with_name("servers")
_ENGINES = {
    "onnxruntime": ("onnxruntime", "onnx_runtime.py", "OnnxRuntime"),
    "mnn": ("MNN", "mnn_runtime.py", "Mnn"),
    "mnn-llm": ("MNN", "llm_engine.py", "LlmEngine"),
}
"""For each engine: the package that has it, and the file and the class in `SERVERS` that serve it."""
START_SECONDS, _LOG_TAIL = 60, 2000


def require_engine(name: str) -> None:
    if not importlib.util.find_spec(package := _ENGINES[name][0]):
        raise CannotVerifyError(f"{package} is not installed; get it with: pip install {package}")


def start_engine(name: str, timeout: float) -> RealEngine:
    require_engine(name)
    _, file, server = _ENGINES[name]
    return RealEngine(name, make_server_command(SERVERS / file, server), timeout)


def start_preferred_engine(name: str, asked: str | None, timeout: float) -> RealEngine | None:
    """Start the engine `name`, unless the bundled one was asked for or, with neither asked for, it is not installed."""
    is_wanted = asked == name or (asked is None and importlib.util.find_spec(_ENGINES[name][0]))
    return start_engine(name, timeout) if is_wanted else None


class EnginePool:
    """Keeps real engines running from one model to the next, since starting one takes longer than a small model."""

    def __init__(self) -> None:
        self._engines: dict[tuple[str, str | None, float], RealEngine | None] = {}

    @property
    def is_warm(self) -> bool:
        return any(self._engines.values())

    def take(self, name: str, asked: str | None, timeout: float) -> RealEngine | None:
        """Return what `start_preferred_engine` would, but start each engine only once."""
        if (key := (name, asked, timeout)) not in self._engines:
            self._engines[key] = start_preferred_engine(*key)
        return self._engines[key]

    def close(self) -> None:
        for engine in filter(None, self._engines.values()):
            engine.close()
        self._engines.clear()


class RealEngine:
    """Runs a model on the engine that `command` serves.

    It starts at once, so that it is imported while we work, and again after a crash.
    """

    def __init__(self, name: str, command: Sequence[str], timeout: float) -> None:
        self._name, self._timeout, self._version = name, timeout, ""
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115  (closed by `close`)
        self._child = self._make_child(command)
        self._copies = ExitStack()
        self._model: tuple[str | bytes, dict[str, Any]] | None = None
        with suppress(ChildFailure):  # the first call tries again, and reports it
            self._child.start()

    def _make_child(self, command: Sequence[str]) -> Child:
        return Child(command, log=self._log)

    @property
    def engine(self) -> Engine:
        if not self._version:
            self._ensure_ready()
        return Engine(self._name, self._version)

    def load(self, file: str | bytes, settings: RunSettings) -> None:
        """Load a model from its path or, on ONNX Runtime, from its bytes."""
        self._ensure_ready()
        if sys.platform == "win32" and self._name == "mnn" and isinstance(file, str) and not file.isascii():
            file = self._ensure_ascii_name(Path(file).absolute())
        plain = {"backend": settings.backend, "precision": settings.target.precision, "threads": settings.threads}
        self._call("load", file, plain)
        self._model = file, plain

    def require_backend(self, settings: RunSettings) -> None:
        """Raise `CannotVerifyError` unless MNN has the GPU backend and its precision. It would use the CPU instead."""
        if (backend := settings.backend) == "cpu":
            return
        try:
            is_there = self.call("has_backend", backend)
            has_precision = is_there and (not settings.target.is_half or self.call("has_half_precision", backend))
        except ChildFailure as failure:
            raise CannotVerifyError(printable(f"MNN's backend {backend} does not start: {failure}")) from None
        if not is_there:
            remedy = "give --mnn-python a Python whose MNN is built with it, on a machine that has its driver"
            raise CannotVerifyError(printable(f"MNN {self._version} has no backend {backend} here; {remedy}"))
        if not has_precision:
            raise CannotVerifyError(f"the driver of the backend {backend} has no half precision; leave out --precision")

    def _ensure_ascii_name(self, model: Path) -> str:
        """Return the model's path, or that of a copy with an ASCII name.

        On Windows MNN misreads any other path; the engine gets round the folder's part.
        """
        if model.name.isascii():
            return str(model)
        copy = Path(self._copies.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)), "model.mnn")
        shutil.copyfile(model, copy)
        if weights_of(model).is_file():
            shutil.copyfile(weights_of(model), weights_of(copy))
        return str(copy)

    def run(self, inputs: Feeds, fetch: Sequence[str]) -> dict[str, Any]:
        self._ensure_ready()
        try:
            return dict(zip(fetch, self._call("run", inputs, list(fetch))))
        except ChildFailure:
            if self._name == "mnn":
                self._child.stop()  # its heap may be corrupt
            raise

    def call(self, method: str, *arguments: object) -> Any:
        """Call any other method of the engine's server. Raises `ChildFailure`."""
        self._ensure_ready()
        return self._call(method, *arguments)

    def reset(self) -> None:
        """End the process, so that the next model is loaded in a fresh one."""
        self._child.stop()
        self._model, self._version = None, ""

    def close(self) -> None:
        self._child.stop()
        self._log.close()
        self._copies.close()

    def _ensure_ready(self) -> None:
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
            lines = self._read_log(start)
            said = f" (it printed: {lines[0][:200]})" if lines else ""
            raise ChildFailure(" ".join(str(failure).split())[:600] + said, failure.hung) from None

    def _read_log(self, start: int) -> list[str]:
        """Return the last lines of the log from the offset `start` on, without MNN's greeting."""
        self._log.seek(max(start, self._log.seek(0, os.SEEK_END) - _LOG_TAIL))
        lines = [line.strip() for line in self._log.read().decode(errors="replace").splitlines()]
        return [line for line in lines if line and not line.startswith(("The device supports", "CPU Group"))]
