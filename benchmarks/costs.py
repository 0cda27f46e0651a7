"""Measure the time and peak memory of converting each case, beside those of `python -c "import onnx"`, run in turn.

This is for what race.py cannot show: models that are too small for the peer's time to matter, or too large for it.
"""

from __future__ import annotations

import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.arguments import make_parser
from benchmarks.race import count_case_bytes, time_process
from tests.harness.folders import cases_in


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--max-mb", type=float, default=float("inf"), help="leave out cases whose model is larger")
    options = parser.parse_args()
    for case in cases_in(options.folders):
        if count_case_bytes(case) > options.max_mb * 2**20:
            continue
        convert = ["onnx2mnn", "convert", str(case / "model.onnx"), "-o", "model.mnn"]
        ours, floor = [], []
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as scratch:
                floor.append(time_process([sys.executable, "-c", "import onnx"], Path(scratch)))
                ours.append(time_process(convert, Path(scratch)))
                if not Path(scratch, "model.mnn").exists():
                    sys.exit(f"{case.name} did not convert")
        (seconds, peak), (least, _) = (map(statistics.median, zip(*taken)) for taken in (ours, floor))
        print(f"{case.name:20}{seconds:7.2f} s = {seconds / least:5.2f} x import onnx{peak:7.0f} MiB", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
