"""Count the ARM instructions of one warm call of our file and of the peer's, and print their ratio.

The files run on MNN's aarch64 wheel under qemu, on one thread of an emulated Cortex-A76. A count is no time: it sees
neither caches nor memory nor the kernel. --arm is a folder from tests/harness/build_arm.py. This needs `cc`, `nm`, and
a qemu that loads plugins, such as `qemu-aarch64` of Debian 12's package qemu-user.
"""

from __future__ import annotations

import bisect
import os
import pickle
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnx2mnn
from benchmarks.arguments import make_parser
from onnx2mnn.converter.runners import servers
from onnx2mnn.runtime_ref.mnn import MnnExecutor
from onnx2mnn.schema.file import read_model
from tests.harness import peer
from tests.harness.folders import cases_in, read_tensors

MARK = 0x5EED
GUEST = f"""
import contextlib, gc, os, pickle, sys
sys.path.append(sys.argv[1])
from servers.mnn_runtime import Mnn
def mark():
    with contextlib.suppress(OSError):
        os.lseek(-1, {MARK}, 0)
path, precision, feeds, outputs = pickle.load(sys.stdin.buffer)
gc.disable()
(runtime := Mnn()).load(path, dict(precision=precision, threads=1))
runtime.time_first_call(feeds, outputs)
mark()
runtime.time_calls(0)
mark()
print(open("/proc/self/maps").read())
"""


def read_symbols(maps: str) -> list[tuple[int, str]]:
    """Return the sorted addresses of MNN's functions, and of the other libraries as wholes."""
    starts: dict[str, int] = {}
    for fields in (line.split() for line in maps.splitlines()):
        if len(fields) == 6 and fields[5].startswith("/"):
            starts.setdefault(fields[5], int(fields[0].partition("-")[0], 16))
    engine = next(path for path in starts if "_mnncengine" in path)
    listing = subprocess.check_output(["nm", "--demangle", "--defined-only", engine], text=True)
    rows = (line.split(" ", 2) for line in listing.splitlines())
    # The labels inside an assembly kernel are local symbols too, and belong to the global one before them.
    functions = [(starts[engine] + int(at, 16), name) for at, kind, name in rows if kind in "TW" or "MNN" in name]
    return sorted([(0, "?"), *functions, *((start, Path(path).name) for path, start in starts.items())])


def count_call(emulator: list[str], case: Path, model: Path, precision: str) -> Counter[str] | None:
    """Return the instructions of a warm call by function, or None if the file does not run."""
    feeds, expected = (dict(read_tensors(case / "test_data_set_0", stem)) for stem in ("input", "output"))
    job = pickle.dumps((str(model), precision, MnnExecutor(read_model(model)).narrowed(feeds), list(expected)))
    command, counts = [*emulator, "-I", "-c", GUEST, Path(servers.__file__).parents[1]], model.with_suffix(".counts")
    environment = os.environ | {"COUNTS": str(counts), "QEMU_CPU": "cortex-a76", "OPENBLAS_NUM_THREADS": "1"}
    if (done := subprocess.run(command, input=job, env=environment, capture_output=True)).returncode:
        return None
    symbols, functions = read_symbols(done.stdout.decode()), Counter[str]()
    for block in counts.read_text().splitlines()[1].split(",")[:-1]:
        address, instructions = map(int, block.split())
        functions[symbols[bisect.bisect(symbols, address, key=lambda row: row[0]) - 1][1]] += instructions
    return functions


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--arm", type=Path, required=True, help="the folder that build_arm.py has built")
    parser.add_argument("--qemu", default="qemu-aarch64", help="the command of a qemu that loads plugins")
    parser.add_argument(
        "--half", action="store_true", help="convert for arm-fp16, and run both files in half precision"
    )
    parser.add_argument("--top", type=int, default=0, help="list this many of the costliest functions of our file")
    options, ratios = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        plugin, ours, theirs = (Path(scratch, name) for name in ("count.so", "ours.mnn", "theirs.mnn"))
        source, root = Path(__file__).with_name("count_instructions.c"), options.arm.resolve() / "aarch64"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", f"-DMARK={MARK}", source, "-o", plugin], check=True)
        emulator = [*shlex.split(options.qemu), "-plugin", str(plugin), "-L", str(root), str(root / "usr/bin/python3")]
        precision = "fp16" if options.half else "fp32"
        for case in cases_in(options.folders):
            onnx2mnn.convert(case / "model.onnx", ours, target="arm-fp16" if options.half else None)
            if not (own := count_call(emulator, case, ours, precision)):
                sys.exit(f"{case.name}: our file did not run")
            is_converted = peer.convert(case / "model.onnx", theirs, peer.EXACT_GELU)
            if not is_converted or not (other := count_call(emulator, case, theirs, precision)):
                print(f"{case.name:20} the peer did not convert and run it")
                continue
            ratios.append(own.total() / other.total())
            print(f"{case.name:20}{own.total() / 1e6:10.2f} / {other.total() / 1e6:.2f} million = {ratios[-1]:.2f}")
            for name, count in own.most_common(options.top):
                print(f"{count / 1e6:30.2f}  {name[:90]}")
    print(f"geometric mean over {len(ratios)} cases: {statistics.geometric_mean(ratios):.2f} (worst {max(ratios):.2f})")
    return 0


if __name__ == "__main__":
    sys.exit(main())
