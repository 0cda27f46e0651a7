"""Runs jobs on a Dask cluster. Each of its threads keeps a worker process, so a crash fails one model alone."""

from __future__ import annotations

import importlib
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

from onnx2mnn.converter.batch.job import Job, JobOutcome
from onnx2mnn.converter.batch.pool import Results, Worker, sort_largest_first
from onnx2mnn.errors import UsageError, printable

_POLL_SECONDS, _CANCEL_SECONDS = 5, 0.2
_this_thread = threading.local()


def run_on_cluster(jobs: Sequence[Job], address: str) -> Results:
    """Yield each job with its outcome. Dask repeats the job of a lost worker, which does no harm."""
    try:
        distributed: Any = importlib.import_module("distributed")
    except ImportError:
        raise UsageError('--scheduler needs Dask; get it with: pip install "dask[distributed]"') from None
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(printable(f"cannot reach the Dask scheduler at {address}: {error}")) from error
    with client:
        waiting = {client.submit(_run, job, client.id, pure=False): job for job in sort_largest_first(jobs)}
        finished, patience = distributed.as_completed(waiting, loop=client.loop), max(job.timeout for job in jobs)
        manned = time.monotonic()
        while waiting and time.monotonic() - manned < patience:
            for future in _wait_for_futures(finished):
                yield waiting.pop(future), _fetch_outcome(future, patience)
            with suppress(OSError, RuntimeError):  # the scheduler is gone
                manned = time.monotonic() if client.nthreads() else manned
        for job in waiting.values():
            yield job, JobOutcome("timeout", f"the cluster had no worker for {patience:g} s")


def _wait_for_futures(finished: Any) -> list[Any]:
    """Return the futures that are done, after a short wait if there are none."""
    deadline = time.monotonic() + _POLL_SECONDS
    while not finished.has_ready() and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(finished.next_batch(block=False))


def _fetch_outcome(future: Any, patience: float) -> JobOutcome:
    try:
        return cast(JobOutcome, future.result(patience))  # it waits only if the result was lost with its worker
    except Exception as error:
        return JobOutcome("crashed", printable(f"the cluster did not finish it: {type(error).__name__}: {error}"))


def _run(job: Job, batch: str) -> JobOutcome:
    """Do a job in this thread's worker process. Each batch gets a new one, which imports the providers anew."""
    kept, done = vars(_this_thread), threading.Event()
    if kept.get("batch") != batch:
        if "worker" in kept:
            kept["worker"].stop()
        kept.update(batch=batch, worker=Worker())
    dask_worker = importlib.import_module("distributed").get_worker()
    task = dask_worker.state.tasks[dask_worker.get_current_task()]

    def end_if_cancelled() -> None:
        """End the worker process once its task is cancelled.

        Dask cancels the tasks of a client that is gone, however it ended, but cannot stop one that is running.
        """
        while not done.wait(_CANCEL_SECONDS):
            if task.state == "cancelled":
                kept.pop("batch", None)
                kept["worker"].close()

    watcher = threading.Thread(target=end_if_cancelled, daemon=True)
    watcher.start()
    try:
        return cast(JobOutcome, kept["worker"].run(job))
    finally:
        done.set()
        watcher.join()
