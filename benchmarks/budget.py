"""Compare the file of `--max-error` with the smallest one that a uniform setting gives within the same budget.

A case is a folder from `benchmarks.cases.budgets`. The converter gets its calibration samples. Errors are measured on
the unseen ones, on the MNN runtime against ONNX Runtime, and the uniform setting is chosen on those too. The exit
status is 1 if a file breaks its budget or is not the smaller one.
"""

from __future__ import annotations

import itertools
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import onnx2mnn
from benchmarks.arguments import make_parser
from benchmarks.race import time_process
from tests.harness.folders import Tensors
from tests.harness.onnx_runtime import run_onnxruntime
from tests.harness.runtime import run_on_runtime


def measure_error(path: Path, samples: list[Tensors], expected: list[Tensors]) -> float:
    runs, worst = run_on_runtime(path, samples, timeout=600), 0.0
    for name in expected[0]:
        wanted = [outputs[name].astype(np.float64) for outputs in expected]
        gaps = sum(np.square(run[name] - want).sum() for run, want in zip(runs, wanted))
        worst = max(
            worst, float(np.nan_to_num(np.sqrt(gaps / sum(want.var() * want.size for want in wanted)), nan=np.inf))
        )
    return worst


def compare(case: Path, budget: float, scratch: Path) -> bool:
    model, path = case / "model.onnx", scratch / "model.mnn"
    samples = [dict(np.load(file)) for file in sorted((case / "unseen").glob("*.npz"))]
    expected = run_onnxruntime(onnx.load(model), samples)
    flags = ["--inputs", case / "calibration", f"--max-error={budget}"]
    path.unlink(missing_ok=True)
    seconds, peak = time_process(
        [sys.executable, "-m", "onnx2mnn", "convert", *map(str, [model, "-o", path, *flags])], scratch
    )
    size, error = path.stat().st_size, measure_error(path, samples, expected)

    def within(**options: Any) -> tuple[int, str] | None:
        done = onnx2mnn.convert(model, path, **options)
        return (done.bytes, str(options)) if measure_error(path, samples, expected) <= budget else None

    found = [within(fp16=True) or (onnx2mnn.convert(model, path).bytes, "float32")]
    for block in (None, 64, 32):
        found += itertools.takewhile(bool, (within(weight_bits=bits, weight_block=block) for bits in range(8, 1, -1)))
    uniform, setting = min(found)
    print(
        f"{case.name:12} {size / 2**20:.2f} MiB, error {error:.3f}, in {seconds:.0f} s and {peak:.0f} MiB;"
        f" {size / uniform:.2f} of {uniform / 2**20:.2f} MiB with {setting}",
        flush=True,
    )
    return error <= budget and size < uniform


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--max-error", type=float, default=0.05)
    given = parser.parse_args()
    cases = sorted(path.parent.resolve() for folder in given.folders for path in folder.rglob("calibration"))
    with tempfile.TemporaryDirectory() as scratch:
        passed = [compare(case, given.max_error, Path(scratch)) for case in cases]
    return int(not passed or not all(passed))


if __name__ == "__main__":
    sys.exit(main())
