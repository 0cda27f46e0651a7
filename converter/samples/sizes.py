"""Guesses sizes for the dynamic dimensions of a model's inputs, from their names and ranks."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class InputSpec(NamedTuple):
    """Describes an input as the model declares it. A dimension is a size, a name, or None."""

    name: str
    dtype: np.dtype[Any]
    dims: Sequence[int | str | None] | None
    pixels: str = ""
    """The pixel format, if a conversion has made the input take pixels."""


class SizesByRole(NamedTuple):
    """Holds a size for each role that a dynamic dimension can have. Image sides are multiples of the usual strides."""

    batch: int = 1
    length: int = 16
    past: int = 4
    channels: int = 3
    height: int = 224
    width: int = 224
    samples: int = 4096

    @property
    def total(self) -> int:
        return self.past + self.length


_FIRST_TRIES = (
    SizesByRole(),
    SizesByRole(length=1, height=256, width=256, samples=512),
    SizesByRole(length=32, past=0, height=48, width=192, samples=576),
    SizesByRole(length=64, height=32, width=128, samples=16000),
    SizesByRole(length=128, channels=1, height=64, width=64, samples=256),
    SizesByRole(length=8, height=512, width=512, samples=1536),
    *(SizesByRole(*[size] * len(SizesByRole._fields)) for size in (1, 2, 4, 16)),
)


def propose_sizes(run: int, first: SizesByRole | None) -> Iterator[SizesByRole]:
    """Yield sizes to try until the model takes one.

    Later runs vary those of the `first`, as much as the model allows.
    """
    if first is None:
        yield from _FIRST_TRIES
        return
    if not run:
        yield first
        return
    step, odd = 32 * ((run + 1) // 2), run % 2
    changed = first._replace(
        batch=1 + odd,
        length=5 + 4 * run,
        past=0 if odd else 3 + 2 * run,
        height=first.height + step * (1 - odd),
        width=first.width + step,
        samples=first.samples * (run + 1),
    )
    if not odd:  # sides that no stride divides show what happens at the borders, if the model takes them
        yield changed._replace(height=changed.height + 3, width=changed.width + 6)
    for kept in ("", "height samples", "batch", "length past", "length height width samples", "batch height samples"):
        yield changed._replace(**{role: getattr(first, role) for role in kept.split()})
    yield first


def choose_shapes(
    specs: Sequence[InputSpec], sizes: SizesByRole, fixed: Mapping[str, Sequence[int]]
) -> tuple[SizesByRole, list[list[int]]]:
    """Return a shape for each input, and `sizes` as the `fixed` shapes change them.

    Dimensions of one name get one size.
    """
    cached = any(_is_cache(spec) for spec in specs)
    keys = [[_identify_dim(spec, axis) for axis in range(_find_rank(spec, fixed))] for spec in specs]
    roles = [[_guess_role(spec, axis, len(row), cached) for axis in range(len(row))] for spec, row in zip(specs, keys)]
    if not any("length" in kinds for spec, kinds in zip(specs, roles) if "mask" not in spec.name.lower()):
        masked = "samples" if any("samples" in kinds for kinds in roles) else "length"
        roles = [[masked if role == "length" else role for role in kinds] for kinds in roles]
    known: dict[object, int] = {}
    for spec, row, kinds in zip(specs, keys, roles):
        for key, role, size in zip(row, kinds, fixed.get(spec.name, ())):
            if size >= 0 and not isinstance(key, int):
                known[key] = size
                sizes = sizes._replace(**({role: size} if role in SizesByRole._fields else {}))

    def size_of(key: object, role: str, given: int) -> int:
        return given if given >= 0 else key if isinstance(key, int) else known.setdefault(key, getattr(sizes, role))

    given = [fixed.get(spec.name) or [-1] * len(row) for spec, row in zip(specs, keys)]
    return sizes, [list(map(size_of, *columns)) for columns in zip(keys, roles, given)]


def _find_rank(spec: InputSpec, fixed: Mapping[str, Sequence[int]]) -> int:
    return len(fixed.get(spec.name, (0, 0)) if spec.dims is None else spec.dims)


def _identify_dim(spec: InputSpec, axis: int) -> object:
    """Return a size, or what identifies a dynamic dimension."""
    dim = spec.dims[axis] if spec.dims else None
    return (spec.name, axis) if dim in (None, "?", "None", "-1") else dim


def _is_cache(spec: InputSpec) -> bool:
    dynamic = any(not isinstance(dim, int) for dim in (spec.dims or ())[1:])
    return dynamic and bool(re.search(r"past|cache", spec.name, re.IGNORECASE)) and "position" not in spec.name


def _guess_role(spec: InputSpec, axis: int, rank: int, cached: bool) -> str:
    dims, name = spec.dims or [None] * rank, spec.name.lower()
    label = str(dims[axis]).lower()
    if "batch" in label or (axis == 0 and label in ("n", "b") and rank > 1):
        return "batch"
    if "total" in label or "+" in label or (cached and "mask" in name and axis == rank - 1 and "encoder" not in name):
        return "total"
    if "past" in label or (_is_cache(spec) and axis > 0 and "encoder" not in name):
        return "past"
    flat = rank <= 2 or (rank == 3 and dims[1] == 1)
    signal = spec.dtype.kind == "f" and flat and axis == rank - 1 and "mask" not in name
    if signal and re.search(r"input_values|audio|wav|pcm|speech|signal", name) and "len" not in name:
        return "samples"
    if re.search(r"seq|time|frame|len|token", label):
        return "length"
    if axis == 0 and (rank > 1 or "len" in name):
        return "batch"
    if rank == 3 and axis == 1 and re.search(r"state$|^[hc]x?_?\d*$|^initial", name):
        return "batch"
    if rank == 4:
        last = dims[-1] in (1, 3, 4) and dims[1] not in (1, 3, 4)
        return ("height", "width", "channels")[axis - 1] if last else ("channels", "height", "width")[axis - 1]
    return "samples" if signal else "length"
