"""Compare the size and the error of compressed models with those of MNN's converter at the same settings.

A case is a folder with a `model.onnx` and `test_data_set_N` folders of ONNX Runtime's inputs and outputs. The error is
the relative L2 distance from those outputs, over all data sets, on the MNN runtime. The exit status is 1 if a ratio
(ours / theirs) is over its limit.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import peer
from onnx import numpy_helper

import onnx2mnn

SETTINGS: dict[str, tuple[dict[str, Any], list[str]]] = {
    "fp16": ({"fp16": True}, ["--fp16"]),
    "8": ({"weight_bits": 8}, ["--weightQuantBits=8"]),
    "4/32": ({"weight_bits": 4, "weight_block": 32}, ["--weightQuantBits=4", "--weightQuantBlock=32"]),
}


def tensors(folder: Path, stem: str) -> dict[str, Any]:
    protos = [onnx.load_tensor(str(path)) for path in sorted(folder.glob(f"{stem}_*.pb"))]
    return {proto.name: numpy_helper.to_array(proto) for proto in protos}


def relative_error(model: Path, case: Path) -> float:
    import MNN
    import MNN.expr as F

    wrong = total = 0.0
    for folder in sorted(case.glob("test_data_set_*")):
        feeds, expected = tensors(folder, "input"), tensors(folder, "output")
        variables = []
        for data in feeds.values():
            dtype, storage = (F.float, np.float32) if data.dtype.kind == "f" else (F.int, np.int32)
            variables.append(F.placeholder(list(data.shape), F.NCHW, dtype))
            variables[-1].write(np.array(data, storage, order="C"))
        module = MNN.nn.load_module_from_file(str(model), list(feeds), list(expected), thread_num=1)
        for result, want in zip(module.forward(variables), expected.values(), strict=True):
            plain = F.convert(result, F.NCHW)
            wrong += float(np.square(plain.read() - want, dtype=np.float64).sum())
            total += float(np.square(want, dtype=np.float64).sum())
    return float(np.sqrt(wrong / total))


def measure(model: Path, case: Path) -> tuple[float, float]:
    """MiB and error. The runtime may crash, so it gets a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return model.stat().st_size / 2**20, child.submit(relative_error, model, case).result()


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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, help="cases, or folders that hold cases")
    parser.add_argument("--setting", action="append", choices=SETTINGS, help="default: all of them")
    parser.add_argument("--max-size", type=float, default=1.02)
    parser.add_argument("--max-error", type=float, default=1.05)
    given = parser.parse_args()
    cases = sorted(path.parent for folder in given.folders for path in folder.rglob("model.onnx"))
    print(f"{'ours / theirs':22}{'size MiB':>34}{'relative L2 error':>34}")
    limits = given.max_size, given.max_error
    passed = [compare(case, setting, limits) for case in cases for setting in given.setting or SETTINGS]
    return int(not passed or not all(passed))


if __name__ == "__main__":
    sys.exit(main())
