"""Keeps the user's samples on disk for a search, and measures a model's error on them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnx2mnn.converter.accuracy.relative_error import RelativeError
from onnx2mnn.converter.reports.text import format_first_names
from onnx2mnn.converter.runners.protocol import Feeds
from onnx2mnn.converter.runners.state import StateCarrier
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.runtime_ref.mnn import MnnExecutor, RuntimeFault
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.metadata import State
from onnx2mnn.transforms.ir.notes import Notes, count_text

_DEVIATIONS = 2
"""The standard errors by which the measured error must lie within the budget, so that it holds on other inputs."""


class StoredSample(NamedTuple):
    """Reads a sample's inputs, and the outputs of the float32 model for them."""

    feeds: Callable[[], Feeds]
    outputs: Callable[[], Mapping[str, Array]]


class MeasuredError(NamedTuple):
    """Holds the error of the worst output, and a bound that other inputs of the same kind are likely to keep."""

    error: float
    bound: float
    output: str = ""


def measures_nothing(outputs: Mapping[str, Array]) -> bool:
    """Tell whether an output has NaN or an infinity, against which no error shows. -inf among numbers is a mask."""
    floats = (y for y in outputs.values() if y.dtype.kind == "f" and y.size)
    marked = (y for y in outputs.values() if y.dtype == np.int32)
    return any(not math.isfinite(y.max()) for y in floats) or any((y == -(2**31)).any() for y in marked)


def describe_left_out(names: Sequence[str]) -> str:
    return f"the model gives NaN or infinity on {count_text(len(names), 'sample')}: {format_first_names(names)}"


def note_left_out(notes: Notes, names: Sequence[str]) -> None:
    if names:
        notes.add("samples", f"{describe_left_out(names)}; such a sample measures nothing, and is left out")


def run_steps(executor: MnnExecutor, samples: Iterable[StoredSample], state: Sequence[State]) -> Iterator[Feeds]:
    """Yield a model's outputs for each sample. Each run passes its `state` on to the next."""
    carrier = StateCarrier(state)
    for sample in samples:
        carrier.advance(results := executor.run(carrier.complete(sample.feeds())))
        yield results


def measure_error(executor: MnnExecutor, samples: Sequence[StoredSample], state: Sequence[State] = ()) -> MeasuredError:
    """Run a model on the samples, and return the error of its worst output.

    A run that fails, as one does if a size comes out wrong, has an infinite error.
    """
    errors: dict[str, RelativeError] = defaultdict(RelativeError)
    try:
        for sample, results in zip(samples, run_steps(executor, samples, state)):
            for name, want in sample.outputs().items():
                errors[name].add(results[name], want)
    except (RuntimeFault, CannotVerifyError):
        return MeasuredError(math.inf, math.inf)
    worst = max(errors, key=lambda name: errors[name].value())
    return MeasuredError(errors[worst].value(), max(error.value(_DEVIATIONS) for error in errors.values()), worst)


def measure_spreads(outputs: Iterable[Mapping[str, Array]]) -> dict[str, float]:
    """Return for each output the norm that its error over these samples is relative to."""
    errors: dict[str, RelativeError] = defaultdict(RelativeError)
    for sample in outputs:
        for name, want in sample.items():
            errors[name].add(want, want)
    return {name: error.spread() for name, error in errors.items()}
