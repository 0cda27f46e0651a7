"""Defines `onnx2mnn.to_onnx`, which converts a .mnn file back to an ONNX model."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from onnx2mnn import limits
from onnx2mnn.converter.io.output import check_output, recover, write_output
from onnx2mnn.converter.io.paths import StrPath, as_output_file, as_path
from onnx2mnn.errors import UsageError, printable
from onnx2mnn.schema.file import read_model
from onnx2mnn.schema.metadata import KEY, properties_of
from onnx2mnn.schema.naming import weights_of
from onnx2mnn.schema.net import working_op_count
from onnx2mnn.transforms.reverse.interface import OPSETS, reverse
from onnx2mnn.transforms.reverse.serialize import EncodedOnnx


@dataclass(frozen=True)
class OnnxConversion:
    """Describes an ONNX model that has been written.

    `files` has its path, then that of its weights if they are external.
    """

    files: tuple[Path, ...]
    opset: int
    source_ops: int
    source_bytes: int
    nodes: int
    bytes: int

    @property
    def path(self) -> Path:
        return self.files[0]


def to_onnx(model: StrPath, output: StrPath | None = None, *, opset: int | None = None) -> OnnxConversion:
    """Convert the .mnn file `model` to ONNX, and write it to `output`: by default beside it, if no such file exists.

    The opset is by default 21, or a later one if the model needs it. Raises `RefusedError`, with every problem, if the
    result would not give the file's values.
    """
    model = as_path(model, "the model")
    if opset is not None and (type(opset) is not int or opset not in OPSETS):
        known = f"choose one from {OPSETS[0]} to {OPSETS[-1]}"
        raise UsageError(printable(f"opset {opset!r} cannot be written with onnx {onnx.__version__}; {known}"))
    file = read_model(model)
    path = Path(os.path.splitext(model)[0] + ".onnx") if output is None else as_output_file(output)
    weights_path, sources = weights_of(path), [file.path, weights_of(file.path)]

    def keep_original() -> None:
        for taken in filter(os.path.lexists, (path, weights_path) if output is None else ()):
            raise UsageError(printable(f"{taken} exists, and may be the original model; name the output with -o"))

    recover(path)
    keep_original()
    check_output(path, sources)
    with file.blamed(), np.errstate(all="ignore"):  # a weight may be any bit pattern
        result = reverse(file, opset)
        properties = {key: text for key, text in properties_of(file.net).items() if key != KEY}
    encoded = EncodedOnnx(result, properties)
    if encoded.size > limits.MAX_FILE_BYTES:
        encoded = EncodedOnnx(result, properties, weights_path.name)
    weights = encoded.weight_chunks() if encoded.weights_size else None
    write_output(path, encoded.chunks(), weights=weights, sources=sources, before_commit=keep_original)
    ops = working_op_count(file.net)
    source_bytes = sum(source.stat().st_size for source in sources if source.is_file())
    files = (path, weights_path) if weights else (path,)
    return OnnxConversion(files, result.opset, ops, source_bytes, encoded.nodes, encoded.size + encoded.weights_size)
