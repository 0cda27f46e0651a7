"""Tells the user what a search for bit widths has chosen, and what error that gives."""

from __future__ import annotations

from collections import Counter

from onnx2mnn.converter.optimize.bit_widths.samples import ENOUGH
from onnx2mnn.converter.optimize.bit_widths.search import BitWidthSearch, Trial
from onnx2mnn.transforms.backend.plan import EXACT


def note_summary(search: BitWidthSearch, trial: Trial) -> None:
    samples, budget, (error, bound, output) = search.samples, search.job.program.options.max_error, trial.measured
    held = f"{len(samples.held_out)} held-out sample{'s' * (len(samples.held_out) > 1)}"
    against = f", {'within' if error <= budget else 'OVER'} the budget of {budget:g}" if budget else ""
    search.job.notes.add(
        "budget", f"the error of {output} is {error:.3g} on {held} (likely under {bound:.3g}){against}"
    )
    if samples.total < ENOUGH:
        text = f"{samples.total} samples are few, so other inputs may well have a larger error; give {ENOUGH} or more"
        search.job.notes.add("budget", text)
    if not search.layers:
        search.job.notes.add("budget", "it has no float weights that are large enough to round")
        return
    _note_formats(search, trial)
    if search.costs and budget and all(form == EXACT for form in trial.choices.values()):
        text = "no rounding keeps the budget; if an output jumps, as indices do, choose earlier ones with --outputs"
        search.job.notes.add("budget", text)
    squares = search.squares(trial)
    if total := sum(squares.values()):
        worst = [layer for layer in sorted(squares, key=squares.__getitem__, reverse=True)[:3] if squares[layer]]
        parts = [f"{layer.node} ({trial.choices[layer]}, {squares[layer] / total:.0%})" for layer in worst]
        search.job.notes.add("budget", f"most of the squared error comes from {', '.join(parts)}")
    for layer in search.layers:
        if layer not in search.statistics.rounders:
            search.job.notes.add("budget", "no sample reaches these weights, so they are left as they are", layer.node)


def _note_formats(search: BitWidthSearch, trial: Trial) -> None:
    counts, work = Counter[int](), search.statistics.work
    for layer, form in trial.choices.items():
        counts[min(form.bits, layer.exact_bits)] += layer.values.size
    shares = [
        f"{counts[bits] / counts.total():.0%} in {bits}"
        for bits in sorted(counts)
        if counts[bits] * 200 > counts.total()
    ]
    search.job.notes.add("budget", f"the weights are stored with {', '.join(shares)} bits")
    if search.job.program.options.int8:
        quantised = [layer for layer, form in trial.choices.items() if form.int8]
        share = sum(work[layer] for layer in quantised) / max(sum(work.values()), 1)
        search.job.notes.add(
            "budget", f"{len(quantised)} layers run in int8, with {share:.0%} of the multiply-adds by weights"
        )
