"""Runs the MNN runtime of another Python: on a board, in a container or under an emulator."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnx2mnn.converter.io.child import ChildFailure
from onnx2mnn.converter.io.far_child import FarChild
from onnx2mnn.converter.io.paths import StrPath
from onnx2mnn.converter.runners.protocol import Feeds, RunSettings
from onnx2mnn.converter.runners.real import SERVERS, START_SECONDS, RealEngine
from onnx2mnn.errors import CannotVerifyError, printable
from onnx2mnn.schema.naming import weights_of

_FAR_MODEL = Path("model.mnn")
_CHUNK_BYTES = 8 << 20
_ADVICE = "it must start a Python that has NumPy and MNN, ask no questions, and pass on its standard input"


class DeviceEngine(RealEngine):
    """Runs MNN in the Python that `command` starts. The program and the file travel over its standard streams."""

    _child: FarChild

    def __init__(self, command: Sequence[StrPath], timeout: float) -> None:
        self.cpu = ""
        self._file: Path | None = None
        self._log_start = 0
        super().__init__("mnn", [os.fspath(word) for word in command], timeout)

    def _make_child(self, command: Sequence[str]) -> FarChild:
        return FarChild(command, SERVERS / "mnn_runtime.py", "FarMnn", log=self._log)

    def load(self, file: str | bytes, settings: RunSettings) -> None:
        self._ensure_ready()
        try:
            is_arm = settings.target.is_half and settings.backend == "cpu"
            if is_arm and not self._call("has_half_precision", at_least=START_SECONDS):
                cause = f"MNN {self._version} has no half precision on the CPU of --mnn-python ({self.cpu})"
                raise CannotVerifyError(printable(f"{cause}; leave out --precision, or --mnn-python to simulate it"))
            self._file = Path(os.fsdecode(file))
            self._send_file()
            super().load(str(_FAR_MODEL), settings)
        except ChildFailure as failure:
            raise CannotVerifyError(printable(f"the Python of --mnn-python cannot take the file: {failure}")) from None

    def run(self, inputs: Feeds, fetch: Sequence[str]) -> dict[str, Any]:
        try:
            return super().run(inputs, fetch)
        except ChildFailure:
            self._ensure_ready()  # a lost connection looks like a crash or a hang, but this raises `CannotVerifyError`
            raise

    def reset(self) -> None:
        super().reset()
        self._file = None

    def _start(self) -> None:
        patience = max(self._timeout, START_SECONDS)
        try:
            if not self._child.is_running:
                self._log_start = self._log.seek(0, os.SEEK_END)
                self._child.start()
            self._child.introduce(patience)
            self._version = printable(self._child.call("start", timeout=patience))
            self.cpu = printable(self._child.call("cpu", timeout=patience))
            self._send_file()
        except ChildFailure as failure:
            self._child.stop()
            lines = [line for text in self._read_log(self._log_start) if (line := text.removeprefix(">>>").strip())]
            cause = str(failure).replace("crashed with status", "ended with status")
            said = f" (it printed: {lines[-1][:200]})" if lines else ""
            raise CannotVerifyError(
                printable(f"the command of --mnn-python failed: {cause}{said}; {_ADVICE}")
            ) from None

    def _send_file(self) -> None:
        """Copy the file, and its weights if they lie beside it, a piece at a time."""
        pairs = [(self._file, _FAR_MODEL), (weights_of(self._file), weights_of(_FAR_MODEL))] if self._file else []
        for path, far_path in pairs:
            if os.path.isfile(path):
                with path.open("rb") as file:
                    while chunk := file.read(_CHUNK_BYTES):
                        self._call("append", far_path.name, chunk, at_least=START_SECONDS)
