"""Defines the command `onnx2mnn run`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from onnx2mnn.converter.cli.apps import app_command, finish_app
from onnx2mnn.converter.cli.flags import PATH
from onnx2mnn.converter.cli.terminal import echo
from onnx2mnn.errors import printable

if TYPE_CHECKING:
    from onnx2mnn.converter.apps.run import ModelUse


@click.command()
@click.option("--models", required=True, type=PATH, metavar="FOLDER", help="The folder that has the converted files.")
@click.option(
    "--compare", is_flag=True, help="Run ONNX Runtime too, and report each model's error on the app's inputs."
)
@app_command
def run(models: Path, compare: bool, command: Sequence[str]) -> int:
    """Run an app that was written for ONNX Runtime on MNN.

    Each session is replaced by the file that was converted from its model. A model without one is an error. The app's
    output and status are passed on.

    \b
    Example:
      onnx2mnn run --models out --compare -- python app.py
    """
    from onnx2mnn.converter.apps.run import run_on_mnn
    from onnx2mnn.converter.runners.real import require_engine

    require_engine("mnn")
    done, uses = run_on_mnn(command, models, compare)
    if uses:
        echo("\n".join(_format_report(uses, compare)), err=True)
    return finish_app(done)


def _format_report(uses: Sequence[ModelUse], compare: bool) -> Iterator[str]:
    from onnx2mnn.converter.reports.text import format_table

    rows = [("file", "calls", "seconds", "ms a call", "relative error" * compare)]
    for use in uses:
        each = f"{1000 * use.seconds / use.calls:.3f}" if use.calls else ""
        rows.append((use.file, f"{use.calls:,}", f"{use.seconds:.3f}", each, _describe_error(use)))
    yield "onnx2mnn ran the app on MNN"
    yield from format_table(rows)
    if len(compared := [use for use in uses if use.errors and not use.metadata.draws]) > 1:
        worst = max(compared, key=lambda use: max(use.errors.values()))
        yield printable(f"{worst.file} is furthest from ONNX Runtime. Each error is the model's own, on equal inputs.")


def _describe_error(use: ModelUse) -> str:
    if not use.errors:
        return ""
    output, budget = max(use.errors, key=use.errors.__getitem__), use.metadata.options.get("max_error")
    over = f", over its budget of {budget:g}" if budget and use.errors[output] > budget else ""
    return f"{use.errors[output]:.2g} in {output}{', with other random draws' if use.metadata.draws else over}"
