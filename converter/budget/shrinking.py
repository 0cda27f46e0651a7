"""A conversion with `--max-error`, `--int8` or `--plan`, from the search to what the user is told."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from onnx2mnn.converter.budget.formats import EXACT
from onnx2mnn.converter.budget.plan_file import Plan, plan_of
from onnx2mnn.converter.budget.samples import ENOUGH, Feeds, measure
from onnx2mnn.converter.budget.search import Search, Trial
from onnx2mnn.converter.budget.spool import Spool
from onnx2mnn.converter.runners.in_memory import make_executor, materialize
from onnx2mnn.errors import CannotVerifyError, UsageError, printable
from onnx2mnn.runtime_ref.mnn import RuntimeFault
from onnx2mnn.schema import metadata
from onnx2mnn.schema.net import Net
from onnx2mnn.transforms.ir import Context
from onnx2mnn.transforms.pipeline import Pipeline

_TIGHTENINGS = 2


class Shrunk(NamedTuple):
    net: Net
    plan: str
    page: bytes


def shrunk(
    build: Callable[[Context, Pipeline], Net],
    finish: Callable[[Pipeline], Net],
    feeds: Iterable[Feeds],
    context: Context,
    plan: Plan | None,
    page_title: str | None,
) -> Shrunk:
    """`finish` builds the file in `context`, with any repair for half precision. A page is drawn if it has a title."""
    options, budget = context.options, context.options.max_error
    with Spool() as spool:
        try:
            search = Search(build, feeds, spool, context)
        except (RuntimeFault, CannotVerifyError) as error:
            raise UsageError(printable(f"the samples cannot be run ({error}); --weight-bits needs none")) from None
        if plan:
            trial = search.replay(plan)
        else:
            search.find_costs()
            trial = search.within(budget) if budget else search.mostly_int8()
        net = finish(search.pipeline(trial.choices))
        if options.target == "arm-fp16":
            net, trial = _in_half_precision(search, trial, net, finish, context, None if plan else budget)
        _summarise(search, trial, context)
        page = b""
        if page_title is not None:
            from onnx2mnn.converter.budget.page import budget_page

            page = budget_page(page_title, search, trial, context)
        return Shrunk(net, plan_of(trial.choices, budget, options.int8).text(search.layers), page)


def _in_half_precision(
    search: Search, trial: Trial, net: Net, finish: Callable[[Pipeline], Net], context: Context, budget: float | None
) -> tuple[Net, Trial]:
    """The arithmetic adds an error of its own, for which the weights leave room if there is any."""
    for left in range(_TIGHTENINGS, -1, -1):
        context.progress("measuring the file in simulated half precision")
        half = measure(make_executor(materialize(net), "fp16"), search.samples.held_out)
        room = (budget or 0) ** 2 - (half.bound**2 - trial.measured.bound**2)
        if not (budget and half.bound > budget and room > 0 and left):
            break
        trial = search.within(0.95 * math.sqrt(room))
        context.restart()
        net = finish(search.pipeline(trial.choices))
    text = f"in simulated half precision its error is {half.error:.3g}"
    context.note("budget", text)
    if half.error > (context.options.max_error or math.inf):
        context.needs_float32(f"the budget: {text}", "")
        metadata.amend(net, precision="fp32")
    return net, trial


def _summarise(search: Search, trial: Trial, context: Context) -> None:
    samples, budget, (error, bound, output) = search.samples, context.options.max_error, trial.measured
    held = f"{len(samples.held_out)} held-out sample{'s' * (len(samples.held_out) > 1)}"
    against = f", {'within' if error <= budget else 'OVER'} the budget of {budget:g}" if budget else ""
    context.note("budget", f"the error of {output} is {error:.3g} on {held} (likely under {bound:.3g}){against}")
    if samples.total < ENOUGH:
        text = f"{samples.total} samples are few, so other inputs may well have a larger error; give {ENOUGH} or more"
        context.note("budget", text)
    if not search.layers:
        context.note("budget", "it has no float weights that are large enough to round")
        return
    _note_formats(search, trial, context)
    if search.costs and budget and all(form == EXACT for form in trial.choices.values()):
        text = "no rounding keeps the budget; if an output jumps, as indices do, choose earlier ones with --outputs"
        context.note("budget", text)
    squares = search.squares(trial)
    if total := sum(squares.values()):
        worst = [layer for layer in sorted(squares, key=squares.__getitem__, reverse=True)[:3] if squares[layer]]
        parts = [f"{layer.node} ({trial.choices[layer]}, {squares[layer] / total:.0%})" for layer in worst]
        context.note("budget", f"most of the squared error comes from {', '.join(parts)}")
    for layer in search.layers:
        if layer not in search.calibration.rounders:
            context.note("budget", "no sample reaches these weights, so they are left as they are", layer.node)


def _note_formats(search: Search, trial: Trial, context: Context) -> None:
    counts, work = Counter[int](), search.calibration.work
    for layer, form in trial.choices.items():
        counts[min(form.bits, layer.exact_bits)] += layer.values.size
    shares = [
        f"{counts[bits] / counts.total():.0%} in {bits}"
        for bits in sorted(counts)
        if counts[bits] * 200 > counts.total()
    ]
    context.note("budget", f"the weights are stored with {', '.join(shares)} bits")
    if context.options.int8:
        quantised = [layer for layer, form in trial.choices.items() if form.int8]
        share = sum(work[layer] for layer in quantised) / max(sum(work.values()), 1)
        context.note("budget", f"{len(quantised)} layers run in int8, with {share:.0%} of the multiply-adds by weights")
