"""Compare the size and the error of compressed models with those of MNN's converter at the same settings.

The peer gets `--hqq`, its most accurate rounding.

A case is a folder with a `model.onnx` and `test_data_set_N` folders of ONNX Runtime's inputs and outputs. The error is
the relative L2 distance from those outputs, over all data sets, on the MNN runtime. The exit status is 1 if a ratio
(ours / theirs) is over its limit.
"""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import onnx2mnn
from benchmarks.arguments import make_parser
from tests.harness import peer
from tests.harness.folders import cases_in, read_tensors
from tests.harness.runtime import run_on_runtime

SETTINGS: dict[str, tuple[dict[str, Any], list[str]]] = {
    "fp16": ({"fp16": True}, ["--fp16"]),
    "8": ({"weight_bits": 8}, ["--weightQuantBits=8", "--hqq"]),
    "4/32": ({"weight_bits": 4, "weight_block": 32}, ["--weightQuantBits=4", "--weightQuantBlock=32", "--hqq"]),
}


def measure(model: Path, case: Path) -> tuple[float, float]:
    """Return the size in MiB, and the error."""
    folders = sorted(case.glob("test_data_set_*"))
    runs = run_on_runtime(model, [dict(read_tensors(folder, "input")) for folder in folders])
    pairs = [(run[name], want) for run, folder in zip(runs, folders) for name, want in read_tensors(folder, "output")]
    got, expected = (np.concatenate([x.ravel() for x in side], dtype=np.float64) for side in zip(*pairs))
    return model.stat().st_size / 2**20, float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def compare(case: Path, setting: str, limits: Sequence[float]) -> bool:
    options, flags = SETTINGS[setting]
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = Path(scratch, "ours.mnn"), Path(scratch, "theirs.mnn")
        onnx2mnn.convert(case / "model.onnx", ours, **options)
        if not peer.convert(case / "model.onnx", theirs, peer.EXACT_GELU, *flags):
            print(f"{case.name:16}{setting:6}  MNN's converter failed", flush=True)
            return True
        pairs = list(zip(measure(ours, case), measure(theirs, case)))
    cells = (f"{own:.4g} / {other:.4g} = {own / other:.3f}" for own, other in pairs)
    print(f"{case.name:16}{setting:6}" + "".join(f"{cell:>34}" for cell in cells), flush=True)
    return all(own <= other * limit for (own, other), limit in zip(pairs, limits))


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--setting", action="append", choices=SETTINGS, help="default: all of them")
    parser.add_argument("--max-size", type=float, default=1.02)
    parser.add_argument("--max-error", type=float, default=1.05)
    given = parser.parse_args()
    cases = cases_in(given.folders)
    print(f"{'ours / theirs':22}{'size MiB':>34}{'relative L2 error':>34}")
    limits = given.max_size, given.max_error
    passed = [compare(case, setting, limits) for case in cases for setting in given.setting or SETTINGS]
    return int(not passed or not all(passed))


if __name__ == "__main__":
    sys.exit(main())
