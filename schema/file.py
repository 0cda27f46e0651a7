"""Reads a .mnn file from disk, and checks what the code that uses it takes for granted."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from onnx2mnn import limits
from onnx2mnn.errors import BadFileError, printable
from onnx2mnn.schema import sniff
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.naming import weights_of
from onnx2mnn.schema.net import Net, Op, Subgraph
from onnx2mnn.schema.params import If, While
from onnx2mnn.schema.reader import from_bytes

_AGAIN = "copy or convert the model again"
_ABSENT = -1  # the index that MNN's converter gives an optional input that is left out


class ModelFile:
    """Holds a .mnn file that has been read. `nbytes` is the size of that file alone, without its `.weight` file."""

    def __init__(self, path: Path, net: Net, nbytes: int) -> None:
        self.path, self.net, self.nbytes = path, net, nbytes

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Name the file in an error about damage that shows only when its tables are used."""
        try:
            yield
        except BadFileError as error:
            raise error if str(error).startswith("cannot read ") else _file_error(self.path, str(error)) from None

    def external(self, offset: int, size: int) -> Array:
        """Read `size` bytes of `<path>.weight`, as uint8."""
        weights = weights_of(self.path)
        if offset < 0 or size < 0:
            detail = f"it refers to {size} bytes of weights at offset {offset}"
            raise _file_error(self.path, f"it is damaged: {detail}; {_AGAIN}")
        try:
            with sniff.open_regular(weights) as file:
                length = os.fstat(file.fileno()).st_size
                if offset + size <= length:
                    data: Array = np.fromfile(file, np.uint8, size, offset=offset)
                    if data.size == size:
                        return data
        except FileNotFoundError:
            fault = f"its weights file {weights.name} is missing; copy it beside the model"
            raise _file_error(self.path, fault) from None
        except OSError as error:
            raise _file_error(weights, f"{error.strerror or error}; {_AGAIN}") from error
        detail = f"it has {length:,} bytes of at least {offset + size:,}"
        raise _file_error(self.path, f"its weights file {weights.name} is too short: {detail}; {_AGAIN}")


def read_model(path: str | os.PathLike[str]) -> ModelFile:
    """Read and check a model. Its data vectors are views of the file's bytes, which are held in memory."""
    path = Path(path)
    sniff.require_file(path)
    try:
        data = _read_bytes(path)
    except OSError as error:
        raise _file_error(path, f"{error.strerror or error}; pass a plain file that you may read") from error
    try:
        net = from_bytes(Net, data)
        _check_net(net)
    except BadFileError as error:
        raise _file_error(path, f"{error}; {_AGAIN}") from None
    return ModelFile(path, net, len(data))


def _file_error(path: Path, fault: str) -> BadFileError:
    return BadFileError(printable(f"cannot read {path}: {fault}"))


def _read_bytes(path: Path) -> bytes:
    with sniff.open_regular(path) as file:
        found = sniff.sniff(file.read(sniff.HEAD_BYTES))
        if found and found is not sniff.MNN:
            raise _file_error(path, f"it is {found.what}, not an MNN model; {found.remedy}")
        if os.fstat(file.fileno()).st_size > limits.MAX_FILE_BYTES:
            raise _file_error(path, "it is larger than 2 GiB, which no MNN model is; check the path")
        file.seek(0)
        return file.readall()


def _damaged_error(detail: str) -> BadFileError:
    return BadFileError(f"it is damaged, or is not an MNN model: {detail}")


def _check_net(net: Net) -> None:
    if not net.ops:
        raise _damaged_error("it has no ops")
    graphs: list[Net | Subgraph] = [net, *net.subgraphs]
    for graph in graphs:
        _check_indices(graph)
    if unknown := set(net.output_names).difference(net.tensors):
        raise BadFileError(f"no op gives its output '{min(unknown)}', so it is damaged or was converted wrongly")
    subgraphs = {graph.name: graph for graph in net.subgraphs}
    if len(subgraphs) < len(net.subgraphs):
        raise _damaged_error("two of its subgraphs have the same name")
    depths: dict[str, int] = {}
    for graph in graphs:
        _measure_nesting(graph.ops, subgraphs, depths, ())


def _check_indices(graph: Net | Subgraph) -> None:
    count = len(graph.tensors)
    for op in graph.ops:
        for indices, lowest in (op.inputs, _ABSENT), (op.outputs, 0):
            if indices and not lowest <= min(indices) <= max(indices) < count:
                raise _damaged_error(f"the op '{op.name}' uses a tensor that is not among the {count} of its graph")
    ports = [*(graph.inputs or ()), *(graph.outputs or ())] if isinstance(graph, Subgraph) else []
    if not all(0 <= index < count for index in ports):
        raise _damaged_error("an input or output of a subgraph is not one of its tensors")
    if not all(0 <= info.index < count for info in graph.tensor_infos):
        raise _damaged_error("it describes a tensor that it does not have")


def _measure_nesting(
    ops: Sequence[Op], subgraphs: dict[str, Subgraph], depths: dict[str, int], callers: tuple[str, ...]
) -> int:
    """Return how many levels of subgraphs lie below `ops`, and refuse a missing one, a cycle or too many levels."""
    deepest = 0
    for name in _called_subgraphs(ops):
        if name not in subgraphs:
            raise _damaged_error(f"it uses a subgraph '{name}' that it does not have")
        if name in callers:
            raise _damaged_error(f"its subgraph '{name}' is in a cycle: it uses itself")
        if name not in depths and len(callers) < limits.MAX_MNN_NESTING:
            depths[name] = _measure_nesting(subgraphs[name].ops, subgraphs, depths, (*callers, name))
        deepest = max(deepest, depths.get(name, 0) + 1)
        if len(callers) + deepest > limits.MAX_MNN_NESTING:
            raise BadFileError(f"its subgraphs are nested more than {limits.MAX_MNN_NESTING} deep")
    return deepest


def _called_subgraphs(ops: Sequence[Op]) -> Iterator[str]:
    for op in ops:
        if isinstance(op.main, If):
            yield from (op.main.then_graph, op.main.else_graph)
        elif isinstance(op.main, While):
            yield from (op.main.body_graph, *filter(None, [op.main.cond_graph]))
