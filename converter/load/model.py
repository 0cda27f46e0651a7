"""Loads a model that is checked and in normal form, with its weights still in their files."""

from __future__ import annotations

import os
from contextlib import closing
from pathlib import Path
from typing import Self, TypeAlias

from onnx import ModelProto, TensorProto

from onnx2mnn.converter.io.paths import StrPath, as_path
from onnx2mnn.converter.load.contents import tidy_tensors
from onnx2mnn.converter.load.faults import ReadFault, blame_file
from onnx2mnn.converter.load.functions import inline_functions
from onnx2mnn.converter.load.graphs import sort_graph
from onnx2mnn.converter.load.legacy import upgrade_opset
from onnx2mnn.converter.load.opsets import import_known_domains, normalise_imports
from onnx2mnn.converter.load.parse import copy_message, parse_file
from onnx2mnn.converter.load.scan import IN_MODEL_FILE
from onnx2mnn.converter.load.sources import SourceFiles
from onnx2mnn.converter.load.tensors import TensorStore
from onnx2mnn.errors import UsageError, printable
from onnx2mnn.schema.lazy import Lazy
from onnx2mnn.schema.sniff import require_file

ModelSource: TypeAlias = StrPath | ModelProto
"""An ONNX model as a user gives it: by its path, or in memory."""


class LoadedModel:
    """Holds a checked ONNX model, and reads its weights from their files on demand.

    Read the tensors of `proto` only through `tensor`: large ones hold no data.
    """

    def __init__(
        self, name: str, path: Path | None, proto: ModelProto, files: SourceFiles, tensors: TensorStore
    ) -> None:
        self.name, self.path, self.proto = name, path, proto
        self.files = [file.path for file in files.known.values()]
        self.nbytes = sum(file.size for file in files.known.values()) if path else proto.ByteSize() + tensors.borrowed
        self.is_edited = False
        """Whether `proto` takes other inputs than the stored model does."""
        self._files, self._tensors = files, tensors

    def tensor(self, tensor: TensorProto) -> Lazy:
        return self._tensors.lazy(tensor)

    def whole(self, part: ModelProto | None = None) -> ModelProto:
        """Return a copy of `proto`, or of a `part` that was cut from it, with every weight inside it."""
        model = ModelProto()
        model.CopyFrom(part or self.proto)
        for tensor, _ in tidy_tensors(model, self._tensors):
            self._tensors.embed(tensor)
        return model

    def assert_unchanged(self) -> None:
        """Raise `BadFileError` if a file of the model was written, replaced or removed since it was loaded."""
        for file in self._files.known.values():
            file.assert_unchanged()

    def close(self) -> None:
        self._tensors.release()
        self._files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(source: str | os.PathLike[str] | ModelProto) -> LoadedModel:
    """Read and check a model. A ModelProto is never modified, and must not change while the result is in use.

    In `proto` every graph is sorted, the default domain is "", local functions are inlined, sparse tensors are dense,
    every string is text, known domains are imported, and the opset is at least 7.
    """
    if not isinstance(source, str | os.PathLike | ModelProto):
        raise UsageError(f"a model is a path or an onnx.ModelProto, not {type(source).__name__}")
    path = None if isinstance(source, ModelProto) else as_path(source, "the model")
    name = printable(path or "the model")
    with closing(SourceFiles()) as files, blame_file(name):  # a file opens again when a tensor is read
        tensors = _open(path, files)
        if isinstance(source, ModelProto):
            proto = copy_message(source, tensors.borrow)
        else:
            proto = parse_file(tensors.source(IN_MODEL_FILE))
        model = LoadedModel(name, path, _normalise(proto, tensors), files, tensors)
        model.assert_unchanged()
        return model


def list_model_files(source: str | os.PathLike[str]) -> list[Path]:
    """Return the `files` that `load` would give, without checking or normalising the graph."""
    path = Path(source)
    with closing(SourceFiles()) as files, blame_file(str(path)):
        tensors = _open(path, files)
        for tensor, name in tidy_tensors(parse_file(tensors.source(IN_MODEL_FILE)), tensors):
            if tensor.data_location == TensorProto.EXTERNAL:
                tensors.check(tensor, name)
        return [file.path for file in files.known.values()]


def _open(path: Path | None, files: SourceFiles) -> TensorStore:
    if path:
        require_file(path)
    try:
        return TensorStore(path, files)
    except OSError as error:
        raise ReadFault(str(error.strerror or error), "pass a plain file that you may read") from None


def _normalise(model: ModelProto, tensors: TensorStore) -> ModelProto:
    normalise_imports(model)
    for tensor, name in tidy_tensors(model, tensors):
        tensors.check(tensor, name)
    inline_functions(model)
    sort_graph(model.graph)
    import_known_domains(model)
    if not model.graph.output:
        raise ReadFault("its graph has no outputs")
    return upgrade_opset(model)
