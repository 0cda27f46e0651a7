"""Runs a model that has not been written yet, as the searches for pins and for widths do."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from onnx2mnn.runtime_ref.mnn import MnnExecutor
from onnx2mnn.runtime_ref.mnn.plan import WeightCache
from onnx2mnn.schema.file import ModelFile
from onnx2mnn.schema.net import Net
from onnx2mnn.schema.reader import from_bytes
from onnx2mnn.schema.writer import Encoded


def materialize(net: Net) -> Net:
    """Encode `net` and read it back, so that it is as the runtime would find it in a file."""
    data = bytearray()
    for chunk in Encoded(net).chunks():
        data += chunk
    return from_bytes(Net, memoryview(data).toreadonly())


def make_executor(
    net: Net, precision: Literal["fp32", "fp16"] = "fp32", headroom: float = 1, weights: WeightCache | None = None
) -> MnnExecutor:
    executor = MnnExecutor(ModelFile(Path("model.mnn"), net, 0), precision=precision, headroom=headroom)
    executor.keep_weights({} if weights is None else weights)
    return executor
