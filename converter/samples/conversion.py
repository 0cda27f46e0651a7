"""Reads the samples that a conversion is given, or generates some."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from onnx import GraphProto

from onnx2mnn.converter.io.output import check_output
from onnx2mnn.converter.samples.generated import InputGenerator
from onnx2mnn.converter.samples.loader import SampleLoader, list_input_specs, list_optional_specs
from onnx2mnn.converter.samples.settings import SampleSettings
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.metadata import State
from onnx2mnn.schema.naming import seed_name
from onnx2mnn.transforms.ir.context import Progress
from onnx2mnn.transforms.ir.notes import Notes, count_text
from onnx2mnn.transforms.options import Options


class ConversionSamples:
    """Gives a conversion the user's samples or generated ones, each with a seed. No sample may be a `written` file."""

    def __init__(
        self,
        graph: GraphProto,
        settings: SampleSettings,
        options: Options,
        written: Sequence[Path],
        state: Sequence[State],
    ) -> None:
        outputs = [*(info.name for info in graph.output), *(options.outputs or ())]
        seeds = [seed_name({*outputs, *(info.name for info in graph.input)})] * (options.random != "native")
        self._graph, self._settings, self._specs = graph, settings, list_input_specs(graph)
        self._seeds, self._loader = {seed: np.zeros(1, np.int32) for seed in seeds}, None
        if settings.inputs is not None:
            self._loader = SampleLoader(settings, self._specs, outputs, list_optional_specs(graph, seeds), state)
            files = list(self._loader.listing.files())
            for path in written:
                check_output(path, files)

    def read(self, progress: Progress, notes: Notes) -> Iterator[tuple[str, dict[str, Array]]]:
        """Yield the name and the inputs of each of the user's samples. Then note how many they were, and how made."""
        if not (loader := self._loader):
            return
        count = 0
        for count, sample in enumerate(loader, 1):  # noqa: B007
            progress(f"{loader.progress} reading {sample.name}")
            yield sample.name, self._seeds | sample.feeds
        for line in f"read {count_text(count, 'sample')}", *loader.preparation:
            notes.add("samples", line)

    def generate(self, run: int) -> Iterator[dict[str, Array]]:
        """Yield plain generated inputs for one run, in ever other sizes."""
        return (self._seeds | feeds for _, feeds in self._generator.propose(0, None, stream=run))

    @cached_property
    def _generator(self) -> InputGenerator:
        return InputGenerator(self._graph, self._specs, self._settings)
