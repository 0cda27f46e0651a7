"""Finds the results that a NaN or an infinity should spoil, though a layer on the way turns it into a number.

Mending every kernel would nearly double a network's time. So the ops before the first layer keep such values, the
layer's operand is tested for them, and the test's result marks the outputs. A *source* is the earliest tensor that can
be tested in the operand's place. Sets of the sources' axes are the bits of an integer.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from onnx2mnn.limits import MAX_RANK
from onnx2mnn.transforms.backend.alarms.samples import SampleAxis, follow_samples
from onnx2mnn.transforms.backend.reachability import walk_reachable
from onnx2mnn.transforms.ir import Graph, Op, Value, dims, dtypes, has_one_use, ops
from onnx2mnn.transforms.ir.evaluation import operands_of
from onnx2mnn.transforms.ir.facts import is_extreme_of_nothing, is_partial, may
from onnx2mnn.transforms.ir.graph import May

LAYERS = ops.MatMul, ops.Conv, ops.CodedConv, ops.Recurrent, ops.ToInt8
_PASS_ALL_ON = (
    *(ops.Add, ops.Sub, ops.Mul, ops.Neg, ops.Square, ops.Cast, ops.Assume, ops.Opaque, ops.ChannelAffine),
    *(ops.View, ops.Transpose, ops.Concat, ops.Stack, ops.Pad, ops.Expand, ops.Tile),
    *(ops.ReduceSum, ops.ReduceMean, ops.LayerNorm),
)
"""These give a result that is not finite for every such element of an operand."""
LARGEST_SEARCHED = 4096
"""A larger constant operand of a layer is taken to be finite."""
_AXES = (1 << MAX_RANK) - 1


class TaintSource(NamedTuple):
    """A tensor to test for non-finite values, with its graph. An infinity is allowed in a mask or in what is sorted."""

    value: Value
    graph: Graph
    allows_lowest: bool = False
    allows_highest: bool = False


class Taint(NamedTuple):
    """The sources of non-finite values that reach one value, as sets of bits."""

    kept: int = 0
    """The sources whose faulty elements show in the value itself."""
    lost: int = 0
    """The sources whose faulty elements have met a layer on their way to it."""
    places: Mapping[SampleAxis, int] = {}
    """Where the value still holds the samples along some axes of those sources apart."""
    is_deep: bool = False
    """Whether it comes from a layer at all."""
    hidden: int = 0
    """The sources that stand for the hidden rows of a Softmax. A valid call may have those, and discard them later."""

    @property
    def sources(self) -> int:
        return self.kept | self.lost


class Witness(NamedTuple):
    """A float that is NaN where the integer or boolean that it travels with is spoilt. See the module `witnesses`."""

    value: Value
    is_deep: bool


_CLEAN = Taint()


class Taints:
    """The taint of every value of a graph. Computing it also tells the guards which operands' NaN they must keep."""

    def __init__(self, graph: Graph, witnesses: Mapping[Value, Witness], row_tests: Mapping[Value, Value]) -> None:
        """`row_tests` maps the result of a Softmax to a tensor that is NaN for the rows that its mask hides wholly."""
        self.sifted: dict[Op, list[int]] = {}
        """The ops that may discard such a row, with the positions of the operands that must show their faults."""
        self.unwitnessed: dict[Value, bool] = {}
        """The results of branches and loops that lack a witness, with whether they come from a layer."""
        self._witnesses, self._row_tests = witnesses, row_tests
        self._numbers: dict[TaintSource, int] = {}
        self._taints = {x: self._add_source(TaintSource(x, graph)) for x in graph.inputs if x.is_float}
        self._scores, self._layer_feeds = _find_masked_scores(graph), _find_layer_feeds(graph)
        self._follow(graph)

    def of(self, x: Value) -> Taint:
        return self._taints.get(x, _CLEAN)

    def find_losses(self, y: Value) -> Iterator[tuple[TaintSource, dict[int, SampleAxis]]]:
        """Yield each source whose non-finite values no longer show in `y`, with the places of its axes in `y`."""
        taint = self.of(y)
        for source, number in itertools.islice(self._numbers.items(), taint.lost.bit_length() // MAX_RANK):
            if taint.lost >> (first := number * MAX_RANK) & 1:
                bits = {place: axes >> first & _AXES for place, axes in taint.places.items()}
                yield source, {axes.bit_length() - 1: place for place, axes in bits.items() if axes}

    def _add_source(self, source: TaintSource, earlier: Taint = _CLEAN, is_lost: bool = False) -> Taint:
        """Return the taint of a new source, which replaces the sources that `earlier` has kept."""
        first = self._numbers.setdefault(source, len(self._numbers)) * MAX_RANK
        own = _AXES << first
        places = {place: axes & earlier.lost & ~own for place, axes in earlier.places.items()}
        for axis, size in enumerate(source.value.shape or ()):
            if dims.high(size) > 1:
                places[SampleAxis(axis, size)] = places.get(SampleAxis(axis, size), 0) | 1 << first + axis
        places = {place: axes for place, axes in places.items() if axes}
        hidden = earlier.hidden & earlier.lost | own * bool(earlier.hidden & earlier.kept)
        return Taint(0 if is_lost else own, earlier.lost | own * is_lost, places, earlier.is_deep, hidden)

    def _follow(self, graph: Graph) -> None:
        for op in graph.ops:
            if op.prim.graphs:
                self._follow_control(op, graph)
            elif not isinstance(op.prim, ops.Shape | ops.Check):
                self._follow_op(op, graph)

    def _follow_op(self, op: Op, graph: Graph) -> None:
        is_layer = isinstance(op.prim, LAYERS) or op.outputs[0] in self._layer_feeds
        makes_faults = is_partial(op) or is_extreme_of_nothing(op) or _overflows_early(op)
        operands = [self._read_operand(op, x, graph) for x in op.inputs]
        if isinstance(op.prim, ops.Softmax) and op.outputs[0] in self._row_tests and not operands[0].kept:
            operands = [_merge_taints([operands[0], self._read_row_test(op.outputs[0], graph)])]
        if not is_layer and not makes_faults and all(taint is _CLEAN for taint in operands):
            return
        if sifted := [at for at, taint in enumerate(operands) if self._may_discard_rows(op, at, taint)]:
            self.sifted[op] = sifted
            self._taints.update((y, self._restart_from(y, graph, operands, sifted)) for y in op.outputs)
            return
        for y in op.outputs:
            taint = _merge_taints([_move_places(op, position, y, taint) for position, taint in enumerate(operands)])
            if is_layer:
                taint = taint._replace(kept=0, lost=taint.sources, is_deep=True)
            elif not y.is_float:
                taint = taint._replace(kept=0, is_deep=taint.is_deep and not is_nan_test(op))
            elif makes_faults or (taint.kept and not _passes_all_on(op)):
                taint = self._add_source(TaintSource(y, graph), taint)
            self._taints[y] = taint
        for x, taint in zip(op.inputs, operands):
            if taint.kept & self.of(op.outputs[0]).lost != taint.kept:
                x.facts = may(x) | May.NAN_FILLED

    def _read_row_test(self, weights: Value, graph: Graph) -> Taint:
        """Return the taint of the hidden rows of a Softmax, whose test broadcasts to its `weights`."""
        rows = self._add_source(TaintSource(self._row_tests[weights], graph), is_lost=True)
        places = {SampleAxis(place.axis, weights.dims[place.axis]): axes for place, axes in rows.places.items()}
        return rows._replace(places=places, hidden=rows.lost)

    def _may_discard_rows(self, op: Op, position: int, taint: Taint) -> bool:
        """Return whether an op may drop the hidden rows of an operand, or moves them where they cannot be followed."""
        hidden = taint.hidden & taint.lost
        selects = op.prim.moves is not None or isinstance(op.prim, ops.Split | ops.Stride)
        if not hidden or not selects or not op.outputs[0].is_float or isinstance(op.prim, ops.Concat):
            return False
        if isinstance(op.prim, ops.Where):
            return op.outputs[0] not in self._scores
        places = [place for place, axes in taint.places.items() if axes & hidden]
        return any(follow_samples(op, position, y, place) is None for y in op.outputs for place in places)

    def _restart_from(self, y: Value, graph: Graph, operands: Sequence[Taint], sifted: Sequence[int]) -> Taint:
        """Return the taint of a result that is a source itself, since its `sifted` operands show their faults."""
        assert y.op
        others = [_move_places(y.op, at, y, taint) for at, taint in enumerate(operands) if at not in sifted]
        taint = self._add_source(TaintSource(y, graph), _merge_taints(others))
        y.facts = may(y) | May.NAN_FILLED
        return taint._replace(is_deep=any(x.is_deep for x in operands), hidden=taint.hidden | taint.kept)

    def _read_operand(self, op: Op, x: Value, graph: Graph) -> Taint:
        """Return the taint of an op's operand, which becomes a new source if the op decides what counts as a fault."""
        taint = self.of(x)
        if isinstance(op.prim, LAYERS) and x.is_float and (x.const is None or x.const.size <= LARGEST_SEARCHED):
            # A NaN that the model itself puts into `x` needs a source, unless another one accounts for it.
            is_source = May.INFINITE in may(x) or (May.NAN_FILLED in may(x) and not taint.kept)
            return self._add_source(TaintSource(x, graph), taint) if is_source else taint
        if taint.kept and isinstance(op.prim, ops.Sort | ops.ArgMax):
            return self._add_source(TaintSource(x, graph, True, True), taint, is_lost=True)
        adds_to_scores = isinstance(op.prim, ops.Add) and op.outputs[0] in self._scores
        is_mask = adds_to_scores and not taint.is_deep and any(self.of(z).is_deep for z in op.inputs)
        return self._add_source(TaintSource(x, graph, True), taint, is_lost=True) if taint.kept and is_mask else taint

    def _follow_control(self, op: Op, graph: Graph) -> None:
        """Taint the results of a branch or a loop.

        Floats are marked as they leave a subgraph, so that only the branch or the iteration that runs counts.
        """
        is_loop = isinstance(op.prim, ops.Loop)
        for inner in op.prim.graphs:
            if is_loop:
                self._follow_body(op, inner)
            else:
                self._follow(inner)
        anything, sources = _merge_taints([self.of(x) for x in operands_of(op)]), _map_dependencies(op)
        deciding = _merge_taints([self.of(x) for x in op.inputs[: 1 + is_loop]])
        for at, y in enumerate(op.outputs):
            outer = (x for x in walk_reachable([y], lambda z: sources.get(z, ())) if x not in sources)
            read = anything if y.is_float else _merge_taints([self.of(x) for x in outer])
            taint = Taint(lost=deciding.lost if y.is_float else read.lost, is_deep=read.is_deep)
            leaving = [self.of(x) for x in _list_leaving(op, at)]
            if y.is_float and any(x.sources for x in leaving):
                taint = self._add_source(TaintSource(y, graph), taint)
            elif y in self._witnesses:
                taint = self._read_witness(y, graph, deciding.lost)
            elif not y.is_float:
                within = _merge_taints([*leaving, *(self.of(inner.outputs[0]) for inner in op.prim.graphs if is_loop)])
                if within.lost & ~taint.lost:
                    self.unwitnessed[y] = within.is_deep
            self._taints[y] = taint

    def _read_witness(self, x: Value, graph: Graph, lost: int = 0) -> Taint:
        """Return the taint of a value whose faults show in its witness, and in the sources in `lost`."""
        witness, is_deep = self._witnesses[x]
        return self._add_source(TaintSource(witness, graph), Taint(lost=lost, is_deep=is_deep), is_lost=True)

    def _follow_body(self, loop: Op, body: Graph) -> None:
        """Taint a loop's body. A carried float is a source if its start is tainted, or if an iteration taints it."""
        carried, sources = body.inputs[2:], loop.inputs[2:]
        self._taints.update((x, self._read_witness(x, body)) for x in carried if x in self._witnesses)
        for done in itertools.count():
            new = [x for x, z in zip(carried, sources) if x.is_float and self.of(z).sources and not self.of(x).kept]
            if done and not new:
                return
            self._taints.update((x, self._add_source(TaintSource(x, body))) for x in new)
            self._follow(body)
            sources = body.outputs[1:]


def is_nan_test(op: Op) -> bool:
    """Return whether the op is the model's own IsNaN, whose answer is right for a spoilt sample too."""
    return isinstance(op.prim, ops.Comparison) and op.inputs[0] is op.inputs[1] and op.origin.operator == "IsNaN"


def _overflows_early(op: Op) -> bool:
    """Return whether the op gives an infinity for operands of an ordinary size. Exp is squared by its guard."""
    is_exponential = isinstance(op.prim, ops.Square) and isinstance(op.inputs[0].prim, ops.Exp)
    grows_fast = is_exponential or isinstance(op.prim, ops.Sinh | ops.Cosh)
    return grows_fast and dtypes.magnitude(op.outputs[0].bounds) > dtypes.FLOAT32_MAX


def _passes_all_on(op: Op) -> bool:
    if isinstance(op.prim, ops.Slice):
        return op.prim.is_covered
    return isinstance(op.prim, _PASS_ALL_ON) or (isinstance(op.prim, ops.Div) and op.inputs[1].const is not None)


def _find_layer_feeds(graph: Graph) -> set[Value]:
    """Find the activations of bounded values that only a layer reads. Each counts as a part of that layer.

    A fault in its operand can only be a NaN, which it would pass on. Testing the operand spares putting that NaN back.
    """
    feeds = set()
    for x in (op.inputs[0] for op in graph.walk() if isinstance(op.prim, LAYERS)):
        while isinstance(x.prim, ops.View) and has_one_use(x):
            x = x.args[0]
        is_activation = isinstance(x.prim, ops.Relu | ops.Clip | ops.Sigmoid | ops.Tanh) and has_one_use(x)
        if is_activation and dtypes.magnitude(x.args[0].bounds) < dtypes.FLOAT32_MAX:
            feeds.add(x)
    return feeds


def _find_masked_scores(graph: Graph) -> set[Value]:
    """Find the sums and the selections that a Softmax reads, which may apply a mask."""
    logits = [op.inputs[0] for op in graph.walk() if isinstance(op.prim, ops.Softmax)]
    return {x for x in walk_reachable(logits, _list_terms) if isinstance(x.prim, ops.Add | ops.Where)}


def _list_terms(x: Value) -> Sequence[Value]:
    """List the terms of a sum, or the operand of a view or of a positive multiple."""
    if isinstance(x.prim, ops.View | ops.Assume) or (isinstance(x.prim, ops.Mul) and (x.args[1].scalar or 0) > 0):
        return x.args[:1]
    return x.args if isinstance(x.prim, ops.Add) else ()


def _move_places(op: Op, position: int, y: Value, taint: Taint) -> Taint:
    """Return an operand's taint, with its samples placed where they lie in the result `y`."""
    places: dict[SampleAxis, int] = {}
    for place, axes in taint.places.items():
        if (new := follow_samples(op, position, y, place)) is not None:
            places[new] = places.get(new, 0) | axes
    return taint._replace(places=places) if taint.places else taint


def _merge_taints(taints: Sequence[Taint]) -> Taint:
    """Merge the taints of an op's operands.

    The samples of a source stay apart only if they lie in the same place in every operand that it reaches.
    """
    is_deep, tainted = any(taint.is_deep for taint in taints), [taint for taint in taints if taint.sources]
    if len(tainted) < 2:
        return (tainted[0] if tainted else _CLEAN)._replace(is_deep=is_deep)
    lost = functools.reduce(operator.or_, (taint.lost for taint in tainted))
    kept = functools.reduce(operator.or_, (taint.kept for taint in tainted)) & ~lost
    places = {}
    for place in dict.fromkeys(place for taint in tainted for place in taint.places):
        axes = functools.reduce(operator.or_, (taint.places.get(place, 0) for taint in tainted))
        for taint in tainted:
            axes &= ~taint.sources | taint.places.get(place, 0)
        if axes:
            places[place] = axes
    return Taint(kept, lost, places, is_deep, functools.reduce(operator.or_, (taint.hidden for taint in tainted)))


def _list_leaving(control: Op, at: int) -> list[Value]:
    """Return the values that may become one result of a branch or a loop."""
    is_loop = isinstance(control.prim, ops.Loop)
    return [inner.outputs[at + is_loop] for inner in control.prim.graphs] + control.inputs[2 + at : 3 + at]


def _map_dependencies(op: Op) -> dict[Value, list[Value]]:
    """Return what each result of an op, and each value inside its subgraphs, is directly computed from."""
    if not op.prim.graphs:
        return dict.fromkeys(op.outputs, op.inputs)
    sources = {y: xs for inner in op.prim.graphs for step in inner.ops for y, xs in _map_dependencies(step).items()}
    deciding = op.inputs[:1]
    if isinstance(op.prim, ops.Loop):
        body = op.prim.body
        sources |= {x: [start, new] for x, start, new in zip(body.inputs[1:], op.inputs[1:], body.outputs)}
        deciding.append(body.inputs[1])
    return sources | {y: [*_list_leaving(op, at), *deciding] for at, y in enumerate(op.outputs)}
