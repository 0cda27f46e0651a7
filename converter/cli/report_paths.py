"""Refuses, before any work, a report that would take the place of another file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnx2mnn.converter.io.output import check_output
from onnx2mnn.errors import Onnx2MnnError
from onnx2mnn.option import need


def check_reports(
    reports: Sequence[Path],
    *,
    models: Sequence[Path],
    data: Iterable[Any],
    sources: Sequence[Path],
    outputs: Iterable[Path] = (),
) -> None:
    """Refuse a report that would replace an input or an output, external data and the files in `data` included."""
    taken = {os.path.realpath(path) for path in outputs}
    given = list(dict.fromkeys(path for x in data for path in ([x] if isinstance(x, Path) else x or ())))
    for path in reports:
        check_output(path, [*models, *given, *sources])
        real = os.path.realpath(path)
        need(real not in taken, f"{path} would be written twice; give each report a path of its own")
        taken.add(real)
        if os.path.exists(path):
            check_output(path, [*_list_external_data(models, path), *_list_sample_files(given)])


def _list_external_data(models: Sequence[Path], report: Path) -> list[Path]:
    """Return the external data that `report` could replace. It stays in its model's folder, so few models are read."""
    files, folders = [], {*Path(os.path.abspath(report)).parents, *report.resolve().parents}
    for model in models:
        if folders & {Path(os.path.abspath(model)).parent, Path(os.path.realpath(model)).parent}:
            from onnx2mnn.converter.load import list_model_files

            with suppress(Onnx2MnnError):  # it is reported when its turn comes
                files += list_model_files(model)
    return files


def _list_sample_files(given: Sequence[Path]) -> list[Path]:
    from onnx2mnn.converter.samples.sources import Listing

    files: list[Path] = []
    for path in given:
        with suppress(Onnx2MnnError):  # it is reported when its turn comes
            files += Listing(path).files()
    return files
