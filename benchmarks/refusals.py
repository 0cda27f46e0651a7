"""Check that `onnx2mnn convert` refuses each bad file that file_cases.py writes, and refuses it well.

A case passes if, within 10 seconds and 2 GB, the command exits with status 1 or 2, prints no traceback,
says one of the words in expect.json, leaves the previous output file alone and leaves nothing else behind.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.harness import peer

SECONDS = 10
MEMORY_CAP = 2 << 30
PREVIOUS = b"the output of an earlier run"


def limit_resources() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))


def run(command: list[str], scratch: Path) -> tuple[int | None, str]:
    """Return the exit status (None for a timeout, negative for a signal) and the output."""
    environment = {**os.environ, "TMPDIR": str(scratch), "OPENBLAS_NUM_THREADS": "1"}
    try:
        done = subprocess.run(
            command,
            cwd=scratch,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            preexec_fn=limit_resources,
            timeout=SECONDS,
        )
    except subprocess.TimeoutExpired:
        return None, ""
    return done.returncode, done.stdout.decode(errors="replace")


def check(case: Path, says: list[str], program: str | None) -> list[str]:
    """Return what is wrong with the way `program` (None for MNN's converter) treats `case`."""
    model, before = str(case / "model.onnx"), set(case.rglob("*"))
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch, "out.mnn")
        target.write_bytes(PREVIOUS)
        theirs = peer.command(Path(model), Path(target.name))
        status, said = run([program, "convert", model, "-o", target.name] if program else theirs, target.parent)
        kept = target.is_file() and target.read_bytes() == PREVIOUS
        strays = {*target.parent.iterdir(), *case.rglob("*")} - before - {target}
    if status is None:
        return [f"still running after {SECONDS} s"]
    if status < 0:
        return [f"killed by {signal.Signals(-status).name}"]

    message = said
    for path in model, str(case), str(case.parent), f"{case.name}/", scratch, "model.onnx", target.name:
        message = message.replace(path, " ")
    message = " ".join(message.lower().split())
    named = any(re.search(rf"(?<![a-z0-9]){re.escape(word)}", message) for word in says)
    problems = {
        "printed a traceback": "Traceback (most recent call last)" in said,
        f"said none of {says} in {message[-200:]!r}": not named,
    }
    if program:  # MNN's converter never sets an exit status, and is judged on its message alone
        problems[f"exit status {status}"] = status not in (1, 2)
        problems["changed the previous output"] = not kept
        problems[f"left {sorted(path.name for path in strays)} behind"] = bool(strays)
    elif "Converted Success" in said:
        return ["converted it"]
    return [problem for problem, found in problems.items() if found]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a bad case, or a folder that holds them")
    parser.add_argument("--peer", action="store_true", help="check MNN's own converter, without the guard cases")
    options = parser.parse_args()
    program = None
    if not options.peer:
        found = shutil.which("onnx2mnn", path=Path(sys.executable).parent) or shutil.which("onnx2mnn")
        program = os.path.abspath(found or sys.exit("onnx2mnn is not installed in this environment"))
    cases = {path.parent: json.loads(path.read_text()) for path in options.folder.resolve().rglob("expect.json")}
    cases = {case: expect for case, expect in sorted(cases.items()) if not (options.peer and expect["guard"])}
    if not cases:
        sys.exit("no cases found")
    passed = 0
    for case, expect in cases.items():
        if problems := check(case, expect["says"], program):
            print(f"{case.name}: {'; '.join(problems)}", flush=True)
        passed += not problems
    print(f"{passed}/{len(cases)} pass")
    return int(passed < len(cases))


if __name__ == "__main__":
    sys.exit(main())
