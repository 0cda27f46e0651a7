"""`onnx2mnn ops`."""

from __future__ import annotations

import json

import click

FORMAT_VERSION = 1


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
@click.option("--markdown", is_flag=True, help="Print the list as the table of docs/operators.md.")
def ops(as_json: bool, markdown: bool) -> None:
    """List the operators that convert, with their opsets and limits.

    \b
    Example:
      onnx2mnn ops | grep Resize
    """
    from onnx2mnn.converter.operators import markdown_table, operators_of
    from onnx2mnn.transforms.registry import builtin_registry

    rows = operators_of(builtin_registry())
    if as_json:
        click.echo(json.dumps({"format": FORMAT_VERSION, "operators": [row._asdict() for row in rows]}, indent=2))
    elif markdown:
        click.echo(markdown_table(rows))
    else:
        width = max(len(row.label) for row in rows)
        click.echo("\n".join(f"{row.label:{width}}  {row.opsets:7} {row.limits}".rstrip() for row in rows))
