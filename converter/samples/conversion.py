"""Reads the samples that a conversion is given."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from onnx import GraphProto

from onnx2mnn.converter.io.output import check_output
from onnx2mnn.converter.samples.loader import SampleLoader, list_input_specs, list_optional_specs
from onnx2mnn.converter.samples.settings import SampleSettings
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.naming import seed_name
from onnx2mnn.transforms.ir.context import Progress
from onnx2mnn.transforms.options import Options


def make_sample_reader(
    graph: GraphProto, settings: SampleSettings, options: Options, written: Sequence[Path], progress: Progress
) -> Callable[[], Iterator[dict[str, Array]]]:
    """Return a function that reads the samples anew, each with a seed. No sample may be a `written` file."""
    outputs = [*(info.name for info in graph.output), *(options.outputs or ())]
    seeds = [seed_name({*outputs, *(info.name for info in graph.input)})] * (options.random != "native")
    required, optional = list_input_specs(graph, options.input_shapes), list_optional_specs(graph, seeds)
    samples = SampleLoader(settings, required, outputs, optional)
    files = list(samples.listing.files())
    for path in written:
        check_output(path, files)

    def read() -> Iterator[dict[str, Array]]:
        for sample in samples:
            progress(f"{samples.progress} reading {sample.name}")
            yield {seed: np.zeros(1, np.int32) for seed in seeds} | sample.feeds

    return read
