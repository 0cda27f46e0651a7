"""Finds the inputs that arrays without names are for."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from onnx2mnn.converter.accuracy.compare import is_exact
from onnx2mnn.converter.samples.sizes import InputSpec
from onnx2mnn.errors import UsageError, printable
from onnx2mnn.schema.lazy import Array

UNNAMED = re.compile(r"arr_\d+")
"""What `np.savez` calls an array that was given no name."""


def fits(spec: InputSpec, shape: Sequence[int]) -> bool:
    """Tell whether an input takes a shape, in which -1 stands for any size."""
    if spec.dims is None:
        return True
    return len(spec.dims) == len(shape) and all(
        not isinstance(dim, int) or size in (dim, -1) for dim, size in zip(spec.dims, shape)
    )


def format_dims(spec: InputSpec) -> str:
    return f"[{', '.join('?' if dim is None else str(dim) for dim in spec.dims or ())}]"


def name_arrays(where: object, given: Mapping[str, Array], specs: Sequence[InputSpec]) -> dict[str, Array]:
    """Put each unnamed array under the name of the only input that is left for its shape and type."""
    known = {spec.name for spec in specs}
    unnamed = {key: array for key, array in given.items() if key not in known and UNNAMED.fullmatch(str(key))}
    feeds = {name: array for name, array in given.items() if name not in unnamed}
    free = {spec.name: spec for spec in specs if spec.name not in feeds}
    if unnamed and len(unnamed) != len(free):
        cause = f"{where} has {len(unnamed)} unnamed array{'s' * (len(unnamed) > 1)}"
        raise _make_match_error(f"{cause}, and the model needs {len(free)}", unnamed, free)
    while len(unnamed) > 1:
        takers = {key: [name for name, spec in free.items() if _takes(spec, x)] for key, x in unnamed.items()}
        key = min(takers, key=lambda key: len(takers[key]))
        if len(takers[key]) != 1:
            which = "several inputs" if takers[key] else "no input"
            raise _make_match_error(f"{where}: the array {key} fits {which}", {key: unnamed[key]}, free)
        feeds[free.pop(takers[key][0]).name] = unnamed.pop(key)
    return feeds | dict(zip(free, unnamed.values()))  # the caller checks the last pair, and has the better message


def _takes(spec: InputSpec, array: Array) -> bool:
    kinds = [(is_exact(dtype), dtype.kind == "b") for dtype in (spec.dtype, array.dtype)]
    return fits(spec, array.shape) and kinds[0] == kinds[1]


def _make_match_error(cause: str, arrays: Mapping[str, Array], specs: Mapping[str, InputSpec]) -> UsageError:
    given = ", ".join(f"{array.dtype} {list(array.shape)}" for array in list(arrays.values())[:8])
    wanted = ", ".join(f"'{name}' {spec.dtype} {format_dims(spec)}" for name, spec in list(specs.items())[:8])
    remedy = "name the arrays, as in np.savez(file, NAME=array), or save each as NAME.npy in one folder"
    return UsageError(printable(f"{cause}: {given} for {wanted or 'no input'}; {remedy}"))
