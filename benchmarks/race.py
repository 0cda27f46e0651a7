"""Race onnx2mnn against MNN's own converter on judge cases, in alternation, and print ratios (ours / theirs).

  convert   wall time of the whole process, start-up included
  memory    peak resident set of that process (mapped file pages count while they are resident)
  size      bytes written
  latency   inference time of the converted model on the MNN runtime, one thread, first data set

A case that MNN's converter cannot convert and run is left out of the means; one that we cannot fails the race.
Whether the values are right is for judge.py to say.
"""

from __future__ import annotations

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.harness import peer
from tests.harness.folders import cases_in
from tests.harness.peer import EXACT_GELU

FIGURES = ("convert", "memory", "size", "latency")


def case_bytes(case: Path) -> int:
    return sum(file.stat().st_size for file in case.iterdir() if file.is_file())


def time_process(command: list[str], folder: Path) -> tuple[float, float]:
    """Return wall seconds and peak MiB."""
    usage = folder / "usage"
    start = time.perf_counter()
    subprocess.run(["/usr/bin/time", "-f", "%M", "-o", str(usage), *command], cwd=folder, capture_output=True)
    return time.perf_counter() - start, int(usage.read_text().split()[-1]) / 1024


def print_latencies(case: Path, models: list[Path]) -> None:
    import MNN

    from tests.harness.folders import read_tensors
    from tests.harness.runtime import to_variable

    feeds = dict(read_tensors(case / "test_data_set_0", "input"))
    outputs = [name for name, _ in read_tensors(case / "test_data_set_0", "output")]
    runs = []
    for model in models:
        info = MNN.nn.load_module_from_file(str(model), [], []).get_info()
        module = MNN.nn.load_module_from_file(str(model), info["inputNames"], outputs, thread_num=1)
        runs.append((module, [to_variable(feeds[n], v.dtype) for n, v in zip(info["inputNames"], info["inputs"])]))
    times: list[list[float]] = [[] for _ in runs]
    deadline = time.perf_counter() + 4
    while len(times[0]) < 6 or (time.perf_counter() < deadline and len(times[0]) < 500):
        for (module, variables), seconds in list(zip(runs, times))[:: -1 if len(times[0]) % 2 else 1]:
            start = time.perf_counter()
            if len(module.forward(variables)) != len(outputs):
                sys.exit(1)
            seconds.append(time.perf_counter() - start)
    print("\nlatencies", json.dumps([statistics.median(seconds[1:]) for seconds in times]))


def race(case: Path, options: argparse.Namespace) -> dict[str, tuple[float, float]] | str:
    """Return each figure as (ours, theirs), or the side that failed."""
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
        timer = [sys.executable, "-m", "benchmarks.race", str(case), "--latency-of"]
        timed = subprocess.run([*timer, *models], capture_output=True)
        lines = [line for line in timed.stdout.decode(errors="replace").splitlines() if line.startswith("latencies ")]
        if not lines:
            return "ours" if subprocess.run([*timer, models[0]], capture_output=True).returncode else "theirs"
    ours, theirs = ([statistics.median(column) for column in zip(*taken)] for taken in samples)
    latency = [1000 * seconds for seconds in json.loads(lines[0].split(" ", 1)[1])]
    return dict(zip(FIGURES, [(ours[0], theirs[0]), (ours[1], theirs[1]), tuple(sizes), tuple(latency)]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, help="cases, or folders that hold cases")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--args", default="", help="extra flags for onnx2mnn, as --args=--fp16")
    parser.add_argument("--peer-args", default=EXACT_GELU, help=f"flags for MNN's converter (default: {EXACT_GELU})")
    parser.add_argument("--min-mb", type=float, default=0, help="leave out cases whose model is smaller")
    parser.add_argument("--max", action="append", default=[], metavar="FIGURE=RATIO", help="limit on a geometric mean")
    parser.add_argument("--worst", action="append", default=[], metavar="FIGURE=RATIO", help="limit on every case")
    parser.add_argument("--latency-of", nargs="+", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.latency_of:
        print_latencies(options.folders[0], options.latency_of)
        return 0

    ratios: dict[str, list[float]] = {figure: [] for figure in FIGURES}
    failures = 0
    print(
        f"{'ours / theirs':28}"
        + "".join(f"{title:>28}" for title in ("convert s", "peak MiB", "size MiB", "latency ms"))
    )
    for case in cases_in(options.folders):
        if case_bytes(case) < options.min_mb * 2**20:
            continue
        result = race(case, options)
        if isinstance(result, str):
            print(f"{case.name:28}  {result} did not convert and run it", flush=True)
            failures += result == "ours"
            continue
        for figure, (ours, theirs) in result.items():
            ratios[figure].append(ours / theirs)
        cells = (f"{ours:.2f} / {theirs:.2f} = {ours / theirs:.2f}" for ours, theirs in result.values())
        print(f"{case.name:28}" + "".join(f"{cell:>28}" for cell in cells), flush=True)
    if not ratios["convert"]:
        print("no case was converted and run by both")
        return 1
    means = {figure: statistics.geometric_mean(values) for figure, values in ratios.items()}
    summary = ", ".join(f"{figure} {means[figure]:.2f} (worst {max(ratios[figure]):.2f})" for figure in FIGURES)
    print(f"geometric means over {len(ratios['convert'])} cases: {summary}; we failed {failures}")
    over = [means[figure] > float(ratio) for figure, ratio in (limit.split("=") for limit in options.max)]
    over += [max(ratios[figure]) > float(ratio) for figure, ratio in (limit.split("=") for limit in options.worst)]
    return int(failures > 0 or any(over))


if __name__ == "__main__":
    sys.exit(main())
