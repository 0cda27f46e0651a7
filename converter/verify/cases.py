"""Gives each run its inputs, and finds an ONNX engine that can run them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from onnx2mnn.converter.accuracy.compare import is_exact, is_numeric
from onnx2mnn.converter.runners.models import RunnableMnn, RunnableOnnx
from onnx2mnn.converter.runners.protocol import Feeds
from onnx2mnn.converter.samples.generated import PLAIN, STYLES, InputGenerator, ValueStyle, check_requests
from onnx2mnn.converter.samples.given import Sample
from onnx2mnn.converter.samples.loader import SampleLoader, list_input_specs, list_optional_specs
from onnx2mnn.converter.samples.sizes import SizesByRole
from onnx2mnn.converter.verify.coverage import Coverage
from onnx2mnn.converter.verify.settings import Settings
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.option import shapes_from

_SHAPES = 3  # how many sets of sizes a dynamic model gets, and so the fewest runs
_SMALL_MODEL_BYTES, _SMALL_INPUT_VALUES = 4 << 20, 1 << 16
_BRANCH_TRIES, _BRANCH_TRIES_IF_SMALL = 8, 16
_SAMPLES_FOLLOWED = 100


class ReferenceRun(NamedTuple):
    """Holds a sample, and the ONNX side's outputs for it.

    A probe's values are not ones that the model need ever meet.
    """

    sample: Sample
    outputs: dict[str, Any]
    is_probe: bool = False


class CaseSource:
    """Yields each sample with its ONNX outputs. `notes` gets a line if the bundled executor has to take over."""

    def __init__(self, onnx: RunnableOnnx, mnn: RunnableMnn, settings: Settings, notes: list[str]) -> None:
        self._onnx, self._settings, self._notes = onnx, settings, notes
        graph, options = onnx.model.proto.graph, mnn.options
        self._specs = list_input_specs(graph, shapes_from(options.get("input_shapes")))
        self._coverage, self._all_followed = Coverage(onnx), True
        self._names = {info.name for info in graph.input}
        takes = (*mnn.executor.inputs, *mnn.executor.optional_inputs)
        extra = [info.name for info in takes if info.name not in self._names]
        self.seeds = extra[:1] if mnn.is_fresh or options.get("random") == "seed-input" else []
        """The file's seed, which every run feeds so that it draws the same numbers each time it is looked into."""
        outputs = [*dict.fromkeys([*(info.name for info in graph.output), *onnx.outputs])]
        optional = list_optional_specs(graph, self.seeds)
        samples = settings.samples
        self.given = None if samples.inputs is None else SampleLoader(samples, self._specs, outputs, optional)

    def __iter__(self) -> Iterator[ReferenceRun]:
        given = self.given
        cases = self._generate_runs() if given is None else map(self._run_given, given)
        for number, case in enumerate(cases):
            if given is None or number < _SAMPLES_FOLLOWED:
                parts = self._coverage.find_new_parts(self.select_onnx_feeds(case.sample.feeds))
                self._coverage.add(parts)
                self._all_followed &= parts is not None
            else:
                self._all_followed = False
            for name in self.seeds:
                case.sample.feeds.setdefault(name, np.array([(self._settings.samples.seed + number) % 2**31], np.int32))
            yield case

    def list_unreached(self) -> list[str]:
        """Return the branches and loop bodies that no run has entered."""
        doubt = "" if self._all_followed else ", as far as the runs were followed"
        return [part + doubt for part in self._coverage.missing]

    def select_onnx_feeds(self, feeds: Feeds) -> Feeds:
        return {name: array for name, array in feeds.items() if name in self._names}

    def _run_given(self, data: Sample) -> ReferenceRun:
        try:
            return ReferenceRun(data, self._onnx.run(self.select_onnx_feeds(data.feeds)))
        except CannotVerifyError as error:
            if not self._fall_back(error):
                advice = self.given.advice if self.given else ""
                raise CannotVerifyError(f"{data.name}: {error}{advice}") from error
        return self._run_given(data)

    def _generate_runs(self) -> Iterator[ReferenceRun]:
        settings = self._settings.samples
        check_requests(settings, self._specs)
        generator = InputGenerator(self._onnx.model.proto.graph, self._specs, settings)
        first, case = self._search(generator, 0, None)
        small = sum(x.size for x in case.sample.feeds.values()) <= _SMALL_INPUT_VALUES
        small &= self._onnx.model.nbytes <= _SMALL_MODEL_BYTES
        count = settings.runs or (1 if not self._specs else len(STYLES) if small else _SHAPES)
        allowed = _find_not_finite(case.outputs)
        yield case
        for run in range(1, count):
            case = self._probe(generator, run, first, allowed) or self._search(generator, run, first)[1]
            yield case
        if not settings.runs and self._specs:
            yield from self._seek_other_branches(generator, count, first, small)

    def _choose_size_set(self, run: int) -> int:
        """Return the number of the set of sizes that a run uses.

        Unless more runs were asked for, later ones return to the first sizes, so that they stay cheap.
        """
        return run if self._settings.samples.runs else run % _SHAPES

    def _choose_style(self, run: int) -> ValueStyle:
        """Return the style of a run's values.

        In half precision a large input overflows whatever the file does, so probes keep to the plain range.
        """
        style = STYLES[run % len(STYLES)]
        return ValueStyle(-0.99, 0.99) if self._settings.precision == "fp16" and style != PLAIN else style

    def _probe(self, generator: InputGenerator, run: int, first: SizesByRole, allowed: set[str]) -> ReferenceRun | None:
        """Make a run in its own style, unless the model rejects it, never ends, or gives NaN or infinity."""
        for _, feeds in generator.propose(self._choose_size_set(run), first, style := self._choose_style(run), run):
            if self._coverage.is_endless(feeds):
                return None
            with suppress(CannotVerifyError):
                case = ReferenceRun(Sample(f"run {run + 1}", feeds, {}), self._onnx.run(feeds), style != PLAIN)
                return case if _find_not_finite(case.outputs) <= allowed else None
        return None

    def _seek_other_branches(
        self, generator: InputGenerator, count: int, first: SizesByRole, small: bool
    ) -> Iterator[ReferenceRun]:
        """Try more values and sizes, and make a run of each set that enters a branch or a loop for the first time."""
        for attempt in range(_BRANCH_TRIES_IF_SMALL if small else _BRANCH_TRIES):
            # Every other style is the one at the thresholds.
            style = self._choose_style(len(STYLES) - 1 - attempt // 2 * (attempt % 2))
            known = None if attempt % 4 > 1 else first
            candidates = generator.propose(attempt // 4 % _SHAPES, known, style, count + attempt)
            for _, feeds in candidates:
                if not self._coverage.missing:
                    return
                if (parts := self._coverage.find_new_parts(feeds)) is None:
                    continue
                if parts:
                    try:
                        outputs = self._onnx.run(feeds)
                    except CannotVerifyError:
                        continue
                    count += 1
                    yield ReferenceRun(Sample(f"run {count}", feeds, {}), outputs, is_probe=True)
                if known or not small:
                    break

    def _search(
        self, generator: InputGenerator, run: int, first: SizesByRole | None
    ) -> tuple[SizesByRole, ReferenceRun]:
        errors = []
        for sizes, feeds in generator.propose(self._choose_size_set(run), first, stream=run):
            try:
                return sizes, ReferenceRun(Sample(f"run {run + 1}", feeds, {}), self._onnx.run(feeds))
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


def _find_not_finite(outputs: dict[str, Any]) -> set[str]:
    floats = {name: y for name, y in outputs.items() if is_numeric(y) and not is_exact(y.dtype)}
    return {name for name, y in floats.items() if np.isnan(y).any() or np.isposinf(y.astype(np.float64)).any()}
