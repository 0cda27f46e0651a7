"""Remembers how each output of a batch was made, in one small file each, so that shards can share a folder.

A record holds no time and no absolute path: equal batches leave equal folders, and a restored CI cache is still good.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from onnx2mnn.converter.batch.job import Job
from onnx2mnn.converter.io import locking
from onnx2mnn.converter.io.output import recover, write_file
from onnx2mnn.converter.io.syncing import make_folder
from onnx2mnn.errors import OutputError
from onnx2mnn.schema.naming import weights_of

FORMAT_VERSION = 1
FOLDER = ".onnx2mnn-cache"


class CacheRecord(NamedTuple):
    key: str
    """Of everything that decides the output."""
    written: str
    """Of the output's files."""
    notes: list[str]
    verified: str = ""
    """The key of the last verification, if it passed."""


def make_key(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def select_set_options(options: Any) -> dict[str, Any]:
    """Return the options that go into a key: those that are set."""
    return {name: value for name, value in options._asdict().items() if value != options._field_defaults[name]}


def hash_files(files: Iterable[Path]) -> list[str]:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return [digest(path) for path in files]


def list_output_files(job: Job) -> list[Path]:
    return [path for path in (job.output, weights_of(job.output)) if os.path.isfile(path)]


@contextmanager
def lock_output(job: Job) -> Iterator[None]:
    """Keep other batches from this output, so that a record never vouches for what another has written."""
    path = _record_path(job)
    make_folder(path.parent)
    with locking.lock_folder(path.with_suffix(".lock")):
        recover(job.output)
        recover(path)
        yield


def clean_up(job: Job) -> None:
    """Clear up after a worker that died. If that fails, the next run tries again."""
    with suppress(OSError, OutputError), lock_output(job):
        pass


def read_record(job: Job, key: str) -> CacheRecord | None:
    """Return the job's record, if its output was made from `key` and is still as it was written."""
    try:
        fields = json.loads(_record_path(job).read_bytes())
        record = CacheRecord(fields["key"], fields["written"], list(map(str, fields["notes"])), fields["verified"])
        current = fields["format"] == FORMAT_VERSION and record.key == key
        return record if current and record.written == make_key(hash_files(list_output_files(job))) else None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def write_record(job: Job, record: CacheRecord) -> None:
    fields = {"format": FORMAT_VERSION, "output": job.target, **record._asdict()}
    write_file(_record_path(job), json.dumps(fields, indent=1).encode())


def _record_path(job: Job) -> Path:
    return job.folder / FOLDER / f"{make_key(job.target)[:32]}.json"
