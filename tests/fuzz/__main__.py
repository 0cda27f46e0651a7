"""Convert random graphs, run them on the real runtime, and print each kind of failure as a small test."""

import argparse
import collections
import functools
import gc
import itertools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from tests.fuzz.campaign import reports_of, verdict_on
from tests.fuzz.judging import FAILURES, OUTCOMES
from tests.fuzz.teeth import quirks_shown_by, wrong_value_quirks
from tests.harness.gpus import KERNEL_SETS

SEEDS_IN_A_TASK = 20
LEAST_SHARE_FOUND = 0.9


def parse_options():
    legend = "\n".join(f"  {name:23} {meaning}" for name, meaning in OUTCOMES.items())
    parser = argparse.ArgumentParser(
        "python -m tests.fuzz", None, __doc__, "outcomes:\n" + legend, [], argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("count", type=int, help="how many graphs")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first graph; the others follow it")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    parser.add_argument("--shrink", type=int, default=20, metavar="N", help="print at most N small tests (20)")
    parser.add_argument(
        "--backend",
        action="append",
        default=[],
        choices=["cpu", *KERNEL_SETS],
        help="convert for the target gpu, and run on this; may be repeated, and needs ONNX2MNN_GPU_PYTHONS",
    )
    parser.add_argument("--verbose", action="store_true", help="also say why a graph was not judged")
    parser.add_argument(
        "--teeth",
        nargs="*",
        metavar="QUIRK",
        help="switch off the guard of each wrong-value quirk in turn, or of those named, and stop at its first failure",
    )
    return parser.parse_args()


def fuzz(seeds, options, run):
    counts, failures, where = collections.Counter(), {}, {}
    for seed, verdict in zip(seeds, run(functools.partial(verdict_on, backends=options.backend), seeds)):
        counts[verdict.outcome] += 1
        if verdict.outcome in FAILURES:
            failures[seed], where[seed] = verdict.outcome, verdict.backend
        if verdict.outcome in FAILURES or (options.verbose and verdict.outcome == "unjudged"):
            detail = " ".join(verdict.detail.split())[-200:]
            print(
                f"# seed {seed}, {' on '.join(filter(None, [verdict.outcome, verdict.backend]))}: {detail}", flush=True
            )
    for source in itertools.islice(reports_of(failures, backends=where), options.shrink):
        print(f"\n{source}\n", flush=True)
    print(f"{len(seeds)} graphs from seed {options.seed}:", ", ".join(f"{counts[name]} {name}" for name in OUTCOMES))
    return int(bool(failures))


def measure_teeth(seeds, options, run):
    every = options.teeth or wrong_value_quirks()
    if unknown := set(every) - set(wrong_value_quirks()):
        sys.exit(f"not a wrong-value quirk of the default target: {', '.join(sorted(unknown))}")
    unseen, stride = list(every), 1 if options.jobs == 1 else 2 * SEEDS_IN_A_TASK * options.jobs
    for start in range(0, len(seeds), stride):
        if not unseen:
            break
        some = seeds[start : start + stride]
        for seed, names in zip(some, run(functools.partial(quirks_shown_by, names=list(unseen)), some)):
            for name in filter(unseen.__contains__, names):
                unseen.remove(name)
                print(f"{name:32} found by graph {seed - seeds[0] + 1}, seed {seed}", flush=True)
    found = len(every) - len(unseen)
    print(f"found {found} of {len(every)} quirks ({found / len(every):.0%}); missed: {', '.join(unseen) or 'none'}")
    return int(found < LEAST_SHARE_FOUND * len(every))


def main():
    options = parse_options()
    gc.freeze()  # the collector would scan the imports again and again
    seeds = range(options.seed, options.seed + options.count)
    work = fuzz if options.teeth is None else measure_teeth
    if options.jobs == 1:
        return work(seeds, options, map)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        return work(seeds, options, functools.partial(pool.map, chunksize=SEEDS_IN_A_TASK))


if __name__ == "__main__":
    sys.exit(main())
