"""Starts our server in another Python, on a machine that has none of our files.

It arrives on standard input, saves the sources that come with it in a temporary folder, and hands over to `wire.serve`.
It needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import faulthandler
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

READY = b"onnx2mnn: ready for requests"

_REMOVE = "import shutil, sys, time; sys.stdin.read(); time.sleep(1); shutil.rmtree(sys.argv[1], ignore_errors=True)"


def main(sources: dict[str, str], file: str, name: str) -> None:
    """Serve the class `name` of `file`, in a folder of its own. It never returns to Python's prompt."""
    try:
        if os.isatty(0):
            raise OSError("its standard input is a terminal, which garbles data; leave out the -t of ssh or docker")
        folder = Path(tempfile.mkdtemp(prefix="onnx2mnn-"))
        _janitor = _remove_when_we_end(folder)
        os.chdir(folder)
        for file_name, text in sources.items():
            Path(file_name).write_bytes(text.encode())
        serve = runpy.run_path("wire.py")["serve"]
        faulthandler.enable()  # ssh does not pass on the signal of a crash, so it is printed
        sys.stdout.flush()
        os.write(1, b"\n" + READY + b"\n")
        serve(file, name)
    except BaseException as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
    os._exit(1)


def _remove_when_we_end(folder: Path) -> object:
    """Start a process that removes `folder` when its pipe from us closes, as it does after a crash or a kill too."""
    if sys.platform == "win32":
        quiet = subprocess.DEVNULL
        command = [sys.executable, "-c", _REMOVE, str(folder)]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
    theirs, ours = os.pipe()
    if os.fork() == 0:  # an emulated Python may be unable to start another
        os.setsid()
        for descriptor in (0, 1, 2, ours):
            os.close(descriptor)
        os.read(theirs, 1)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)
    return ours
