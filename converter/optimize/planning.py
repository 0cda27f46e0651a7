"""Chooses the plan of a conversion, by the searches that its options call for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from onnx2mnn.converter.optimize.bit_widths.search import BitWidthSearch, MeasuredFile
from onnx2mnn.converter.optimize.bit_widths.summary import note_summary
from onnx2mnn.converter.optimize.fixed_widths import measure_fixed_width
from onnx2mnn.converter.optimize.half.search import choose_float32_ops
from onnx2mnn.converter.optimize.job import SearchJob, SpooledSample
from onnx2mnn.converter.optimize.plan_file import PlanFile, make_plan_file
from onnx2mnn.converter.optimize.spool import Spool
from onnx2mnn.converter.optimize.stored_samples import measure_error
from onnx2mnn.converter.runners.in_memory import make_executor, materialize
from onnx2mnn.converter.samples.conversion import ConversionSamples
from onnx2mnn.errors import CannotVerifyError, UsageError, printable
from onnx2mnn.runtime_ref.mnn import RuntimeFault
from onnx2mnn.transforms.backend.plan import Plan
from onnx2mnn.transforms.ir.notes import Notes
from onnx2mnn.transforms.options import INT8_BUDGET

_TIGHTENINGS = 2


class ChosenPlan(NamedTuple):
    """Holds a plan, and what a search for bit widths can save of it: its file, and its page."""

    plan: Plan
    toml: bytes = b""
    page: bytes = b""


def choose_plan(
    job: SearchJob, given: ConversionSamples | None, saved: PlanFile | None, draws_page: bool
) -> ChosenPlan:
    """Return the smallest plan that keeps the budget and holds in the target's precision. `saved` is replayed."""
    options, spool = job.program.options, Spool()
    read = given.read(job.progress, job.notes) if given else ()
    samples = [SpooledSample(name, spool.keep(feeds)) for name, feeds in read]
    if not (samples and options.is_calibrated):
        plan = Plan.from_options(options)
        if given and options.has_fixed_width:
            measure_fixed_width(job, plan, samples, given.generate)
        return ChosenPlan(choose_float32_ops(job, plan, samples) if job.target.is_half else plan)
    try:
        search = BitWidthSearch(job, samples)
    except (RuntimeFault, CannotVerifyError) as error:
        raise UsageError(printable(f"the samples cannot be run ({error}); --weight-bits needs none")) from None
    if saved:
        trial = search.replay(saved)
    else:
        search.find_costs()
        trial = search.fit_to_budget(options.max_error or INT8_BUDGET)
    plan = search.make_plan(trial.choices)
    if job.target.is_half:
        plan, trial = _fit_half_precision(search, trial, samples, None if saved else options.max_error)
    note_summary(search, trial)
    chosen = ChosenPlan(plan, make_plan_file(trial.choices, options.max_error, options.int8).to_toml().encode())
    if draws_page:
        from onnx2mnn.converter.optimize.bit_widths.page import render_search_page

        return chosen._replace(page=render_search_page(search, trial))
    return chosen


def _fit_half_precision(
    search: BitWidthSearch, trial: MeasuredFile, samples: Sequence[SpooledSample], budget: float | None
) -> tuple[Plan, MeasuredFile]:
    """Return a plan that holds in half precision, and the file that it is based on.

    The arithmetic adds an error of its own, for which the weights leave room if there is any.
    """
    for left in range(_TIGHTENINGS, -1, -1):
        job = search.job._replace(notes=Notes())  # only the last attempt's notes count
        plan = choose_float32_ops(job, search.make_plan(trial.choices), samples)
        job.progress("measuring the file in simulated half precision")
        half = measure_error(make_executor(materialize(job.compile(plan).net), "fp16"), search.held_out)
        room = (budget or 0) ** 2 - (half.bound**2 - trial.measured.bound**2)
        if not (budget and half.bound > budget and room > 0 and left):
            break
        trial = search.fit_to_budget(0.95 * math.sqrt(room))
    notes, text = search.job.notes, f"in simulated half precision its error is {half.error:.3g}"
    notes.extend(job.notes)
    notes.add("budget", text)
    if half.error <= (job.program.options.max_error or math.inf):
        return plan, trial
    notes.advise_float32(f"the budget: {text}")
    return plan._replace(holds_in_half=False), trial
