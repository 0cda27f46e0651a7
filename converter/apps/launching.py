"""Runs an app with the hook that replaces its sessions of ONNX Runtime."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from onnx2mnn.converter.io.child import choose_server_variables, make_server_command
from onnx2mnn.errors import UsageError, printable

NO_SESSIONS = (
    "the command made no session of ONNX Runtime that could be seen. Sessions are found in a Python that reads "
    "PYTHONPATH, so not with -I, -E or -S, in a container or in a native library"
)
_HOOK, _VARIABLE = Path(__file__).with_name("hook"), "ONNX2MNN_APP"


class AppRun(NamedTuple):
    """Holds an app's exit status, what its servers have logged, and what went wrong for us on the way."""

    status: int
    events: list[dict[str, Any]]
    problems: list[str]


def run_app(command: Sequence[str], server: tuple[str, str], settings: Mapping[str, Any]) -> AppRun:
    """Run a command on our standard streams. `server` is the file and the class that serve each of its processes."""
    with tempfile.TemporaryDirectory(prefix="onnx2mnn-", ignore_cleanup_errors=True) as folder:
        serving = make_server_command(Path(server[0]), server[1])
        environment = choose_server_variables() | {_VARIABLE: folder}
        shared = {"records": False, "compares": False, **settings, "command": serving, "environment": environment}
        Path(folder, "settings.json").write_text(json.dumps(shared))
        path = os.pathsep.join(filter(None, [str(_HOOK), os.environ.get("PYTHONPATH")]))
        try:
            process = subprocess.Popen(
                command, env=os.environ | {_VARIABLE: folder, "PYTHONPATH": path}, close_fds=False
            )
        except OSError as error:
            raise UsageError(printable(f"cannot run {command[0]}: {error.strerror or error}")) from None
        with _leave_signals_to(process):
            status = process.wait()
        events = [event for log in sorted(Path(folder).glob("events-*")) for event in _read_lines(log)]
        problems = list(dict.fromkeys(_read_lines(Path(folder, "problems.jsonl"))))
    return AppRun(128 - status if status < 0 else status, events, problems)


@contextmanager
def _leave_signals_to(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Let the app decide when to end. Ctrl-C reaches it from the terminal, and we pass SIGTERM on."""
    handlers = {signal.SIGINT: lambda *_: None, signal.SIGTERM: lambda *_: process.terminate()}
    with ExitStack() as stack:
        for number, handler in handlers.items() if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _read_lines(path: Path) -> Iterator[Any]:
    """Yield the JSON of each line. A process that was killed may have left half of its last one."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        yield from (json.loads(line) for line in file if line.endswith(b"\n"))


class AppServer:
    """Gives the server of an app's process the command's `settings`, and a log that the command reads at the end."""

    def __init__(self) -> None:
        folder = Path(os.environ[_VARIABLE])
        self.settings = json.loads((folder / "settings.json").read_text())
        self._log = (folder / f"events-{os.getpid()}").open("a", buffering=1)

    def log(self, **event: object) -> None:
        self._log.write(json.dumps(event) + "\n")
