"""The command line. Each command imports what it needs when it runs, so that `--help` is instant."""

from __future__ import annotations

from pathlib import Path

import click

from onnx2mnn.errors import Onnx2MnnError


@click.group()
def cli() -> None:
    """Convert ONNX models to MNN."""


@cli.command()
@click.argument("model", type=Path)
@click.option("-o", "--output", type=Path)
@click.option("--random", default="native")
def convert(model: Path, output: Path | None, random: str) -> None:
    from onnx2mnn.converter.pipeline import convert_model
    from onnx2mnn.transforms.options import Options

    convert_model(model, output, Options(random="native" if random == "native" else "seed-input"))


def main() -> int:
    try:
        cli.main(standalone_mode=False)
    except Onnx2MnnError as error:
        if type(error).__name__ == "InternalError":
            raise
        click.echo(f"error: {error}", err=True)
        return error.exit_status
    return 0
