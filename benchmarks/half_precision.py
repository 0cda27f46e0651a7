"""Judge half precision on MNN's ARM build, and judge the simulation by it.

Each case is converted twice: with no target, and with `--target arm-fp16` and its own inputs as samples. Both files run
under Precision_Low in the Python that ONNX2MNN_ARM_PYTHON names, and in the simulation. A float is right within 2% of
itself plus 1% of its output's peak, or within the case's own tolerance. An integer must be equal.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import onnx2mnn
from tests.fuzz.generation import LARGE_EVERY, case_of
from tests.harness.arm import ARM_PYTHON
from tests.harness.folders import cases_in, read_tensors, settings_of
from tests.harness.half import holds, on_arm, simulate
from tests.harness.onnx_runtime import try_onnxruntime


class HalfCase(NamedTuple):
    name: str
    model: Any
    calls: list[dict]
    expected: list[dict]
    settings: dict


def read_stored_cases(folders: list[Path]) -> Iterator[HalfCase]:
    for case in cases_in(folders):
        sets = sorted(case.glob("test_data_set_*"))
        calls, expected = ([dict(read_tensors(folder, stem)) for folder in sets] for stem in ("input", "output"))
        yield HalfCase(f"{case.parent.name}/{case.name}", case / "model.onnx", calls, expected, settings_of(case))


def generate_cases(count: int, first: int) -> Iterator[HalfCase]:
    """Yield the fuzzer's graphs, but for its few huge ones and those that ONNX Runtime cannot run."""
    for seed in range(first, first + count):
        if seed % LARGE_EVERY != LARGE_EVERY - 1:
            case = case_of(seed)
            if not isinstance(expected := try_onnxruntime(model := case.model(), case.calls), str):
                yield HalfCase(f"seed {seed}", model, case.calls, expected, {})


def judge(case: HalfCase, path: Path, target: str | None) -> list[str]:
    try:
        done = onnx2mnn.convert(case.model, path, target=target, inputs=case.calls if target else None)
    except onnx2mnn.RefusedError:
        return ["refused"]
    right, predicted = (holds(run, path, case.calls, case.expected, case.settings) for run in (on_arm, simulate))
    warned = any(note.topic == "fp32-only" for note in done.notes)
    outcome = ("right, warned" if warned else "right") if right else ("wrong, warned" if warned else "wrong")
    return [outcome, "the simulation agrees" if predicted == right else "the simulation differs"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path, help="cases, or folders that hold cases")
    parser.add_argument("--random", type=int, default=0, metavar="N", help="also judge N random graphs")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first random graph")
    parser.add_argument("--only", choices=["default", "arm-fp16"], help="judge only one of the two files")
    options = parser.parse_args()
    if not ARM_PYTHON:
        sys.exit("set ONNX2MNN_ARM_PYTHON to the Python that tests/harness/build_arm.py builds")
    counts = {name: Counter[str]() for name in ("default", "arm-fp16") if options.only in (None, name)}
    with tempfile.TemporaryDirectory() as folder:
        for cases in read_stored_cases(options.folders), generate_cases(options.random, options.seed):
            for case in cases:
                for name, count in counts.items():
                    count.update(found := judge(case, Path(folder, "model.mnn"), None if name == "default" else name))
                    if "the simulation differs" in found or (name != "default" and "wrong" in found):
                        print(f"{case.name}, {name}: {'; '.join(found)}", flush=True)
    shares = []
    for name, count in counts.items():
        agreeing = count.pop("the simulation agrees", 0)
        shares.append(agreeing / max(agreeing + count.pop("the simulation differs", 0), 1))
        outcomes = "; ".join(f"{number} {outcome}" for outcome, number in sorted(count.items()))
        print(f"{name}: {outcomes}; the simulation agrees on {shares[-1]:.2%}")
    return int(min(shares) < 0.99 or counts.get("arm-fp16", Counter())["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
