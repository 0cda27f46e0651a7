"""Defines the options that decide what a conversion writes."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from onnx2mnn.limits import MAX_ELEMENTS
from onnx2mnn.option import Option, Shapes, need, parse_options, shapes_from

_NAMES = "a non-empty list of names", lambda x: isinstance(x, list | tuple) and x and all(isinstance(n, str) for n in x)
_BITS = "from 2 to 8", lambda n: type(n) is int and 2 <= n <= 8
_BUDGET = "a number from 0.001 to 1, such as 0.05", lambda x: 0.001 <= x <= 1
_BLOCK = "a positive multiple of 16, below 2**31", lambda n: type(n) is int and 0 < n <= MAX_ELEMENTS and n % 16 == 0
_RELEASE = "text like 3.0", lambda x: isinstance(x, str) and re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,3}){1,2}", x)

PIXEL_FORMATS = "rgb", "bgr", "rgba", "bgra", "gray"


def _parse_image_inputs(given: Any) -> dict[str, dict[str, Any]] | None:
    """Return a table for each input, with its `format` and any keywords that say how the model wants its images."""
    need(isinstance(given or {}, Mapping), "image_inputs must map input names to pixel formats")
    tables = {name: dict(x) if isinstance(x, Mapping) else {"format": x} for name, x in (given or {}).items()}
    for name, table in tables.items():
        table["format"] = form = str(table.get("format")).lower().replace("grey", "gray")
        need(form in PIXEL_FORMATS, f"the pixels of input '{name}' must be {' or '.join(PIXEL_FORMATS)}")
    return {str(name): dict(sorted(tables[name].items())) for name in sorted(tables)} or None


def _parse_state(given: Any) -> dict[str, str] | None:
    is_mapping = isinstance(given or {}, Mapping)
    names = [name for pair in (given or {}).items() for name in pair] if is_mapping else [None]
    need(all(isinstance(name, str) and name for name in names), "state must map output names to input names")
    return dict(sorted((given or {}).items())) or None


_IMAGE_INPUTS = Option(
    "Take this input as uint8 pixels, channels last, with the --image-* normalisation built in.",
    f"NAME={'|'.join(PIXEL_FORMATS)}",
    normalise=_parse_image_inputs,
    flag="image-input",
)
_STATE = Option("This output is fed back to this input. A * matches any text.", "OUTPUT=INPUT", normalise=_parse_state)

INT8_BUDGET = 0.05
"""The `max_error` of `int8`, unless one is given."""


class Options(NamedTuple):
    """Each field is a keyword of `onnx2mnn.convert` and a flag of `onnx2mnn convert`; `docs/converting.md` has them."""

    input_shapes: Annotated[
        Shapes | None,
        Option("Fix or replace an input's sizes, and fold what follows.", normalise=shapes_from, flag="input-shape"),
    ] = None
    image_inputs: Annotated[Mapping[str, Any] | None, _IMAGE_INPUTS] = None
    state: Annotated[Mapping[str, str] | None, _STATE] = None
    outputs: Annotated[
        Sequence[str] | None,
        Option("Keep only these outputs or intermediate values.", "A,B", _NAMES, lambda names: names and list(names)),
    ] = None
    random: Annotated[
        Literal["fresh", "native", "seed-input"],
        Option(
            "Random ops draw anew on every call (fresh, the default), repeat their draws (native), "
            "or draw from a new input 'seed'."
        ),
    ] = "fresh"
    fast_math: Annotated[bool, Option("Allow the runtime's coarser GELU, which is off by up to 5e-4.")] = False
    fp16: Annotated[bool, Option("Store weights as float16. The arithmetic stays as it is.")] = False
    weight_bits: Annotated[int | None, Option("Store weights as integers of this many bits.", "2..8", _BITS)] = None
    weight_block: Annotated[
        int | None, Option("With --weight-bits: a scale for every N input channels.", "N", _BLOCK)
    ] = None
    external_weights: Annotated[bool, Option("Put the weights in OUT.mnn.weight. Automatic past 2 GiB.")] = False
    optimize_for: Annotated[
        Literal["latency", "startup"],
        Option("startup is for an app that loads the model to call it once or twice. It implies --external-weights."),
    ] = "latency"
    target_version: Annotated[str | None, Option("Write a file for this older runtime.", "X.Y", _RELEASE)] = None
    biz_code: Annotated[str | None, Option("The label that the runtime reports as the bizCode.", "TEXT")] = None
    target: Annotated[
        Literal["arm-fp16", "gpu"] | None,
        Option("Write a file for half precision on an ARM CPU, or for MNN's GPU backends."),
    ] = None
    static: Annotated[bool, Option("Write MNN's static form, for fixed shapes, which MNN_BUILD_MINI needs.")] = False
    max_error: Annotated[
        float | None,
        Option("Write the smallest file whose relative error stays within this. It needs --inputs.", "E", _BUDGET),
    ] = None
    int8: Annotated[
        bool, Option("Run layers on int8 kernels, within an error of 0.05 by default. It needs --inputs.")
    ] = False

    @property
    def is_calibrated(self) -> bool:
        """Whether the weights are rounded on samples."""
        return (self.max_error is not None or self.int8) and not self.has_fixed_width

    @property
    def has_fixed_width(self) -> bool:
        """Whether all weights are rounded to one width, which `max_error` then only checks."""
        return self.fp16 or self.weight_bits is not None

    @property
    def has_weight_file(self) -> bool:
        return self.external_weights or self.optimize_for == "startup"

    @property
    def uses_samples(self) -> bool:
        """Whether samples change the file, or decide whether it is written."""
        return any(option is not None for option in (self.target, self.max_error, self.weight_bits)) or self.int8


def check_options(given: Mapping[str, Any]) -> Options:
    """Validate the options and bring them into one form, so that equal requests give equal files."""
    options = parse_options(Options, given)
    bits = options.weight_bits
    need(not (options.fp16 and bits), "fp16 and weight_bits are two ways to store the same weights; choose one")
    need(bits or not options.weight_block, "weight_block needs weight_bits")
    need(
        parse_release(options.target_version or "3.0") >= (3, 0),
        "the oldest target_version is 3.0; upgrade the runtime",
    )
    need(not (options.has_fixed_width and options.int8), "int8 chooses the widths; leave out fp16 and weight_bits")
    has_int8 = options.target != "gpu" and parse_release(options.target_version or "3.6") >= (3, 6)
    need(has_int8 or not options.int8, "int8 needs the CPU backend of MNN 3.6; max_error works for every target")
    return options


def parse_release(version: str) -> tuple[int, ...]:
    """Parse a version such as "3.6.1" into numbers that compare as releases do."""
    return tuple(map(int, version.split(".")))
