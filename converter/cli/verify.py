"""Defines the command `onnx2mnn verify`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnx2mnn.converter.cli.flags import PATH, make_flags, parse_output_file, provider_flag
from onnx2mnn.converter.cli.progress import open_progress
from onnx2mnn.converter.cli.terminal import echo
from onnx2mnn.converter.reports.json_report import format_json
from onnx2mnn.converter.verify.settings import Settings, check_settings

if TYPE_CHECKING:
    from onnx2mnn.converter.verify.report import Verification


@click.command()
@click.argument("model", type=PATH)
@click.argument("converted", type=PATH)
@make_flags(Settings)
@click.option("--json", "json_file", callback=parse_output_file, metavar="FILE", help="Write the report as JSON.")
@click.option("--junit", callback=parse_output_file, metavar="FILE", help="Write the report as JUnit XML.")
@click.option("--html", callback=parse_output_file, metavar="FILE", help="Write the report as one page, with a plot.")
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

    forms = (json_file, _render_json), (junit, Verification.to_junit), (html, Verification.to_html)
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
    from onnx2mnn.converter.verify.report_text import format_lines
    from onnx2mnn.converter.verify.verifier import verify_model

    providers = Providers(options.get("providers"))
    settings = check_settings({name: value for name, value in options.items() if name != "providers"})
    running = settings._replace(all_nodes=trace or settings.all_nodes, share=share)
    with open_progress() as show:
        report = verify_model(model, converted, running, providers, progress=show)
    echo("\n".join(format_lines(report, settings.all_nodes)))
    return report


def _render_json(report: Verification) -> str:
    return format_json(report.to_dict())
