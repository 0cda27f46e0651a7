"""Defines the command `onnx2mnn bench`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from onnx2mnn.converter.bench.settings import BenchSettings, parse_bench_settings
from onnx2mnn.converter.cli.flags import PATH, make_flags, parse_output_file
from onnx2mnn.converter.cli.progress import open_progress
from onnx2mnn.converter.cli.terminal import echo
from onnx2mnn.converter.reports.json_report import format_json
from onnx2mnn.option import fields_of


@click.command()
@click.argument("models", type=PATH, nargs=-1, required=True)
@make_flags(BenchSettings, [name for name in fields_of(BenchSettings) if name != "runs"])
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON, with every node.")
@click.option(
    "--html", callback=parse_output_file, metavar="FILE", help="Write a page that draws the time along the graph."
)
def bench(models: Sequence[Path], as_json: bool, html: Path | None, **options: Any) -> None:
    """Time .mnn files on the real runtime, and show the slow nodes.

    Several files are called in turn on the same inputs, and compared with the first. An .onnx file runs on ONNX
    Runtime. Of the samples in --inputs, the first is used.

    \b
    Example:
      onnx2mnn bench model.mnn model.onnx --threads 2 --html time.html
    """
    from onnx2mnn.converter.bench.benchmark import bench_models
    from onnx2mnn.converter.bench.report_text import format_lines
    from onnx2mnn.converter.cli.report_paths import check_reports
    from onnx2mnn.converter.io.output import write_file
    from onnx2mnn.schema.naming import weights_of

    settings = parse_bench_settings(options)
    if html:
        check_reports([html], models=models, data=[options["inputs"]], sources=list(map(weights_of, models)))
    with open_progress() as show:
        result = bench_models(models, settings, show)
    echo(format_json(result.to_dict()) if as_json else "\n".join(format_lines(result)), nl=not as_json)
    if html:
        write_file(html, result.to_html().encode())
