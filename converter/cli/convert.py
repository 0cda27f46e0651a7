"""`onnx2mnn convert`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from onnx2mnn.converter.cli.flags import PATH, conversion_flags, output_file, take_verification, verify_flags
from onnx2mnn.converter.cli.progress import slow_progress
from onnx2mnn.converter.cli.terminal import show_conversion
from onnx2mnn.transforms.options import options_from


@click.command()
@click.argument("model", type=PATH)
@click.option(
    "-o", "--output", callback=output_file, metavar="OUT.mnn", help="Where to write. By default, beside MODEL."
)
@conversion_flags
@verify_flags
def convert(model: Path, output: Path | None, providers: Sequence[str], **options: Any) -> int:
    """Convert an ONNX model to a .mnn file.

    The file gives ONNX's values on the MNN runtime. Otherwise the model is refused, with every node at fault.

    \b
    Example:
      onnx2mnn convert model.onnx -o model.mnn --fp16 --verify
    """
    from onnx2mnn.converter.pipeline import convert_model
    from onnx2mnn.converter.providers.loading import Providers

    verification = take_verification(options)
    with slow_progress() as progress:
        done = convert_model(model, output, options_from(options), Providers(providers), progress)
    show_conversion(done)
    if not verification:
        return 0
    from onnx2mnn.converter.cli.verify import run_and_show

    return run_and_show(model, done.path, verification | {"providers": providers}).exit_status
