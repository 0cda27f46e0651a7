"""Starts the real engine on a folder."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from onnx2mnn.converter.io.child import ChildFailure
from onnx2mnn.converter.llm.folder import CONFIG
from onnx2mnn.converter.llm.results import LlmVerification
from onnx2mnn.converter.llm.verification.reference import CALL_SECONDS
from onnx2mnn.converter.runners.real import RealEngine, start_engine


def check_on_engine(
    folder: Path, check: Callable[[RealEngine], LlmVerification], quantised: bool, is_embedder: bool = False
) -> LlmVerification:
    """Load the folder and return what `check` finds. A crash of the engine is a finding too."""
    with closing(start_engine("mnn-llm", CALL_SECONDS)) as engine:
        try:
            engine.call("load", str((folder / CONFIG).absolute()), is_embedder)
            return check(engine)
        except ChildFailure as failure:
            return LlmVerification((f"the engine failed: {failure}",), quantised)
