"""What the starters of child processes share."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


def child_environment() -> dict[str, str]:
    """A child finds whatever we can import, and leaves the other cores to its siblings."""
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)
    return os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}


@contextmanager
def watchdog(seconds: float, give_up: Callable[[], None]) -> Iterator[None]:
    """Call `give_up` if the block takes longer. A timer that Ctrl-C leaves behind must not hold up the exit."""
    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def cause_of_death(status: int) -> str:
    with suppress(ValueError):
        name = signal.Signals(-status).name
        return "it was killed, perhaps for lack of memory" if name == "SIGKILL" else f"it crashed with {name}"
    return f"it crashed with status {status}"
