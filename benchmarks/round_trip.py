"""Judge the way back: convert each case to MNN, convert that to ONNX, run it on ONNX Runtime, compare.

Cases are those of judge.py. A case counts if it converts to MNN; with --peer, if MNN's converter converts it and its
file gives the expected values on the MNN runtime. The result must pass the full check of onnx.checker, and from our
own files it must have the original's input and output types.
"""

from __future__ import annotations

import argparse
import collections
import gc
import importlib
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import onnx

import onnx2mnn
from benchmarks import judge
from benchmarks.arguments import make_parser
from tests.harness.folders import settings_of
from tests.harness.round_trip import REFUSED, UNLOADABLE, come_back, runner_of

OUTCOMES = {
    "match": "ONNX Runtime gave the expected values",
    "unloadable": "ONNX Runtime has no kernel for an input or output type, and onnx.reference gave the expected values",
    "refused": "to-onnx refused the file",
    "wrong": "the result is invalid, does not run, or gives other values",
    "skipped": "there is no right .mnn file to start from",
}


def round_trip(case: Path) -> tuple[Path, str, str]:
    settings = settings_of(case)
    with tempfile.TemporaryDirectory() as scratch:
        model, log = Path(scratch, "model.mnn"), Path(scratch, "log")
        args = [*([] if OPTIONS.peer else settings.get("args", [])), *OPTIONS.arg]
        status, said = judge.run_in_child(lambda: CONVERT(case / "model.onnx", model, args), log, OPTIONS.timeout)
        if not status and OPTIONS.peer:
            status, said = judge.run_in_child(
                lambda: judge.run_and_compare(case, model, settings), log, OPTIONS.timeout
            )
        if status:
            return case, "skipped", ""
        status, said = judge.run_in_child(
            lambda: come_back(case, model, settings, OPTIONS.opset, not OPTIONS.peer, not OPTIONS.unoptimised),
            log,
            OPTIONS.timeout,
        )
    outcome = {0: "match", REFUSED: "refused", UNLOADABLE: "unloadable"}.get(status, "wrong")
    return case, outcome, judge.find_last_line(said) or (f"status {status}" if outcome == "wrong" else "")


def warm_up() -> None:
    """Load once, before the forks, what every case would load again."""
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
    with tempfile.TemporaryDirectory() as scratch:
        converted = onnx2mnn.convert(onnx.parser.parse_model(text), Path(scratch, "model.mnn"))
        runner_of(onnx2mnn.to_onnx(converted.path).path)
    importlib.import_module("MNN" if OPTIONS.peer else "onnx2mnn.converter.cli.convert")
    gc.freeze()


def parse_options() -> argparse.Namespace:
    parser = make_parser(__doc__, OUTCOMES)
    parser.add_argument("--peer", action="store_true", help="start from the files of MNN's own converter")
    parser.add_argument("-k", default="", metavar="TEXT", help="only cases whose path contains TEXT")
    parser.add_argument("--arg", action="append", default=[], help="extra flag for the converter, as --arg=--fp16")
    parser.add_argument("--opset", type=int, help="the opset to convert back to")
    parser.add_argument("--unoptimised", action="store_true", help="turn ONNX Runtime's graph optimisations off")
    parser.add_argument("--min-pass", type=float, default=1.0, help="share that must match (default: all)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--timeout", type=int, default=600, help="seconds for each step of a case")
    return parser.parse_args()


if __name__ == "__main__":
    OPTIONS = parse_options()
    CONVERT = judge.load_peer() if OPTIONS.peer else judge.load_product()
    warm_up()
    found = {path.parent.resolve() for folder in OPTIONS.folders for path in folder.rglob("model.onnx")}
    cases = sorted(case for case in found if OPTIONS.k in str(case) and not (case / "expect.json").exists())
    counts = collections.Counter()
    with multiprocessing.get_context("fork").Pool(OPTIONS.jobs) as pool:
        for case, outcome, detail in pool.imap(round_trip, cases):
            counts[outcome] += 1
            if outcome in ("refused", "wrong"):
                print(f"{outcome:8} {case.parent.name}/{case.name}  {detail}", flush=True)
    total = counts.total() - counts["skipped"]
    if not total:
        sys.exit("no case gave a .mnn file to start from")
    print(
        f"{counts['match']}/{total} pass ({counts['match'] / total:.1%}): "
        + ", ".join(f"{counts[o]} {o}" for o in OUTCOMES)
    )
    sys.exit(int(counts["wrong"] > 0 or counts["match"] < OPTIONS.min_pass * total))
