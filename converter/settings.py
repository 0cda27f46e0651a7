"""Checking the options that a caller gives, wherever they come from."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from onnx2mnn import limits
from onnx2mnn.errors import UsageError, did_you_mean, printable
from onnx2mnn.transforms.options import Options, release_of


class ConvertOptions(TypedDict, total=False):
    """The keywords of `convert` and `check`. `docs/converting.md` describes each."""

    input_shapes: Mapping[str, Sequence[int]] | None
    outputs: Sequence[str] | None
    random: Literal["native", "seed-input"]
    fast_math: bool
    fp16: bool
    weight_bits: int | None
    weight_block: int | None
    external_weights: bool
    target_version: str | None
    biz_code: str | None


def options_from(given: Mapping[str, Any]) -> Options:
    """Options in one form, so that equal requests give equal files."""
    for name in given:
        if name not in Options._fields:
            raise UsageError(printable(f"there is no option '{name}'{did_you_mean(name, Options._fields)}"))
    options = Options(**given)
    for name in ("fast_math", "fp16", "external_weights"):
        need(isinstance(getattr(options, name), bool), f"{name} must be true or false")
    for name in ("target_version", "biz_code"):
        need(isinstance(getattr(options, name), str | None), f"{name} must be text")
    need(options.random in ("native", "seed-input"), "random must be 'native' or 'seed-input'")
    _check_compression(options)
    if options.target_version is not None:
        need(bool(re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,3}){1,2}", options.target_version)), "target_version is like 3.0")
        need(release_of(options.target_version) >= (3, 0), "the oldest target_version is 3.0; upgrade the runtime")
    return options._replace(input_shapes=shapes_from(options.input_shapes), outputs=_names(options.outputs))


def shapes_from(shapes: Any) -> dict[str, list[int]] | None:
    """Shapes by input name. A size of -1 leaves that axis as the model has it."""
    try:
        checked = {str(name): [operator.index(size) for size in shape] for name, shape in dict(shapes or {}).items()}
    except (TypeError, ValueError):
        raise UsageError("input_shapes must map input names to lists of integers") from None
    for name, shape in checked.items():
        fits = all(-1 <= size <= limits.MAX_ELEMENTS for size in shape)
        need(fits, f"that is not a shape for input '{name}': a size is from 0 to {limits.MAX_ELEMENTS}, or -1")
    return dict(sorted(checked.items())) or None


def _names(names: Any) -> list[str] | None:
    if names is None:
        return None
    listed = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    need(listed and bool(names), "outputs must be a list of one or more names")
    return list(names)


def _check_compression(options: Options) -> None:
    bits, block = options.weight_bits, options.weight_block
    need(bits is None or (type(bits) is int and bits in (4, 8)), "weight_bits must be 8 or 4")
    need(not (options.fp16 and bits), "fp16 and weight_bits are two ways to store the same weights; choose one")
    if block is not None:
        need(bits is not None, "weight_block needs weight_bits")
        fits = type(block) is int and 0 < block <= limits.MAX_ELEMENTS
        need(fits and block % 16 == 0, "weight_block must be a positive multiple of 16, below 2**31")


def need(condition: bool, message: str) -> None:
    if not condition:
        raise UsageError(printable(message))
