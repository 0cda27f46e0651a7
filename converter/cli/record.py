"""Defines the command `onnx2mnn record`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

import click

from onnx2mnn.converter.cli.apps import app_command, finish_app
from onnx2mnn.converter.cli.flags import PATH
from onnx2mnn.converter.cli.terminal import echo
from onnx2mnn.errors import printable

_FEWEST_FOR_A_SEARCH = 4


@click.command()
@click.option("-o", "--output", required=True, type=PATH, metavar="FOLDER", help="The recording to write, or add to.")
@click.option(
    "--samples",
    "count",
    type=click.IntRange(1, 1000),
    default=48,
    metavar="N",
    help="Calls to keep of each model. By default 48.",
)
@app_command
def record(output: Path, count: int, command: Sequence[str]) -> int:
    """Run an app on ONNX Runtime, and keep its models and real inputs.

    The app runs unchanged, in any Python, and its output and status are passed on. FOLDER/models.toml is a manifest for
    batch. The recording holds the app's data, so only you may read it.

    \b
    Example:
      onnx2mnn record -o rec -- python app.py
    """
    from onnx2mnn.converter.apps.record import record_app
    from onnx2mnn.converter.apps.recording import MANIFEST
    from onnx2mnn.converter.reports.text import format_table

    run, models = record_app(command, output, count)
    if models:
        rows = [(model.name, f"{model.calls:,}", f"{model.samples:,}", _advise(model.samples)) for model in models]
        lines = format_table([("model", "calls", "samples", ""), *rows])
        privacy = "It holds the app's real inputs, so only you may read it; share it as you would that data."
        following = f"next: onnx2mnn batch {shlex.quote(str(output / MANIFEST))} -o out --verify"
        echo(
            "\n".join([printable(f"onnx2mnn recorded into {output}. {privacy}"), *lines, printable(following)]),
            err=True,
        )
    return finish_app(run)


def _advise(samples: int) -> str:
    if not samples:
        return "no call was seen, so no search will shrink it"
    return "too few for --max-error; record again on other inputs" * (samples < _FEWEST_FOR_A_SEARCH)
