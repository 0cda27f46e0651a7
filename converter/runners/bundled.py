"""Wraps the two NumPy executors as runners. They run in this process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import ModelProto

from onnx2mnn.converter.load import LoadedModel
from onnx2mnn.converter.runners.protocol import Engine, Feeds, RunSettings
from onnx2mnn.runtime_ref.mnn import MnnExecutor
from onnx2mnn.runtime_ref.onnx import OnnxExecutor
from onnx2mnn.runtime_ref.onnx.executor import Intercept
from onnx2mnn.runtime_ref.onnx.registry import Kernel
from onnx2mnn.schema.file import ModelFile
from onnx2mnn.version import VERSION

Kernels = Mapping[tuple[str, str], Kernel]


class BundledOnnx:
    """Runs `model`, or a part of it, with the providers' `kernels` added."""

    engine = Engine("reference", VERSION)

    def __init__(self, model: LoadedModel, kernels: Kernels | None) -> None:
        self._model, self._kernels = model, kernels

    def make_executor(self, part: ModelProto, intercept: Intercept | None = None) -> OnnxExecutor:
        return OnnxExecutor(
            part, read=lambda tensor: self._model.tensor(tensor).read(), kernels=self._kernels, intercept=intercept
        )

    def load(self, file: ModelProto, settings: RunSettings) -> None:
        self.executor = self.make_executor(file)

    def run(self, inputs: Feeds, fetch: Sequence[str]) -> dict[str, Any]:
        outputs = self.executor.run(inputs)
        return {name: outputs[name] for name in fetch}


class BundledMnn:
    engine = Engine("reference", VERSION)

    def load(self, file: ModelFile, settings: RunSettings) -> None:
        self.executor = MnnExecutor(file, precision=settings.target.precision, seed=settings.seed)

    def run(self, inputs: Feeds, fetch: Sequence[str]) -> dict[str, Any]:
        return self.executor.run(inputs, fetch)
