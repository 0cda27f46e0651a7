"""Holds the steps that every kind of model takes from an ONNX file to a graph for the engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from onnx2mnn.converter.llm.calibration_text import cut_prompts, make_own_prompts
from onnx2mnn.converter.llm.half_precision import Samples, fit_half_precision
from onnx2mnn.converter.llm.results import Kind, LlmVerification
from onnx2mnn.converter.llm.source import ModelFolder
from onnx2mnn.converter.load import LoadedModel, load
from onnx2mnn.converter.optimize.job import SearchJob
from onnx2mnn.converter.optimize.sequential import list_rounded_layers, round_in_order
from onnx2mnn.converter.optimize.smoothing import smooth_layers
from onnx2mnn.converter.providers.loading import Providers
from onnx2mnn.errors import Problem, RefusedError
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.kernels.engine import FUSED_SINCE
from onnx2mnn.transforms.backend.plan import Plan
from onnx2mnn.transforms.frontend.interface import Interface
from onnx2mnn.transforms.ir import Context, Value
from onnx2mnn.transforms.ir.context import Progress
from onnx2mnn.transforms.ir.notes import Notes
from onnx2mnn.transforms.options import Options
from onnx2mnn.transforms.pipeline import Pipeline, prepare_graph
from onnx2mnn.transforms.target import Backend, Target

OLDEST_RELEASE = (3, 6, 0)
"""The first release whose engine reads our tokenizers and embeddings."""

_BACKENDS = frozenset({Backend.CPU, Backend.OPENCL_BUFFERS, Backend.METAL, Backend.VULKAN_BUFFERS})
"""Those that the engine runs on. An app may choose any of them by a setting, so a folder has the guards of all."""
_SHORT_PROMPT, _SMOOTHING_PROMPTS = 48, 8
_IRRELEVANT = "module-api", "gpu", "fp32-only"
"""The topics of notes on choices that the engine or the folder's settings make."""


class Converted(NamedTuple):
    """Says what has been put into a folder. `verify` takes that folder once it is written."""

    kind: Kind
    layers: int
    verify: Callable[[Path, Progress], LlmVerification]


@dataclass
class FolderJob:
    """Holds what one conversion is given, and keeps its ONNX files open until their weights are written."""

    source: ModelFolder
    options: Options
    providers: Providers
    progress: Progress
    notes: Notes
    stack: ExitStack
    prompts: list[Array] | None
    """The token ids to round the weights on, if they are to be rounded with error feedback."""
    models: list[LoadedModel] = field(default_factory=list)

    @property
    def target(self) -> Target:
        release = Target.from_options(self.options).release
        return Target(_BACKENDS, release=FUSED_SINCE if release >= FUSED_SINCE else OLDEST_RELEASE)

    def open(self, path: Path) -> LoadedModel:
        self.models.append(self.stack.enter_context(load(path)))
        return self.models[-1]

    def prepare(self, path: Path, interface: Interface, others: Sequence[Problem] = ()) -> Context:
        """Load, lower and simplify a model. It is refused for its own problems and for the `others`, all at once."""
        model, pipeline = self.open(path), Pipeline(progress=self.progress)
        try:
            program = prepare_graph(model, self.options, self.providers.registry, interface, pipeline, self.target)
        except RefusedError as refused:
            raise RefusedError(model.name, [*refused.problems, *others]) from None
        if others:
            raise RefusedError(model.name, list(others))
        return program

    def calibrate(
        self, program: Context, plan: Plan, make_prompt: Callable[[Array], Mapping[Value, Array]], longest: int
    ) -> tuple[Plan, bool]:
        """Smooth and round the layers on the prompts, if there are any. Also return whether all were smoothed."""
        if not self.prompts or not (layers := list_rounded_layers(program, plan)):
            return plan, False
        samples = list(map(make_prompt, cut_prompts(self.prompts, longest)))
        is_smoothed = smooth_layers(program, layers, samples[:: -(-len(samples) // _SMOOTHING_PROMPTS)])
        return round_in_order(program, plan, samples, self.notes, self.progress), is_smoothed

    def compile(self, program: Context, plan: Plan, samples: Samples, most_error: float) -> Compilation:
        """Make the model fit half precision, where it may be off by `most_error` on the samples, and compile it."""
        job = SearchJob(program, self.target, self.notes, self.progress)
        compiled = job.compile(fit_half_precision(job, plan, samples, most_error))
        self.notes.extend(note for note in compiled.notes if note.topic not in _IRRELEVANT)
        return compiled

    def make_short_prompts(self, longest: int) -> list[Array]:
        """Return a conversation, a story and some code, which show the sizes of a model's values."""
        prompts = make_own_prompts(self.source)
        return [cut_prompts([ids], min(_SHORT_PROMPT, longest))[0] for ids in (*prompts[:2], *prompts[7:8])]

    def assert_unchanged(self) -> None:
        for model in self.models:
            model.assert_unchanged()
