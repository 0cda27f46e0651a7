"""Runs samples through a model, and shows each observer the tensor that it has asked for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

from onnx2mnn.converter.optimize.observers import Observer
from onnx2mnn.converter.runners.in_memory import make_executor
from onnx2mnn.converter.runners.protocol import Feeds
from onnx2mnn.schema import net
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir import Graph, Op, Value
from onnx2mnn.transforms.ir.evaluation import find_producers, operands_of, run

TensorKey = TypeVar("TensorKey")
TensorName: TypeAlias = tuple[str, str]
"""A tensor of a net, by the name of its graph and its own."""


class SampleTracer(Protocol[TensorKey]):
    """Runs a model on its samples, and shows chosen tensors on the way."""

    def trace(self, wanted: Container[TensorKey], show: Callable[[TensorKey, Array], None]) -> None:
        """Compute the `wanted` tensors on each sample, and show them."""


def calibrate(tracer: SampleTracer[TensorKey], observers: Iterable[tuple[TensorKey, Observer]]) -> None:
    """Run every sample, and show each observer its tensor."""
    by_tensor: dict[TensorKey, list[Observer]] = defaultdict(list)
    for key, observer in observers:
        by_tensor[key].append(observer)

    def show(key: TensorKey, array: Array) -> None:
        for observer in by_tensor[key]:
            observer.update(array)

    if by_tensor:
        tracer.trace(by_tensor, show)


class Recording(NamedTuple):
    """Holds tensors of one run, so that the run's outputs can decide whether observers are to see them."""

    tensors: list[tuple[TensorName, Array]]

    def trace(self, wanted: Container[TensorName], show: Callable[[TensorName, Array], None]) -> None:
        for name, array in self.tensors:
            show(name, array)


class NetTracer:
    """Runs a compiled model on the bundled executor, one sample at a time. `on_tensor` may raise to end a run."""

    def __init__(
        self, model: net.Net, samples: Iterable[Feeds] = (), on_tensor: Callable[[Array], None] = lambda _: None
    ) -> None:
        self._executor, self._samples, self._on_tensor = make_executor(model), samples, on_tensor

    def trace(self, wanted: Container[TensorName], show: Callable[[TensorName, Array], None]) -> None:
        for feeds in self._samples:
            self._run(feeds, wanted, show)

    def record(self, feeds: Feeds, wanted: Container[TensorName]) -> tuple[dict[str, Array], Recording]:
        """Run one more sample, and return its outputs and the `wanted` tensors."""
        recording = Recording([])
        return self._run(feeds, wanted, lambda name, array: recording.tensors.append((name, array))), recording

    def _run(
        self, feeds: Feeds, wanted: Container[TensorName], show: Callable[[TensorName, Array], None]
    ) -> dict[str, Array]:
        def observe(graph: str, _: net.Op, tensor: str, array: Array) -> None:
            self._on_tensor(array)
            if (graph, tensor) in wanted:
                show((graph, tensor), array)

        return self._executor.run(feeds, observe=observe)


class GraphTracer:
    """Runs a graph of primitives on all samples together, one op at a time, and only as far as it is asked to.

    So only one layer's weights are in memory at a time. Before one of the `readers` runs, the caller can observe its
    operands and put a rounded weight into `substitutes`.
    """

    def __init__(self, graph: Graph, samples: Sequence[Mapping[Value, Array]], readers: Sequence[Op]) -> None:
        needed = {*readers, *find_producers(op.inputs[0] for op in readers)}
        self._steps = [op for op in reversed(graph.ops) if op in needed]
        self._samples = [dict(sample) for sample in samples]
        self._last_use = {x: op for op in reversed(self._steps) for x in operands_of(op)}
        self.substitutes: dict[Op, dict[Value, Array]] = {}

    def advance_to(self, reader: Op) -> None:
        """Run the ops before `reader`, and forget what no later op reads. Raises `Refusal` if one cannot be run."""
        while (op := self._steps[-1]) is not reader:
            constants = self.substitutes.pop(op, {})
            constants |= {x: x.array() for x in op.inputs if x.const and x not in constants}
            for sample in self._samples:
                if any(y in self._last_use for y in op.outputs):
                    sample.update(zip(op.outputs, run(op, sample | constants)))
                for x in operands_of(op):
                    if self._last_use.get(x) is op:
                        sample.pop(x, None)
            self._steps.pop()

    @property
    def next_op(self) -> Op:
        return self._steps[-1]

    def trace(self, wanted: Container[Value], show: Callable[[Value, Array], None]) -> None:
        for sample in self._samples:
            for x in filter(wanted.__contains__, sample):
                show(x, sample[x])
