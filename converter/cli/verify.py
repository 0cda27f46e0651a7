"""`onnx2mnn verify`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnx2mnn.converter.cli.flags import (
    PATH,
    comparison_flags,
    engine_timeout_flag,
    output_file,
    parse_shapes,
    provider_flag,
)
from onnx2mnn.converter.cli.progress import slow_progress
from onnx2mnn.converter.cli.terminal import echo
from onnx2mnn.converter.reports.json_report import json_text

if TYPE_CHECKING:
    from onnx2mnn.converter.verify.report import Verification


def _parse_ranges(_context: object, _flag: object, texts: Sequence[str]) -> dict[str, tuple[float, float]]:
    ranges: dict[str, tuple[float, float]] = {}
    for text in texts:
        name, _, ends = text.rpartition("=")
        if name in ranges:
            raise click.BadParameter(f"the input {name!r} is given twice")
        low, comma, high = ends.partition(",")
        try:
            ranges[name] = float(low), float(high if comma else low)
        except ValueError:
            name = ""
        if not name:
            raise click.BadParameter(f"{text!r} is not of the form NAME=LOW,HIGH or NAME=VALUE")
    return ranges


@click.command()
@click.argument("model", type=PATH)
@click.argument("converted", type=PATH)
@click.option("--inputs", type=PATH, help="An .npz, a test_data_set_N folder, a folder of those, or an MNN --testdir.")
@click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    metavar="NAME=D1,D2,...",
    callback=parse_shapes,
    help="The shape of a generated input. Repeat it for each input.",
)
@click.option(
    "--input-range",
    "input_ranges",
    multiple=True,
    metavar="NAME=LOW,HIGH",
    callback=_parse_ranges,
    help="The values of a generated input, both ends included. Repeat it for each input.",
)
@click.option(
    "--runs", type=int, help="How many sets of inputs to generate: by default 3 if sizes are dynamic, else 1."
)
@click.option("--save-inputs", type=PATH, help="Keep the inputs: all in a folder, or the first that fail in an .npz.")
@comparison_flags
@engine_timeout_flag
@click.option("--all-nodes", is_flag=True, help="Print the error of every value that both models have.")
@click.option("--reduce", type=PATH, metavar="DIR", help="Write the faulty part as a small model, with its data.")
@click.option("--json", "json_file", callback=output_file, metavar="FILE", help="Write the report as JSON.")
@click.option("--junit", callback=output_file, metavar="FILE", help="Write the report as JUnit XML.")
@click.option("--html", callback=output_file, metavar="FILE", help="Write the report as one page, with a plot.")
@provider_flag
def verify(
    model: Path, converted: Path, json_file: Path | None, junit: Path | None, html: Path | None, **options: Any
) -> int:
    """Run an ONNX model and a .mnn file, and compare them.

    The file may come from any converter. If the outputs differ, the first node that goes wrong is named.

    \b
    Example:
      onnx2mnn verify model.onnx model.mnn --inputs data.npz --html report.html
    """
    from onnx2mnn.converter.cli.report_paths import check_reports
    from onnx2mnn.converter.io.output import write_file
    from onnx2mnn.converter.providers.loading import Providers
    from onnx2mnn.converter.verify.report import Verification
    from onnx2mnn.schema.naming import weights_of

    forms = (json_file, _json), (junit, Verification.to_junit), (html, Verification.to_html)
    if paths := [path for path, _ in forms if path]:
        sources = [converted, weights_of(converted), *Providers(options["providers"]).files()]
        kept = filter(None, [options["save_inputs"], options["reduce"]])
        check_reports(paths, models=[model], data=[options["inputs"]], sources=sources, outputs=kept)
    report = run_and_show(model, converted, options, trace=html is not None)
    for path, render in forms:
        if path:
            write_file(path, render(report).encode())
    return report.exit_status


def run_and_show(
    model: Path, converted: Path, options: dict[str, Any], trace: bool = False, share: float | None = None
) -> Verification:
    """Verify, and print the report. `trace` compares the values inside the model even if its outputs agree."""
    from onnx2mnn.converter.providers.loading import Providers
    from onnx2mnn.converter.reports.verify_text import lines
    from onnx2mnn.converter.verify.settings import settings_from
    from onnx2mnn.converter.verify.verifier import verify_model

    providers = Providers(options.get("providers"))
    settings = settings_from({name: value for name, value in options.items() if name != "providers"})
    with slow_progress() as show:
        report = verify_model(
            model,
            converted,
            settings._replace(all_nodes=trace or settings.all_nodes, share=share),
            providers,
            progress=show,
        )
    echo("\n".join(lines(report, settings.all_nodes)))
    return report


def _json(report: Verification) -> str:
    return json_text(report.to_dict())
