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
@make_flags(Options, ["weight_block", "fast_math", "target_version"])
@provider_flag
@click.option("--inputs", type=PATH, metavar="TEXT_FILE", help="Round the weights with error feedback on this text.")
@flag("--calibrate/--no-calibrate", default=True, help="Without --inputs, round 4-bit weights on a built-in text.")
@flag("--verify/--no-verify", help="Then compare tokens and logits on the real engine.")
def llm(source: Path, output: Path, inputs: Path | None, providers: Sequence[str], verify: bool, **options: Any) -> int:
    """Convert a language model to a folder for MNN's LLM engine.

    SOURCE is a folder with tokenizer.json and the ONNX files of a decoder with its key-value cache, an embedding
    model or a vision-language model, as Hugging Face, sentence-transformers or onnxruntime-genai lay it out. If it
    holds several variants, name the ONNX file to convert.

    \b
    Example:
      onnx2mnn llm SmolLM2-135M-Instruct -o smollm2-mnn --weight-bits 4 --verify
    """
    from onnx2mnn.converter.llm.api import write_llm
    from onnx2mnn.converter.providers.loading import Providers

    with open_progress() as progress:
        done, check = write_llm(source, output, inputs, Providers(providers), verify, progress, **options)
    show_notes(done.notes)
    sizes = f"{format_size(done.source_bytes)} -> {format_size(done.bytes)}"
    runs = f"for MNN {done.oldest_runtime} or later, in {'half' if done.precision == 'low' else 'full'} precision"
    echo(printable(f"wrote {done.path}: {done.layers} layer{'s' * (done.layers != 1)}, {sizes}, {runs}"))
    if not verify:
        return 0
    with open_progress() as progress:
        verification = check(progress)
    echo(verification.summary())
    return 0 if verification.ok else 1
