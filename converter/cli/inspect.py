"""Defines the command `onnx2mnn inspect`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from onnx2mnn.converter.cli.flags import PATH
from onnx2mnn.converter.cli.terminal import echo, format_size
from onnx2mnn.converter.reports.json_report import format_json
from onnx2mnn.errors import printable

_LONGEST_TEXT = 100


@click.command()
@click.argument("model", type=PATH)
@click.option("--json", "as_json", is_flag=True, help="Print the same as JSON, and the whole graph too.")
@click.option(
    "--example",
    type=click.Choice(["python", "cpp", "java"]),
    help="Print a class that runs this .mnn file instead, in a whole program.",
)
@click.option(
    "-o", "--output", type=PATH, metavar="DIR", help="Write the example's files into this folder. Java needs it."
)
def inspect(model: Path, as_json: bool, example: str | None, output: Path | None) -> None:
    """Show what an .onnx or .mnn file holds, and how to run it.

    \b
    Example:
      onnx2mnn inspect model.mnn
      onnx2mnn inspect model.mnn --example python > run.py
      onnx2mnn inspect model.mnn --example java -o app
    """
    from onnx2mnn.converter.inspection import description

    if example and as_json:
        raise click.UsageError("--example and --json each print a whole answer; give one of them")
    if (output and not example) or (example == "java" and not output):
        raise click.UsageError("-o needs --example, and --example java needs -o, since it is several files")
    facts = description.inspect(model)
    if example:
        _show_example(facts, example, output)
    else:
        echo(format_json(facts) if as_json else "\n".join(_format_lines(facts)), nl=not as_json)


def _show_example(facts: dict[str, Any], language: str, folder: Path | None) -> None:
    from onnx2mnn.converter.inspection.example_inputs import make_example_inputs
    from onnx2mnn.converter.inspection.example_programs import save_example, write_example

    if facts["kind"] != "mnn":
        raise click.UsageError("--example is for an .mnn file; convert this ONNX model first")
    inputs, failure = make_example_inputs(facts)
    if failure:
        echo(printable(f"warning: put your own inputs into the program; on its made-up ones, {failure}"), err=True)
    files = write_example(facts, inputs, language, is_split=folder is not None)
    if folder is None:
        echo("".join(files.values()), nl=False)
    else:
        save_example(files, folder)
        echo("\n".join(printable(f"wrote {folder / name}") for name in files))


def _format_lines(facts: dict[str, Any]) -> Iterator[str]:
    from onnx2mnn.converter.reports.text import format_shape, format_table

    yield printable(f"{facts['model']}: {facts['kind'].upper()} model, {format_size(facts['bytes'])}")
    about = {key.replace("_", " "): facts.get(key) for key in ("writer", "ir_version", "biz_code")}
    about["runtime version"] = None if facts.get("oldest_runtime") else facts.get("runtime_version")
    for key in ("opsets", "options"):
        about[key] = ", ".join(f"{name}={value}" for name, value in facts.get(key, {}).items())
    yield from format_table([(key, str(value)) for key, value in about.items() if value])
    ops, weights = facts["op_counts"], facts["weight_bytes"]
    sections: dict[str, list[tuple[str, ...]]] = {}
    sections["to run it"] = list(_list_requirements(facts)) if facts["kind"] == "mnn" else []
    for key in "inputs", "optional_inputs", "outputs":
        ports = facts.get(key, ())
        sections[key.replace("_", " ")] = [(x["name"], _format_type(x), format_shape(x["shape"])) for x in ports]
    sections["state"] = [(item["output"], "is fed back to", item["input"]) for item in facts.get("state", ())]
    sections[f"ops ({sum(ops.values()):,})"] = [(name, f"{count:,}") for name, count in ops.items()]
    sections[f"weights ({format_size(sum(weights.values()))})"] = [(x, format_size(n)) for x, n in weights.items()]
    sections["metadata"] = [(key, text[:_LONGEST_TEXT]) for key, text in facts["metadata"].items()]
    for title, rows in sections.items():
        if rows:
            yield from (title, *format_table(rows))


def _list_requirements(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    either = "Session (Interpreter) or Module" + "; it is static, so MNN_BUILD_MINI runs it too" * facts["static"]
    yield "API", "Module; the Session (Interpreter) API cannot run it" if facts["needs_module_api"] else either
    if facts["oldest_runtime"]:
        yield "runtime", f"MNN {facts['oldest_runtime']} or later"
    if facts["target"]:
        yield "target", str(facts["target"])
        yield "precision", "fp16 (Precision_Low) or fp32" if facts["precision"] == "fp16" else "fp32 (Precision_High)"
    weights = facts["weight_file"]
    absent = weights and not Path(facts["model"]).with_name(weights).is_file()
    yield "weights", f"ship {weights} beside it" + "; it is missing here" * bool(absent) if weights else "in this file"


def _format_type(port: dict[str, Any]) -> str:
    own, source = port["type"], port.get("onnx_type")
    if "pixels" in port:
        return f"{own} ({port['pixels']} pixels)"
    return own or "" if source in (own, None) else f"{own or ''} ({source} in ONNX)".strip()
