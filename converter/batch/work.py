"""Does one job: converts unless the output is up to date, then verifies unless that has passed before."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from onnx2mnn.converter.batch import cache
from onnx2mnn.converter.batch.cache import CacheRecord
from onnx2mnn.converter.batch.code import compute_code_version
from onnx2mnn.converter.batch.job import Job, JobOutcome, JobStatus
from onnx2mnn.converter.convert import convert_model
from onnx2mnn.converter.load import list_model_files
from onnx2mnn.converter.load.stored import hash_chunks
from onnx2mnn.converter.optimize.files import PlanPaths
from onnx2mnn.converter.optimize.plan_file import read_plan
from onnx2mnn.converter.providers.loading import Providers
from onnx2mnn.converter.runners.real import EnginePool
from onnx2mnn.converter.samples.functions import call_sample_function
from onnx2mnn.converter.samples.settings import SampleSettings
from onnx2mnn.converter.samples.sources import Listing, SampleSource
from onnx2mnn.converter.verify.settings import Settings
from onnx2mnn.errors import BadFileError, RefusedError, UsageError, describe, printable
from onnx2mnn.option import need
from onnx2mnn.transforms.ir.context import Progress, ignore_progress
from onnx2mnn.transforms.pipeline import Pipeline

Stamps = dict[Path, tuple[int, ...]]

_STATUSES: dict[str, JobStatus] = {"fail": "differs", "unverified": "unverified"}
_PROGRESS_SECONDS = 0.5
_SMALL_FILE = 16 << 20
"""A larger model gets engines of its own, which give their memory back when it is done."""


class JobServer:
    """Answers the pool's calls in a worker process."""

    def __init__(self) -> None:
        self._loaded: Stamps = {}
        self._engines, self._due = EnginePool(), 0.0
        self.progress: Progress = ignore_progress

    def start(self) -> None:
        """Answer once the imports are done, so that they do not count against the first job's time."""
        compute_code_version()

    def perform(self, job: dict[str, Any]) -> JobOutcome:
        self._due = time.monotonic() + _PROGRESS_SECONDS
        return perform(Job.from_wire(job), self._loaded, self._engines, self._report_step)

    def _report_step(self, text: str) -> None:
        if time.monotonic() > self._due:
            self._due = time.monotonic() + _PROGRESS_SECONDS
            self.progress(text)


def perform(
    job: Job, loaded: Stamps | None = None, engines: EnginePool | None = None, progress: Progress = ignore_progress
) -> JobOutcome:
    """Do one job, and turn any error into its outcome.

    `loaded` has the providers' files as this process first saw them.
    """
    try:
        if job.version != (own := compute_code_version()):
            raise UsageError(f"the worker has onnx2mnn {own}, not {job.version}; install the same one everywhere")
        with cache.lock_output(job):
            return _perform(job, _load_providers(job, {} if loaded is None else loaded), engines, progress)
    except RefusedError as refused:
        return JobOutcome("refused", str(RefusedError(job.name, refused.problems)), refused.problems)
    except Exception as error:
        message = traceback.format_exc().rstrip() if job.debug else describe(error)
        return JobOutcome("refused" if isinstance(error, BadFileError) else "error", message)


def _load_providers(job: Job, loaded: Stamps) -> Providers:
    """Load the job's providers, and refuse one whose file has changed since this process first loaded it.

    Python imports a module once, so after an edit the key would name other code than that which runs.
    """
    providers = Providers(job.providers)
    for path in providers.files():
        stamp = _read_stamp(path)
        need(loaded.setdefault(path, stamp) == stamp, f"{path} changed during the batch; run the batch again")
    return providers


def _perform(job: Job, providers: Providers, engines: EnginePool | None, progress: Progress) -> JobOutcome:
    with (
        _require_unchanged([job.model]),
        _require_unchanged(files := list_model_files(job.model)),
        _fingerprint_samples(job.samples) as samples,
    ):
        code = [hashlib.sha256(text).hexdigest() for text in providers.code()]
        plan = [read_plan(job.plan)] if job.plan else []
        options = cache.select_set_options(job.options)
        key = cache.make_key(job.version, cache.hash_files(files), options, code, *samples, *plan)
        known = cache.read_record(job, key)
        record = known or _convert(job, providers, key, progress)
    if not known:
        cache.write_record(job, record)
    size = sum(path.stat().st_size for path in cache.list_output_files(job))
    outcome = JobOutcome("up-to-date" if known else "converted", notes=tuple(record.notes), bytes=size)
    return (
        outcome
        if job.verification is None
        else _verify(job, job.verification, providers, record, outcome, engines, progress)
    )


def _convert(job: Job, providers: Providers, key: str, progress: Progress) -> CacheRecord:
    samples, files = job.samples or SampleSettings(), PlanPaths(job.plan)
    done = convert_model(job.model, job.output, job.options, providers, Pipeline(progress=progress), samples, files)
    return CacheRecord(key, cache.make_key(cache.hash_files(done.files)), [printable(note.text) for note in done.notes])


def _verify(
    job: Job,
    settings: Settings,
    providers: Providers,
    record: CacheRecord,
    outcome: JobOutcome,
    engines: EnginePool | None,
    progress: Progress,
) -> JobOutcome:
    with _fingerprint_samples(settings.samples) as samples:
        judging = cache.select_set_options(settings._replace(samples=SampleSettings(), timeout=0))
        key = cache.make_key(record.key, judging, *samples, _find_engine_versions())
        if record.verified == key and not settings.mnn_python and settings.backend == "cpu":  # the key knows no device
            return outcome._replace(message="verified in an earlier run")
        from onnx2mnn.converter.verify.verifier import verify_model

        keeps = engines if (outcome.bytes or 0) < _SMALL_FILE else None
        was_warm = keeps and keeps.is_warm
        report = verify_model(job.model, job.output, settings, providers, progress=progress, pool=keeps)
        if keeps and not report.ok:  # an earlier model may have corrupted an engine, and this one may have too
            keeps.close()
            report = verify_model(job.model, job.output, settings, providers, progress=progress) if was_warm else report
    if report.ok:
        cache.write_record(job, record._replace(verified=key))
    return outcome._replace(
        status=_STATUSES.get(report.status, outcome.status),
        message=report.summary,
        notes=(*outcome.notes, *report.warnings),
        verification=report.to_dict(),
    )


@contextmanager
def _fingerprint_samples(settings: SampleSettings | None) -> Iterator[list[object]]:
    """Yield what a cache key holds of these settings and their samples, which must not change in the block."""
    listing = Listing(settings.inputs) if settings and settings.inputs is not None else None
    files = list(listing.files()) if listing else []
    with _require_unchanged(files):
        functions = [source for source in listing.sources if source.kind == "function"] if listing else []
        digests = cache.hash_files(files) + [hash_chunks(_serialize_samples(source)).hex() for source in functions]
        names = [listing.name_of(str(file)) for file in files] if listing else []
        yield [cache.select_set_options(settings._replace(inputs=None)), names, digests] if settings else []


def _serialize_samples(source: SampleSource) -> Iterator[bytes]:
    """Yield the bytes of a function's samples, for a digest. Its source is not enough, since it may read any file."""
    for arrays in call_sample_function(source):
        yield repr([(name, x.dtype, x.shape) for name, x in arrays.items()]).encode()
        yield from (array.tobytes() for array in arrays.values())


@functools.cache
def _find_engine_versions() -> dict[str, str]:
    versions = {}
    for name in ("MNN", "onnxruntime"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


@contextmanager
def _require_unchanged(files: Sequence[Path]) -> Iterator[None]:
    """Raise if one of `files` changes during the block: its hash would then leave a record that lies."""
    before = list(map(_read_stamp, files))
    yield
    for path, stamp in zip(files, before):
        if _read_stamp(path) != stamp:
            raise BadFileError(printable(f"{path} changed while it was being read; run the batch again"))


def _read_stamp(path: Path) -> tuple[int, ...]:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return ()
