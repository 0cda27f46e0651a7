"""Shows progress on standard error: as one line that is redrawn on a terminal, and as plain lines in a log."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from onnx2mnn.converter.cli.terminal import echo
from onnx2mnn.errors import printable

if TYPE_CHECKING:
    from tqdm import tqdm

_QUIET_SECONDS = 1.0  # a run that is over sooner shows no progress
_REDRAW_SECONDS, _LOG_SECONDS = 0.1, 30.0


def is_on_a_terminal() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def open_bar(bar_format: str, total: int | None = None) -> tqdm[Any]:
    """Open a line that is erased when it is closed. It shows nothing unless standard error is a terminal."""
    from tqdm import tqdm  # a short run starts sooner without it

    options: dict[str, Any] = {"leave": False, "ascii": "-#", "mininterval": 0, "miniters": 1, "dynamic_ncols": True}
    return tqdm(total=total, bar_format=bar_format, disable=not is_on_a_terminal(), **options)


@contextmanager
def open_progress() -> Iterator[Callable[[str], None]]:
    """Give a function that shows the steps of one task. Of many small steps, only a few are shown.

    Any thread may call it.
    """
    with ExitStack() as stack:
        is_live, line, lock = is_on_a_terminal(), None, threading.Lock()
        due = time.monotonic() + (_QUIET_SECONDS if is_live else _LOG_SECONDS)

        def show(text: str) -> None:
            nonlocal due, line
            if time.monotonic() < due:
                return
            with lock:
                due = time.monotonic() + (_REDRAW_SECONDS if is_live else _LOG_SECONDS)
                if is_live:
                    line = stack.enter_context(open_bar("{desc}")) if line is None else line
                    line.set_description_str(printable(text))
                else:
                    echo(printable(text), err=True)

        yield show
