"""`onnx2mnn.convert` and `onnx2mnn.check`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from onnx2mnn.converter.io.paths import StrPath
from onnx2mnn.converter.pipeline import Source, check_model, convert_model
from onnx2mnn.converter.providers.loading import Provider, Providers
from onnx2mnn.converter.results import CheckResult, Conversion
from onnx2mnn.converter.settings import ConvertOptions, options_from


def convert(
    model: Source,
    output: StrPath | None = None,
    *,
    providers: Sequence[Provider] = (),
    **options: Unpack[ConvertOptions],
) -> Conversion:
    """Convert `model`, a path or an `onnx.ModelProto`, and write it to `output`: by default beside it, as `.mnn`.

    Raises `RefusedError`, with every problem, if the result would not give ONNX's values. An earlier output stays whole
    on any failure. `providers` add operators, for this call alone.
    """
    return convert_model(model, output, options_from(options), Providers(providers))


def check(model: Source, *, providers: Sequence[Provider] = (), **options: Unpack[ConvertOptions]) -> CheckResult:
    """Say whether `convert` would succeed with these options, and write nothing."""
    return check_model(model, options_from(options), Providers(providers).registry)
