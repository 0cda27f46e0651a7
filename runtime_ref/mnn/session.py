"""Executes the graphs of one run of a model, op by op."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from onnx2mnn import limits
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.runtime_ref.mnn import (  # noqa: F401  (these register the kernels)
    control,
    convolution,
    elementwise,
    indexing,
    linear,
    normalization,
    pooling,
    quantization,
    recurrent,
    reductions,
    regions,
    resampling,
    shapes,
    slicing,
    sorting,
    sources,
)
from onnx2mnn.runtime_ref.mnn.call import KERNELS, BackendMath, OpCall, Tensor
from onnx2mnn.runtime_ref.mnn.faults import KernelFault, NotSimulated, RuntimeFault, check_shape, require, wrap_error
from onnx2mnn.runtime_ref.mnn.fusion import Fusion
from onnx2mnn.runtime_ref.mnn.half_run import run_on_arm
from onnx2mnn.runtime_ref.mnn.int8 import fake_quantize
from onnx2mnn.runtime_ref.mnn.placement import Placement
from onnx2mnn.runtime_ref.mnn.plan import LoadedGraph, LoadedOp
from onnx2mnn.runtime_ref.mnn.precision import HalfRounder
from onnx2mnn.runtime_ref.mnn.sequences import flatten_flow
from onnx2mnn.runtime_ref.mnn.winograd import track_exact_sums
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.net import Op

if TYPE_CHECKING:
    from onnx2mnn.schema.file import ModelFile

TensorCallback: TypeAlias = Callable[[str, Op, str, Array], object]
OpCallback: TypeAlias = Callable[[OpCall, list[Tensor]], object]


@dataclass
class Session:
    file: ModelFile
    subgraphs: Mapping[str, LoadedGraph]
    feeds: Mapping[str, Array]
    precision: HalfRounder
    seed: int
    overwritten: dict[LoadedOp, Tensor]
    """The values that ops wrote into constants. They outlive the run, as they do in a loaded module."""
    histories: dict[LoadedOp, dict[str, int]]
    """What ops keep from the module's earlier calls, which some quirks depend on."""
    observe: TensorCallback | None = None
    on_op: OpCallback | None = None
    arithmetic: BackendMath = linear.FLOAT32
    _iterations: int = field(default=0, init=False)
    callers: list[LoadedOp] = field(default_factory=list, init=False)
    """The ops whose subgraphs are running, outermost first."""
    copied_inputs: dict[LoadedOp, dict[str, int]] = field(default_factory=dict, init=False)
    """Like `histories`, but for this call alone."""
    _observing: bool = field(default=False, init=False)

    def execute(
        self, graph: LoadedGraph, values: dict[int, Tensor], wanted: tuple[int, ...]
    ) -> Iterator[tuple[LoadedOp, list[Tensor], list[Tensor]]]:
        """Yield each node with its inputs and outputs. In the end, `values` holds `wanted`."""
        fusion, placement = Fusion(wanted), graph.placement(wanted) if self.precision.half else None
        for node, last_uses in graph.schedule(wanted):
            try:
                inputs = [values[index] for index in node.inputs]
            except KeyError:
                fault = KernelFault("one of its inputs is left out, or is not computed before it")
                raise wrap_error(fault, node.op, node.label) from None
            outputs = self._evaluate(node, inputs, fusion, placement)
            for index, tensor in zip(node.outputs, outputs):
                values[index] = tensor
                if graph.constants.get(index, node) is not node:
                    self.overwritten[graph.constants[index]] = tensor
                if self.observe:
                    self._observing = True  # stays set if the caller's code raises, which is no fault of an op
                    self.observe(graph.name, node.op, graph.tensors[index], flatten_flow(tensor.data))
                    self._observing = False
            if self.on_op:
                self.on_op(OpCall(node, inputs, self), outputs)
            for index in last_uses:
                del values[index]
            yield node, inputs, outputs

    def _evaluate(
        self, node: LoadedOp, inputs: list[Tensor], fusion: Fusion, placement: Placement | None
    ) -> list[Tensor]:
        try:
            with np.errstate(all="ignore"):
                if node.grids:
                    operands = zip(inputs, node.grids.inputs)
                    inputs = [x._replace(data=fake_quantize(x.data, grid)) for x, grid in operands]
                call = OpCall(node, inputs, self)
                can_be_fed = not node.graph.name and node.op.type != "Input" and len(node.outputs) == 1
                if can_be_fed and node.graph.tensors[node.outputs[0]] in self.feeds:
                    return [sources.feed_input(call)]
                if placement:
                    outputs = run_on_arm(call, placement)
                else:
                    outputs = call.evaluate(KERNELS[node.op.type], [tensor.data for tensor in inputs])
                require(len(outputs) >= len(node.outputs), "it declares more outputs than it has")
                for position, tensor in enumerate(outputs):
                    if tensor.data.ndim > limits.MAX_RANK:
                        check_shape(tensor.data.shape)
                    if node.grids:
                        outputs[position] = Tensor(fake_quantize(tensor.data, node.grids.output), tensor.layout)
                fusion.follow(call, outputs)
                if marked := [tensor.rounded_by for tensor in inputs if tensor.rounded_by]:
                    outputs = track_exact_sums(call, outputs, marked[0])
        except (RuntimeFault, CannotVerifyError):  # from an op of a subgraph, which it already names
            raise
        except Exception as error:
            if self._observing:
                raise
            raise wrap_error(error, node.op, node.label) from error
        return outputs

    def find_subgraph(self, name: str, caller: LoadedGraph) -> LoadedGraph:
        graph = self.subgraphs.get(name)
        if graph is None or graph.position >= caller.position:
            raise KernelFault(f"the subgraph {name} is not listed before its use")
        return graph

    def run_subgraph(self, caller: LoadedOp, graph: LoadedGraph, inputs: Sequence[Tensor]) -> list[Tensor]:
        require(len(inputs) == len(graph.inputs), f"{graph.name} takes {len(graph.inputs)} inputs, not {len(inputs)}")
        self.count_iterations(1)
        values = dict(zip(graph.inputs, inputs))
        self.callers.append(caller)
        for _ in self.execute(graph, values, graph.outputs):
            pass
        self.callers.pop()
        require(values.keys() >= set(graph.outputs), f"no op computes an output of {graph.name}")
        return [values[index] for index in graph.outputs]

    def count_iterations(self, count: int) -> None:
        """Count against the one allowance that all loops of a run share, so that nested ones cannot multiply it."""
        self._iterations += count
        if self._iterations > limits.MAX_LOOP_ITERATIONS:
            raise NotSimulated(f"more than {limits.MAX_LOOP_ITERATIONS} loop iterations")
