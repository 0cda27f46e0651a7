"""Starts, watches and ends a child process, so that its crash or hang is a finding and not our own end."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

from onnx2mnn.converter.io import wire


class ChildFailure(Exception):
    """A call in a child raised an error, or the child died or, if `hung`, ran out of time."""

    def __init__(self, message: str, hung: bool = False) -> None:
        super().__init__(message)
        self.hung = hung


def make_server_command(file: Path, name: str) -> list[str]:
    """Return the command that serves the class `name` of `file` with our own Python."""
    return [sys.executable, "-P", wire.__file__, str(file), name]


def choose_server_variables() -> dict[str, str]:
    """Return the environment variables with which a child finds whatever we can import, and leaves other cores free."""
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)
    return {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}


class Child:
    """Calls an object in another process, which `command` starts and `wire.serve` runs. Only `close` is for any thread.

    What it prints goes to `log`, or else to our standard error. With `own_group`, its children are killed with it.
    """

    def __init__(self, command: Sequence[str], *, log: IO[bytes] | None = None, own_group: bool = False) -> None:
        self._command, self._log, self._own_group = command, log, own_group
        self._process: subprocess.Popen[bytes] | None = None
        self._lock, self._closed = threading.Lock(), False
        self._leash = ExitStack()

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        """Start a fresh process."""
        self.stop()
        with self._lock:
            if self._closed:
                raise ChildFailure("it was stopped")
            try:
                self._process = subprocess.Popen(
                    self._command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._log,
                    env=self._make_environment(),
                    start_new_session=self._own_group,
                )
            except OSError as error:
                raise ChildFailure(f"it cannot start: {error}") from error
            self._tie_to_parent(self._process.pid)

    def _tie_to_parent(self, pid: int) -> None:
        """Make the child and its own children end when we do, on Windows, which has no process groups."""
        if sys.platform == "win32":
            from onnx2mnn.converter.io.windows_job import WindowsJob

            self._leash.callback(WindowsJob(pid).close)

    def _make_environment(self) -> dict[str, str]:
        return os.environ | choose_server_variables()

    def call(
        self, method: str, *arguments: object, timeout: float, progress: Callable[[str], None] = lambda _: None
    ) -> Any:
        """Call a method of the started object, and return its result or raise `ChildFailure`."""

        def exchange(requests: IO[bytes], answers: IO[bytes]) -> Any:
            wire.send(requests, [method, arguments, timeout])
            while (answer := wire.receive(answers))[0] is None:
                progress(answer[1])
            return answer

        return self._run_exchange(exchange, timeout)

    def _run_exchange(self, exchange: Callable[[IO[bytes], IO[bytes]], tuple[bool, Any]], timeout: float) -> Any:
        """Run `exchange` on the child's input and output. It gives whether it succeeded, and the result or error."""
        process, late = self._process, threading.Event()
        assert process and process.stdin and process.stdout

        def give_up() -> None:
            late.set()
            self._kill()

        watchdog = threading.Timer(timeout, give_up)
        watchdog.daemon = True  # one that Ctrl-C leaves behind must not hold up the exit
        watchdog.start()
        try:
            done, answer = exchange(process.stdin, process.stdout)
        except (OSError, ValueError):
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)  # its pipes close first, and killing it now would hide why it ended
            self.stop()
            done = False
            answer = f"it gave no answer in {timeout:g} s" if late.is_set() else _describe_exit(process.wait())
        finally:
            watchdog.cancel()
            watchdog.join()
        if late.is_set():  # the time may have run out just as the answer came
            self.stop()
        if not done:
            raise ChildFailure(answer, late.is_set())
        return answer

    def stop(self) -> None:
        """End the process and wait for it."""
        self._kill()
        with self._lock:
            process, self._process = self._process, None
        if process:
            with suppress(OSError), process:  # closes the pipes, and waits
                pass

    def close(self) -> None:
        """Make a `call` that is under way fail, and every later `start`."""
        self._closed = True
        self._kill()

    def _kill(self) -> None:
        with self._lock, suppress(OSError):
            if self._process and self._process.returncode is None:  # once it is reaped, its number may be reused
                if self._own_group and sys.platform != "win32":
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.kill()
            self._leash.close()


def _describe_exit(status: int) -> str:
    with suppress(ValueError):
        name = signal.Signals(-status).name
        return "it was killed, perhaps for lack of memory" if name == "SIGKILL" else f"it crashed with {name}"
    return f"it crashed with status {status:#x}" if status > 0xFF else f"it crashed with status {status}"
