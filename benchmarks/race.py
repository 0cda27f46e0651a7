"""Race onnx2mnn against MNN's own converter on judge cases, in alternation, and print ratios (ours / theirs).

  convert   wall time of the whole process, start-up included
  memory    peak resident set of that process (mapped file pages count while they are resident)
  size      bytes written
  latency   inference time of the converted model on the MNN runtime, pinned to one thread, on the first data set
  cold      time of loading it and making the first call, in a new process
  resident  what running it adds to that process's peak resident set

The last two columns are ONNX Runtime's latency on one thread, with its ratio to the peer's, and the share of our file's
time that convolutions and matrix products take. The figures of a running file come from `onnx2mnn.bench`.

A case that MNN's converter cannot convert and run is left out of the means; one that we cannot fails the race.
Whether the values are right is for judge.py to say.
"""

from __future__ import annotations

import argparse
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import onnx2mnn
from benchmarks.arguments import make_parser
from tests.harness import peer
from tests.harness.folders import cases_in
from tests.harness.peer import EXACT_GELU

FIGURES = ("convert", "memory", "size", "latency", "cold", "resident")
TITLES = ("convert s", "peak MiB", "size MiB", "latency ms", "cold ms", "resident MiB")


def count_case_bytes(case: Path) -> int:
    return sum(file.stat().st_size for file in case.iterdir() if file.is_file())


def time_process(command: list[str], folder: Path) -> tuple[float, float]:
    """Return wall seconds and peak MiB."""
    usage = folder / "usage"
    start = time.perf_counter()
    subprocess.run(["/usr/bin/time", "-f", "%M", "-o", str(usage), *command], cwd=folder, capture_output=True)
    return time.perf_counter() - start, int(usage.read_text().split()[-1]) / 1024


def format_product_share(result: onnx2mnn.Benchmark) -> str:
    products = sum(row.ms for row in result.op_types if re.match("Conv|Deconv|Depthwise|(Batch)?MatMul", row.type))
    return f"{products / sum(row.ms for row in result.op_types):.0%}" if result.op_types else ""


def list_runtime_costs(timing) -> tuple[float, float, float]:
    """Return the latency and the cold start in milliseconds, and the resident MiB."""
    resident = (timing.peak_memory_bytes - timing.idle_memory_bytes) / 2**20
    return timing.latency_ms, timing.load_ms + timing.first_call_ms, resident


class Result(NamedTuple):
    figures: dict[str, tuple[float, float]]
    """Each as (ours, theirs)."""
    onnxruntime_ms: float
    product_share: str


def race(case: Path, options: argparse.Namespace) -> Result | str:
    """Return the figures, or the side that failed."""
    source = str(case / "model.onnx")
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, "ours"), Path(scratch, "theirs")]
        commands = [
            ["onnx2mnn", "convert", source, "-o", "model.mnn", *shlex.split(options.args)],
            peer.command(Path(source), Path("model.mnn"), *shlex.split(options.peer_args)),
        ]
        samples: list[list[tuple[float, float]]] = [[], []]
        for _ in range(options.rounds):
            for command, folder, taken in zip(commands, folders, samples):
                folder.mkdir(exist_ok=True)
                for old in folder.glob("model.mnn*"):
                    old.unlink()
                taken.append(time_process(command, folder))
                if not (folder / "model.mnn").exists():
                    return folder.name
        sizes = [sum(file.stat().st_size for file in folder.glob("model.mnn*")) / 2**20 for folder in folders]
        models = [str(folder / "model.mnn") for folder in folders]
        inputs = case / "test_data_set_0"
        try:
            timed = onnx2mnn.bench(*models, source, inputs=inputs, seconds=options.seconds)
        except onnx2mnn.Onnx2MnnError as error:
            return "theirs" if models[1] in str(error) else "ours"
    ours, theirs = ([statistics.median(column) for column in zip(*taken)] for taken in samples)
    peer_timing, onnxruntime_timing = timed.others
    pairs = zip((*ours, sizes[0], *list_runtime_costs(timed)), (*theirs, sizes[1], *list_runtime_costs(peer_timing)))
    return Result(dict(zip(FIGURES, pairs)), onnxruntime_timing.latency_ms, format_product_share(timed))


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2, help="how long each model is called for")
    parser.add_argument("--args", default="", help="extra flags for onnx2mnn, as --args=--fp16")
    parser.add_argument("--peer-args", default=EXACT_GELU, help=f"flags for MNN's converter (default: {EXACT_GELU})")
    parser.add_argument("--min-mb", type=float, default=0, help="leave out cases whose model is smaller")
    parser.add_argument("--max", action="append", default=[], metavar="FIGURE=RATIO", help="limit on a geometric mean")
    parser.add_argument("--worst", action="append", default=[], metavar="FIGURE=RATIO", help="limit on every case")
    options = parser.parse_args()

    ratios: dict[str, list[float]] = {figure: [] for figure in FIGURES}
    onnxruntime_ratios, failures = [], 0
    print(
        f"{'ours / theirs':28}"
        + "".join(f"{title:>28}" for title in TITLES)
        + f"{'ONNX Runtime ms':>20}{'products':>10}"
    )
    for case in cases_in(options.folders):
        if count_case_bytes(case) < options.min_mb * 2**20:
            continue
        result = race(case, options)
        if isinstance(result, str):
            print(f"{case.name:28}  {result} did not convert and run it", flush=True)
            failures += result == "ours"
            continue
        for figure, (ours, theirs) in result.figures.items():
            ratios[figure].append(ours / theirs)
        cells = (f"{ours:.2f} / {theirs:.2f} = {ours / theirs:.2f}" for ours, theirs in result.figures.values())
        onnxruntime_ratios.append(result.onnxruntime_ms / result.figures["latency"][1])
        last = f"{f'{result.onnxruntime_ms:.2f} = {onnxruntime_ratios[-1]:.2f}':>20}{result.product_share:>10}"
        print(f"{case.name:28}" + "".join(f"{cell:>28}" for cell in cells) + last, flush=True)
    if not ratios["convert"]:
        print("no case was converted and run by both")
        return 1
    means = {figure: statistics.geometric_mean(values) for figure, values in ratios.items()}
    summary = ", ".join(f"{figure} {means[figure]:.2f} (worst {max(ratios[figure]):.2f})" for figure in FIGURES)
    print(f"geometric means over {len(ratios['convert'])} cases: {summary}; we failed {failures}")
    print(f"ONNX Runtime's latency over that of the peer's files: {statistics.geometric_mean(onnxruntime_ratios):.2f}")
    over = [means[figure] > float(ratio) for figure, ratio in (limit.split("=") for limit in options.max)]
    over += [max(ratios[figure]) > float(ratio) for figure, ratio in (limit.split("=") for limit in options.worst)]
    return int(failures > 0 or any(over))


if __name__ == "__main__":
    sys.exit(main())
