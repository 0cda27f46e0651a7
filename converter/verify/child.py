"""A real engine in a child process, so that its segfault or hang is a finding and not our own end."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnx2mnn.converter.io.processes import cause_of_death, child_environment, watchdog
from onnx2mnn.errors import CannotVerifyError

WORKER = Path(__file__).with_name("worker.py")
_LOG_TAIL = 2000


class EngineFailure(Exception):
    """The engine reported an error, died or hung."""

    def __init__(self, message: str, hung: bool = False) -> None:
        super().__init__(message)
        self.hung = hung


class Child:
    """Starts at once, so that the engine is imported while we work, and again after it has died."""

    def __init__(self, engine: str, timeout: float) -> None:
        self._engine, self._timeout = engine, timeout
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115  (closed by `close`)
        self._process: subprocess.Popen[bytes] | None = self._spawn()
        self._version: str | None = None

    def version(self) -> str:
        """Raises `CannotVerifyError` if the engine does not even start, which says nothing about any model."""
        if self._version is None:
            try:
                self._version = str(self._exchange("start", (), max(self._timeout, 60)))
            except EngineFailure as failure:
                raise CannotVerifyError(f"the {self._engine} package does not start: {failure}") from None
        return self._version

    def call(self, method: str, *arguments: object) -> Any:
        self.version()
        return self._exchange(method, arguments, self._timeout)

    def stop(self) -> None:
        """End the process. The next call starts a fresh one."""
        process, self._process, self._version = self._process, None, None
        if process:
            process.kill()
            with suppress(OSError), process:  # closes the pipes, and waits
                pass

    def close(self) -> None:
        self.stop()
        self._log.close()

    def _spawn(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", str(WORKER), self._engine]
        try:
            return subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, env=child_environment()
            )
        except OSError as error:
            self._log.close()
            raise CannotVerifyError(f"cannot start a process for {self._engine}: {error}") from error

    def _exchange(self, method: str, arguments: tuple[object, ...], timeout: float) -> Any:
        process = self._process = self._process or self._spawn()
        assert process.stdin and process.stdout
        start, hung = self._log.seek(0, os.SEEK_END), threading.Event()

        def give_up() -> None:
            hung.set()
            process.kill()

        with watchdog(timeout, give_up):
            try:
                pickle.dump((method, arguments), process.stdin, protocol=5)
                process.stdin.flush()
                done, answer = pickle.load(process.stdout)
            except (EOFError, OSError, pickle.UnpicklingError):
                status = process.wait()
                self.stop()
                cause = f"it gave no answer in {timeout:g} s" if hung.is_set() else cause_of_death(status)
                done, answer = False, cause
        if not done:
            raise EngineFailure(" ".join(str(answer).split())[:600] + self._said(start), hung.is_set())
        return answer

    def _said(self, start: int) -> str:
        self._log.seek(max(start, self._log.seek(0, os.SEEK_END) - _LOG_TAIL))
        lines = [line.strip() for line in self._log.read().decode(errors="replace").splitlines()]
        lines = [line for line in lines if line and not line.startswith(("The device supports", "CPU Group"))]
        return f" (it printed: {lines[0][:200]})" if lines else ""
