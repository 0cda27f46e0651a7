"""Time `onnx2mnn verify --inputs` on the bundled executors and on the real engines.

A case is a folder with a `model.onnx` and `test_data_set_N` folders. Each time is the best of several whole commands,
start-up included. The exit status is 1 if the bundled executors take more than five times as long.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx2mnn

ENGINES = {"bundled": ("reference", "reference"), "real": ("onnxruntime", "mnn")}
LIMIT = 5


def time_verify(case: Path, converted: Path, onnx_engine: str, mnn_engine: str) -> float:
    files = [str(case / "model.onnx"), str(converted), "--inputs", str(case)]
    engines = ["--onnx-engine", onnx_engine, "--mnn-engine", mnn_engine]
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "onnx2mnn", "verify", *files, *engines], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    options, ratios = parser.parse_args(), []
    for case in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            converted = onnx2mnn.convert(case / "model.onnx", Path(folder, "model.mnn")).path
            rounds = [
                [time_verify(case, converted, *pair) for pair in ENGINES.values()] for _ in range(options.repeats)
            ]
        bundled, real = map(min, zip(*rounds))
        ratios.append(bundled / real)
        print(f"{case.name}: bundled {bundled:.2f} s, real {real:.2f} s, ratio {ratios[-1]:.2f}", flush=True)
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
