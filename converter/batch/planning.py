"""Turns files, folders and manifests into jobs, each with an output of its own."""

from __future__ import annotations

import itertools
import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from onnx2mnn.converter.batch.choices import parse_model_options, resolve_paths
from onnx2mnn.converter.batch.code import compute_code_version
from onnx2mnn.converter.batch.job import Job
from onnx2mnn.converter.batch.manifest import Entry, read_manifest
from onnx2mnn.converter.batch.patterns import expand_pattern, find_models, is_pattern
from onnx2mnn.errors import UsageError, printable
from onnx2mnn.option import need


def plan_jobs(sources: Sequence[Path], folder: Path, flags: Mapping[str, Any]) -> list[Job]:
    """Return a job for each model, in the order of the outputs, which is the same on every machine."""
    flags, entries, homes = resolve_paths(flags, Path.cwd()), list[Entry](), []
    here = Path.cwd()
    expanded = (expand_pattern(x, here, (".onnx", ".toml")) if is_pattern(x, here) else [x] for x in sources)
    for source in itertools.chain.from_iterable(expanded):
        need(os.path.lexists(source), f"{source} does not exist; check the path")
        path = Path(os.path.abspath(source))
        homes.append(path)
        is_manifest = path.suffix.lower() == ".toml" and not path.is_dir()
        entries += read_manifest(source, flags) if is_manifest else [Entry(path, parse_model_options(flags))]
    root, folder = _find_common_folder([*homes, *(entry.path for entry in entries)]), Path(os.path.abspath(folder))
    jobs = []
    for model, choices, target in _expand_folders(entries):
        name = PurePosixPath(model.relative_to(root).as_posix())
        target = target or str(name.with_suffix(".mnn"))
        jobs.append(Job(str(name), model, folder, target, *choices)._replace(version=compute_code_version()))
    return _check_distinct_outputs(sorted(jobs, key=lambda job: job.target))


def _find_common_folder(paths: Sequence[Path]) -> Path:
    try:
        return Path(os.path.commonpath([path if os.path.isdir(path) else path.parent for path in paths]))
    except ValueError:
        raise UsageError("the sources are on different drives; run one batch for each") from None


def _expand_folders(entries: Sequence[Entry]) -> Iterator[Entry]:
    """Yield each model with the closest entry that covers it: the file's own, or else the innermost folder's."""
    paths = {entry.path for entry in entries}
    for entry in entries:
        if not os.path.isdir(entry.path):
            yield entry
            continue
        found = list(find_models(entry.path))
        need(found, f"{entry.path} has no .onnx file in it; check the path")
        for model in found:
            if next(place for place in (model, *model.parents) if place in paths) == entry.path:
                yield entry._replace(path=model)


def _check_distinct_outputs(jobs: Sequence[Job]) -> list[Job]:
    """Check that the outputs differ, even where the file system ignores case and the spelling of accents."""
    taken: dict[PurePosixPath, Job] = {}
    for job in jobs:
        path = PurePosixPath(unicodedata.normalize("NFD", job.target).casefold())
        if (other := taken.setdefault(path, job)) != job:
            _refuse_clash(other, job)
    for path, job in taken.items():
        for folder in path.parents:
            if other_file := taken.get(folder) or taken.get(folder.parent / folder.name.removesuffix(".weight")):
                _refuse_clash(other_file, job)
    return list(taken.values())


def _refuse_clash(first: Job, second: Job) -> NoReturn:
    cause = f"{first.name} and {second.name} would share the output path {first.target}"
    raise UsageError(printable(f"{cause}; rename one, or give it an output of its own in a manifest"))
