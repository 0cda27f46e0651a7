"""Judge an ONNX-to-MNN converter: convert each case, run it on the real MNN runtime, compare.

`tests/harness/folders.py` describes a case. The judge shares no code with the converter. It needs onnx, numpy and MNN,
and a system with fork.
"""

from __future__ import annotations

import argparse
import collections
import ctypes
import importlib
import json
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


from benchmarks.arguments import make_parser
from tests.harness.folders import MISMATCH, difference, read_tensors, settings_of
from tests.harness.runtime import M_PERTURB, from_variable, to_variable

OUTCOMES = {
    "match": "converted, and the MNN runtime gave the expected values",
    "refused": "not converted, with a message and no output file",
    "wrong": "converted, but the MNN runtime gave other values or shapes",
    "unrunnable": "converted, but the MNN runtime failed, crashed or hung on the file",
    "crash": "the converter crashed, hung or printed a traceback",
}
MEMORY_CAP = 16 << 30

Converter = Callable[[Path, Path, list[str]], int]


def load_product() -> Converter:
    scripts = entry_points(group="console_scripts", name="onnx2mnn")
    if not scripts:
        sys.exit("onnx2mnn is not installed in this environment")
    main = next(iter(scripts)).load()
    importlib.import_module("onnx2mnn.converter.api")  # once, before the forks
    importlib.import_module("onnx2mnn.transforms.frontend.registry").builtin_registry().claims("", "If")

    def convert(source: Path, target: Path, args: list[str]) -> int:
        sys.argv = ["onnx2mnn", "convert", str(source), "-o", str(target), *args]
        return main() or 0

    return convert


def load_peer() -> Converter:
    # The native module, not the `mnnconvert` script: that one runs pip and uploads usage logs.
    import _tools

    def convert(source: Path, target: Path, args: list[str]) -> int:
        _tools.mnnconvert(["mnnconvert", "-f", "ONNX", "--modelFile", str(source), "--MNNModel", str(target), *args])
        return 0 if target.exists() else 1

    return convert


def run_in_child(job: Callable[[], int], log: Path, seconds: int) -> tuple[int, str]:
    """Run `job` in a forked process. Return its exit status (negative for a signal) and its output."""
    pid = os.fork()
    if pid == 0:
        status = 1
        try:
            os.chdir(log.parent)
            descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            os.dup2(descriptor, 1)
            os.dup2(descriptor, 2)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
            multiprocessing.current_process()._config["daemon"] = False  # the job may start workers
            signal.alarm(seconds)
            status = job()
        except SystemExit as stop:
            status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            ctypes.CDLL(None).fflush(None)
            os._exit(status)
    _, wait_status = os.waitpid(pid, 0)
    return os.waitstatus_to_exitcode(wait_status), log.read_text(errors="replace")


def run_and_compare(case: Path, model: Path, settings: dict) -> int:
    import MNN

    # Fresh pages are zero, so a model that reads memory it never wrote would pass here and fail in a real app.
    ctypes.CDLL(None).mallopt(M_PERTURB, 0xBD)
    data_sets = sorted(case.glob("test_data_set_*"))
    if not data_sets:
        raise RuntimeError("converted a case that has no right answer")
    declared = MNN.nn.load_module_from_file(str(model), [], []).get_info()
    dtypes = {name: v.dtype for name, v in zip(declared["inputNames"], declared["inputs"])}
    output_names = [name for name, _ in read_tensors(data_sets[0], "output")]
    if missing := set(output_names) - set(declared["outputNames"]):
        raise RuntimeError(f"the file does not declare the outputs {sorted(missing)}")
    # One module for every data set: a model with dynamic shapes must survive a change of shape.
    module = MNN.nn.load_module_from_file(str(model), list(dtypes), output_names)
    for data_set in data_sets:
        feeds = dict(read_tensors(data_set, "input"))
        results = module.forward([to_variable(feeds[name], dtype) for name, dtype in dtypes.items()])
        results = results if isinstance(results, list) else [results]
        if len(results) != len(output_names):
            raise RuntimeError(f"the runtime returned {len(results)} of {len(output_names)} outputs")
        for result, (name, want) in zip(results, read_tensors(data_set, "output")):
            if problem := difference(from_variable(result), want, settings):
                print(f"{data_set.name} {name}: {problem}")
                return MISMATCH
    return 0


def find_last_line(text: str) -> str:
    lines = [line.strip() for line in text.splitlines() if line.strip() and "The device supports" not in line]
    return lines[-1][:200] if lines else ""


def judge(case: Path) -> dict:
    settings = settings_of(case)
    with tempfile.TemporaryDirectory() as scratch:
        model, log = Path(scratch, "model.mnn"), Path(scratch, "log")
        args = [*settings.get("args", []), *OPTIONS.arg]
        status, said = run_in_child(lambda: CONVERT(case / "model.onnx", model, args), log, OPTIONS.timeout)
        if status < 0 or "Traceback (most recent call last)" in said or (status == 0) != model.exists():
            outcome = "crash"
        elif status:
            outcome = "refused"
        else:
            status, said = run_in_child(lambda: run_and_compare(case, model, settings), log, OPTIONS.timeout)
            outcome = {0: "match", MISMATCH: "wrong"}.get(status, "unrunnable")
    detail = signal.Signals(-status).name if status < 0 else "" if outcome == "match" else find_last_line(said)
    passed = outcome == "match" or (outcome == "refused" and bool(settings.get("refusal_ok")))
    return {"case": f"{case.parent.name}/{case.name}", "outcome": outcome, "passed": passed, "detail": detail}


def parse_options() -> argparse.Namespace:
    parser = make_parser(__doc__, OUTCOMES)
    parser.add_argument("--peer", action="store_true", help="judge MNN's own converter instead of onnx2mnn")
    parser.add_argument("-k", default="", metavar="TEXT", help="only cases whose path contains TEXT")
    parser.add_argument("--arg", action="append", default=[], help="extra flag for the converter, as --arg=--fp16")
    parser.add_argument("--min-pass", type=float, default=1.0, help="share that must pass (default: all)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--timeout", type=int, default=120, help="seconds for each step of a case")
    parser.add_argument("--json", type=Path, help="write every result to this file")
    parser.add_argument("--quiet", action="store_true", help="print only the summary")
    return parser.parse_args()


if __name__ == "__main__":
    OPTIONS = parse_options()
    CONVERT = load_peer() if OPTIONS.peer else load_product()
    import MNN  # noqa: F401  (imported once, before the forks)

    found = {path.parent.resolve() for folder in OPTIONS.folders for path in folder.rglob("model.onnx")}
    found = {case for case in found if not (case / "expect.json").exists()}  # those are for refusals.py
    cases = sorted(case for case in found if OPTIONS.k in str(case))
    if not cases:
        sys.exit("no cases found")
    with multiprocessing.get_context("fork").Pool(OPTIONS.jobs) as pool:
        results = []
        for result in pool.imap(judge, cases):
            results.append(result)
            if not result["passed"] and not OPTIONS.quiet:
                print(f"{result['outcome']:10} {result['case']}  {result['detail']}", flush=True)
    if OPTIONS.json:
        OPTIONS.json.write_text(json.dumps(results, indent=1))
    counts = collections.Counter(result["outcome"] for result in results)
    passed = sum(result["passed"] for result in results)
    print(
        f"{passed}/{len(results)} pass ({passed / len(results):.1%}): "
        + ", ".join(f"{counts[o]} {o}" for o in OUTCOMES)
    )
    lied = counts["wrong"] + counts["unrunnable"] + counts["crash"]
    sys.exit(int(lied > 0 or passed < OPTIONS.min_pass * len(results)))
