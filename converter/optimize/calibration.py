"""Runs samples through a model, and shows each observer the tensor that it has asked for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from onnx2mnn.converter.optimize.observers import Observer
from onnx2mnn.converter.runners.in_memory import make_executor
from onnx2mnn.converter.runners.protocol import Feeds
from onnx2mnn.schema import net
from onnx2mnn.schema.lazy import Array, Lazy
from onnx2mnn.transforms.ir import Graph, Op, Value
from onnx2mnn.transforms.ir.evaluation import find_producers, operands_of, run
from onnx2mnn.transforms.ir.ops import Conv

TensorKey = TypeVar("TensorKey")
TensorName: TypeAlias = tuple[str, str]
"""A tensor of a net, by the name of its graph and its own."""
_LARGEST_READ = 1 << 22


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

    So only one layer's weights are in memory at a time. It runs the ops that the `targets` need. Before one runs, the
    caller can observe its operands and put a rounded weight into `substitutes`. Every input, constant and result passes
    through `store`, which may observe it or round it.
    """

    def __init__(
        self,
        graph: Graph,
        samples: Sequence[Mapping[Value, Array]],
        targets: Sequence[Value],
        store: Callable[[Value, Array], Array] = lambda _, array: array,
    ) -> None:
        needed = set(find_producers(targets))
        self._steps, self._store = [op for op in reversed(graph.ops) if op in needed], store
        self.samples = [{x: store(x, array) for x, array in sample.items()} for sample in samples]
        """For each sample, the values that have been computed and are still needed."""
        self._last_use = {x: op for op in reversed(self._steps) for x in operands_of(op) if x not in graph.outputs}
        self._kept = {*self._last_use, *graph.outputs}
        self.substitutes: dict[Op, dict[Value, Array]] = {}

    def advance_to(self, reader: Op | None) -> None:
        """Run the ops before `reader`, or all, and forget what no later op reads.

        Raises `Refusal` if one cannot be run.
        """
        while self._steps and (op := self._steps[-1]) is not reader:
            if not self._kept.isdisjoint(op.outputs):
                for sample, results in zip(self.samples, self._run(op)):
                    sample.update((y, self._store(y, array)) for y, array in zip(op.outputs, results))
            for x in operands_of(op):
                for sample in self.samples if self._last_use.get(x) is op else ():
                    sample.pop(x, None)
            self._steps.pop()

    def _run(self, op: Op) -> Iterable[Sequence[Array]]:
        """Return the op's results for each sample. A head is read in parts, since it may be a third of the model."""
        constants, conv = self.substitutes.pop(op, {}), getattr(op.prim, "conv", op.prim)
        is_dense = isinstance(conv, Conv) and conv.group == 1 and not conv.transposed
        if is_dense and not constants and (weight := op.inputs[1].const) and weight.size > _LARGEST_READ:
            return self._convolve_in_parts(op, weight)
        constants |= {x: self._store(x, x.array()) for x in op.inputs if x.const and x not in constants}
        return (run(op, sample | constants) for sample in self.samples)

    def _convolve_in_parts(self, op: Op, data: Lazy) -> Iterable[Sequence[Array]]:
        (_, weight, bias), start, parts = op.inputs, 0, []
        for window in data.windows():
            constants = {weight: self._store(weight, window), bias: bias.array()[start : start + len(window)]}
            parts.append([run(op, sample | constants)[0] for sample in self.samples])
            start += len(window)
        return ([np.concatenate(columns, 1)] for columns in zip(*parts))

    @property
    def next_op(self) -> Op:
        return self._steps[-1]

    def trace(self, wanted: Container[Value], show: Callable[[Value, Array], None]) -> None:
        for sample in self.samples:
            for x in filter(wanted.__contains__, sample):
                show(x, sample[x])
