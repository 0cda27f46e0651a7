"""Running jobs in worker processes. A worker serves many jobs, and is replaced when it dies or runs out of time."""

from __future__ import annotations

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress

from onnx2mnn.converter.batch import cache
from onnx2mnn.converter.batch.job import Job, Outcome
from onnx2mnn.converter.io.processes import cause_of_death, child_environment, watchdog

Results = Generator[tuple[Job, Outcome], None, None]

_START_SECONDS = 300


class Worker:
    """`run` is for one thread at a time. Any thread may `close` it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock, self._closed, self._late = threading.Lock(), False, False

    def run(self, job: Job) -> Outcome:
        start, self._late = time.monotonic(), False
        try:
            if self._process is None or self._process.poll() is not None:
                self._start()
                start = time.monotonic()
            outcome = self._exchange(job, job.timeout)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            status = self.stop()
            if self._late:
                outcome = Outcome("timeout", f"it was not done after {job.timeout:g} s; allow more with --timeout")
            else:
                cause = f"it cannot start: {error}" if status is None else cause_of_death(status)
                outcome = Outcome("crashed", f"its worker process died: {cause}")
            if not self._closed:
                cache.tidy(job)
        if self._late:  # the time may have run out just as the answer came
            self.stop()
        return outcome._replace(seconds=time.monotonic() - start)

    def stop(self) -> int | None:
        """End the process, and give its status. The next job starts a fresh one."""
        self._kill()
        with self._lock:
            process, self._process = self._process, None
        if process is None:
            return None
        with suppress(OSError), process:  # closes the pipes
            pass
        return process.wait()

    def close(self) -> None:
        """Make a `run` that is under way return, and every later one."""
        self._closed = True
        self._kill()

    def _kill(self) -> None:
        with self._lock, suppress(OSError):
            if self._process and self._process.returncode is None:  # once it is reaped, its number may be reused
                if sys.platform != "win32":
                    os.killpg(self._process.pid, signal.SIGKILL)  # with the engines that it has started
                self._process.kill()

    def _start(self) -> None:
        self.stop()
        with self._lock:
            if self._closed:
                raise EOFError("the batch is over")
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=child_environment(),
                start_new_session=True,
            )
        self._exchange(None, _START_SECONDS)

    def _exchange(self, job: Job | None, timeout: float) -> Outcome:
        assert self._process and self._process.stdin and self._process.stdout

        def give_up() -> None:
            self._late = True
            self._kill()

        with watchdog(timeout, give_up):
            try:
                if job:
                    pickle.dump(job, self._process.stdin)
                    self._process.stdin.flush()
                outcome: Outcome = pickle.load(self._process.stdout)
                return outcome
            except EOFError:
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(2)  # its pipes close first, and killing it now would hide why it ended
                raise


def run_here(jobs: Sequence[Job], count: int | None) -> Results:
    """Each job with its outcome, as they finish. No worker is left once the generator is closed."""
    workers = [Worker() for _ in range(max(1, min(count or _cores(), len(jobs))))]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(job: Job) -> tuple[Job, Outcome]:
        worker = idle.get()
        try:
            return job, worker.run(job)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(len(workers))
    try:
        for future in as_completed([threads.submit(run, job) for job in largest_first(jobs)]):
            yield future.result()
    finally:
        for worker in workers:
            worker.close()
        threads.shutdown(cancel_futures=True)
        for worker in workers:
            worker.stop()


def largest_first(jobs: Sequence[Job]) -> list[Job]:
    """So that no worker starts on a long job when the others are done."""
    return sorted(jobs, key=lambda job: -os.path.getsize(job.model) if os.path.isfile(job.model) else 0)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
