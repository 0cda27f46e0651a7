"""Defines the command `onnx2mnn to-onnx`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from onnx2mnn.converter.cli.flags import PATH, flag, parse_output_file, take_verification, verify_flags
from onnx2mnn.converter.cli.terminal import echo, format_size
from onnx2mnn.converter.cli.verify import run_and_show
from onnx2mnn.errors import printable


@click.command("to-onnx")
@click.argument("model", type=PATH)
@click.option(
    "-o",
    "--output",
    callback=parse_output_file,
    metavar="OUT.onnx",
    help="Where to write. By default beside MODEL, if that is free.",
)
@flag("--opset", type=int, metavar="N", help="From 14 to 28. By default 21, or a later one if the model needs it.")
@verify_flags
def to_onnx(model: Path, output: Path | None, opset: int | None, **options: Any) -> int:
    """Convert a .mnn file back to an ONNX model.

    The file may come from onnx2mnn or from MNN's converter. An op that has no ONNX meaning is refused by name.

    \b
    Example:
      onnx2mnn to-onnx model.mnn -o back.onnx --verify
    """
    from onnx2mnn.converter.to_onnx import to_onnx

    verification = take_verification(options)
    done = to_onnx(model, output, opset=opset)
    before = f"{done.source_ops:,} ops, {format_size(done.source_bytes)}"
    after = f"{done.nodes:,} nodes at opset {done.opset}, {format_size(done.bytes)}"
    echo(printable(f"wrote {' and '.join(map(str, done.files))}: {before} -> {after}"))
    return run_and_show(done.path, model, verification).exit_status if verification else 0
