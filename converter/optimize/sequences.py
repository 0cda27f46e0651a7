"""Turns the samples of a model with state into whole samples, and into a sequence on which an error can build up."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress

from onnx2mnn.converter.accuracy.criteria import Criterion
from onnx2mnn.converter.optimize.job import SearchJob, SpooledSample, format_step
from onnx2mnn.converter.optimize.spool import Spool
from onnx2mnn.converter.optimize.stored_samples import StoredSample, measures_nothing, run_steps
from onnx2mnn.converter.runners.in_memory import make_executor, materialize
from onnx2mnn.converter.runners.state import SEQUENCE_STEPS, StateCarrier
from onnx2mnn.errors import CannotVerifyError, UsageError, printable
from onnx2mnn.runtime_ref.mnn import MnnExecutor, RuntimeFault
from onnx2mnn.schema.net import Net
from onnx2mnn.transforms.backend.plan import Plan


def run_sequence(job: SearchJob, samples: Sequence[SpooledSample]) -> tuple[SearchJob, list[SpooledSample]]:
    """Return the job with its sequence, and the samples with the state that the float32 model gives them.

    Samples that leave out the state are the sequence. If none does, their other inputs are strung together.
    """
    exact = job._replace(target=job.target._replace(static=False)).compile(Plan(), "pin")
    executor, carrier, spool = make_executor(materialize(exact.net)), StateCarrier(job.state), Spool()
    if all(carrier.is_whole(sample.read()) for sample in samples):
        return job._replace(sequence=_string_together(job, executor, samples)), list(samples)
    whole, steps = [], []
    for number, (name, read) in enumerate(samples):
        job.progress(format_step("running the sequence", number, len(samples)))
        try:
            outputs = executor.run(feeds := carrier.complete(read()))
        except (RuntimeFault, CannotVerifyError) as error:
            raise UsageError(printable(f"{name} does not run on the state so far ({error}); give it its own")) from None
        carrier.advance(outputs)
        whole.append(SpooledSample(name, spool.keep(feeds)))
        steps.append(StoredSample(read, spool.keep({} if measures_nothing(outputs) else outputs)))
    return job._replace(sequence=steps), whole


def _string_together(job: SearchJob, executor: MnnExecutor, samples: Sequence[SpooledSample]) -> list[StoredSample]:
    """Run the samples in turn on the model's own state, for as long as they fit it."""
    carrier, spool, steps = StateCarrier(job.state), Spool(), list[StoredSample]()
    with suppress(RuntimeFault, CannotVerifyError):
        for sample in itertools.islice(itertools.cycle(samples), SEQUENCE_STEPS):
            job.progress(format_step("running a sequence", len(steps), SEQUENCE_STEPS))
            feeds = carrier.strip(sample.read())
            if measures_nothing(outputs := executor.run(carrier.complete(feeds))):
                break
            carrier.advance(outputs)
            steps.append(StoredSample(spool.keep(feeds), spool.keep(outputs)))
    if len(steps) < 2:
        remedy = "give samples in their order, and leave the state out of all but the first"
        job.notes.add("state", f"no sequence was measured, since these samples do not follow each other; {remedy}")
    return steps


def check_half_sequence(job: SearchJob, plan: Plan) -> Plan:
    """Return the plan, which holds in half precision only if its error does not build up through the state."""
    job.progress("simulating the sequence in half precision")
    net, budget = materialize(job.compile(plan).net), job.program.options.max_error
    holds = job.measure_sequence(make_executor(net, "fp16")).error <= budget if budget else _meets_criterion(job, net)
    if holds:
        return plan
    job.notes.advise_float32(f"an error that builds up through the state in {len(job.sequence)} steps")
    return plan._replace(holds_in_half=False)


def _meets_criterion(job: SearchJob, net: Net) -> bool:
    """Tell whether each step in half precision is close enough to the same file's step in float32."""
    criterion = Criterion.for_net(net)
    half, exact = (run_steps(make_executor(net, kind), job.sequence, job.state) for kind in ("fp16", "fp32"))
    with suppress(RuntimeFault, CannotVerifyError):
        return all(
            criterion.measure_excess(got[name], y) <= 1 for got, want in zip(half, exact) for name, y in want.items()
        )
    return False
