"""Runs jobs in worker processes. A worker serves many jobs, and is replaced when it dies or runs out of time."""

from __future__ import annotations

import os
import queue
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from onnx2mnn.converter.batch import cache
from onnx2mnn.converter.batch.job import Job, JobOutcome
from onnx2mnn.converter.io.child import Child, ChildFailure, make_server_command
from onnx2mnn.transforms.ir.context import Progress, ignore_progress

Results = Generator[tuple[Job, JobOutcome], None, None]

_START_SECONDS = 300


class Worker(Child):
    """Does one job after another in a child process. `run` is for one thread at a time."""

    def __init__(self) -> None:
        super().__init__(make_server_command(Path(__file__).with_name("work.py"), "JobServer"), own_group=True)

    def run(self, job: Job, progress: Progress = ignore_progress) -> JobOutcome:
        start = time.monotonic()
        try:
            if not self.is_running:
                self.start()
                self.call("start", timeout=_START_SECONDS)
                start = time.monotonic()
            outcome = JobOutcome.from_wire(self.call("perform", job.to_wire(), timeout=job.timeout, progress=progress))
        except ChildFailure as failure:
            if failure.hung:
                outcome = JobOutcome("timeout", f"it was not done after {job.timeout:g} s; allow more with --timeout")
            else:
                outcome = JobOutcome("crashed", f"its worker process died: {failure}")
            if not self._closed:
                cache.clean_up(job)
        return outcome._replace(seconds=time.monotonic() - start)


def run_locally(jobs: Sequence[Job], count: int | None, progress: Progress = ignore_progress) -> Results:
    """Yield each job with its outcome, as they finish. No worker is left once the generator is closed."""
    workers = [Worker() for _ in range(max(1, min(count or _count_cores(), len(jobs))))]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(job: Job) -> tuple[Job, JobOutcome]:
        worker = idle.get()
        try:
            return job, worker.run(job, lambda step: progress(f"{job.name}: {step}"))
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(len(workers))
    try:
        for future in as_completed([threads.submit(run, job) for job in sort_largest_first(jobs)]):
            yield future.result()
    finally:
        for worker in workers:
            worker.close()
        threads.shutdown(cancel_futures=True)
        for worker in workers:
            worker.stop()


def sort_largest_first(jobs: Sequence[Job]) -> list[Job]:
    """Sort the jobs by falling model size, so that no worker starts on a long one when the others are done."""
    return sorted(jobs, key=lambda job: -os.path.getsize(job.model) if os.path.isfile(job.model) else 0)


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
