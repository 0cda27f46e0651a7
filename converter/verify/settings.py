"""The options of a verification, and their checks."""

import math
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypedDict

from onnx2mnn.converter.io.paths import StrPath, as_path
from onnx2mnn.errors import UsageError
from onnx2mnn.option import Option, Shapes, checked, need, shapes_from

_Samples: TypeAlias = StrPath | Mapping[str, Any] | Callable[[], Iterable[Any]]
Inputs: TypeAlias = _Samples | Iterable[_Samples]
Ranges: TypeAlias = Mapping[str, tuple[float, float]]
Limits: TypeAlias = Mapping[str, Mapping[str, float]]

_METRICS = r"rel_l2|error|cosine|psnr|iou|top[1-9][0-9]{0,5}"
_LONGEST_WAIT = 1e6  # seconds; timers overflow not far above
_SEED = "an integer from 0 to 2147483647", lambda n: type(n) is int and 0 <= n < 2**31
_COUNT = "a positive integer", lambda n: type(n) is int and n > 0
_SECONDS = "a positive number of seconds", lambda x: x > 0
_TRUTH = "true or false", lambda x: x in (False, True)
_ENGINE = Option("By default the real one, if installed.")
_PRECISION = Option("fp16 is a phone's arithmetic. It is simulated, except with --mnn-python.")
_for_inputs = partial(Option, reach="manifest")
_for_command = partial(Option, reach="command")


def _ranges(ranges: Any) -> dict[str, tuple[float, float]]:
    try:
        ends = {str(name): (float(low), float(high)) for name, (low, high) in dict(ranges or {}).items()}
    except (TypeError, ValueError, OverflowError):
        raise UsageError("input_ranges must map input names to pairs of numbers") from None
    for name, (low, high) in ends.items():
        need(math.isfinite(high - low) and low <= high, f"{low:g} to {high:g} is not a range for input '{name}'")
    return ends


def _limits(limits: Any) -> dict[str, dict[str, float]] | None:
    try:
        figures = {str(name): {str(m): float(x) for m, x in own.items()} for name, own in dict(limits or {}).items()}
    except (AttributeError, TypeError, ValueError, OverflowError):
        raise UsageError('limits must map an output\'s name, or "*", to limits such as {"top1": 0.99}') from None
    for metric, limit in (pair for own in figures.values() for pair in own.items()):
        known = "top1, top5 or another topK, cosine, psnr, iou, rel_l2 and error"
        need(re.fullmatch(_METRICS, metric), f"there is no metric '{metric}'; there are {known}")
        unbounded = metric in ("psnr", "rel_l2", "error")
        span = "a number, 0 or more" if unbounded else "from 0 to 1"
        need(0 <= limit < math.inf and (unbounded or limit <= 1), f"the limit for {metric} must be {span}")
    return figures or None


def command_words(given: Any, folder: StrPath = ".") -> list[str] | None:
    """A command as its words. Text is split as by a shell, unless it is the path of a file from `folder`."""
    if given is None:
        return None
    if isinstance(given, os.PathLike):
        given = [os.path.abspath(given)]
    elif isinstance(given, str):
        try:
            escaped = given.replace("\\", "\\\\") if os.name == "nt" else given  # there a backslash is part of a path
            given = [given] if os.path.isfile(os.path.join(folder, given)) else shlex.split(escaped)
        except ValueError as error:
            raise UsageError(f"mnn_python is not a command: {str(error).lower()}") from None
    words = (
        [os.fspath(x) if isinstance(x, os.PathLike) else x for x in given] if isinstance(given, list | tuple) else []
    )
    is_command = words and words[0] and all(isinstance(word, str) and "\0" not in word for word in words)
    need(is_command, 'mnn_python must be a command that starts Python, such as "ssh board python3"')
    return [os.path.expanduser(words[0]), *words[1:]]


def _numbers(text: str, metavar: str, words: str, most: int, holds: Callable[[Any], object]) -> Option:
    """An option that takes a number, or a list of up to `most`. Its value becomes a list."""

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
_IMAGE_MEAN = _numbers("Then subtracted from each channel.", "A,B,C", f"a number, {_FOR_EACH}", 4, math.isfinite)
_IMAGE_STD = _numbers(
    "What each channel is then divided by.", "A,B,C", f"a positive number, {_FOR_EACH}", 4, _POSITIVE[1]
)
_MNN_PYTHON = Option(
    "Run MNN in the Python that this starts, such as 'ssh board python3'.",
    "COMMAND",
    ("", lambda _: True),
    command_words,
)
_IMAGE_SIZE = _numbers("The size of images, where the model's is dynamic.", "H,W", "a height and a width", 2, _COUNT[1])


class Settings(NamedTuple):
    """Each field is a keyword of `onnx2mnn.verify` and a flag of `onnx2mnn verify`; `docs/verifying.md` has them."""

    inputs: Annotated[
        Inputs | None,
        _for_inputs("Samples: an .npz, .npy, image or WAV, a folder, or FILE.py:FUNCTION. Repeat it.", repeated=True),
    ] = None
    input_shapes: Annotated[
        Shapes | None, _for_inputs("The shape of a generated input.", normalise=shapes_from, flag="input-shape")
    ] = None
    input_ranges: Annotated[
        Ranges | None, _for_inputs("A generated input's values, ends included.", normalise=_ranges, flag="input-range")
    ] = None
    seed: Annotated[int, Option("The seed of generated inputs and of random draws.", must_be=_SEED)] = 0
    runs: Annotated[
        int | None, _for_inputs("Sets of inputs to generate: by default 3, or 8 for a small model.", "N", _COUNT)
    ] = None
    rtol: Annotated[float | None, Option("The relative tolerance. By default 1e-3, or more for fewer bits.")] = None
    atol: Annotated[float | None, Option("The absolute tolerance. By default 2e-4 of the peak, or more.")] = None
    rel_l2: Annotated[float | None, Option("Judge each output by its relative L2 error alone, up to this.")] = None
    onnx_engine: Annotated[Literal["reference", "onnxruntime"] | None, _ENGINE] = None
    mnn_engine: Annotated[Literal["reference", "mnn"] | None, _ENGINE] = None
    precision: Annotated[Literal["fp32", "fp16"], _PRECISION] = "fp32"
    timeout: Annotated[
        float, Option("How long one run on a real engine may take.", "SECONDS", _SECONDS, partial(min, _LONGEST_WAIT))
    ] = 300
    all_nodes: Annotated[bool, _for_command("Print the error of each value of both models.", must_be=_TRUTH)] = False
    save_inputs: Annotated[
        StrPath | None, _for_command("Keep the inputs: all in a folder, or the first that fail in an .npz.")
    ] = None
    reduce: Annotated[StrPath | None, _for_command("Write the faulty part as a model, with its data.", "DIR")] = None
    limits: Annotated[
        Limits | None,
        Option("A limit on top1, top5, cosine, psnr, iou, rel_l2 or error.", normalise=_limits, flag="limit"),
    ] = None
    strict: Annotated[bool, Option("Fail on a miss even if rounding is proved to be its cause.")] = False
    share: float | None = None
    """Not an option of `verify`: MNNConvert's test, of the largest difference as a share of the largest value."""
    image_scale: Annotated[
        float | None, _for_inputs("What pixels, from 0 to 255, are multiplied by. By default 1/255.", must_be=_POSITIVE)
    ] = None
    image_mean: Annotated[Sequence[float] | float | None, _IMAGE_MEAN] = None
    image_std: Annotated[Sequence[float] | float | None, _IMAGE_STD] = None
    image_size: Annotated[Sequence[int] | int | None, _IMAGE_SIZE] = None
    image_layout: Annotated[Literal["nchw", "nhwc"] | None, _for_inputs("By default, as the shape shows.")] = None
    channel_order: Annotated[Literal["rgb", "bgr"] | None, _for_inputs("The model's colours. By default rgb.")] = None
    mnn_python: Annotated[str | Sequence[StrPath] | None, _MNN_PYTHON] = None


FOR_IMAGES = ("image_scale", "image_mean", "image_std", "image_size", "image_layout", "channel_order")
FOR_SAMPLES = ("inputs", *FOR_IMAGES)


class SampleOptions(TypedDict, total=False):
    """The keywords about the user's samples, which `verify` and `convert` share."""

    inputs: Inputs | None
    image_scale: float | None
    image_mean: Sequence[float] | float | None
    image_std: Sequence[float] | float | None
    image_size: Sequence[int] | int | None
    image_layout: Literal["nchw", "nhwc"] | None
    channel_order: Literal["rgb", "bgr"] | None


class VerifyOptions(SampleOptions, total=False):
    """The keywords of `verify`. It repeats `Settings` for type checkers, which cannot derive it."""

    input_shapes: Shapes | None
    input_ranges: Ranges | None
    seed: int
    runs: int | None
    rtol: float | None
    atol: float | None
    rel_l2: float | None
    onnx_engine: Literal["reference", "onnxruntime"] | None
    mnn_engine: Literal["reference", "mnn"] | None
    precision: Literal["fp32", "fp16"]
    timeout: float
    all_nodes: bool
    save_inputs: StrPath | None
    reduce: StrPath | None
    limits: Limits | None
    strict: bool
    mnn_python: str | Sequence[StrPath] | None


def settings_from(given: Mapping[str, Any]) -> Settings:
    s = Settings(**checked(Settings, given))
    for name in ("save_inputs", "reduce"):
        if getattr(s, name) is not None:
            as_path(getattr(s, name), name)
    need(s.rel_l2 is None or s.rtol is s.atol is None, "rel_l2 replaces rtol and atol; give one or the other")
    if s.mnn_python:
        need(s.mnn_engine != "reference", "mnn_python runs the real MNN, not the engine 'reference'; give only one")
        s = s._replace(mnn_engine="mnn")
    elif s.precision == "fp16":
        need(s.mnn_engine != "mnn", "fp16 is simulated by the bundled executor, not by MNN, except with mnn_python")
    generating = s.input_shapes or s.input_ranges or s.runs
    need(s.inputs is None or not generating, "shapes, ranges and runs are for generated inputs, not for given ones")
    for name in FOR_IMAGES if s.inputs is None else ():
        need(getattr(s, name) is None, f"{name} is for image files; give them as inputs")
    return s
