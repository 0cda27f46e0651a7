"""Takes out of attention's products the work that grows with the length of the cache of keys and values."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from onnx2mnn.transforms.ir import Builder, Value, covers, dims, has_one_use, ops, rewrite
from onnx2mnn.transforms.ir.analysis import may_round_otherwise


def _match_scaling(x: Value) -> tuple[Value, float] | None:
    """Split `x` into a value and a factor, if it is a product by a number of moderate size below 1."""
    match x:
        case Value(ops.Mul(), [z, factor]) if has_one_use(x) and covers(z, factor) and 0.01 < (factor.scalar or 0) < 1:
            return z, factor.scalar
    return None


@rewrite(ops.MatMul)
def scale_queries_only(b: Builder, y: Value) -> Value | None:
    """Move the keys' factor to the queries. PyTorch multiplies both by the root of attention's scale."""
    queries, keys = map(_match_scaling, y.args)
    if queries is None or keys is None or not may_round_otherwise(y, y.args[1].args[1]):
        return None
    return b.apply(y.prim, queries[0] * (queries[1] * keys[1]), keys[0])


class _RepeatedHeads(NamedTuple):
    """Describes a stack of matrices in which each comes several times in a row."""

    expanded: Value
    """The result of the Expand that repeats them, along its third axis from the end."""
    times: int
    transposed: bool


def _match_repeats(x: Value) -> _RepeatedHeads | None:
    """Return how `x` repeats its matrices, if it comes from an Expand by ops that keep them whole and in order."""
    transposed = False
    while x.shape is not None and x.rank >= 3 and x.args and x.args[0].shape is not None:
        source, (*outer, rows, columns) = x.args[0], range(x.rank)
        if isinstance(x.prim, ops.Expand):
            count = x.dims[-3]
            repeats = isinstance(count, int) and count > 1 and source.dims[-3:-2] == (1,) and x.args[1].size == x.rank
            return _RepeatedHeads(x, x.length(-3), transposed) if repeats else None
        if isinstance(x.prim, ops.Transpose) and x.prim.perm == (*outer, columns, rows):
            transposed = not transposed
        elif not isinstance(x.prim, ops.View) or not _keeps_matrices(source, x):
            return None
        x = source
    return None


def _keeps_matrices(source: Value, view: Value) -> bool:
    """Return whether a reshaping leaves the last two axes alone.

    An exporter may give it the sizes that it gave an Expand, which could have been broadcast to more. They were not,
    since the reshaping keeps the number of elements and no other axis makes up for it.
    """
    if source.dims[-2:] == view.dims[-2:]:
        return True
    if (source.rank, view.rank) != (5, 4):
        return False
    batch, groups, count, rows, columns = source.dims
    for given, found in zip(view.dims, (batch, groups * count, rows, columns)):
        atom = dims.as_atom(found)
        if given != found and not (atom and atom.kind == "broadcast" and given in atom.operands):
            return False
    return True


@rewrite(ops.MatMul)
def group_queries(b: Builder, y: Value) -> Value | None:
    """Join the heads of queries that share a repeated head of keys or values into one taller matrix."""
    prim, (x, repeats) = y.prim_as(ops.MatMul), y.args
    found = _match_repeats(repeats)
    if found is None or prim.transpose_a or x.shape is None or not x.rank == repeats.rank == 4:
        return None
    heads, (source, target) = x.dims[1], found.expanded.args
    if not isinstance(heads, int) or heads != repeats.dims[1] or heads % found.times:
        return None
    sizes, groups = b.sizes(target), heads // found.times
    once = b.expand(source, [*sizes[:-3], 1, *sizes[-2:]])  # it may still broadcast along its other axes
    stacks, _, *matrix = b.dims(repeats)
    once = b.reshape(once, [stacks, groups, *matrix[:: -1 if found.transposed else 1]])
    batch, _, rows, depth = b.dims(x)
    taller = b.reshape(x, [batch, groups, found.times * rows, depth])
    product = b.apply(replace(prim, transpose_b=prim.transpose_b != found.transposed), taller, once)
    return b.reshape(product, [b.dim(product, 0), heads, rows, b.dim(product, 3)])
