"""MNN's own converter, as the peer that the benchmarks measure against."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
from pathlib import Path

# The native module, not the `mnnconvert` script: that one runs pip and uploads usage logs.
INSTALLED = importlib.util.find_spec("_tools") is not None
_CALL = "import sys, _tools; _tools.mnnconvert(sys.argv)"
EXACT_GELU = "--useGeluApproximation=0"
"""By default it swaps GELU for an approximation, whose error would hide what is being measured."""


def command(source: Path, target: Path, *flags: str) -> list[str]:
    return [sys.executable, "-c", _CALL, "-f", "ONNX", "--modelFile", str(source), "--MNNModel", str(target), *flags]


def convert(source: Path, target: Path, *flags: str) -> bool:
    """Whether it wrote `target`. It runs in a child process in the target's folder: it may crash, and leaves files."""
    target.unlink(missing_ok=True)
    arguments = command(source.resolve(), target.resolve(), *flags)
    return subprocess.run(arguments, cwd=target.parent, capture_output=True).returncode == 0 and target.exists()
