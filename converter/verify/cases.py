"""Gives each run its inputs, and finds an ONNX engine that can run them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from onnx2mnn.converter.accuracy.compare import is_exact, is_numeric
from onnx2mnn.converter.runners.models import RunnableMnn, RunnableOnnx
from onnx2mnn.converter.runners.protocol import Feeds
from onnx2mnn.converter.runners.state import SEQUENCE_STEPS, StateCarrier
from onnx2mnn.converter.samples.generated import PLAIN, STYLES, InputGenerator, ValueStyle, check_requests
from onnx2mnn.converter.samples.given import Sample
from onnx2mnn.converter.samples.loader import SampleLoader, list_input_specs, list_optional_specs
from onnx2mnn.converter.samples.sizes import SizesByRole
from onnx2mnn.converter.verify.coverage import Coverage
from onnx2mnn.converter.verify.settings import Settings
from onnx2mnn.errors import CannotVerifyError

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
    carried: Collection[str] = ()
    """The inputs that are outputs of the run before."""


class CaseSource:
    """Yields each sample with its ONNX outputs. `notes` gets a line if the bundled executor has to take over."""

    def __init__(self, onnx: RunnableOnnx, mnn: RunnableMnn, settings: Settings, notes: list[str]) -> None:
        self._onnx, self._settings, self._notes = onnx, settings, notes
        graph, options = onnx.model.proto.graph, mnn.options
        self._specs = list_input_specs(graph)
        self._coverage, self._all_followed = Coverage(onnx), True
        self._state, self._steps = mnn.state, 0
        self._names = {info.name for info in graph.input}
        takes = (*mnn.executor.inputs, *mnn.executor.optional_inputs)
        extra = [info.name for info in takes if info.name not in self._names]
        self.seeds = extra[:1] if mnn.is_fresh or options.get("random") == "seed-input" else []
        """The file's seed, which every run feeds so that it draws the same numbers each time it is looked into."""
        outputs = [*dict.fromkeys([*(info.name for info in graph.output), *onnx.outputs])]
        optional = list_optional_specs(graph, self.seeds)
        samples = settings.samples
        self.given = (
            None if samples.inputs is None else SampleLoader(samples, self._specs, outputs, optional, mnn.state)
        )

    def __iter__(self) -> Iterator[ReferenceRun]:
        given = self.given
        cases = self._generate_runs() if given is None else self._run_samples(given)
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
        """Return the branches and loop bodies that no run has entered, and the state if no run has carried it."""
        doubt = "" if self._all_followed else ", as far as the runs were followed"
        remedy = "give samples in their order, and leave the state out of all but the first"
        sequence = [f"a sequence of calls; {remedy}"] if self._state and not self._steps else []
        return [*(part + doubt for part in self._coverage.missing), *sequence]

    def select_onnx_feeds(self, feeds: Feeds) -> Feeds:
        return {name: array for name, array in feeds.items() if name in self._names}

    def _run_samples(self, given: SampleLoader) -> Iterator[ReferenceRun]:
        """Run the user's samples. Unless they are a sequence, their inputs other than the state then make one."""
        carrier, kept = StateCarrier(self._state), list[Feeds]()
        for number, data in enumerate(given):
            yield self._run_step(carrier, data, is_first=not number)
            kept += [carrier.strip(data.feeds)] if self._state and number < SEQUENCE_STEPS else []
        if not self._steps:
            yield from self._run_sequence(itertools.cycle(kept))

    def _run_step(self, carrier: StateCarrier, data: Sample, is_first: bool, is_given: bool = True) -> ReferenceRun:
        """Run one call on the ONNX model's state so far."""
        feeds = carrier.complete(data.feeds)
        whole = data._replace(feeds=feeds)
        case = (
            self._run_given(whole) if is_given else ReferenceRun(whole, self._onnx.run(self.select_onnx_feeds(feeds)))
        )
        carrier.advance(case.outputs)
        carried = set() if is_first else feeds.keys() - data.feeds.keys()
        self._steps += bool(carried)
        return case._replace(carried=carried)

    def _run_sequence(self, calls: Iterable[Feeds]) -> Iterator[ReferenceRun]:
        """Make up a sequence from the start of the state. It ends early if a call does not fit the state so far."""
        carrier = StateCarrier(self._state)
        for step, feeds in zip(range(SEQUENCE_STEPS if self._state else 0), calls):
            try:
                case = self._run_step(
                    carrier, Sample(f"step {step + 1}", carrier.strip(feeds), {}), not step, is_given=False
                )
            except CannotVerifyError:
                return
            if _find_not_finite(case.outputs):
                return
            yield case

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
        yield from self._run_sequence(next(generator.propose(0, first, stream=k))[1] for k in itertools.count(count))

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
