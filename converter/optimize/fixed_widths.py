"""Measures the error of `--weight-bits` and `--fp16`, so that a conversion can state it and hold it to a budget."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from onnx2mnn import limits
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
from onnx2mnn.runtime_ref.mnn import MnnExecutor, RuntimeFault
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.writer import Encoded
from onnx2mnn.transforms.backend.plan import Plan
from onnx2mnn.transforms.ir.notes import count_text

GenerateInputs = Callable[[int], Iterable[Feeds]]
"""Proposes generated inputs of ever other sizes for the run with this number."""

_QUICK_BYTES, _QUICK_VALUES, _QUICK_OPS = 64 << 20, 60_000_000, 20_000
"""Without samples, a model is run only if it is this small, and until it has computed so many values or ops."""
_MOST_RUNS, _MOST_PROPOSALS = 16, 6
_GIVE_SAMPLES = "give --inputs to measure it"


class _TooSlow(Exception):
    """The generated runs have used up their work."""


def measure_fixed_width(job: SearchJob, plan: Plan, samples: Sequence[SpooledSample], generate: GenerateInputs) -> None:
    """Note the error of the plan's weights on the samples, or else on generated inputs. Refuse one over the budget."""
    job, budget = job._replace(target=job.target._replace(static=False)), job.program.options.max_error
    try:
        exact = job.compile(Plan(), "pin").net
        if (size := Encoded(exact).size) > (limits.MAX_FILE_BYTES if samples else _QUICK_BYTES):
            raise _TooSlow
        rounded = job.compile(plan, "pin").net
        if Encoded(rounded).size == size and not (budget or samples):
            return  # no weight is rounded
        executor = make_executor(materialize(exact))
        runs = _run_samples(job, executor, samples) if samples else list(_run_generated(executor, generate))
        if not runs:
            raise CannotVerifyError("it gives no numbers on generated inputs")
        del executor
        job.progress("measuring the error of the rounded weights")
        error, _, output = measure_error(make_executor(materialize(rounded)), runs)
    except (_TooSlow, RuntimeFault, CannotVerifyError) as obstacle:
        why = "the model is too large to run quickly" if isinstance(obstacle, _TooSlow) else str(obstacle)
        if budget:
            raise UsageError(printable(f"max_error cannot be checked, because {why}; leave it out")) from None
        advice = "check it with verify" if samples else _GIVE_SAMPLES
        job.notes.add("budget", f"what the rounded weights lose was not measured, because {why}; {advice}")
        return
    inputs = count_text(len(runs), "sample" if samples else "generated input")
    measured = f"the relative error is {error:.3g} on {inputs}, in the output {output}"
    if budget and not error <= budget:
        remedy = "give more bits or a smaller weight_block, or leave the width out so that a search can choose it"
        raise RefusedError(job.program.name, [Problem("limit", f"{measured}, over the budget of {budget:g}", remedy)])
    job.notes.add("budget", measured + (f", within the budget of {budget:g}" if budget else ""))


def _run_samples(job: SearchJob, exact: MnnExecutor, samples: Sequence[SpooledSample]) -> list[StoredSample]:
    runs, left_out, spool = list[StoredSample](), list[str](), Spool()
    for number, (name, read) in enumerate(samples):
        job.progress(format_step("running the samples", number, len(samples)))
        if measures_nothing(outputs := exact.run(read())):
            left_out.append(name)
        else:
            runs.append(StoredSample(read, spool.keep(outputs)))
    need(runs, f"{describe_left_out(left_out)}, which leaves none to measure on; give others")
    note_left_out(job.notes, left_out)
    return runs


def _run_generated(exact: MnnExecutor, generate: GenerateInputs) -> Iterator[StoredSample]:
    """Yield runs on generated inputs for as long as another one seems quick."""
    spent, spool = 0.0, Spool()

    def count_work(_graph: str, _op: object, _name: str, array: Array) -> None:
        nonlocal spent
        if (spent := spent + array.size / _QUICK_VALUES + 1 / _QUICK_OPS) > 1:
            raise _TooSlow

    for run in range(_MOST_RUNS):
        for feeds in itertools.islice(generate(run), _MOST_PROPOSALS):
            with suppress(RuntimeFault):  # the model does not take these sizes
                if not measures_nothing(outputs := exact.run(feeds, observe=count_work)):
                    yield StoredSample(spool.keep(feeds), spool.keep(outputs))
                break
        if spent > 0.1:
            return
