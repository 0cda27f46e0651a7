"""Adds branches and loops to the builder. Their bodies are Python functions that take the builder of the subgraph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

from onnx2mnn import limits
from onnx2mnn.transforms.ir import dims
from onnx2mnn.transforms.ir.builder.algebra import AlgebraMethods
from onnx2mnn.transforms.ir.dims import Shape
from onnx2mnn.transforms.ir.dtypes import BOOL, INT32_MAX, INT64, Bounds, DType
from onnx2mnn.transforms.ir.graph import Graph, Op, Size, Value
from onnx2mnn.transforms.ir.ops import If, Loop, Result, union_bounds
from onnx2mnn.transforms.ir.refusal import Refusal, require

IterationResults = tuple[Value | None, Sequence[Value], Sequence[Value]]
"""What a loop's body returns: whether to go on (None for always), the carried values, and the values to stack."""

_SUBGRAPH_COST = 10


class ControlMethods(AlgebraMethods):
    iteration: Value | None = None
    """The iteration's number, if this is the builder of a loop's body."""

    def input(self, dtype: DType, shape: Shape | None, bounds: Bounds | None = None) -> Value:
        """Add an input to this graph, and return it."""
        value = Value(dtype, shape, bounds)
        self.graph.inputs.append(value)
        for axis, dim in enumerate(shape or ()):
            if not self.can_compute(dim) and (atom := dims.as_atom(dim)):
                atom.origin = value, axis
        return value

    def subgraph(self) -> Self:
        """Return a builder for a new, empty subgraph, which may use the values of this graph."""
        if self.context.op_count > limits.MAX_NODES:
            raise Refusal("limit", f"the model needs more than {limits.MAX_NODES:,} ops", "nest fewer loops")
        self.context.op_count += _SUBGRAPH_COST  # so that rebuilding nested bodies ends, even if they are empty
        return type(self)(self.context, Graph(), self)

    def cond(
        self, condition: Value, then: Callable[[Self], Sequence[Value]], otherwise: Callable[[Self], Sequence[Value]]
    ) -> Sequence[Value]:
        """Return the results of one of two branches.

        If the condition is known, only that branch is built, in this graph.
        """
        if (known := self.decide(condition)) is not None:
            return (then if known else otherwise)(self)
        return self.choose(condition, self.build_graph(then), self.build_graph(otherwise))

    def build_graph(self, build: Callable[..., Sequence[Value]], *arguments: object) -> Graph:
        """Return a subgraph whose outputs are what `build(builder, *arguments)` gives."""
        with self.subgraph() as inner:
            inner.graph.outputs = list(build(inner, *arguments))
        return inner.graph

    def decide(self, condition: Value) -> bool | None:
        """Return the truth of a condition, or None if it is known only at run time."""
        require(condition.size in (1, None), "a condition must have one element")
        return bool(condition.bounds[0]) if condition.bounds[0] == condition.bounds[1] else None

    def choose(self, condition: Value, then: Graph, otherwise: Graph) -> Sequence[Value]:
        """Return the results of one of two subgraphs that are already built, by an If."""
        require(len(then.outputs) == len(otherwise.outputs), "the branches give different numbers of results")
        pairs = [self.alike(a, b) for a, b in zip(then.outputs, otherwise.outputs)]
        results = tuple(Result(a.dtype, _join_shapes(a.shape, b.shape), union_bounds([a, b])) for a, b in pairs)
        return self.apply_all(If(then=then, otherwise=otherwise, results=results), condition) if results else ()

    def loop(
        self,
        trips: Size | None,
        condition: Value | None,
        carried: Sequence[Value],
        body: Callable[[Self, Value, list[Value]], IterationResults],
        loose: bool = False,
    ) -> tuple[list[Value], list[Value]]:
        """Build a loop of `body(builder, iteration, carried)`, and return the last carried values and the stacked ones.

        The body is built again whenever it changes a carried value's shape, so it must have no other effects.
        With `loose`, every size is taken to change from the start.
        """
        trips = INT32_MAX if trips is None else self.least(self.size(trips), INT32_MAX)
        start = self.const(True) if condition is None else self.reshape(condition, [])
        varying: set[dims.Dim] = set()
        # An empty tensor is there to grow, and the body may well be invalid for its first shape.
        guesses = [x.shape and tuple(dims.unknown() if loose or n == 0 else n for n in x.shape) for x in carried]
        shapes = [_relax_shape(x.shape, guess, varying) for x, guess in zip(carried, guesses)]
        while True:
            graph = self._build_body(trips, carried, shapes, body)
            after = [_relax_shape(old, new.shape, varying) for old, new in zip(shapes, graph.outputs[1:])]
            if after == shapes:
                break
            shapes = after
        finals = [Result(value.dtype, _forget_sizes(shape, varying)) for value, shape in zip(carried, shapes)]
        always = start.scalar and graph.outputs[0].scalar
        length = self.symbol(self.greatest(trips, 0)) if always else dims.unknown()
        stacks = [_describe_stack(length, value, self) for value in graph.outputs[1 + len(carried) :]]
        results = list(self._add_loop(Loop(body=graph, results=(*finals, *stacks)), self.value(trips), start, carried))
        return results[: len(carried)], results[len(carried) :]

    def _build_body(
        self,
        trips: Size,
        carried: Sequence[Value],
        shapes: Sequence[Shape | None],
        body: Callable[[Self, Value, list[Value]], IterationResults],
    ) -> Graph:
        with self.subgraph() as inner:
            last = max(min(self.value(trips).bounds[1], INT32_MAX) - 1, 1)
            inner.iteration = inner.input(INT64, (), (0, last))
            inner.input(BOOL, ())  # the condition, which is true whenever the body runs
            inputs = [Value(value.dtype, shape) for value, shape in zip(carried, shapes)]
            inner.graph.inputs += inputs
            again, updated, stacked = body(inner, inner.iteration, inputs)
            require(len(updated) == len(carried), "the body gives another number of carried values than it takes")
            for old, new in zip(carried, updated):
                self.alike(old, new)
            going = inner.const(True) if again is None else inner.reshape(again, [])
            inner.graph.outputs = [going, *updated, *stacked]
        return inner.graph

    def _add_loop(self, loop: Loop, trips: Value, start: Value, carried: Sequence[Value]) -> Sequence[Value]:
        """Add the loop to the graph, unless it is known not to run or gives nothing, and return its results."""
        if len(loop.results) == len(carried):
            idle = not carried or trips.bounds[1] <= 0 or self.decide(start) is False
            return carried if idle else self.apply_all(loop, trips, start, *carried)
        if self.decide((trips > 0) & start) is False:
            return [self.assume(x, shape=y.shape) for x, y in zip(self.without_trips(loop, carried), loop.results)]
        return self.apply_all(loop, trips, start, *carried)

    def without_trips(self, loop: Loop, carried: Sequence[Value]) -> list[Value]:
        """Return the results of a loop that does not run: the carried values as they came, and empty stacks."""
        stacks = loop.results[len(carried) :]
        shapes = [[self.compute(n) if self.can_compute(n) else 0 for n in (y.shape or ())[1:]] for y in stacks]
        return [*carried, *(self.fill([0, *shape], 0, y.dtype) for shape, y in zip(shapes, stacks))]


def reconnect(op: Op, inputs: Sequence[Value], outputs: Sequence[Value]) -> Op:
    """Copy a branch or a loop with other operands and results, for a pass that has changed those of its subgraphs."""
    assert isinstance(op.prim, If | Loop)
    results = tuple(Result(y.dtype, y.shape, y.bounds) for y in outputs)
    return Op(replace(op.prim, results=results), list(inputs), list(outputs), op.origin)


def _join_shapes(a: Shape | None, b: Shape | None) -> Shape | None:
    """Return a shape that holds for the results of both branches."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(
        m if m == n else dims.unknown(max(min(dims.low(m), dims.low(n)), 0), max(dims.high(m), dims.high(n)))
        for m, n in zip(a, b)
    )


def _relax_shape(old: Shape | None, new: Shape | None, varying: set[dims.Dim]) -> Shape | None:
    """Return `old`, with a new unknown for each size that a loop's body changes. Those are added to `varying`."""
    if old is None or new is None or len(old) != len(new):
        return None
    shape = tuple(m if m == n or m in varying else dims.unknown() for m, n in zip(old, new))
    varying.update(size for size, was in zip(shape, old) if size != was)
    return shape


def _forget_sizes(shape: Shape | None, varying: set[dims.Dim]) -> Shape | None:
    """Return a carried shape as it is after the loop, where the sizes in `varying` mean nothing."""
    return None if shape is None else tuple(dims.unknown() if size in varying else size for size in shape)


def _describe_stack(length: dims.Dim, value: Value, outside: ControlMethods) -> Result:
    """Return the type and shape that `length` iterations' results have once they are stacked."""
    if value.shape is None:
        return Result(value.dtype, None)
    sizes = (size if outside.can_compute(size) else dims.unknown() for size in value.shape)
    return Result(value.dtype, (length, *sizes))
