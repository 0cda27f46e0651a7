"""Decides which misses of a run may be put down to rounding, and what the report then says of them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from onnx2mnn.converter.accuracy.compare import compare, is_exact
from onnx2mnn.converter.accuracy.criteria import CALIBRATED, FULL, INT8_KERNELS, Accuracy
from onnx2mnn.converter.verify.diagnosis.proof import Miss, Proof, Prover
from onnx2mnn.converter.verify.diagnosis.spread import find_within_spread
from onnx2mnn.converter.verify.diagnosis.tracing import PairedRun
from onnx2mnn.converter.verify.measuring import RunMeasurement
from onnx2mnn.converter.verify.policy import has_user_tolerance
from onnx2mnn.converter.verify.report import Excuse, RunCheck
from onnx2mnn.converter.verify.running import ModelPair
from onnx2mnn.errors import CannotVerifyError

_CAUSES: dict[Excuse, str] = {
    "near-tie": "operands that agree to within rounding fall on different sides of a tie{at}",
    "winograd": "the runtime's Winograd convolutions round coarsely{at}, and with direct ones the file passes",
    "chaos": "the model amplifies it: noise of the size of rounding moves ONNX's own output as far",
    "lossy": "only nodes with rounded weights add to the error, and these generated values are unusual",
    "spread": "the model is quantised, and ONNX Runtime's own optimised and plain results lie as far apart",
    "stored": "the file matches the stored output",
}


def excuse_misses(pair: ModelPair, run: PairedRun, measured: RunMeasurement, is_probe: bool) -> list[RunCheck]:
    """Return the run's checks, where a miss proved to be rounding has its excuse, and passes unless strict."""
    checks = list(measured.checks)
    failed = {at: check for at, check in enumerate(checks) if check.status == "fail"}
    comparable = all((check.name, check.against) in measured.want for check in failed.values())
    if not failed or not comparable or pair.settings.precision == "fp16":  # its rounding is what is being asked about
        return checks
    if any(check.max_abs == math.inf for check in failed.values()):  # NaN or infinity, on one side only
        return checks
    misses = [Miss(c.name, measured.got[c.name], measured.want[c.name, c.against]) for c in failed.values()]
    stored = {check.name for check in checks if (check.against, check.status) == ("stored", "pass")}
    with suppress(CannotVerifyError):
        for (at, check), proof in zip(failed.items(), _find_proofs(pair, run, misses, is_probe, stored)):
            if proof:
                checks[at] = check._replace(status="fail" if pair.settings.strict else "pass", excuse=proof.excuse)
                if not any(other.excuse == proof.excuse and other.name == check.name for other in pair.report.checks):
                    cause = _CAUSES[proof.excuse].format(at=f", first at {proof.node}" if proof.node else "")
                    other = "the stored output" if check.against == "stored" else "the ONNX side"
                    parts = f"rounding alone parts {check.name} from {other} ({check.problem})"
                    pair.report.warnings.append(f"{check.run}: {parts}: {cause}")
    return checks


def _find_proofs(
    pair: ModelPair, run: PairedRun, misses: list[Miss], is_probe: bool, stored: set[str]
) -> list[Proof | None]:
    """Return a proof for each miss, or None. `stored` names the outputs that match their stored values."""
    within = [
        is_near and not _is_held_to_given(pair, miss)
        for is_near, miss in zip(find_within_spread(pair, run.feeds, misses), misses)
    ]
    if all(within):
        return [Proof("spread")] * len(misses)
    is_full = [pair.find_accuracy(miss.name, np.dtype(np.float32)) is FULL for miss in misses]
    proofs: dict[bool, Iterator[Proof | None]] = {}
    for full in set(is_full):  # an output that no lossy weight reaches gets no allowance for them
        group = [miss for miss, kind in zip(misses, is_full) if kind == full]
        proofs[full] = iter(_find_proofs_at(FULL if full else pair.accuracy, pair, run, group, is_probe, stored))
    return [next(proofs[full]) for full in is_full]


def _find_proofs_at(
    reached: Accuracy, pair: ModelPair, run: PairedRun, misses: list[Miss], is_probe: bool, stored: set[str]
) -> list[Proof | None]:
    names = {miss.name for miss in misses}
    accuracy = FULL if reached is INT8_KERNELS else reached  # those kernels differ only by ties
    prover = Prover(run, lambda *value: pair.find_accuracy(*value).tolerance, accuracy.rounding)
    given = [_is_held_to_given(pair, miss) for miss in misses]
    is_unusual = is_probe or (pair.mnn.is_calibrated and pair.settings.samples.inputs is None)
    if is_unusual and reached is not FULL and not any(given):
        exact = Prover(run, pair.tolerance_for, FULL.rounding)
        unbounded = CALIBRATED._replace(rounding=math.inf)  # far outside the samples, int8 may lose everything
        own = [unbounded if x is CALIBRATED and is_probe else x for x in pair.op_accuracies]
        if exact.walk_if_sound(names, own):
            return [Proof("lossy")] * len(misses)
    if accuracy.tolerance.rel_l2 is not None:  # on any other inputs, quantised weights must keep to their limit
        return [None] * len(misses)
    if stored >= names and prover.walk_if_sound(names):  # neither side is the truth, so the stored outputs decide
        return [Proof("stored")] * len(misses)
    if not any(given):
        prover = Prover(run, pair.tolerance_for, accuracy.rounding)
    return [
        proof if proof and (not held or (proof.excuse == "near-tie" and _misses_default(pair, miss))) else None
        for miss, held, proof in zip(misses, given, prover.prove(misses))
    ]


def _is_held_to_given(pair: ModelPair, miss: Miss) -> bool:
    """Tell whether the user has said how much rounding an output may have. Only a near tie may then exceed that."""
    is_limited = has_user_tolerance(pair.settings) or "rel_l2" in pair.find_limits(miss.name)
    return is_limited and not is_exact(miss.want.dtype)


def _misses_default(pair: ModelPair, miss: Miss) -> bool:
    return bool(compare(miss.got, miss.want, pair.find_accuracy(miss.name, miss.want.dtype).tolerance).problem)
