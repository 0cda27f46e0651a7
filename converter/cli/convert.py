"""Defines the command `onnx2mnn convert`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from onnx2mnn.converter.cli import flags
from onnx2mnn.converter.cli.progress import open_progress
from onnx2mnn.converter.cli.terminal import echo, show_conversion
from onnx2mnn.converter.optimize.files import PlanPaths
from onnx2mnn.converter.samples.settings import FOR_SAMPLES, build_in_image_keywords, parse_sample_settings
from onnx2mnn.transforms.options import check_options


@click.command()
@click.argument("model", type=flags.PATH)
@click.option(
    "-o",
    "--output",
    callback=flags.parse_output_file,
    metavar="OUT.mnn",
    help="Where to write. By default, beside MODEL.",
)
@flags.conversion_flags
@flags.make_flags(PlanPaths)
@flags.sample_flags
@flags.verify_flags
def convert(model: Path, output: Path | None, providers: Sequence[str], **options: Any) -> int:
    """Convert an ONNX model to a .mnn file.

    The file gives ONNX's values on the MNN runtime. Otherwise the model is refused, with every node at fault.

    \b
    Example:
      onnx2mnn convert model.onnx -o model.mnn --fp16 --verify
      onnx2mnn convert model.onnx --target arm-fp16 --inputs photos --max-error 0.05
    """
    from onnx2mnn.converter.convert import convert_model
    from onnx2mnn.converter.providers.loading import Providers
    from onnx2mnn.transforms.pipeline import Pipeline

    options = build_in_image_keywords(options)
    verification = flags.take_verification(options)
    sampling = {name: options.pop(name, None) for name in FOR_SAMPLES}
    files = PlanPaths(*map(options.pop, PlanPaths._fields))
    samples, converting = parse_sample_settings(sampling), check_options(options)
    with open_progress() as progress:
        pipeline = Pipeline(progress=progress)
        done = convert_model(model, output, converting, Providers(providers), pipeline, samples, files)
    show_conversion(done)
    if not verification:
        if samples.inputs is not None and not (converting.uses_samples or converting.has_fixed_width or files.plan):
            echo("the samples fit the model, and did not change the file; --verify would run both models on them")
        return 0
    from onnx2mnn.converter.cli.verify import run_and_show

    return run_and_show(model, done.path, verification | sampling | {"providers": providers}).exit_status
