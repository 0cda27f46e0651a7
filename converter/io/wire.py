"""Defines the messages between a parent and its child process, and is the program that the child runs.

`python wire.py FILE CLASS` makes one object of the CLASS in FILE, and calls its methods as requests arrive on standard
input. This file needs only NumPy, so that the child may be another Python on another machine.

A message is one line of JSON, and then each array in it as the bytes of a .npy file. A request is
`[method, arguments, seconds allowed]`, and an answer is `[whether it succeeded, the result or the error's text]`.
Before it, a server that has the attribute `progress` may send any number of `[null, text]` by calling that.
"""

from __future__ import annotations

import ctypes
import faulthandler
import importlib
import json
import os
import queue
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path, PurePath
from types import ModuleType, SimpleNamespace
from typing import IO, Any

import numpy as np

FORMAT_VERSION = 1

_TAG = "\0"  # the key of an object that stands for something which JSON lacks
_GRACE_SECONDS = 10


def send(stream: IO[bytes], message: object) -> None:
    """Write a message: whatever JSON can hold, with arrays, bytes and paths anywhere inside it."""
    arrays = []

    def tagged(item: Any) -> dict[str, list[str]]:
        if isinstance(item, PurePath):
            return {_TAG: ["path", str(item)]}
        array = np.frombuffer(item, np.uint8) if isinstance(item, bytes) else np.asarray(item)
        arrays.append(array.astype(str) if array.dtype.hasobject else array)
        return {_TAG: ["bytes" if isinstance(item, bytes) else "array"]}

    stream.write(json.dumps({"format": FORMAT_VERSION, "message": message}, default=tagged).encode() + b"\n")
    pipe: Any = SimpleNamespace(write=stream.write)  # NumPy would seek in anything that looks like a file
    for array in arrays:
        np.lib.format.write_array(pipe, array, allow_pickle=False)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """Read a message. Raises `ValueError` if the stream ends first, or holds something else."""
    pipe: Any = SimpleNamespace(read=stream.read)

    def restored(item: dict[str, Any]) -> Any:
        if item.get(_TAG) in (["array"], ["bytes"]):
            array = np.lib.format.read_array(pipe, allow_pickle=False)
            return array.tobytes() if item[_TAG] == ["bytes"] else array
        return Path(item[_TAG][1]) if isinstance(item.get(_TAG), list) else item

    header = json.loads(stream.readline(), object_hook=restored)
    if not isinstance(header, dict) or header.get("format") != FORMAT_VERSION:
        raise ValueError("this is not a message in our format")
    return header["message"]


def serve(file: str, name: str) -> None:
    """Answer requests for as long as the parent lives."""
    source, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(nowhere := os.open(os.devnull, os.O_RDWR), 0)
    os.dup2(2, 1)  # MNN prints its errors to standard output, and a provider may print
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(source, requests), daemon=True).start()
    server = getattr(_import_with_siblings(Path(file)), name)()
    if hasattr(server, "progress"):
        server.progress = lambda text: send(answers, (None, text))
    while True:
        method, arguments, seconds = requests.get()
        # `_listen` cannot run while native code holds the interpreter's lock. This timer can.
        faulthandler.dump_traceback_later(seconds + _GRACE_SECONDS, file=nowhere, exit=True)
        try:
            answer = True, getattr(server, method)(*arguments)
        except Exception as error:
            answer = False, str(error) or repr(error)
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
        if sys.platform != "win32":
            ctypes.CDLL(None).fflush(None)
        send(answers, answer)
        del answer, arguments


def _import_with_siblings(file: Path) -> ModuleType:
    """Import a file as part of a package that holds only its folder, so that it can import the files beside it."""
    sys.modules["served"] = package = ModuleType("served")
    package.__path__ = [str(file.absolute().parent)]
    return importlib.import_module(f"served.{file.stem}")


def _listen(source: IO[bytes], requests: queue.SimpleQueue[Any]) -> None:
    """Queue the requests until the pipe ends, as it does however the parent dies. Then exit, with our own children."""
    with suppress(Exception):
        while True:
            requests.put(receive(source))
    if sys.platform != "win32" and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


if __name__ == "__main__":
    serve(*sys.argv[1:])
