"""The program that does jobs, one after another, for as long as its parent lives.

Jobs and outcomes are pickled. They pass only between this process and its parent, over their own pipes.
"""

from __future__ import annotations

import faulthandler
import os
import pickle
import queue
import signal
import sys
import threading
from contextlib import suppress
from typing import BinaryIO

from onnx2mnn.converter.batch.job import Job

_GRACE_SECONDS = 10


def serve() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(nowhere := os.open(os.devnull, os.O_RDWR), 0)
    os.dup2(2, 1)  # a provider may print
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on
    jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, jobs), daemon=True).start()
    from onnx2mnn.converter.batch.work import perform

    outcome = None  # the first answer says that we are ready
    while True:
        sys.stdout.flush()
        pickle.dump(outcome, answers)
        answers.flush()
        job = jobs.get()
        # `_listen` cannot run while native code holds the interpreter's lock. This timer can.
        faulthandler.dump_traceback_later(job.timeout + _GRACE_SECONDS, file=nowhere, exit=True)
        outcome = perform(job)
        faulthandler.cancel_dump_traceback_later()


def _listen(requests: BinaryIO, jobs: queue.SimpleQueue[Job]) -> None:
    """The pipe ends when the parent does, however it dies. The engines that we have started go with us."""
    with suppress(Exception):
        while True:
            jobs.put(pickle.load(requests))
    if sys.platform != "win32" and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


if __name__ == "__main__":
    serve()
