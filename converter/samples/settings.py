"""Declares the options that say where samples come from, and how images become inputs."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypedDict

from onnx2mnn.converter.io.paths import StrPath
from onnx2mnn.errors import UsageError
from onnx2mnn.option import Option, Shapes, need, parse_options, shapes_from
from onnx2mnn.transforms.options import check_options
from onnx2mnn.transforms.target import BackendName

_Samples: TypeAlias = StrPath | Mapping[str, Any] | Callable[[], Iterable[Any]]
Inputs: TypeAlias = _Samples | Iterable[_Samples]
InputRanges: TypeAlias = Mapping[str, tuple[float, float]]
_COUNT = "a positive integer", lambda n: type(n) is int and n > 0
_SEED = "an integer from 0 to 2147483647", lambda n: type(n) is int and 0 <= n < 2**31
_for_inputs = partial(Option, reach="manifest")


def _parse_ranges(ranges: Any) -> dict[str, tuple[float, float]]:
    try:
        ends = {str(name): (float(low), float(high)) for name, (low, high) in dict(ranges or {}).items()}
    except (TypeError, ValueError, OverflowError):
        raise UsageError("input_ranges must map input names to pairs of numbers") from None
    for name, (low, high) in ends.items():
        need(math.isfinite(high - low) and low <= high, f"{low:g} to {high:g} is not a range for input '{name}'")
    return ends


def _declare_numbers(text: str, metavar: str, words: str, most: int, holds: Callable[[Any], object]) -> Option:
    """Return an option that takes a number, or a list of up to `most`. Its value becomes a list."""

    def listed(given: Any) -> list[Any]:
        if isinstance(given, list | tuple):
            return [x.tolist() if hasattr(x, "tolist") else x for x in given]
        return listed(given.ravel().tolist()) if hasattr(given, "ravel") else [given]

    def is_valid(given: Any) -> bool:
        items = listed(given)
        return 0 < len(items) <= most and all(type(x) in (int, float) and abs(x) < 1e30 and holds(x) for x in items)

    return _for_inputs(text, metavar, (words, is_valid), lambda given: None if given is None else listed(given))


_POSITIVE = "a positive number", lambda x: x > 0
_FOR_EACH = "or one for each channel"
_IMAGE_MEAN = _declare_numbers(
    "Then subtracted from each channel.", "A,B,C", f"a number, {_FOR_EACH}", 4, math.isfinite
)
_IMAGE_STD = _declare_numbers(
    "What each channel is then divided by.", "A,B,C", f"a positive number, {_FOR_EACH}", 4, _POSITIVE[1]
)
_IMAGE_SIZE = _declare_numbers(
    "The size of images, where the model's is dynamic.", "H,W", "a height and a width", 2, _COUNT[1]
)


class SampleSettings(NamedTuple):
    """Names the user's samples, or else says how to generate some. `docs/samples.md` describes each field."""

    inputs: Annotated[
        Inputs | None,
        _for_inputs("Samples: an .npz, .npy, image or WAV, a folder, or FILE.py:FUNCTION. Repeat it.", repeated=True),
    ] = None
    input_shapes: Annotated[
        Shapes | None, _for_inputs("The shape of a generated input.", normalise=shapes_from, flag="input-shape")
    ] = None
    input_ranges: Annotated[
        InputRanges | None,
        _for_inputs("A generated input's values, ends included.", normalise=_parse_ranges, flag="input-range"),
    ] = None
    seed: Annotated[int, Option("The seed of generated inputs and of random draws.", must_be=_SEED)] = 0
    runs: Annotated[
        int | None, _for_inputs("Sets of inputs to generate: by default 3, or 8 for a small model.", "N", _COUNT)
    ] = None
    image_scale: Annotated[
        float | None, _for_inputs("What pixels, from 0 to 255, are multiplied by. By default 1/255.", must_be=_POSITIVE)
    ] = None
    image_mean: Annotated[Sequence[float] | float | None, _IMAGE_MEAN] = None
    image_std: Annotated[Sequence[float] | float | None, _IMAGE_STD] = None
    image_size: Annotated[Sequence[int] | int | None, _IMAGE_SIZE] = None
    image_layout: Annotated[Literal["nchw", "nhwc"] | None, _for_inputs("By default, as the shape shows.")] = None
    channel_order: Annotated[Literal["rgb", "bgr"] | None, _for_inputs("The model's colours. By default rgb.")] = None


FOR_IMAGES = ("image_scale", "image_mean", "image_std", "image_size", "image_layout", "channel_order")
FOR_SAMPLES = ("inputs", *FOR_IMAGES)
FOR_PIXELS = tuple(name for name in FOR_IMAGES if name != "image_size")
"""The keywords that a file which takes pixels has built in."""


class SampleOptions(TypedDict, total=False):
    """Lists the keywords about the user's samples, which `verify` and `convert` share."""

    inputs: Inputs | None
    image_scale: float | None
    image_mean: Sequence[float] | float | None
    image_std: Sequence[float] | float | None
    image_size: Sequence[int] | int | None
    image_layout: Literal["nchw", "nhwc"] | None
    channel_order: Literal["rgb", "bgr"] | None


class RunOptions(SampleOptions, total=False):
    """Lists, for type checkers, the keywords that `verify` and `bench` share."""

    input_shapes: Shapes | None
    input_ranges: InputRanges | None
    seed: int
    precision: Literal["fp32", "fp16"]
    timeout: float
    backend: BackendName
    mnn_python: str | Sequence[StrPath] | None


def check_sample_settings(settings: SampleSettings) -> SampleSettings:
    """Refuse options that contradict each other."""
    generating = settings.input_shapes or settings.input_ranges or settings.runs
    contradiction = "shapes, ranges and runs are for generated inputs, not for given ones"
    need(settings.inputs is None or not generating, contradiction)
    for name in FOR_IMAGES if settings.inputs is None else ():
        need(getattr(settings, name) is None, f"{name} is for image files; give them as inputs")
    return settings


def parse_sample_settings(given: Mapping[str, Any]) -> SampleSettings:
    return check_sample_settings(parse_options(SampleSettings, given))


def build_in_image_keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a conversion's keywords, with those that normalise images copied to the table of each of `image_inputs`.

    They then are options of the file, like any other. Only samples still need the keywords themselves.
    """
    if not (tables := check_options({"image_inputs": given.get("image_inputs")}).image_inputs):
        return dict(given)
    shared, complete = {name: given[name] for name in FOR_PIXELS if given.get(name) is not None}, {}
    for name, table in tables.items():
        complete[name] = {"format": table["format"]} | {
            key: value
            for key, value in parse_pixel_table(shared | table)._asdict().items()
            if key in FOR_PIXELS and value
        }
    kept = {name: x for name, x in given.items() if name not in FOR_PIXELS or given.get("inputs") is not None}
    return kept | {"image_inputs": complete}


def parse_pixel_table(table: Mapping[str, Any]) -> SampleSettings:
    """Check the keywords in the table of one of `image_inputs`."""
    keywords = {name: value for name, value in table.items() if name != "format"}
    for name in keywords:
        need(name in FOR_PIXELS, f"image_inputs has no key '{name}'; it has format, {', '.join(FOR_PIXELS)}")
    return parse_options(SampleSettings, keywords)
