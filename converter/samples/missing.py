"""Fills in the inputs that a sample lacks, where their names make their role clear."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np

from onnx2mnn.converter.samples.sizes import InputSpec
from onnx2mnn.schema.lazy import Array

_NEUTRAL_VALUES = {r"(^|_)(attention|pixel|input)_masks?$": 1, r"(^|_)(token_type|segment)_ids$": 0}
"""A mask of another name may as well mark what is to be left out, or painted in."""


def find_neutral_value(name: str) -> int | None:
    """Return the value with which an input hides and changes nothing, if its name says what it is."""
    return next((value for pattern, value in _NEUTRAL_VALUES.items() if re.search(pattern, name.lower())), None)


def fill_missing(feeds: Mapping[str, Array], specs: Sequence[InputSpec]) -> dict[str, Array]:
    """Return each such input that `feeds` lack, if its sizes are fixed or have the names of those of other inputs."""
    given = (spec for spec in specs if spec.name in feeds)
    sizes = {dim: size for spec in given for dim, size in zip(spec.dims or (), feeds[spec.name].shape) if dim}
    filled = {}
    for spec in specs:
        shape = [dim if isinstance(dim, int) else sizes.get(dim or "", -1) for dim in spec.dims or [-1]]
        if spec.name not in feeds and (value := find_neutral_value(spec.name)) is not None and -1 not in shape:
            filled[spec.name] = np.full(shape, value, spec.dtype)
    return filled
