"""Progress on standard error: one line that is redrawn on a terminal, and plain lines in a log."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from onnx2mnn.converter.cli.terminal import echo
from onnx2mnn.errors import printable

_QUIET_SECONDS = 1.0  # a run that is over sooner shows no progress
_REDRAW_SECONDS, _LOG_SECONDS = 0.1, 30.0


class StatusLine:
    def __init__(self) -> None:
        self.live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._shown = 0

    def show(self, text: str) -> None:
        line = printable(text)
        if self.live:
            line = line[: shutil.get_terminal_size().columns - 1]
        echo(f"\r{line:{self._shown}}" if self.live else line, nl=not self.live, err=True)
        self._shown = len(line)

    def close(self) -> None:
        """Make way for other output. The line can be shown again afterwards."""
        if self.live and self._shown:
            echo(f"\r{'':{self._shown}}\r", nl=False, err=True)
        self._shown = 0


@contextmanager
def slow_progress() -> Iterator[Callable[[str], None]]:
    """A status line for one task with many small steps, of which only a few are shown."""
    with closing(StatusLine()) as line:
        due = time.monotonic() + (_QUIET_SECONDS if line.live else _LOG_SECONDS)

        def show(text: str) -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = time.monotonic() + (_REDRAW_SECONDS if line.live else _LOG_SECONDS)
                line.show(text)

        yield show
