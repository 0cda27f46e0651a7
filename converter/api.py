"""Defines `onnx2mnn.convert` and `onnx2mnn.check`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

from onnx2mnn.converter.convert import check_model, convert_model
from onnx2mnn.converter.io.paths import StrPath
from onnx2mnn.converter.load.model import ModelSource
from onnx2mnn.converter.optimize.files import PlanKeywords, PlanPaths
from onnx2mnn.converter.providers.loading import Provider, Providers
from onnx2mnn.converter.results import CheckResult, Conversion
from onnx2mnn.converter.samples.settings import (
    FOR_SAMPLES,
    SampleOptions,
    build_in_image_keywords,
    parse_sample_settings,
)
from onnx2mnn.option import Shapes
from onnx2mnn.transforms.options import check_options


class ConvertOptions(TypedDict, total=False):
    """Lists the keywords of `convert` and `check`. It repeats `Options` for type checkers, which cannot derive it."""

    input_shapes: Shapes | None
    image_inputs: Mapping[str, Any] | None
    state: Mapping[str, str] | None
    outputs: Sequence[str] | None
    random: Literal["fresh", "native", "seed-input"]
    fast_math: bool
    fp16: bool
    weight_bits: int | None
    weight_block: int | None
    external_weights: bool
    optimize_for: Literal["latency", "startup"]
    target_version: str | None
    biz_code: str | None
    target: Literal["arm-fp16", "gpu"] | None
    static: bool
    max_error: float | None
    int8: bool


class ConvertKeywords(ConvertOptions, SampleOptions, PlanKeywords, total=False):
    """Lists the keywords of `convert`, which also takes samples."""


def convert(
    model: ModelSource,
    output: StrPath | None = None,
    *,
    providers: Sequence[Provider] = (),
    **options: Unpack[ConvertKeywords],
) -> Conversion:
    """Convert `model`, a path or an `onnx.ModelProto`, and write it to `output`: by default beside it, as `.mnn`.

    Raises `RefusedError`, with every problem, if the result would not give ONNX's values. An earlier output stays whole
    on any failure. `providers` add operators, for this call alone. `inputs` are samples as `verify` takes them: they
    must fit the model, and change the file only with `target="arm-fp16"`, `max_error`, `int8` or a `plan`.
    """
    given = build_in_image_keywords(options)
    samples = parse_sample_settings({name: given.pop(name) for name in FOR_SAMPLES if name in given})
    files = PlanPaths(**{name: given.pop(name) for name in PlanPaths._fields if name in given})
    return convert_model(model, output, check_options(given), Providers(providers), samples=samples, files=files)


def check(model: ModelSource, *, providers: Sequence[Provider] = (), **options: Unpack[ConvertOptions]) -> CheckResult:
    """Say whether `convert` would succeed with these options, and write nothing."""
    return check_model(model, check_options(options), Providers(providers).registry)
