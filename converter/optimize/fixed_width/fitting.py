"""Fits the plan of a fixed width to the samples, or else to generated inputs, and measures its error on them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

from onnx2mnn import limits
from onnx2mnn.converter.optimize.bit_widths.float_model import FloatModel
from onnx2mnn.converter.optimize.calibration import NetTracer, Recording, TensorName
from onnx2mnn.converter.optimize.fixed_width.biases import BiasCorrector
from onnx2mnn.converter.optimize.job import SearchJob, SpooledSample, format_step
from onnx2mnn.converter.optimize.spool import Spool
from onnx2mnn.converter.optimize.stored_samples import (
    StoredSample,
    describe_left_out,
    measure_error,
    measures_nothing,
    note_left_out,
)
from onnx2mnn.converter.runners.in_memory import make_executor, materialize
from onnx2mnn.converter.runners.protocol import Feeds
from onnx2mnn.errors import CannotVerifyError, Problem, RefusedError, UsageError, printable
from onnx2mnn.option import need
from onnx2mnn.runtime_ref.mnn import RuntimeFault
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.net import Net
from onnx2mnn.schema.writer import Encoded
from onnx2mnn.transforms.backend.plan import Plan
from onnx2mnn.transforms.ir import Graph
from onnx2mnn.transforms.ir.notes import count_text

GenerateInputs = Callable[[int], Iterable[Feeds]]
"""Proposes generated inputs of ever other sizes for the run with this number."""
_Runs = Iterator[tuple[StoredSample, Recording]]

_QUICK_BYTES, _QUICK_VALUES, _QUICK_OPS = 128 << 20, 60_000_000, 20_000
"""Without samples, a model is run only if it is this small, and if a run computes no more values or ops."""
_MOST_RUNS, _MOST_PROPOSALS, _MOST_WASTED = 16, 6, 4
_GIVE_SAMPLES = "give --inputs to measure it"


class _TooSlow(Exception):
    """The model is too large for the runs to be quick."""


def fit_fixed_width(job: SearchJob, plan: Plan, samples: Sequence[SpooledSample], generate: GenerateInputs) -> Plan:
    """Return the plan with corrected biases, and note its error. Refuse it if that is over the budget."""
    job, budget = job._replace(target=job.target._replace(static=False)), job.program.options.max_error
    try:
        if (size := Encoded(job.compile(Plan(), "pin").net).size) > (
            limits.MAX_FILE_BYTES if samples else _QUICK_BYTES
        ):
            raise _TooSlow
        if not (budget or samples) and Encoded(job.compile(plan, "pin").net).size == size:
            return plan  # no weight is rounded
        plan, runs = _correct_biases(job, plan, samples, generate)
        job.progress("measuring the error of the rounded weights")
        rounded = make_executor(materialize(job.compile(plan, "pin").net))
        halves = [runs[::2], runs[1::2]] if plan.substitutes else [runs]
        error, _, output = max(job.measure_sequence(rounded), *(measure_error(rounded, half) for half in halves))
    except (_TooSlow, RuntimeFault, CannotVerifyError) as obstacle:
        why = "the model is too large to run quickly" if isinstance(obstacle, _TooSlow) else str(obstacle)
        if budget:
            raise UsageError(printable(f"max_error cannot be checked, because {why}; leave it out")) from None
        advice = "check it with verify" if samples else _GIVE_SAMPLES
        job.notes.add("budget", f"what the rounded weights lose was not measured, because {why}; {advice}")
        return plan
    inputs = count_text(len(runs), "sample" if samples else "generated input")
    measured = f"the relative error is {error:.3g} on {inputs}, in the output {output}"
    if budget and not error <= budget:
        remedy = "give more bits or a smaller weight_block, or leave the width out so that a search can choose it"
        raise RefusedError(job.program.name, [Problem("limit", f"{measured}, over the budget of {budget:g}", remedy)])
    job.notes.add("budget", measured + (f", within the budget of {budget:g}" if budget else ""))
    return plan


def _correct_biases(
    job: SearchJob, plan: Plan, samples: Sequence[SpooledSample], generate: GenerateInputs
) -> tuple[Plan, list[StoredSample]]:
    """Run the float32 model, and fit the biases to every second run, so that the others are unseen."""
    model = FloatModel(job)
    corrector, runs = BiasCorrector(job, model, plan), []
    wanted = corrector.sources
    for run, recording in (
        _run_samples(job, model.net, wanted, samples) if samples else _run_generated(model.net, wanted, generate)
    ):
        runs.append(run)
        if len(runs) % 2 == 0 and (samples or _is_image_model(job.program.graph)):
            corrector.observe(recording)
    if not runs:
        raise CannotVerifyError("it gives no numbers on generated inputs")
    job.progress("rounding the weights")
    return corrector.make_plan(), runs


def _is_image_model(graph: Graph) -> bool:
    """Tell whether the model takes only images. To a model of speech, noise is one constant sound, and no guide."""
    shapes = [x.shape or () for x in graph.inputs]
    return all(len(shape) == 4 and {shape[1], shape[3]} & {1, 3, 4} for shape in shapes)


def _run_samples(job: SearchJob, exact: Net, wanted: Container[TensorName], samples: Sequence[SpooledSample]) -> _Runs:
    tracer, left_out, spool = NetTracer(exact), list[str](), Spool()
    for number, (name, read) in enumerate(samples):
        job.progress(format_step("running the samples", number, len(samples)))
        outputs, recording = tracer.record(read(), wanted)
        if measures_nothing(outputs):
            left_out.append(name)
        else:
            yield StoredSample(read, spool.keep(outputs)), recording
    need(len(left_out) < len(samples), f"{describe_left_out(left_out)}, which leaves none to measure on; give others")
    note_left_out(job.notes, left_out)


def _run_generated(exact: Net, wanted: Container[TensorName], generate: GenerateInputs) -> _Runs:
    """Yield two runs on generated inputs, and more for as long as another one seems quick."""
    spent, allowed, refused, spool = 0.0, 0.0, 0, Spool()

    def count_work(array: Array) -> None:
        nonlocal spent
        if (spent := spent + array.size / _QUICK_VALUES + 1 / _QUICK_OPS) > allowed:
            raise _TooSlow

    tracer = NetTracer(exact, on_tensor=count_work)
    for run in range(_MOST_RUNS):
        for feeds in itertools.islice(generate(run), refused, _MOST_PROPOSALS):
            allowed = spent + 1
            try:
                outputs, recording = tracer.record(feeds, wanted)
            except (RuntimeFault, _TooSlow):  # other sizes may do
                refused += 1
                if spent > _MOST_WASTED:
                    raise _TooSlow from None
                continue
            if not measures_nothing(outputs):
                yield StoredSample(spool.keep(feeds), spool.keep(outputs)), recording
            break
        if run and spent > 0.1:
            return
