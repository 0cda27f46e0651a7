"""Measures how the outputs and the random draws of one run compare."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from onnx2mnn.converter.accuracy.compare import TensorComparison, compare, is_exact, is_numeric
from onnx2mnn.converter.samples.given import Sample
from onnx2mnn.converter.verify import draws
from onnx2mnn.converter.verify.report import RunCheck
from onnx2mnn.converter.verify.running import ModelPair
from onnx2mnn.errors import CannotVerifyError, UsageError, printable
from onnx2mnn.runtime_ref.mnn import RuntimeFault
from onnx2mnn.schema.lazy import Array

_REDRAWS = 12  # so many that even one random bit shows
_MANY = 4096  # so many values that two draws are enough


class RunMeasurement(NamedTuple):
    """Holds the checks of one run, and the arrays behind them."""

    checks: list[RunCheck]
    drawn: draws.Drawn
    got: dict[str, Array]
    want: dict[tuple[str, str], Array]
    """By output, and by what it was checked against."""


def measure_run(pair: ModelPair, data: Sample, outputs: dict[str, Any]) -> RunMeasurement:
    """Run the file on one sample, and check its outputs against the ONNX side's `outputs` and any stored ones."""
    missing = [name for name in pair.onnx.outputs if name not in pair.shared_outputs]
    checks = [RunCheck(data.name, name, "onnx", "fail", "the MNN model has no such output") for name in missing]
    try:
        got, drawn = pair.run_mnn(data.feeds)
    except RuntimeFault as fault:
        return RunMeasurement([*checks, RunCheck(data.name, "MNN run", "run", "fail", str(fault))], [], {}, {})
    if odd := [name for name in pair.shared_outputs if not is_numeric(outputs[name])]:
        raise CannotVerifyError(printable(f"the ONNX output {odd[0]} is not a tensor of real numbers"))
    feeds, replay = pair.samples.select_onnx_feeds(data.feeds), draws.Replay(drawn)
    by_chance = functools.cache(lambda: _find_random_outputs(pair, feeds, outputs))
    want = pair.onnx.run(feeds, replay) if drawn else outputs
    wanted = {(name, "onnx"): want[name] for name in pair.shared_outputs}
    for name in pair.shared_outputs:
        check = _make_check(data.name, name, "onnx", got[name], _compare(pair, name, got[name], want[name]))
        unshared = pair.is_random and (replay.improvised or not drawn) and not replay.misshapen
        if unshared and got[name].shape == want[name].shape and name in by_chance():
            check = check._replace(status="unverified", problem="it depends on draws that the file does not name")
        checks.append(check)
        if name in data.expected:
            wanted[name, "stored"] = stored = _read_stored_output(data, name, want[name])
            checks += _check_stored(pair, data.name, name, got[name], want[name], stored, by_chance)
    checks += draws.check_draws(data.name, drawn, replay.misshapen)
    if pair.mnn.is_fresh and len(pair.report.runs) == 1:
        checks += _check_freshness(pair, data)
    if dependent := draws.check_independence(data.name, drawn):
        if pair.mnn.is_ours or by_chance():
            checks.append(dependent)
        else:
            pair.report.warnings.append(f"{dependent.name}: {dependent.problem}")
    return RunMeasurement(checks, drawn, got, wanted)


def _check_freshness(pair: ModelPair, data: Sample) -> list[RunCheck]:
    """Call the file twice without a seed, as an app would, and compare the draws."""
    feeds = {name: array for name, array in data.feeds.items() if name not in pair.samples.seeds}
    try:
        first, second = (pair.run_mnn(feeds)[1] for _ in range(2))
    except RuntimeFault as fault:
        return [RunCheck(data.name, "MNN run", "run", "fail", f"without a seed, {fault}")]
    stale = draws.find_repeated(first, second)
    return [RunCheck(data.name, stale.node, "draws", "fail", "a second call drew the same numbers")] if stale else []


def _read_stored_output(data: Sample, name: str, want: Array) -> Array:
    stored = data.expected[name]
    if not is_numeric(stored):
        raise UsageError(printable(f"{data.name}: the stored output {name} is not a tensor of real numbers"))
    if data.flat and stored.size == want.size:
        stored = stored.reshape(want.shape).astype(np.int64 if is_exact(want.dtype) else want.dtype)
    return stored


def _check_stored(
    pair: ModelPair, run: str, name: str, got: Array, want: Array, stored: Array, by_chance: Callable[[], set[str]]
) -> Iterator[RunCheck]:
    comparison, theirs = _compare(pair, name, got, stored), _compare(pair, name, want, stored)
    if (comparison.problem or theirs.problem) and pair.is_random and name in by_chance():
        pair.report.warnings.append(f"the stored output {name} was made with other random draws, and is not compared")
        return
    if theirs.problem and not pair.is_random:
        cause = f"the ONNX side itself misses the stored output {name}: {theirs.problem}"
        pair.report.warnings.append(f"{run}: {cause}")
    yield _make_check(run, name, "stored", got, comparison)


def _find_random_outputs(pair: ModelPair, feeds: dict[str, Array], outputs: dict[str, Any]) -> set[str]:
    """Return the outputs that change with the draws. Noise that is scaled by zero, or a statistic of it, does not."""
    found: set[str] = set()
    for seed in range(1, _REDRAWS + 1):
        again = pair.onnx.run(feeds, draws.Replay([], seed))
        found.update(name for name in pair.shared_outputs if _compare(pair, name, again[name], outputs[name]).problem)
        if all(name in found or (seed > 1 and again[name].size > _MANY) for name in pair.shared_outputs):
            break
    return found


def _compare(pair: ModelPair, name: str, got: Array, want: Array) -> TensorComparison:
    found = compare(got, want, pair.tolerance_for(name, want.dtype))
    criterion = pair.criterion
    is_met = found.problem and found.max_abs is not None and criterion and criterion.measure_excess(got, want) <= 1
    return found._replace(problem="") if is_met else found


def _make_check(run: str, name: str, against: Any, got: Array, c: TensorComparison) -> RunCheck:
    status: Any = "fail" if c.problem else "pass"
    return RunCheck(run, name, against, status, c.problem, got.shape, c.max_abs, c.max_rel, c.cosine, c.rel_l2)
