"""Tells the user what a search for bit widths has chosen, and what error that gives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial

from onnx2mnn.converter.optimize.bit_widths.search import BitWidthSearch, MeasuredFile
from onnx2mnn.converter.optimize.bit_widths.statistics import ENOUGH
from onnx2mnn.transforms.backend.plan import EXACT


def note_summary(search: BitWidthSearch, trial: MeasuredFile) -> None:
    samples, budget, (error, bound, output) = search.statistics, search.job.program.options.max_error, trial.measured
    held = f"{len(samples.held_out)} held-out sample{'s' * (len(samples.held_out) > 1)}"
    against = f", {'within' if error <= budget else 'OVER'} the budget of {budget:g}" if budget else ""
    note = partial(search.job.notes.add, "budget")
    note(f"the error of {output} is {error:.3g} on {held} (likely under {bound:.3g}){against}")
    if (total := len(samples.fitting) + len(samples.held_out)) < ENOUGH:
        note(f"{total} samples are few, so other inputs may well have a larger error; give {ENOUGH} or more")
    if not search.layers:
        note("it has no float weights that are large enough to round")
        return
    _note_formats(search, trial, note)
    if search.costs and budget and all(form == EXACT for form in trial.choices.values()):
        note("no rounding keeps the budget; if an output jumps, as indices do, choose earlier ones with --outputs")
    squares = search.list_squared_errors(trial)
    if whole := sum(squares.values()):
        worst = [layer for layer in sorted(squares, key=squares.__getitem__, reverse=True)[:3] if squares[layer]]
        parts = [f"{layer.node} ({trial.choices[layer]}, {squares[layer] / whole:.0%})" for layer in worst]
        note(f"most of the squared error comes from {', '.join(parts)}")
    for layer in search.layers:
        if layer not in search.statistics.quantizers:
            note("no sample reaches these weights, so they are left as they are", layer.node)


def _note_formats(search: BitWidthSearch, trial: MeasuredFile, note: Callable[[str], None]) -> None:
    counts, work = Counter[int](), search.statistics.work
    for layer, form in trial.choices.items():
        counts[min(form.bits, layer.exact_bits)] += layer.values.size
    total = counts.total()
    shares = [f"{count / total:.0%} in {bits}" for bits, count in sorted(counts.items()) if count * 200 > total]
    note(f"the weights are stored with {', '.join(shares)} bits")
    if search.job.program.options.int8:
        quantised = [layer for layer, form in trial.choices.items() if form.int8]
        share = sum(work[layer] for layer in quantised) / max(sum(work.values()), 1)
        gained = f"{len(quantised)} layers run in int8, with {share:.0%} of the multiply-adds by weights"
        note(gained if quantised else "no layer is faster in int8 within the budget, so --int8 gains nothing")
