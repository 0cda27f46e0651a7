"""The tests. Python imports this before any of them, under pytest and under `python -m`."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[1]

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when it is imported, here or in a child process
