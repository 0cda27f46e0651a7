"""This module is the executor's interface: it has named inputs and outputs, and can run one op at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from onnx2mnn.errors import BadFileError, UsageError, printable
from onnx2mnn.runtime_ref.mnn.call import OpCall, Tensor
from onnx2mnn.runtime_ref.mnn.faults import RuntimeFault
from onnx2mnn.runtime_ref.mnn.half_run import run_on_arm
from onnx2mnn.runtime_ref.mnn.plan import LoadedGraph, LoadedOp, WeightCache
from onnx2mnn.runtime_ref.mnn.precision import HalfRounder
from onnx2mnn.runtime_ref.mnn.sequences import flatten_flow
from onnx2mnn.runtime_ref.mnn.session import OpCallback, Session, TensorCallback
from onnx2mnn.schema import params
from onnx2mnn.schema.enums import DataType
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.metadata import Metadata, Port, metadata_of
from onnx2mnn.schema.net import Op, unread_tensors

if TYPE_CHECKING:
    from onnx2mnn.schema.file import ModelFile

# A module reports an input of any other type as float, bool included.
_INPUT_TYPES = {DataType.INT32: "int32", DataType.INT64: "int32", DataType.INT8: "int8", DataType.UINT8: "uint8"}


class InputInfo(NamedTuple):
    name: str
    dims: tuple[int, ...]
    """-1 marks a dynamic dimension. The runtime takes any shape, whatever these say."""
    dtype: np.dtype[Any]


class ExecutedOp(NamedTuple):
    """Records an op of the main graph that has just run.

    The arrays may share memory with others and must not be written to.
    """

    op: Op
    inputs: list[Array]
    outputs: dict[str, Array]
    overflowed: bool
    """Whether rounding to half precision made a finite value infinite: an output, a weight or one in a subgraph."""
    rounding_error: float
    """The largest relative L2 error that rounding added to one of those tensors, over the values that fit."""


class MnnExecutor:
    """Runs a .mnn file as the real runtime would. `seed` picks the streams that the random ops draw from.

    With "fp16" it is the ARM build under `Precision_Low`. `headroom` divides the largest number of that mode.

    Raises `RuntimeFault` where the real runtime would fail, and `CannotVerifyError` where only this one does,
    or where a call meets a quirk that it cannot reproduce. Like a loaded module, it remembers its earlier calls.
    """

    def __init__(
        self, file: ModelFile, *, precision: Literal["fp32", "fp16"] = "fp32", seed: int = 0, headroom: float = 1
    ) -> None:
        self._file, self._half, self._seed, self._headroom = file, precision == "fp16", seed, headroom
        self._subgraphs = {source.name: LoadedGraph(source, at) for at, source in enumerate(file.net.subgraphs)}
        self._graph = graph = LoadedGraph(file.net, len(file.net.subgraphs))
        self._indices = {name: index for index, name in enumerate(graph.tensors)}
        self._overwritten: dict[LoadedOp, Tensor] = {}
        self._histories: dict[frozenset[int], dict[LoadedOp, dict[str, int]]] = {}
        self.inputs = [_input_info(node) for node in graph.nodes if node.op.type == "Input" and node.outputs]
        ports = ours.optional if (ours := _read_metadata(file)) else ()
        self.optional_inputs = [_optional_info(port) for port in ports]
        """The tensors that a caller may feed in place of what the file computes."""
        self.outputs = list(file.net.output_names) or unread_tensors(file.net)

    def keep_weights(self, cache: WeightCache) -> None:
        """Decode each weight only once. Executors of nets that hold the same tables may share the `cache`."""
        for graph in self._graph, *self._subgraphs.values():
            graph.weights = cache

    def run(
        self, feeds: Mapping[str, Array], outputs: Sequence[str] | None = None, *, observe: TensorCallback | None = None
    ) -> dict[str, Array]:
        """Compute `outputs`, which may be any tensors of the main graph.

        `observe(graph name, op, tensor name, array)` sees every tensor, in subgraphs and on every iteration too.
        """
        wanted = self._find_outputs(outputs)
        values: dict[int, Tensor] = {}
        for _ in self._start_call(feeds, wanted, observe, keeps_losses=False).execute(self._graph, values, wanted):
            pass
        return {self._graph.tensors[index]: np.array(flatten_flow(values[index].data), order="C") for index in wanted}

    def trace(self, feeds: Mapping[str, Array], on_op: OpCallback) -> dict[str, Array]:
        """Compute the outputs, and show `on_op` each call of an op with its results, in subgraphs too."""
        wanted, values = self._output_indices, dict[int, Tensor]()
        session = self._start_call(feeds, wanted, None, keeps_losses=False)
        session.on_op = on_op
        deque(session.execute(self._graph, values, wanted), maxlen=0)
        return {self._graph.tensors[index]: flatten_flow(values[index].data) for index in wanted}

    @cached_property
    def _output_indices(self) -> tuple[int, ...]:
        return self._find_outputs(None)

    def run_alone_in_half(self, call: OpCall) -> list[Tensor]:
        """Run one op of a traced float32 call again on the same operands, as the ARM build would without pins."""
        graph, precision = call.node.graph, HalfRounder(True, self._headroom, keeps_losses=False)
        session = replace(call.session, precision=precision, histories={}, on_op=None)
        placement = graph.placement(graph.outputs if graph.name else self._output_indices)
        return run_on_arm(OpCall(call.node, call.inputs, session), placement)

    def steps(
        self, feeds: Mapping[str, Array], outputs: Sequence[str] | None = None, *, observe: TensorCallback | None = None
    ) -> Iterator[ExecutedOp]:
        """Yield the ops that `run` would run, each only when it is asked for.

        A constant comes just before its first use.
        """
        wanted = self._find_outputs(outputs)
        session = self._start_call(feeds, wanted, observe, keeps_losses=True)
        for node, inputs, results in session.execute(self._graph, {}, wanted):
            named = {self._graph.tensors[index]: flatten_flow(y.data) for index, y in zip(node.outputs, results)}
            yield ExecutedOp(node.op, [flatten_flow(x.data) for x in inputs], named, *session.precision.take_losses())

    def narrowed(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Return those of `feeds` that the file takes, in the types that it takes them in."""
        taken = (info for info in (*self.inputs, *self.optional_inputs) if info.name in feeds)
        return {info.name: _narrow_feed(feeds[info.name], info) for info in taken}

    def _find_outputs(self, outputs: Sequence[str] | None) -> tuple[int, ...]:
        names = self.outputs if outputs is None else outputs
        computed = {index for node in self._graph.nodes for index in node.outputs}
        if missing := [name for name in names if self._indices.get(name) not in computed]:
            raise RuntimeFault(f"the MNN model has no op that computes {', '.join(missing)}")
        return tuple(self._indices[name] for name in names)

    def _start_call(
        self, feeds: Mapping[str, Array], wanted: tuple[int, ...], observe: TensorCallback | None, keeps_losses: bool
    ) -> Session:
        """Start one call of the module that gives `wanted`. The runtime loads another module for other outputs."""
        narrowed, precision = self.narrowed(feeds), HalfRounder(self._half, self._headroom, keeps_losses)
        state = self._overwritten, self._histories.setdefault(frozenset(wanted), {})
        return Session(self._file, self._subgraphs, narrowed, precision, self._seed, *state, observe)


def _input_info(node: LoadedOp) -> InputInfo:
    table = node.op.main if isinstance(node.op.main, params.Input) else params.Input()
    dtype = np.dtype(_INPUT_TYPES.get(table.dtype, "float32"))
    return InputInfo(node.graph.tensors[node.outputs[0]], tuple(table.dims or ()), dtype)


def _read_metadata(file: ModelFile) -> Metadata | None:
    """Return onnx2mnn's metadata, or None if it is damaged: the runtime does not read it, and so would not fail."""
    with suppress(BadFileError):
        return metadata_of(file.net)
    return None


def _optional_info(port: Port) -> InputInfo:
    dims = tuple(size if isinstance(size, int) else -1 for size in port.shape or ())
    return InputInfo(port.name, dims, np.dtype("float32" if port.is_float else "int32"))


def _narrow_feed(feed: Array, info: InputInfo) -> Array:
    array = np.asarray(feed)
    if array.dtype.kind in "OSUc":
        raise UsageError(printable(f"the MNN input {info.name} takes {info.dtype} values, not {array.dtype}"))
    if array.dtype.kind in "iu" and array.dtype.itemsize >= 4 and array.dtype != np.int32:
        array = np.asarray(np.clip(array.astype(np.float64), -(2**31), 2**31 - 1))  # INT64_MAX means "to the end"
    with np.errstate(all="ignore"):
        return array.astype(info.dtype, copy=False)
