"""Defines what every search is given: one simplified model, its target, and where to report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnx2mnn.converter.optimize.stored_samples import MeasuredError, StoredSample, measure_error
from onnx2mnn.converter.runners.protocol import Feeds
from onnx2mnn.runtime_ref.mnn import MnnExecutor
from onnx2mnn.schema.metadata import State
from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.plan import Plan
from onnx2mnn.transforms.ir import Program
from onnx2mnn.transforms.ir.context import Progress
from onnx2mnn.transforms.ir.notes import Notes
from onnx2mnn.transforms.pipeline import Pipeline, compile_graph
from onnx2mnn.transforms.target import Target


class SpooledSample(NamedTuple):
    """Names one of the user's samples, which waits on disk until `read` is called."""

    name: str
    read: Callable[[], Feeds]


class SearchJob(NamedTuple):
    """Holds the model that a search seeks a plan for. `notes` gets what the user should know of the search."""

    program: Program
    target: Target
    notes: Notes
    progress: Progress
    state: Sequence[State] = ()
    sequence: Sequence[StoredSample] = ()
    """For a model with state: calls that leave it out, each with the outputs that the float32 model has come to."""

    def measure_sequence(self, executor: MnnExecutor) -> MeasuredError:
        """Return the error of a model that runs the sequence on its own state, so that the error can build up."""
        return measure_error(executor, self.sequence, self.state) if self.sequence else MeasuredError(0, 0)

    def compile(self, plan: Plan, stop_before: str = "") -> Compilation:
        return compile_graph(self.program, self.target, plan, Pipeline(progress=self.progress), stop_before)


def format_step(task: str, done: int, total: int) -> str:
    return f"{task}: {done + 1} of {total}"
