"""Serves ONNX Runtime."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from .machine import Timed


def _import_onnxruntime() -> Any:
    """Import ONNX Runtime with its telemetry off. It would store a device id, and send events to Microsoft."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime


class OnnxRuntime(Timed):
    def start(self) -> str:
        return str(_import_onnxruntime().__version__)

    def load(self, model: str | bytes, settings: dict[str, Any]) -> None:
        onnxruntime = _import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        self._load: Callable[[], Any] = lambda: onnxruntime.InferenceSession(
            model, options, providers=["CPUExecutionProvider"]
        )
        if settings.get("threads"):  # `_open` loads it
            options.intra_op_num_threads = settings["threads"]
            options.add_session_config_entry("session.force_spinning_stop", "1")  # another engine has the next turn
            return
        options.enable_cpu_mem_arena = False
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # some change values
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = self._load()

    def run(self, feeds: dict[str, Any], names: list[str]) -> list[Any]:
        return list(self._session.run(names, feeds))

    def run_optimised(self, model: str | bytes, feeds: dict[str, Any], names: list[str]) -> list[Any]:
        """Run a model with ONNX Runtime's own rewrites, as an app does, but with no 8-bit product that saturates."""
        onnxruntime = _import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.x64quantprecision", "1")
        return list(onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"]).run(names, feeds))

    def _open(self, feeds: dict[str, Any], names: list[str]) -> Callable[[], object]:
        session = self._load()
        return lambda: session.run(names, feeds)
