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

import numpy as np
import onnx
from onnx import helper

import onnx2mnn
from benchmarks import judge

OUTCOMES = {
    "match": "ONNX Runtime gave the expected values",
    "unloadable": "ONNX Runtime has no kernel for an input or output type, and onnx.reference gave the expected values",
    "refused": "to-onnx refused the file",
    "wrong": "the result is invalid, does not run, or gives other values",
    "skipped": "there is no right .mnn file to start from",
}
REFUSED, UNLOADABLE = 4, 5  # exit statuses of the step back


def _with_numpy_ports(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime's Python API carries only NumPy's own types, so the others are cast at the model's edge."""
    graph = model.graph
    for position, port in enumerate([*graph.input, *graph.output]):
        tensor = port.type.tensor_type
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if dtype.isbuiltin != 1:
            inner, own = port.name, tensor.elem_type
            port.name = f"{inner} (cast)"
            tensor.elem_type = onnx.TensorProto.FLOAT if "float" in dtype.name else onnx.TensorProto.INT32
            if position < len(graph.input):
                unsaturated = {"saturate": 0} if "float8" in dtype.name else {}
                graph.node.insert(0, helper.make_node("Cast", [port.name], [inner], to=own, **unsaturated))
            else:
                graph.node.append(helper.make_node("Cast", [inner], [port.name], to=tensor.elem_type))
    return model


def _runner(path: Path, optimise: bool = True):
    """A function from feeds to outputs, and whether it is ONNX Runtime."""
    import onnxruntime

    model = onnx.load(path, load_external_data=False)
    ports = [*model.graph.input, *model.graph.output]
    dtypes = {port.name: helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type) for port in ports}
    inputs, outputs = [port.name for port in model.graph.input], [port.name for port in model.graph.output]
    exotic = any(dtype.isbuiltin != 1 for dtype in dtypes.values())
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(
            _with_numpy_ports(model).SerializeToString() if exotic else path, options
        )
    except Exception:
        if not exotic:
            raise
        from onnx.reference import ReferenceEvaluator

        evaluator = ReferenceEvaluator(str(path))
        return lambda feeds: dict(zip(outputs, evaluator.run(None, {name: feeds[name] for name in inputs}))), False
    del model

    def run(feeds):
        given = {}
        for name, port in zip(inputs, session.get_inputs()):
            dtype = dtypes[name] if port.name == name else np.float32 if "float" in port.type else np.int32
            if feeds[name].dtype.kind in "iu" and dtype == np.int32:  # as an app feeds MNN
                feeds[name] = np.clip(feeds[name].astype(np.float64), -(2**31), 2**31 - 1)
            given[port.name] = np.asarray(feeds[name]).astype(dtype)
        with np.errstate(all="ignore"):
            return {name: y.astype(dtypes[name]) for name, y in zip(outputs, session.run(None, given))}

    return run, True


def _types(graph: onnx.GraphProto) -> dict[str, int]:
    return {port.name: port.type.tensor_type.elem_type for port in [*graph.input, *graph.output]}


def come_back(
    case: Path, converted: Path, settings: dict, opset: int | None = None, ours: bool = True, optimise: bool = True
) -> int:
    """Convert `converted` to ONNX beside it, and compare. Returns 0, `REFUSED`, `UNLOADABLE` or `judge.MISMATCH`."""
    try:
        path = onnx2mnn.to_onnx(converted, converted.with_name("back.onnx"), opset=opset).path
    except onnx2mnn.RefusedError as refused:
        print(f"{refused.problems[0].operator}: {refused.problems[0].cause}")
        return REFUSED
    onnx.checker.check_model(path, full_check=True)
    if ours:
        declared = _types(onnx.load(case / "model.onnx", load_external_data=False).graph)
        kept = _types(onnx.load(path, load_external_data=False).graph)
        if changed := [name for name, kind in kept.items() if declared.get(name, kind) not in (0, kind)]:
            print(f"the type of {changed[0]} has changed")
            return judge.MISMATCH
    run, on_runtime = _runner(path, optimise)
    for data_set in sorted(case.glob("test_data_set_*")):
        results = run(dict(judge.read_tensors(data_set, "input")))
        for name, want in judge.read_tensors(data_set, "output"):
            if problem := judge.difference(results[name], want, settings):
                print(f"{data_set.name} {name}: {problem}")
                return judge.MISMATCH
    return 0 if on_runtime else UNLOADABLE


def round_trip(case: Path) -> tuple[Path, str, str]:
    settings = judge.settings_of(case)
    with tempfile.TemporaryDirectory() as scratch:
        model, log = Path(scratch, "model.mnn"), Path(scratch, "log")
        args = [*([] if OPTIONS.peer else settings.get("args", [])), *OPTIONS.arg]
        status, said = judge.in_child(lambda: CONVERT(case / "model.onnx", model, args), log, OPTIONS.timeout)
        if not status and OPTIONS.peer:
            status, said = judge.in_child(lambda: judge.run_and_compare(case, model, settings), log, OPTIONS.timeout)
        if status:
            return case, "skipped", ""
        status, said = judge.in_child(
            lambda: come_back(case, model, settings, OPTIONS.opset, not OPTIONS.peer, not OPTIONS.unoptimised),
            log,
            OPTIONS.timeout,
        )
    outcome = {0: "match", REFUSED: "refused", UNLOADABLE: "unloadable"}.get(status, "wrong")
    return case, outcome, judge.last_line(said) or (f"status {status}" if outcome == "wrong" else "")


def warm_up() -> None:
    """Load once, before the forks, what every case would load again."""
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
    with tempfile.TemporaryDirectory() as scratch:
        converted = onnx2mnn.convert(onnx.parser.parse_model(text), Path(scratch, "model.mnn"))
        _runner(onnx2mnn.to_onnx(converted.path).path)
    importlib.import_module("MNN" if OPTIONS.peer else "onnx2mnn.converter.cli.convert")
    gc.freeze()


def parse_options() -> argparse.Namespace:
    legend = "\n".join(f"  {name:11} {meaning}" for name, meaning in OUTCOMES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="outcomes:\n" + legend, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", nargs="+", type=Path, help="cases, or folders that hold cases")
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
