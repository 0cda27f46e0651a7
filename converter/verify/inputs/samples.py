"""Where each run's inputs come from, and which ONNX engine can run them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnx2mnn.converter.verify.compare import is_exact
from onnx2mnn.converter.verify.inputs.generated import InputGenerator, spec_of
from onnx2mnn.converter.verify.inputs.given import DataReader, Sample, check_shape
from onnx2mnn.converter.verify.inputs.sizes import InputSpec, Sizes
from onnx2mnn.converter.verify.runners import Feeds
from onnx2mnn.converter.verify.settings import Settings
from onnx2mnn.converter.verify.sides import MnnSide, OnnxSide
from onnx2mnn.errors import CannotVerifyError, UsageError, did_you_mean, printable
from onnx2mnn.option import shapes_from

_DYNAMIC_RUNS = 3
Case = tuple[Sample, dict[str, Any]]  # a sample, and the ONNX side's outputs for it


class Samples:
    """Yields each sample with its ONNX outputs. `notes` gets a line if the bundled executor has to take over."""

    def __init__(self, onnx: OnnxSide, mnn: MnnSide, settings: Settings, notes: list[str]) -> None:
        self._onnx, self._settings, self._notes = onnx, settings, notes
        graph, options = onnx.model.proto.graph, mnn.metadata.options if mnn.metadata else {}
        weights, fixed = {tensor.name for tensor in graph.initializer}, shapes_from(options.get("input_shapes")) or {}
        self._specs = [
            _narrowed(spec_of(info), fixed.get(info.name)) for info in graph.input if info.name not in weights
        ]
        self._names = {spec.name for spec in self._specs}
        extra = [info.name for info in mnn.executor.inputs if info.name not in self._names]
        self._seeds = extra[:1] if options.get("random") == "seed-input" else []
        optional = [InputSpec(name, np.dtype(np.int32), [1]) for name in self._seeds]
        outputs = [*dict.fromkeys([*(info.name for info in graph.output), *onnx.outputs])]
        self.reader = DataReader(self._specs, optional, outputs)

    def __iter__(self) -> Iterator[Case]:
        given = self._settings.inputs
        cases = self._generated() if given is None else map(self._given, self.reader.read(given))
        for number, (data, outputs) in enumerate(cases):
            for name in self._seeds:
                data.feeds.setdefault(name, np.array([(self._settings.seed + number) % 2**31], np.int32))
            yield data, outputs

    def for_onnx(self, feeds: Feeds) -> Feeds:
        return {name: array for name, array in feeds.items() if name in self._names}

    def _given(self, data: Sample) -> Case:
        try:
            return data, self._onnx.run(self.for_onnx(data.feeds))
        except CannotVerifyError as error:
            if not self._fall_back(error):
                raise
        return self._given(data)

    def _generated(self) -> Iterator[Case]:
        settings, first = self._settings, None
        shapes, ranges = settings.input_shapes or {}, settings.input_ranges or {}
        self._check_requests()
        generator = InputGenerator(self._onnx.model.proto.graph, self._specs, shapes, ranges, settings.seed)
        for run in range(settings.runs or (_DYNAMIC_RUNS if generator.is_dynamic else 1)):
            sizes, feeds, outputs = self._search(generator, run, first)
            first = first or sizes
            yield Sample(f"run {run + 1}", feeds, {}), outputs

    def _search(self, generator: InputGenerator, run: int, first: Sizes | None) -> tuple[Sizes, Feeds, dict[str, Any]]:
        errors = []
        for sizes, feeds in generator.candidates(run, first):
            try:
                return sizes, feeds, self._onnx.run(feeds)
            except CannotVerifyError as error:
                if isinstance(error.__cause__, NotImplementedError):  # no other inputs would help
                    raise
                errors.append(CannotVerifyError(str(error)))  # without the traceback, which holds tensors
        if self._fall_back(errors[0]):
            return self._search(generator, run, first)
        flags = "give real inputs with --inputs, or guide the generator with --input-shape and --input-range"
        raise CannotVerifyError(f"the ONNX model does not run on the generated inputs: {errors[0]}; {flags}")

    def _fall_back(self, error: CannotVerifyError) -> bool:
        if self._onnx.runner is self._onnx.bundled or self._settings.onnx_engine:
            return False
        self._onnx.runner = self._onnx.bundled
        self._notes.append(f"the bundled ONNX executor ran, because {error}")
        return True

    def _check_requests(self) -> None:
        shapes, ranges = self._settings.input_shapes or {}, self._settings.input_ranges or {}
        for name in (shapes.keys() | ranges.keys()) - self._names:
            raise UsageError(printable(f"the model has no input named '{name}'{did_you_mean(name, self._names)}"))
        for spec in self._specs:
            if spec.name in shapes:
                check_shape(spec, shapes[spec.name])
            low, high = ranges.get(spec.name, (0, 0))
            if not _holds(spec, low, high):
                raise UsageError(printable(f"{low:g} to {high:g} is not a range of {spec.dtype} for '{spec.name}'"))


def _holds(spec: InputSpec, low: float, high: float) -> bool:
    if not is_exact(spec.dtype):
        with np.errstate(all="ignore"):
            return bool(np.isfinite(np.array([low, high]).astype(spec.dtype).astype(np.float64)).all())
    low, high = math.ceil(low), math.floor(high)
    return -(2**63) <= low <= high < 2**63 and np.array([low, high]).astype(spec.dtype).tolist() == [low, high]


def _narrowed(spec: InputSpec, shape: list[int] | None) -> InputSpec:
    """The input as the conversion's `input_shapes` fixed it."""
    if shape is None:
        return spec
    return spec._replace(dims=[own if size < 0 else size for size, own in zip(shape, spec.dims or [None] * len(shape))])
