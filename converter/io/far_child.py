"""Runs a child process in another Python, which shares nothing with us but its standard streams."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from onnx2mnn.converter.io import far_end, wire
from onnx2mnn.converter.io.child import Child

# Python reads its program a line at a time only at its prompt. These words also survive the remote shell of ssh, which
# would take a program given with -c apart.
_AT_THE_PROMPT = ("-i", "-q")
# An old Python would wait at its prompt after a syntax error. The working folder may hide a module, such as queue.py.
_PRELUDE = (
    "import sys; sys.path[:] = filter(None, sys.path); import os; "
    "sys.version_info < (3, 8) and (os.write(2, b'it is older than Python 3.8'), os._exit(1))"
)
_MOST_LINES, _LONGEST_LINE = 1000, 4096  # of a login's greeting


class FarChild(Child):
    """Calls an object of the class `name` of `file`, in the Python that `command` starts.

    Call `introduce` after `start`. It sends the file, and the others in its folder.
    """

    def __init__(self, command: Sequence[str], file: Path, name: str, *, log: IO[bytes]) -> None:
        super().__init__([*command, *_AT_THE_PROMPT], log=log, own_group=True)
        self._file, self._name = file, name

    def _make_environment(self) -> dict[str, str]:
        return dict(os.environ)

    def _tie_to_parent(self, pid: int) -> None:
        """Do nothing, since the child leaves a process behind on purpose, which removes its temporary folder."""

    def introduce(self, timeout: float) -> None:
        """Send the program, and wait until it runs: anything sent earlier would be read as Python."""
        files = [Path(wire.__file__), *self._file.parent.glob("*.py")]
        arguments = [{file.name: file.read_text("utf-8") for file in files}, self._file.name, self._name]
        line = f"{_PRELUDE}; exec({Path(far_end.__file__).read_text('utf-8')!a}); main(*{arguments!a})\n"

        def exchange(requests: IO[bytes], answers: IO[bytes]) -> tuple[bool, object]:
            requests.write(line.encode())
            requests.flush()
            for _ in range(_MOST_LINES):
                if (said := answers.readline(_LONGEST_LINE)).strip() == far_end.READY:
                    return True, None
                if not said:
                    raise ValueError("the stream has ended")
                if self._log and b"exec(" not in said:  # a terminal echoes what it is sent
                    self._log.write(said)
                    self._log.flush()
            return False, "it does not answer as Python does"

        self._run_exchange(exchange, timeout)
