"""Describes the machine that an engine runs on, and times the engine there."""

from __future__ import annotations

import ctypes
import importlib
import platform
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

_FEATURES = {"AVX": "AVX", "AVX2": "AVX2", "AVX512F": "AVX-512", "NEON": "NEON", "ASIMDHP": "NEON-FP16"}


def describe_cpu() -> str:
    """Return the architecture, and those of its features by which the runtime picks kernels."""
    core = "core" if np.__version__.startswith("1.") else "_core"
    present = getattr(importlib.import_module(f"numpy.{core}._multiarray_umath"), "__cpu_features__", {})
    return " ".join([platform.machine(), *(label for name, label in _FEATURES.items() if present.get(name))])


class Timed:
    """Gives a server the methods that `bench` calls.

    They time the engine's own call, with inputs that it already holds.
    """

    def _open(self, feeds: dict[str, Any], names: list[str]) -> Callable[[], object]:
        """Load the model, and return a function that calls it."""
        raise NotImplementedError

    def time_first_call(self, feeds: dict[str, Any], names: list[str]) -> tuple[float, float]:
        """Return the seconds that loading takes, and those of the first call."""
        start = time.perf_counter()
        self._call = self._open(feeds, names)
        return time.perf_counter() - start, self.time_calls(0)[0]

    def time_calls(self, seconds: float) -> list[float]:
        """Call the model for that long, and at least once. Returns the seconds of each call."""
        taken: list[float] = []
        end = time.perf_counter() + seconds
        while not taken or time.perf_counter() < end:
            start = time.perf_counter()
            self._call()
            taken.append(time.perf_counter() - start)
        return taken

    def peak_memory(self) -> int:
        """Return the most bytes that this process has had resident."""
        if sys.platform == "win32":
            counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS, whose second word is the peak
            ctypes.windll.kernel32.K32GetProcessMemoryInfo(ctypes.c_void_p(-1), counters, ctypes.sizeof(counters))
            return int(counters[1])
        elif sys.platform == "darwin":
            import resource

            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        else:  # on Linux, `getrusage` would start from the peak of our parent
            return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
