"""Converts a node that needs the rank of an operand whose rank is known only at run time, as after a squeeze."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from onnx2mnn.limits import MAX_RANK
from onnx2mnn.transforms.ir import Builder, Graph, Refusal, Value, dims, ops
from onnx2mnn.transforms.ir.primitive import Input

_MOST_STEPS = 2000
_MOST_RANKS = 7
_WRONG_RANK = "an operand has a rank that is not valid"


def find_ranks(x: Value) -> list[int]:
    """Return the ranks that `x` may have. There are none if it has them from an input that declares no shape."""
    known: dict[Value, set[int]] = {}
    waiting = [x]
    for _ in range(_MOST_STEPS):
        if not waiting:
            return sorted(rank for rank in known[x] if 0 <= rank <= MAX_RANK)[:_MOST_RANKS]
        y = waiting[-1]
        if y.shape is None and isinstance(y.prim, Input):
            break
        sources = [] if y.shape is not None else _get_sources(y)
        if missing := [source for source in sources if source not in known]:
            waiting += missing
        else:
            known[waiting.pop()] = {y.rank} if y.shape is not None else _infer_ranks(y, [known[z] for z in sources])
    return []


def _get_sources(y: Value) -> Sequence[Value]:
    if isinstance(y.prim, ops.If) and y.op:
        return [branch.outputs[list(y.op.outputs).index(y)] for branch in y.prim.graphs]
    return y.args


def _infer_ranks(y: Value, operands: Sequence[set[int]]) -> set[int]:
    """Return the possible ranks of a result, from those of its sources.

    Where they cannot be worked out, return all that are likely.
    """
    match y.prim:
        case ops.If():
            return set().union(*operands)
        case ops.Elementwise() | ops.MatMul():
            return {max(ranks) for ranks in itertools.product(*operands)}
        case ops.Squeeze(axes=()):
            fewest = sum(dims.low(size) > 1 for size in y.args[0].shape or ())
            return set(range(fewest, max(operands[0], default=0) + 1))
        case ops.Squeeze(axes=axes) | ops.Reduce(axes=axes, keep=False):
            return {rank - len(axes) for rank in operands[0]}
        case ops.Unsqueeze(axes=axes):
            return {rank + len(axes) for rank in operands[0]}
        case ops.SameShape() | ops.Reduce() | ops.Softmax() | ops.Slice() | ops.Concat():
            return operands[0]
    return set(range(_MOST_RANKS))


def branch_on_rank(
    b: Builder, x: Value, ranks: Sequence[int], convert: Callable[[Builder, Value], Sequence[Value]]
) -> Sequence[Value] | None:
    """Convert a node once for each rank of `x` at which it is valid, and choose at run time.

    Return None if there is no such rank.
    """
    rank = b.rank_of(x)
    graphs: dict[int, Graph] = {}
    for guess in ranks:
        try:
            graphs[guess] = b.build_graph(lambda inner, guess: convert(inner, inner.with_rank(x, guess)), guess)
        except Refusal as refusal:
            if refusal.reason != "invalid":
                raise
    if not graphs:
        return None
    b.check(b.reduce("min", b.not_equal(rank, b.const(list(graphs)))), _WRONG_RANK)
    (last, chosen), *others = reversed(graphs.items())
    if not others:
        return convert(b, _force_rank(b, x, last))
    if len(graphs) < len(ranks):  # the last branch also takes the ranks that are not valid
        chosen = b.build_graph(lambda inner: convert(inner, _force_rank(inner, x, last)))
    for guess, graph in others[:-1]:
        with b.subgraph() as inner:
            inner.graph.outputs = list(inner.choose(inner.equal(rank, guess), graph, chosen))
        chosen = inner.graph
    return b.choose(b.equal(rank, others[-1][0]), others[-1][1], chosen)


def check_rank(b: Builder, x: Value, rank: int) -> Value:
    """Return `x` for a node that is valid at one rank only, and make a call fail if a squeeze has given it another."""
    if x.shape is not None or set(find_ranks(x)) <= {rank}:
        return x
    b.check(b.not_equal(b.rank_of(x), rank), _WRONG_RANK)
    return _force_rank(b, x, rank)


def _force_rank(b: Builder, x: Value, rank: int) -> Value:
    """Reshape `x` if it has another rank. A kernel that met that rank would read sizes that do not exist."""
    sizes = b.take(b.concat([b.shape(x), b.vector([1] * rank)], 0), 0, 0, rank)
    return b.reshape_to(x, sizes, rank)
