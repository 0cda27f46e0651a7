"""Property-based tests are seeded and quick. ONNX2MNN_EXAMPLES sets how many examples each of them tries."""

import os

from hypothesis import HealthCheck, settings

os.environ["ONNX2MNN_CHECK_IR"] = "1"  # child processes check the graph after every pass too

settings.register_profile(
    "onnx2mnn",
    max_examples=int(os.environ.get("ONNX2MNN_EXAMPLES", 15)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("onnx2mnn")
