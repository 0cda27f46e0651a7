"""Defines the command `onnx2mnn check`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from onnx2mnn.converter.cli.flags import PATH, conversion_flags
from onnx2mnn.converter.cli.terminal import echo, show_notes
from onnx2mnn.converter.reports.json_report import format_json
from onnx2mnn.errors import RefusedError, printable


@click.command()
@click.argument("model", type=PATH)
@click.option("--json", "as_json", is_flag=True, help="Print the answer as JSON.")
@conversion_flags
def check(model: Path, as_json: bool, **options: Any) -> int:
    """Say whether a model will convert, and write nothing.

    \b
    Example:
      onnx2mnn check model.onnx --json
    """
    from onnx2mnn.converter import api

    result = api.check(model, **options)
    if as_json:
        echo(format_json(result.to_dict()), nl=False)
        return 0 if result.ok else 1
    if not result.ok:
        raise RefusedError(str(model), result.problems)
    show_notes(result.notes)
    echo(printable(f"{model} converts"))
    return 0
