"""Plant faults in models, convert them, and see whether `verify` fails each file against the true model.

A case is a folder with a `model.onnx` and `test_data_set_N` folders. `verify` gets no data: it generates its inputs.
The data is for ONNX Runtime, which tells whether a mutant still runs, and whether it changes any output. The exit
status is 1 if an unmutated file fails, or if too few faults are caught or traced to their node.
"""

import argparse
import sys
import tempfile
import zlib
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx

import onnx2mnn
from benchmarks.faults import KINDS, list_sites
from onnx2mnn.converter.io.child import ChildFailure
from onnx2mnn.converter.runners.protocol import RunSettings
from onnx2mnn.converter.runners.real import start_engine
from onnx2mnn.onnx_graphs import all_graphs, all_nodes
from tests.harness.folders import cases_in, read_tensors, settings_of

ENGINES = {"real": {}, "bundled": {"onnx_engine": "reference", "mnn_engine": "reference"}}
LEAST_FAULTS, LEAST_CAUGHT, LEAST_NAMED = 500, 0.98, 0.9
LARGE_BYTES, TIMEOUT, ATTEMPTS_PER_FAULT = 1 << 19, 20, 12
ROUNDING = 1e-6  # of an output's largest value
LONGEST_SPAN = 8  # the report prints no more names


class Oracle:
    """ONNX Runtime on a case's own data, and on that data scaled, negated and shuffled."""

    def __init__(self, runner, case, model, rng):
        self._runner, self._names = runner, [output.name for output in model.graph.output]
        stored = [dict(read_tensors(folder, "input")) for folder in sorted(case.glob("test_data_set_*"))]
        varied = [{name: _vary(x, factor, rng) for name, x in stored[0].items()} for factor in (-1, 0.01, 10, 100)]
        self._samples, self._stored = [*stored, *varied], len(stored)
        self._expected = self._run(model, self._samples)
        self._samples = [feeds if y else None for feeds, y in zip(self._samples, self._expected)]

    def sees_a_change(self, mutant):
        """Tell whether any output differs, or None if the mutant is no valid model: it must run on the stored data."""
        found = self._run(mutant, self._samples)
        if not all(found[: self._stored]):
            return None
        pairs = [(got, want) for got, want in zip(found, self._expected) if want]
        return any(not got or not all(_is_same(got[name], want[name]) for name in want) for got, want in pairs)

    def _run(self, model, samples):
        found = [None] * len(samples)
        try:
            self._runner.load(model.SerializeToString(), RunSettings())
        except ChildFailure:
            return found
        for at, feeds in enumerate(samples):
            try:
                found[at] = feeds is not None and self._runner.run(feeds, self._names)
            except ChildFailure:
                if at < self._stored:
                    break
        return found


def _vary(x, factor, rng):
    shuffled = rng.permutation(x.reshape(-1)).reshape(x.shape)
    return np.asarray(shuffled * factor, x.dtype) if x.dtype.kind == "f" and x.size > 3 else shuffled


def _is_same(got, want):
    if got.shape != want.shape or want.dtype.kind != "f":
        return np.array_equal(got, want)
    peak = np.abs(want[np.abs(want) < 1e4]).max(initial=0)
    return np.allclose(got, want, ROUNDING, ROUNDING * peak, equal_nan=True)


def load_named_model(case):
    """Return the model with a name on every node, and without the inner shapes that a fault would contradict."""
    model = onnx.load(case / "model.onnx")
    for number, node in enumerate(all_nodes(model.graph.node)):
        node.name = f"{node.op_type}_{number}"
    for graph in all_graphs(model.graph):
        del graph.value_info[:]
    model.ir_version = max(model.ir_version, 4)
    return model


def generate_mutants(model, rng):
    """Yield (kind, the node's names, mutant) without end, taking the kinds in turn."""
    while True:
        for kind in rng.permutation(KINDS):
            mutant = onnx.ModelProto()
            mutant.CopyFrom(model)
            places = list(list_sites(mutant.graph, rng))
            for at in rng.permutation(len(places)):
                site, name = places[at]
                if getattr(site, kind)():
                    yield str(kind), (site.node.name, name), mutant
                    break
            else:
                yield str(kind), (), None


def grade_report(report, names):
    """Tell how well a report names the node with the planted fault.

    A node in a subgraph may be named by the If or Loop around it, and a call by a node of its function.
    """
    found = report.first_divergence
    if report.status != "fail":
        return "missed"
    if found and found.node.partition("/")[0] in names:
        return "named"
    return "in span" if found and any(x.partition("/")[0] in names for x in found.span[:LONGEST_SPAN]) else "elsewhere"


def run_trials(case, runner, folder, options):
    """Yield (kind, outcome, details) for the unmutated model, and then for each fault."""
    rng = np.random.default_rng([options.seed, zlib.crc32(case.name.encode())])
    model, source, file = load_named_model(case), folder / "model.onnx", folder / "model.mnn"
    onnx.save(model, source)

    def verified(converted):
        onnx2mnn.convert(converted, file)
        return onnx2mnn.verify(source, file, timeout=TIMEOUT, **ENGINES[options.engines])

    report = verified(model)
    yield "unmutated", report.status, "" if report.ok else report.summary
    if settings_of(case).get("random") or not report.ok:  # two runs of a random model differ, mutated or not
        return
    left = options.per_large if model.ByteSize() > LARGE_BYTES else options.per_small
    oracle, seen = Oracle(runner, case, model, rng), set()
    for _, (kind, names, mutant) in zip(range(left * ATTEMPTS_PER_FAULT), generate_mutants(model, rng)):
        if mutant is None or (key := zlib.crc32(mutant.SerializeToString())) in seen:
            continue
        seen.add(key)
        if (changes := oracle.sees_a_change(mutant)) is None:
            continue
        try:
            report = verified(mutant)
        except (onnx2mnn.RefusedError, onnx2mnn.BadFileError):
            continue
        found = report.first_divergence
        if not changes and not any(check.status == "fail" and check.against != "weights" for check in report.checks):
            yield kind, "no change", ""
            continue
        result, where = grade_report(report, names), f"{found.kind} at {found.node}" if found else report.summary
        yield kind, result, "" if result == "named" else f"{names[0]}: {where}"
        if not (left := left - 1):
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--per-small", type=int, default=8, help="faults in each small model")
    parser.add_argument("--per-large", type=int, default=21, help="faults in each model of more than 512 KiB")
    parser.add_argument("--engines", choices=ENGINES, default="real")
    parser.add_argument("--seed", type=int, default=0)
    options, counts = parser.parse_args(), defaultdict(Counter)
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(start_engine("onnxruntime", TIMEOUT)) as runner,
    ):
        for case in cases_in(options.cases):
            for kind, result, details in run_trials(case, runner, Path(folder), options):
                counts[kind][result] += 1
                if details:
                    print(f"{case.name}: {kind}: {result}: {details}", flush=True)
    clean = counts.pop("unmutated")
    total = sum(counts.values(), Counter())
    for kind, found in [*sorted(counts.items()), ("all", total)]:
        print(f"{kind:10}", ", ".join(f"{found[word]} {word}" for word in ("named", "in span", "elsewhere", "missed")))
    faults = total.total() - total["no change"]
    caught, named = 1 - total["missed"] / faults, (total["named"] + total["in span"]) / faults
    print(
        f"{faults} faults, after leaving out {total['no change']} that change no output: {caught:.1%} fail, "
        f"{named:.1%} with the node named ({total['named'] / faults:.1%} as the likeliest); "
        f"{clean['fail']} of {clean.total()} unmutated files fail"
    )
    return int(faults < LEAST_FAULTS or caught < LEAST_CAUGHT or named < LEAST_NAMED or clean["fail"] > 0)


if __name__ == "__main__":
    sys.exit(main())
