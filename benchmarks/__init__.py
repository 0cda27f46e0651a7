"""Scripts that reproduce the figures in the docs. Run them from the checkout, as `python -m benchmarks.NAME`."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when it is imported, here or in a child process
