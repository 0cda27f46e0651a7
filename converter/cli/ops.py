"""Defines the command `onnx2mnn ops`."""

from __future__ import annotations

import click

from onnx2mnn.converter.cli.flags import provider_flag
from onnx2mnn.converter.cli.terminal import echo
from onnx2mnn.converter.reports.json_report import format_json, make_report
from onnx2mnn.errors import printable
from onnx2mnn.option import need

FORMAT_VERSION = 1


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
@click.option("--markdown", is_flag=True, help="Print the list as a Markdown table.")
@provider_flag
def ops(as_json: bool, markdown: bool, providers: tuple[str, ...]) -> None:
    """List the operators that convert, with their opsets and limits.

    \b
    Example:
      onnx2mnn ops | grep Resize
    """
    from onnx2mnn.converter.operators import format_markdown, list_operators
    from onnx2mnn.converter.providers.loading import Providers

    need(not (as_json and markdown), "--json and --markdown are two forms of one list; choose one")
    rows = list_operators(Providers(providers).registry)
    if as_json:
        echo(format_json(make_report(FORMAT_VERSION, {"operators": rows})), nl=False)
    elif markdown:
        echo(format_markdown(rows))
    else:
        width = max(len(row.label) for row in rows)
        for row in rows:
            remarks = filter(None, [row.limits, "" if row.source == "onnx2mnn" else f"from {row.source}"])
            echo(printable(f"{row.label:{width}}  {row.opsets:7} {'; '.join(remarks)}".rstrip()))
