"""`onnx2mnn verify`."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnx2mnn.converter.cli.flags import PATH, comparison_flags, flag, parse_shapes, provider_flag
from onnx2mnn.converter.cli.progress import slow_progress

if TYPE_CHECKING:
    from onnx2mnn.converter.verification.report import Verification


def _parse_ranges(_context: object, _flag: object, texts: Sequence[str]) -> dict[str, tuple[float, float]]:
    ranges = {}
    for text in texts:
        name, _, ends = text.rpartition("=")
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
@flag("--timeout", type=float, default=300, metavar="SECONDS", help="How long one run on a real engine may take.")
@click.option("--all-nodes", is_flag=True, help="Print the error of every value that both models have.")
@click.option("--reduce", type=PATH, metavar="DIR", help="Write the faulty part as a small model, with its data.")
@click.option("--json", "json_file", type=PATH, metavar="FILE", help="Write the report as JSON.")
@click.option("--junit", type=PATH, metavar="FILE", help="Write the report as JUnit XML.")
@click.option("--html", type=PATH, metavar="FILE", help="Write the report as one page, with a plot.")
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
    from onnx2mnn.converter.load import model_files
    from onnx2mnn.converter.output import check_output, write_output

    wanted = [(path, render) for path, render in ((json_file, _json), (junit, _junit), (html, _html)) if path]
    for path, _ in wanted:
        weights = converted.with_name(converted.name + ".weight") if converted.name else converted
        check_output(path, [*model_files(model), converted, weights, *filter(None, [options["inputs"]])])
    report = run_and_show(model, converted, options, trace=html is not None)
    for path, render in wanted:
        write_output(path, [render(report)])
    return report.exit_status


def verify_by_default(model: Path, converted: Path, **options: Any) -> int:
    """`verify` with no flags, so that its environment variables count for `convert --verify` too."""
    with verify.make_context("verify", ["--", str(model), str(converted)]) as context:
        context.params.update(options)
        return int(verify.invoke(context))


def run_and_show(
    model: Path, converted: Path, options: dict[str, Any], trace: bool = False, share: float | None = None
) -> Verification:
    """`trace` compares the values inside the model even if its outputs agree. `share` is that of `Settings`."""
    from onnx2mnn.converter.providers import Providers
    from onnx2mnn.converter.verification.settings import settings_from
    from onnx2mnn.converter.verification.text import lines
    from onnx2mnn.converter.verification.verifier import verify_model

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
    click.echo("\n".join(lines(report, settings.all_nodes)), color=False if os.environ.get("NO_COLOR") else None)
    return report


def _json(report: Verification) -> bytes:
    return (json.dumps(report.to_dict(), indent=2) + "\n").encode()


def _junit(report: Verification) -> bytes:
    from onnx2mnn.converter.verification.junit import junit_xml

    return junit_xml([report])


def _html(report: Verification) -> bytes:
    from onnx2mnn.converter.verification.page import html_page

    return html_page(report)
