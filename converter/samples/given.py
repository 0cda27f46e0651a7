"""Checks the inputs and expected outputs that the user gives, and reads the zoo's layout and MNN's --testdir."""

from __future__ import annotations

import io
import json
import math
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from onnx2mnn import onnx_library
from onnx2mnn.converter.accuracy.compare import is_exact
from onnx2mnn.converter.io.output import write_file
from onnx2mnn.converter.load.faults import ReadFault, quote
from onnx2mnn.converter.samples.arrays import check_bytes, open_sample_file, read_numbers, read_tensor
from onnx2mnn.converter.samples.matching import UNNAMED, fits, format_dims
from onnx2mnn.converter.samples.sizes import InputSpec
from onnx2mnn.converter.samples.sources import TENSOR_FILE, list_numbered
from onnx2mnn.errors import OutputError, UsageError, did_you_mean, printable
from onnx2mnn.option import need
from onnx2mnn.schema.lazy import Array


class Sample(NamedTuple):
    name: str
    feeds: dict[str, Array]
    expected: dict[str, Array]
    flat: bool = False
    """Whether `expected` came as bare numbers, with no shape and no type."""


class DataReader:
    """Checks the user's samples, which must have the `required` inputs, and reads those that are folders."""

    def __init__(self, specs: Sequence[InputSpec], required: Sequence[str], outputs: Sequence[str]) -> None:
        self._specs = {spec.name: spec for spec in specs}
        self._required, self._outputs = required, outputs

    def read_zoo(self, folder: Path) -> Sample:
        feeds = self.cast_sample(folder, self._read_tensors(folder, "input", list(self._specs)))
        expected = self._read_tensors(folder, "output", self._outputs)
        return Sample(folder.name, feeds, self._check_expected(folder, expected))

    def _read_tensors(self, folder: Path, stem: str, names: Sequence[str]) -> dict[str, Array]:
        """Read a folder's tensors by name. One without a name is known by the number of its file."""
        found = {}
        for number, path in list_numbered(folder, stem + r"_(\d+)\.pb"):
            name, array = read_tensor(path)
            name = name or (names[number] if number < len(names) else path.name)
            need(name not in found, f"{folder} has two tensors for {quote(name)}; remove one")
            found[name] = array
        return found

    def read_testdir(self, folder: Path) -> Sample:
        feeds, expected = {}, {}
        with open_sample_file(folder / "input.json", "the input.json of MNN's --testdir") as file:
            index = json.load(file)
            for entry in index["inputs"]:
                spec = self._find_spec(folder, entry["name"])
                shape = [int(size) for size in entry.get("shape", spec.dims)]
                check_bytes(8 * math.prod(shape))
                values = (
                    np.full(shape, float(entry["value"])) if "value" in entry else self._read_text(folder, spec.name)
                )
                if values.size != math.prod(shape):
                    raise ReadFault(
                        f"{quote(spec.name)} has {values.size:,} numbers for the shape {shape}", "correct one"
                    )
                values = values.reshape(shape).astype(np.int64 if is_exact(spec.dtype) else np.float64)
                feeds[spec.name] = values != 0 if spec.dtype.kind == "b" else values
            for number, name in enumerate(map(str, index.get("outputs", ()))):
                expected[name] = self._read_text(folder, name, str(number))
        return Sample(folder.name, self.cast_sample(folder, feeds), self._check_expected(folder, expected), flat=True)

    def _read_text(self, folder: Path, *names: str) -> Array:
        """Return the numbers in the first of `names` that is a file inside `folder`.

        A name is never a way out of it.
        """
        for name in names:
            parts = PureWindowsPath(name + ".txt").parts
            path = folder.joinpath(*(part.strip("\\").replace(":", "_") if "\\" in part else part for part in parts))
            if "\0" not in name and os.path.isfile(path) and path.resolve().is_relative_to(folder.resolve()):
                return read_numbers(path)
        raise ReadFault(f"the folder has no file {quote(names[0] + '.txt')}", "put it beside input.json")

    def _check_expected(self, where: Path, expected: dict[str, Array]) -> dict[str, Array]:
        for name in expected.keys() - set(self._outputs):
            hint = did_you_mean(name, self._outputs)
            raise UsageError(printable(f"{where}: the model has no output named {quote(name)}{hint}"))
        return expected

    def _find_spec(self, where: object, name: object) -> InputSpec:
        if name not in self._specs:
            hint = did_you_mean(str(name), self._specs) or f"; its inputs are {', '.join(self._required[:20])}"
            raise UsageError(printable(f"{where}: the model has no input named {quote(str(name))}{hint}"))
        return self._specs[str(name)]

    def admit(self, where: object, name: str, shape: Sequence[int], dtype: np.dtype[Any]) -> None:
        """Refuse an array by its header. One without a name has to wait until it has been matched to an input."""
        if name not in self._specs and UNNAMED.fullmatch(str(name)):
            return
        spec = self._find_spec(where, name)
        check_shape(spec, shape, f"{where}: ")
        unreadable = dtype.kind in "OSUcmM" or dtype.name.startswith("void")
        if unreadable or is_exact(dtype) != is_exact(spec.dtype):
            raise UsageError(printable(f"{where}: the input {quote(name)} takes {spec.dtype} values, not {dtype}"))

    def cast_arrays(self, where: object, given: Mapping[str, Array]) -> dict[str, Array]:
        """Return the arrays, each checked against its input and cast to its type."""
        feeds = {}
        for name, array in given.items():
            self.admit(where, self._find_spec(where, name).name, array.shape, array.dtype)
            with np.errstate(all="ignore"):
                feeds[name] = typed = array.astype(self._specs[name].dtype, order="C", copy=False)
            if is_exact(typed.dtype) and typed is not array and (typed != array).any():
                raise UsageError(printable(f"{where}: the values of {quote(name)} do not fit its type, {typed.dtype}"))
        return feeds

    def cast_sample(self, where: object, given: Mapping[str, Array]) -> dict[str, Array]:
        """Check and cast the arrays of a whole sample, which must have every required input."""
        feeds = self.cast_arrays(where, given)
        if missing := [name for name in self._required if name not in feeds]:
            raise UsageError(printable(f"{where} has no values for the input {quote(missing[0])}"))
        return feeds


def check_shape(spec: InputSpec, shape: Sequence[int], where: str = "") -> None:
    if not fits(spec, shape):
        cause = f"the shape {list(shape)} does not fit input '{spec.name}', which is {format_dims(spec)}"
        raise UsageError(printable(where + cause))


def write_data_set(folder: Path, data: Sample, sources: Sequence[Path]) -> None:
    """Write `folder` in the model zoo's layout. Tensors that an earlier data set left in it go."""
    written = set()
    for stem, arrays in ("input", data.feeds), ("output", data.expected):
        for number, (name, array) in enumerate(arrays.items()):
            written.add(path := folder / f"{stem}_{number}.pb")
            write_file(path, onnx_library.from_array(array, name).SerializeToString(), sources)
    for _, path in list_numbered(folder, TENSOR_FILE, flags=0) if written else ():
        if path not in written and not any(path.samefile(source) for source in sources):
            try:
                path.unlink()
            except OSError as error:
                raise OutputError(printable(f"cannot remove {path}: {error.strerror or error}")) from error


def write_npz(path: Path, feeds: Mapping[str, Array], sources: Sequence[Path]) -> None:
    """Write an .npz. Unlike `np.savez`, this takes any name. Types that NumPy cannot store are widened."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in feeds.items():
            wide = np.int32 if is_exact(array.dtype) else np.float32
            with archive.open(name + ".npy", "w") as stream:
                np.save(stream, array if array.dtype.isbuiltin == 1 else array.astype(wide), allow_pickle=False)
    write_file(path, buffer.getbuffer(), sources)
