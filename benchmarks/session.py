"""Convert each case and run it through MNN's Session (Interpreter) API, as most apps do. Exits 1 on a difference."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

import onnx2mnn
from tests.harness.folders import cases_in, difference, read_tensors, settings_of
from tests.harness.session import Session


def find_faults(case: Path, session: Session) -> list[str]:
    settings = settings_of(case)
    faults = []
    for data_set in sorted(case.glob("test_data_set_*")):
        expected = dict(read_tensors(data_set, "output"))
        got = session.run(dict(read_tensors(data_set, "input")), expected)
        found = {name: difference(got[name], want, settings) for name, want in expected.items()}
        faults += [f"{data_set.name} {name}: {fault}" for name, fault in found.items() if fault]
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="cases, or folders that hold cases")
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--profile", action="store_true", help="also print the time that each type of op takes")
    options = parser.parse_args()
    passed = []
    for case in cases_in(options.folders):
        with tempfile.TemporaryDirectory() as scratch:
            done = onnx2mnn.convert(case / "model.onnx", Path(scratch, "model.mnn"))
            if any(note.topic == "module-api" for note in done.notes):
                print(f"{case.name}: needs the Module API")
                continue
            session = Session(done.path, options.threads)
            faults = find_faults(case, session)
            passed.append(not faults)
            print(f"{case.name}: {'; '.join(faults) or 'match'}", flush=True)
            if options.profile:
                times = session.profile(dict(read_tensors(case / "test_data_set_0", "input")))
                print(f"  {sum(times.values()):.1f} ms:", ", ".join(f"{kind} {ms:.1f}" for kind, ms in times.items()))
    print(f"{sum(passed)}/{len(passed)} match through the Session API on {options.threads} threads")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
