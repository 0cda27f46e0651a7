"""Reads arrays from files that may be damaged or hostile. Sizes are checked before anything is allocated."""

from __future__ import annotations

import io
import lzma
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.lib import format as npy
from onnx import TensorProto, helper

from onnx2mnn import limits, onnx_library
from onnx2mnn.converter.load.faults import ReadFault, blame_file, quote
from onnx2mnn.converter.load.parse import as_text
from onnx2mnn.schema import sniff
from onnx2mnn.schema.lazy import Array

AGAIN = "save or copy it again"

Admit = Callable[[str, tuple[int, ...], np.dtype[Any]], None]
"""Takes an array's name, shape and type, and raises if the array is not wanted."""

_DAMAGE = (
    *(DecodeError, EOFError, IndexError, KeyError, OverflowError, RuntimeError, SyntaxError, TypeError, ValueError),
    *(lzma.LZMAError, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


@contextmanager
def open_sample_file(path: Path, what: str) -> Iterator[IO[bytes]]:
    """Open a file that should be `what`. Whatever goes wrong in reading it becomes a `BadFileError`."""
    with blame_file(str(path)):
        try:
            with io.BufferedReader(sniff.open_regular(path)) as file:
                check_bytes(os.fstat(file.fileno()).st_size)
                head = file.peek(sniff.HEAD_BYTES)[: sniff.HEAD_BYTES]
                try:
                    yield file
                except _DAMAGE as error:
                    raise _explain_damage(what, head, error) from None
        except OSError as error:
            raise ReadFault(str(error.strerror or error), AGAIN) from None


def _explain_damage(what: str, head: bytes, error: Exception) -> ReadFault:
    found = sniff.sniff(head)
    if found is None or any(word in found.what for word in (".npz", "zip archive", "ONNX model", "JSON", "text that")):
        return ReadFault(f"it is damaged, or is not {what} ({str(error)[:200]})", AGAIN)
    return ReadFault(f"it is {found.what}, not {what}", found.remedy if "git" in found.remedy else AGAIN)


def check_bytes(count: int) -> None:
    if count > limits.MAX_DATA_SET_BYTES:
        limit = f"{limits.MAX_DATA_SET_BYTES >> 20} MiB"
        raise ReadFault(f"it holds {count:,} bytes of data, and the limit is {limit}", "verify with smaller inputs")


def read_arrays(path: Path, name: str, admit: Admit) -> dict[str, Array]:
    """Read an .npz, or an .npy whose array gets `name`. `admit` sees each header first, and may refuse the array."""
    arrays = {}
    is_npy = path.suffix.lower() == ".npy"
    with open_sample_file(path, "a NumPy .npy file" if is_npy else "a NumPy .npz archive") as file:
        if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
            return {name: _read_npy(file, os.fstat(file.fileno()).st_size, name, admit)}
        if is_npy and not zipfile.is_zipfile(file):
            raise ValueError("it does not start as one")
        with zipfile.ZipFile(file) as archive:
            check_bytes(sum(member.file_size for member in archive.infolist()))
            for member in archive.infolist():
                if (name := member.filename.removesuffix(".npy")) in arrays:
                    raise ReadFault(f"it is damaged: it has two arrays named {quote(name)}", AGAIN)
                with archive.open(member) as stream:
                    arrays[name] = _read_npy(stream, member.file_size, name, admit)
    return arrays


def _read_npy(stream: IO[bytes], size: int, name: str, admit: Admit) -> Array:
    stream.seek(0)
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        raise ReadFault(f"its array {quote(name)} is a pickle, which is never loaded", "save plain arrays")
    if math.prod(shape) * dtype.itemsize != size - stream.tell():
        raise ReadFault(f"it is damaged: the data and the shape of its array {quote(name)} disagree", AGAIN)
    admit(name, shape, dtype)
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)


def read_tensor(path: Path) -> tuple[str, Array]:
    with open_sample_file(path, "an ONNX tensor") as file:
        tensor = TensorProto.FromString(file.read())
        if tensor.data_type not in helper.get_all_tensor_dtypes() or min(tensor.dims, default=0) < 0:
            raise ValueError("it has no valid element type and shape")
        if tensor.data_location == TensorProto.EXTERNAL:
            raise ReadFault("its data is in another file", "save the tensor with its data inside it")
        if math.prod(tensor.dims) > 4 * file.tell():
            raise ValueError(f"it has too little data for the shape {tensor.dims[:20]}")
        return as_text(tensor.name), onnx_library.to_array(tensor)


def read_numbers(path: Path) -> Array:
    """Return the numbers of a text file, flat."""
    with open_sample_file(path, "a list of numbers") as file:
        return np.fromiter((float(word) for line in file for word in line.split()), np.float64)
