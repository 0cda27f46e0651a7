"""`onnx2mnn inspect`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from onnx2mnn.converter.cli.flags import PATH
from onnx2mnn.converter.cli.terminal import echo, size_text
from onnx2mnn.converter.reports.json_report import json_text
from onnx2mnn.errors import printable

_LONGEST_TEXT = 100


@click.command()
@click.argument("model", type=PATH)
@click.option("--json", "as_json", is_flag=True, help="Print the same as JSON, and the whole graph too.")
def inspect(model: Path, as_json: bool) -> None:
    """Show the inputs, outputs, ops and weights of an .onnx or .mnn file.

    \b
    Example:
      onnx2mnn inspect model.mnn
    """
    from onnx2mnn.converter import inspection

    facts = inspection.inspect(model)
    echo(json_text(facts) if as_json else "\n".join(_lines(facts)), nl=not as_json)


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    from onnx2mnn.converter.reports.verify_text import shape_text, table

    yield printable(f"{facts['model']}: {facts['kind'].upper()} model, {size_text(facts['bytes'])}")
    about = {key.replace("_", " "): facts.get(key) for key in ("writer", "ir_version", "runtime_version", "biz_code")}
    for key in ("opsets", "options"):
        about[key] = ", ".join(f"{name}={value}" for name, value in facts.get(key, {}).items())
    yield from table([(key, str(value)) for key, value in about.items() if value])
    ops, weights = facts["op_counts"], facts["weight_bytes"]
    sections: dict[str, list[tuple[str, ...]]] = {
        "inputs": [(port["name"], _type_text(port), shape_text(port["shape"])) for port in facts["inputs"]],
        "outputs": [(port["name"], _type_text(port), shape_text(port["shape"])) for port in facts["outputs"]],
        f"ops ({sum(ops.values()):,})": [(name, f"{count:,}") for name, count in ops.items()],
        f"weights ({size_text(sum(weights.values()))})": [(name, size_text(count)) for name, count in weights.items()],
        "metadata": [(key, text[:_LONGEST_TEXT]) for key, text in facts["metadata"].items()],
    }
    for title, rows in sections.items():
        if rows:
            yield from (title, *table(rows))


def _type_text(port: dict[str, Any]) -> str:
    own, source = port["type"], port.get("onnx_type")
    return own or "" if source in (own, None) else f"{own or ''} ({source} in ONNX)".strip()
