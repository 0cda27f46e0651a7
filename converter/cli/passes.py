"""Shows a developer what each pass of the pipeline does.

It is no part of the public surface, and may change in any release.
"""

from __future__ import annotations

import json
from pathlib import Path

import click

from onnx2mnn.converter.convert import convert_model
from onnx2mnn.errors import Onnx2MnnError
from onnx2mnn.transforms.backend.quirks import collect_quirks
from onnx2mnn.transforms.ir.graph import Graph
from onnx2mnn.transforms.ir.printer import format_graph
from onnx2mnn.transforms.options import check_options
from onnx2mnn.transforms.pipeline import PASSES, Pipeline

_PASSES = [step.name for step in PASSES]
_PARTS = {
    *_PASSES,
    *(item.name for step in PASSES for item in step.rewrites),
    *(quirk.name for quirk in collect_quirks()),
}


@click.command()
@click.argument("model", type=Path)
@click.argument("output", type=Path)
@click.option("--print-after", multiple=True, type=click.Choice(["lower", *_PASSES]), help="Print the IR after a pass.")
@click.option("--disable", multiple=True, type=click.Choice(sorted(_PARTS)), metavar="NAME", help="Leave it out.")
@click.option("--options", default="{}", help='The keywords of convert, as JSON: {"fp16": true}.')
def main(model: Path, output: Path, print_after: tuple[str, ...], disable: tuple[str, ...], options: str) -> None:
    """Convert MODEL, check the IR after every pass, and count how often each rewrite and guard fires."""

    def show(name: str, graph: Graph) -> None:
        if name in print_after:
            click.echo(f"# after {name}\n{format_graph(graph)}")

    pipeline = Pipeline(frozenset(disable), check=True, after=show)
    try:
        convert_model(model, output, check_options(json.loads(options)), pipeline=pipeline)
    except (Onnx2MnnError, json.JSONDecodeError) as error:
        raise click.ClickException(str(error)) from error
    for name, count in pipeline.fired.most_common():
        click.echo(f"{count:8} {name}")


if __name__ == "__main__":
    main()
