"""What the starters of child processes share."""

from __future__ import annotations

import os
import signal
import sys
from contextlib import suppress


def child_environment() -> dict[str, str]:
    """A child finds whatever we can import, and leaves the other cores to its siblings."""
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)
    return os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}


def cause_of_death(status: int) -> str:
    with suppress(ValueError):
        name = signal.Signals(-status).name
        return "it was killed, perhaps for lack of memory" if name == "SIGKILL" else f"it crashed with {name}"
    return f"it crashed with status {status}"
