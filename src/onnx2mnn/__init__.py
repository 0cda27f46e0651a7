"""Convert ONNX models to MNN, and verify the result.

The public API is what `__all__` lists. Its names are imported on first use, so that the command line starts fast.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from onnx2mnn.errors import (
    BadFileError,
    CannotVerifyError,
    InternalError,
    Onnx2MnnError,
    OutputError,
    Problem,
    ProviderError,
    RefusedError,
    RunError,
    UsageError,
)
from onnx2mnn.version import VERSION as __version__

if TYPE_CHECKING:
    from onnx2mnn.converter.api import check, convert
    from onnx2mnn.converter.apps.session import InferenceSession
    from onnx2mnn.converter.bench.benchmark import bench
    from onnx2mnn.converter.bench.report import Benchmark
    from onnx2mnn.converter.inspection.description import inspect
    from onnx2mnn.converter.llm.api import convert_llm
    from onnx2mnn.converter.llm.results import LlmConversion, LlmVerification
    from onnx2mnn.converter.results import CheckResult, Conversion
    from onnx2mnn.converter.to_onnx import OnnxConversion, to_onnx
    from onnx2mnn.converter.verify.report import Verification
    from onnx2mnn.converter.verify.verifier import verify
    from onnx2mnn.transforms.ir.notes import Note

__all__ = [
    "BadFileError",
    "Benchmark",
    "CannotVerifyError",
    "CheckResult",
    "Conversion",
    "InferenceSession",
    "InternalError",
    "LlmConversion",
    "LlmVerification",
    "Note",
    "Onnx2MnnError",
    "OnnxConversion",
    "OutputError",
    "Problem",
    "ProviderError",
    "RefusedError",
    "RunError",
    "UsageError",
    "Verification",
    "__version__",
    "bench",
    "check",
    "convert",
    "convert_llm",
    "inspect",
    "to_onnx",
    "verify",
]

_HOMES = {
    "Benchmark": "converter.bench.report",
    "CheckResult": "converter.results",
    "Conversion": "converter.results",
    "InferenceSession": "converter.apps.session",
    "LlmConversion": "converter.llm.results",
    "LlmVerification": "converter.llm.results",
    "Note": "transforms.ir.notes",
    "OnnxConversion": "converter.to_onnx",
    "Verification": "converter.verify.report",
    "bench": "converter.bench.benchmark",
    "check": "converter.api",
    "convert": "converter.api",
    "convert_llm": "converter.llm.api",
    "inspect": "converter.inspection.description",
    "to_onnx": "converter.to_onnx",
    "verify": "converter.verify.verifier",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
