"""Doing one job: convert unless the output is up to date, then verify unless that has passed before."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from onnx2mnn.converter.batch import cache
from onnx2mnn.converter.batch.code import code_version
from onnx2mnn.converter.batch.job import Job, Outcome, Status
from onnx2mnn.converter.convert import convert_model
from onnx2mnn.converter.load import model_files
from onnx2mnn.converter.load.stored import hash_chunks
from onnx2mnn.converter.optimize.files import PlanPaths
from onnx2mnn.converter.optimize.plan_file import read_plan
from onnx2mnn.converter.providers.loading import Providers
from onnx2mnn.converter.samples.functions import yielded
from onnx2mnn.converter.samples.settings import SampleSettings
from onnx2mnn.converter.samples.sources import Listing, SampleSource
from onnx2mnn.converter.verify.settings import Settings
from onnx2mnn.errors import BadFileError, RefusedError, UsageError, describe, printable
from onnx2mnn.option import need

Stamps = dict[Path, tuple[int, ...]]

_STATUSES: dict[str, Status] = {"fail": "differs", "unverified": "unverified"}


class JobServer:
    """What a worker process serves to the pool."""

    def __init__(self) -> None:
        self._loaded: Stamps = {}

    def start(self) -> None:
        """Answer once the imports are done, so that they do not count against the first job's time."""
        code_version()

    def perform(self, job: dict[str, Any]) -> Outcome:
        return perform(Job.from_wire(job), self._loaded)


def perform(job: Job, loaded: Stamps | None = None) -> Outcome:
    """`loaded` has the providers' files as this process first saw them."""
    try:
        if job.version != (own := code_version()):
            raise UsageError(f"the worker has onnx2mnn {own}, not {job.version}; install the same one everywhere")
        with cache.held(job):
            return _perform(job, _providers(job, {} if loaded is None else loaded))
    except RefusedError as refused:
        return Outcome("refused", str(RefusedError(job.name, refused.problems)), refused.problems)
    except Exception as error:
        message = traceback.format_exc().rstrip() if job.debug else describe(error)
        return Outcome("refused" if isinstance(error, BadFileError) else "error", message)


def _providers(job: Job, loaded: Stamps) -> Providers:
    """Python imports a module once, so after an edit the key would name other code than that which runs."""
    providers = Providers(job.providers)
    for path in providers.files():
        need(
            loaded.setdefault(path, stamp := _stamp(path)) == stamp,
            f"{path} changed during the batch; run the batch again",
        )
    return providers


def _perform(job: Job, providers: Providers) -> Outcome:
    with _unchanging([job.model]), _unchanging(files := model_files(job.model)), _sampled(job.samples) as samples:
        code = [hashlib.sha256(text).hexdigest() for text in providers.code()]
        plan = [read_plan(job.plan)] if job.plan else []
        key = cache.key_of(job.version, cache.digests(files), cache.keyed(job.options), code, *samples, *plan)
        known = cache.recall(job, key)
        record = known or _convert(job, providers, key)
    if not known:
        cache.remember(job, record)
    size = sum(path.stat().st_size for path in cache.output_files(job))
    outcome = Outcome("up-to-date" if known else "converted", notes=tuple(record.notes), bytes=size)
    return outcome if job.verification is None else _verify(job, job.verification, providers, record, outcome)


def _convert(job: Job, providers: Providers, key: str) -> cache.Record:
    samples, files = job.samples or SampleSettings(), PlanPaths(job.plan)
    done = convert_model(job.model, job.output, job.options, providers, samples=samples, files=files)
    return cache.Record(key, cache.key_of(cache.digests(done.files)), [printable(note.text) for note in done.notes])


def _verify(job: Job, settings: Settings, providers: Providers, record: cache.Record, outcome: Outcome) -> Outcome:
    with _sampled(settings.samples) as samples:
        judging = cache.keyed(settings._replace(samples=SampleSettings(), timeout=0))
        key = cache.key_of(record.key, judging, *samples, _engine_versions())
        if record.verified == key and not settings.mnn_python:  # the key cannot tell what is behind a command
            return outcome._replace(message="verified in an earlier run")
        from onnx2mnn.converter.verify.verifier import verify_model

        report = verify_model(job.model, job.output, settings, providers)
    if report.ok:
        cache.remember(job, record._replace(verified=key))
    return outcome._replace(
        status=_STATUSES.get(report.status, outcome.status),
        message=report.summary,
        notes=(*outcome.notes, *report.warnings),
        verification=report.to_dict(),
    )


@contextmanager
def _sampled(settings: SampleSettings | None) -> Iterator[list[object]]:
    """What a key holds of these settings and of their samples, which must not change during the block."""
    listing = Listing(settings.inputs) if settings and settings.inputs is not None else None
    files = list(listing.files()) if listing else []
    with _unchanging(files):
        functions = [source for source in listing.sources if source.kind == "function"] if listing else []
        digests = cache.digests(files) + [hash_chunks(_serialize_samples(source)).hex() for source in functions]
        names = [listing.name_of(str(file)) for file in files] if listing else []
        yield [cache.keyed(settings._replace(inputs=None)), names, digests] if settings else []


def _serialize_samples(source: SampleSource) -> Iterator[bytes]:
    """Yield the bytes of a function's samples, for a digest. Its source is not enough, since it may read any file."""
    for arrays in yielded(source):
        yield repr([(name, x.dtype, x.shape) for name, x in arrays.items()]).encode()
        yield from (array.tobytes() for array in arrays.values())


@functools.cache
def _engine_versions() -> dict[str, str]:
    versions = {}
    for name in ("MNN", "onnxruntime"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


@contextmanager
def _unchanging(files: Sequence[Path]) -> Iterator[None]:
    """Raise if one of `files` changes during the block: its hash would then leave a record that lies."""
    before = list(map(_stamp, files))
    yield
    for path, stamp in zip(files, before):
        if _stamp(path) != stamp:
            raise BadFileError(printable(f"{path} changed while it was being read; run the batch again"))


def _stamp(path: Path) -> tuple[int, ...]:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return ()
