"""Defines the command `onnx2mnn llm`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from onnx2mnn.converter.cli.flags import PATH, flag, make_flags, provider_flag
from onnx2mnn.converter.cli.progress import open_progress
from onnx2mnn.converter.cli.terminal import echo, format_size, show_notes
from onnx2mnn.errors import printable
from onnx2mnn.transforms.options import Options


@click.command()
@click.argument("source", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, metavar="OUT", help="The folder to write.")
@flag("--weight-bits", type=int, metavar="8|4", help="Store weights as integers of this many bits.")
@make_flags(Options, ["weight_block", "fast_math"])
@provider_flag
@click.option("--inputs", type=PATH, metavar="TEXT_FILE", help="Round the weights with error feedback on this text.")
@flag("--verify/--no-verify", help="Then compare tokens and logits on the real engine.")
def llm(source: Path, output: Path, inputs: Path | None, providers: Sequence[str], verify: bool, **options: Any) -> int:
    """Convert a language model to a folder for MNN's LLM engine.

    SOURCE is a folder as Hugging Face lays it out: an ONNX decoder with its key-value cache, tokenizer.json,
    tokenizer_config.json and config.json. If it holds several ONNX files, name the one to convert.

    \b
    Example:
      onnx2mnn llm SmolLM2-135M-Instruct -o smollm2-mnn --weight-bits 4 --inputs text.txt --verify
    """
    from onnx2mnn.converter.llm.api import write_llm
    from onnx2mnn.converter.providers.loading import Providers

    with open_progress() as progress:
        done, check = write_llm(source, output, inputs, Providers(providers), verify, progress, **options)
    show_notes(done.notes)
    sizes = f"{format_size(done.source_bytes)} -> {format_size(done.bytes)}"
    echo(printable(f"wrote {done.path}: {done.layers} layer{'s' * (done.layers != 1)}, {sizes}"))
    if not verify:
        return 0
    with open_progress() as progress:
        verification = check(progress)
    echo(verification.summary())
    return 0 if verification.ok else 1
