"""Runs the two models of a verification, each on the engine that suits it."""

from __future__ import annotations

import math
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onnx2mnn.converter.accuracy.compare import Tolerance
from onnx2mnn.converter.accuracy.criteria import CALIBRATED, FULL, Accuracy, Criterion, choose_loosest, loosen_for_type
from onnx2mnn.converter.load import LoadedModel
from onnx2mnn.converter.runners.bundled import Kernels
from onnx2mnn.converter.runners.device import DeviceEngine
from onnx2mnn.converter.runners.models import RunnableMnn, RunnableOnnx
from onnx2mnn.converter.runners.protocol import Feeds, RunSettings
from onnx2mnn.converter.runners.real import RealEngine
from onnx2mnn.converter.runners.saturation import has_integer_products, saturates
from onnx2mnn.converter.verify import draws, expectations
from onnx2mnn.converter.verify.cases import CaseSource
from onnx2mnn.converter.verify.policy import choose_tolerance, has_user_tolerance
from onnx2mnn.converter.verify.report import Verification
from onnx2mnn.converter.verify.settings import Settings
from onnx2mnn.errors import CannotVerifyError, UsageError, did_you_mean, printable
from onnx2mnn.onnx_graphs import all_nodes
from onnx2mnn.runtime_ref.mnn import RuntimeFault
from onnx2mnn.schema.file import ModelFile
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.naming import weights_of
from onnx2mnn.transforms.options import parse_release
from onnx2mnn.transforms.target import Target

_NUMPY_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13}  # the element types that ONNX Runtime's Python API can carry


class ModelPair:
    """Holds an ONNX model and its conversion, with the report that their verification fills in."""

    def __init__(
        self, model: LoadedModel, file: ModelFile, settings: Settings, kernels: Kernels | None, report: Verification
    ) -> None:
        self.settings, self.report, self.kernels = settings, report, kernels or {}
        how = RunSettings(Target(precision=settings.precision), settings.samples.seed, backend=settings.backend)
        self.mnn = mnn = RunnableMnn(file, how)
        self.onnx = RunnableOnnx(model, _list_required_outputs(model, mnn), kernels)
        graph = self.onnx.proto.graph
        self.draws = draws.list_draws(graph, mnn)
        self.is_random = bool(self.draws) or draws.has_random_nodes(graph)
        self.op_accuracies = expectations.find_op_accuracies(graph, mnn)
        least = expectations.find_base_accuracy(graph, settings.precision)
        propagated = expectations.propagate_accuracies(file.net, self.op_accuracies)
        self._accuracies = {name: choose_loosest(least, x) for name, x in propagated.items()}
        self.accuracy = choose_loosest(least, *(self._accuracies.get(name, FULL) for name in self.onnx.outputs))
        recorded = mnn.metadata.half_error if mnn.metadata and settings.precision == "fp16" else None
        self.criterion = Criterion(recorded) if recorded and not has_user_tolerance(settings) else None
        """The criterion for half precision that the conversion has met, where it differs from the tolerance."""
        self.probabilities = expectations.find_softmax_outputs(graph) if mnn.is_ours else set()
        self.samples = CaseSource(self.onnx, mnn, settings, report.notes)
        self.onnxruntime: RealEngine | None = None
        """That engine, if it has started, even where the bundled executor is the truth."""
        self.shared_outputs = [name for name in self.onnx.outputs if name in mnn.executor.outputs]
        for name in (settings.limits or {}).keys() - {"*", *self.onnx.outputs}:
            hint = did_you_mean(name, self.onnx.outputs)
            raise UsageError(printable(f"the model has no output named '{name}'{hint}"))

    @cached_property
    def sources(self) -> list[Path]:
        """The files that have been read, which no output may replace."""
        given, folders = self.samples.given, filter(None, [self.settings.save_inputs, self.settings.reduce])
        samples = given.listing.find_files_among(map(Path, folders)) if given else []
        return [*self.onnx.model.files, self.mnn.file.path, weights_of(self.mnn.file.path), *samples]

    def find_accuracy(self, name: str, dtype: np.dtype[Any]) -> Accuracy:
        return loosen_for_type(self._accuracies.get(name, self.accuracy), dtype)

    def tolerance_for(self, name: str, dtype: np.dtype[Any]) -> Tolerance:
        settings = self.settings
        if name in self.onnx.outputs and (rel_l2 := self.find_limits(name).get("rel_l2")) is not None:
            settings = settings._replace(rtol=None, atol=None, rel_l2=rel_l2)
        accuracy = self.find_accuracy(name, dtype)
        has_budget = accuracy is CALIBRATED or (self.mnn.max_error and accuracy.agreement)
        if has_budget and name in self.onnx.outputs and "error" in self.find_limits(name):
            accuracy = accuracy._replace(tolerance=Tolerance(rel_l2=math.inf))  # the limit is on all runs together
        return choose_tolerance(accuracy, settings, probabilities=name in self.probabilities)

    def find_limits(self, output: str) -> dict[str, float]:
        """Return the limits that the user gave for an output, and on the user's samples the file's own budget."""
        given, budget = self.settings.limits or {}, self.mnn.max_error
        recorded = {"error": budget} if budget and self.settings.samples.inputs is not None else {}
        return {**recorded, **given.get("*", {}), **given.get(output, {})}

    def run_mnn(self, feeds: Feeds) -> tuple[dict[str, Array], draws.Drawn]:
        """Return the file's outputs and its random draws. Raises `RuntimeFault` if the runtime fails on it."""
        if unfed := [info.name for info in self.mnn.executor.inputs if info.name not in feeds]:
            raise RuntimeFault(f"the MNN model takes the input {unfed[0]}, which the ONNX model does not have")
        if not self.shared_outputs:
            return {}, []
        return draws.run_with_draws(self.mnn, feeds, self.shared_outputs, self.draws)

    def choose_engines(self, onnx: RealEngine | None, mnn: RealEngine | None) -> None:
        """Use the real engines where they can do the job, and note why not where they cannot."""
        notes = self.report.notes
        foreign = {op.type for op in self.mnn.all_ops} & {"Extra", "Plugin"}
        if foreign and self.mnn.is_ours and self.settings.mnn_engine != "mnn":
            cause = f"the kernel of the file's {min(foreign)} op is in your app"
            raise CannotVerifyError(f"{cause}; if the installed MNN has it too, pass --mnn-engine mnn")
        onnx = self.onnxruntime = self._keep_if_started(onnx, self.settings.onnx_engine)
        mnn = self._keep_if_started(mnn, self.settings.mnn_engine)
        if onnx and (reason := self._try_onnxruntime(onnx)):
            notes.append(f"the bundled ONNX executor ran, because {reason}")
        if isinstance(mnn, DeviceEngine):
            self._use_device(mnn)
        elif mnn and (reason := self._try_mnn(mnn)):
            if self.settings.backend != "cpu":
                raise CannotVerifyError(f"{reason}; verify this model without --backend")
            notes.append(f"the bundled MNN executor ran, because {reason}")
        if self.settings.backend != "cpu":
            notes.append(f"MNN ran on its backend {self.settings.backend}")
            if self.mnn.is_ours and self.mnn.options.get("target") != "gpu":
                self.report.warnings.append("the file was not written for a GPU; convert it with --target gpu")
        if self.settings.precision == "fp16" and not self.mnn.is_real:
            notes.append("half precision is simulated, after the runtime's ARM backend")

    def _use_device(self, device: DeviceEngine) -> None:
        """Use the runtime of --mnn-python, or raise if it cannot run the file.

        The bundled executor never stands in for a device, since its pass would be taken for the device's.
        """
        self.report.cpu, release = device.cpu, device.engine.version
        if reason := self._try_mnn(device):
            raise CannotVerifyError(f"{reason}; verify this model without --mnn-python")
        mode = ", in half precision (Precision_Low)" if self.settings.precision == "fp16" else ""
        self.report.notes.append(f"MNN {release} ran in the Python of --mnn-python, on {device.cpu}{mode}")
        if self.mnn.metadata and (older := re.match(r"\d+\.\d+", release)):
            written_for = parse_release(str(self.mnn.options.get("target_version") or "3.6"))
            if parse_release(older[0]) < min(written_for[:2], (3, 6)):
                advice = f"convert with --target-version {older[0]}"
                self.report.warnings.append(f"the file was written for a newer runtime than MNN {release}; {advice}")

    def _keep_if_started(self, runner: RealEngine | None, asked: str | None) -> RealEngine | None:
        """Return the engine, if it starts. If not, the bundled executor may still fail the file, but cannot pass it."""
        try:
            return runner if runner and runner.engine else None
        except CannotVerifyError as error:
            if asked:
                raise
            self.report.obstacle = f"{error}; repair it, or choose the bundled executor by the engine name 'reference'"
            self.report.notes.append(f"a bundled executor ran, because {error}")
            return None

    def _try_mnn(self, runner: RealEngine) -> str:
        """Use the MNN runtime for the file and return "", or return why it cannot be used."""
        if any(draw.graph for draw in self.draws):
            return "the runtime cannot hand out draws from a subgraph"
        self.mnn.use(runner)
        return ""

    def _try_onnxruntime(self, runner: RealEngine) -> str:
        """Use ONNX Runtime for the model and return "", or return why it cannot be used."""
        graph = self.onnx.proto.graph
        if self.is_random:
            return "ONNX Runtime cannot be given the MNN side's random draws"
        if self.kernels and any((node.domain, node.op_type) in self.kernels for node in all_nodes(graph.node)):
            return "the model has operators from a provider"
        try:
            if not {port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)} <= {0, *_NUMPY_TYPES}:
                raise CannotVerifyError("ONNX Runtime cannot exchange the model's element types with NumPy")
            if not self.settings.onnx_engine and has_integer_products(graph) and saturates(runner):
                raise CannotVerifyError("ONNX Runtime's products of 8-bit integers overflow on this CPU")
            self.onnx.use(runner)
        except CannotVerifyError as error:
            if self.settings.onnx_engine:
                raise
            return str(error)
        return ""


def _list_required_outputs(model: LoadedModel, mnn: RunnableMnn) -> list[str]:
    """Return the outputs that the file must have: the model's, or those that the conversion was told to keep."""
    graph = model.proto.graph
    if mnn.metadata and mnn.options.get("outputs"):
        known = {name for node in graph.node for name in node.output}
        known.update(item.name for items in (graph.input, graph.initializer) for item in items)
        if (kept := [port.name for port in mnn.metadata.outputs]) and known.issuperset(kept):
            return kept
    return list(dict.fromkeys(info.name for info in graph.output))
