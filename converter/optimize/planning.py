"""Chooses the plan of a conversion, by the searches that its options call for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from onnx2mnn.converter.optimize.bit_widths.search import BitWidthSearch, MeasuredFile
from onnx2mnn.converter.optimize.bit_widths.summary import note_summary
from onnx2mnn.converter.optimize.files import PlanPaths
from onnx2mnn.converter.optimize.fixed_width.fitting import fit_fixed_width
from onnx2mnn.converter.optimize.half.repairs import Repairs, describe_repairs
from onnx2mnn.converter.optimize.half.search import choose_float32_ops
from onnx2mnn.converter.optimize.job import SearchJob, SpooledSample
from onnx2mnn.converter.optimize.plan_file import PlanFile, make_plan_file
from onnx2mnn.converter.optimize.sequences import check_half_sequence, run_sequence
from onnx2mnn.converter.optimize.spool import Spool
from onnx2mnn.converter.optimize.stored_samples import measure_error
from onnx2mnn.converter.runners.in_memory import make_executor, materialize
from onnx2mnn.converter.samples.conversion import ConversionSamples
from onnx2mnn.errors import CannotVerifyError, UsageError, printable
from onnx2mnn.option import need
from onnx2mnn.runtime_ref.mnn import RuntimeFault
from onnx2mnn.transforms.backend.plan import Plan
from onnx2mnn.transforms.ir.notes import Notes
from onnx2mnn.transforms.options import INT8_BUDGET

_TIGHTENINGS = 2
_SHARE_OF_WEIGHTS = 0.95
"""The share of a budget that the weights are first fitted to, if half precision is to add its own error."""


class ChosenPlan(NamedTuple):
    """Holds a plan, and what can be saved of the searches for it: the plan's file, and the page."""

    plan: Plan
    toml: bytes = b""
    page: bytes = b""


def choose_plan(
    job: SearchJob, given: ConversionSamples | None, saved: PlanFile | None, files: PlanPaths
) -> ChosenPlan:
    """Return the smallest plan that keeps the budget and holds in the target's precision. `saved` is replayed."""
    options, spool, repairs = job.program.options, Spool(), saved.repairs if saved else None
    read = given.read(job.progress, job.notes) if given else ()
    samples, choices, page = [SpooledSample(name, spool.keep(feeds)) for name, feeds in read], {}, b""
    if samples and job.state:
        job, samples = run_sequence(job, samples)
    if samples and options.is_calibrated:
        search, trial = _choose_widths(job, samples, saved)
        if job.target.may_be_half:
            plan, trial = _fit_half_precision(
                search, trial, samples, None if saved and saved.has_widths else options.max_error, repairs
            )
        else:
            plan = search.make_plan(trial.choices)
        note_summary(search, trial)
        choices = trial.choices
        if files.html:
            from onnx2mnn.converter.optimize.bit_widths.page import render_search_page

            page = render_search_page(search, trial)
    else:
        plan = Plan.from_options(options)
        if given and options.has_fixed_width:
            plan = fit_fixed_width(job, plan, samples, given.generate)
        if job.target.may_be_half:
            plan = choose_float32_ops(job, plan, samples, repairs)
    if plan.holds_in_half and job.sequence:
        plan = check_half_sequence(job, plan)
    if not files.save_plan:
        return ChosenPlan(plan, page=page)
    found = describe_repairs(job, plan) if plan.simulated_graphs and job.target.is_half else None
    need(found or options.is_calibrated, "half precision could not be simulated, so there is no plan to save")
    return ChosenPlan(plan, make_plan_file(choices, options, found).to_toml().encode(), page)


def _choose_widths(
    job: SearchJob, samples: Sequence[SpooledSample], saved: PlanFile | None
) -> tuple[BitWidthSearch, MeasuredFile]:
    try:
        search = BitWidthSearch(job, samples)
    except (RuntimeFault, CannotVerifyError) as error:
        raise UsageError(printable(f"the samples cannot be run ({error}); --weight-bits needs none")) from None
    if saved and saved.has_widths:
        return search, search.replay(saved)
    search.find_costs()
    budget = job.program.options.max_error or INT8_BUDGET
    return search, search.fit_to_budget(budget * (_SHARE_OF_WEIGHTS if job.target.may_be_half else 1))


def _fit_half_precision(
    search: BitWidthSearch,
    trial: MeasuredFile,
    samples: Sequence[SpooledSample],
    budget: float | None,
    repairs: Repairs | None,
) -> tuple[Plan, MeasuredFile]:
    """Return a plan that holds in half precision, and the file that it is based on.

    The arithmetic adds an error of its own, for which the weights leave room if there is any.
    """
    job = search.job._replace(notes=Notes())  # only the last attempt's notes count
    plan = choose_float32_ops(job, search.make_plan(trial.choices), samples, repairs)
    for left in range(_TIGHTENINGS, -1, -1):
        job.progress("measuring the file in simulated half precision")
        half = measure_error(make_executor(materialize(job.compile(plan).net), "fp16"), search.held_out)
        room = (budget or 0) ** 2 - (half.bound**2 - trial.measured.bound**2)
        if not (budget and half.bound > budget and room > 0 and left):
            break
        trial = search.fit_to_budget(0.95 * math.sqrt(room))
        job, plan = _carry_repairs(job, plan, search.make_plan(trial.choices), samples)
    notes, text = search.job.notes, f"in simulated half precision its error is {half.error:.3g}"
    notes.extend(job.notes)
    notes.add("budget", text)
    if half.error <= (job.program.options.max_error or math.inf):
        return plan, trial
    notes.advise_float32(f"the budget: {text}")
    return plan._replace(holds_in_half=False), trial


def _carry_repairs(job: SearchJob, old: Plan, new: Plan, samples: Sequence[SpooledSample]) -> tuple[SearchJob, Plan]:
    """Make a plan with other widths hold: by the old one's repairs if they will do, and else by a new search."""
    if old.holds_in_half:
        with suppress(UsageError):  # the repaired ops may all have gone with the old widths
            attempt = job._replace(notes=Notes())
            if (plan := choose_float32_ops(attempt, new, samples, describe_repairs(job, old))).holds_in_half:
                return attempt, plan
    job = job._replace(notes=Notes())
    return job, choose_float32_ops(job, new, samples)
