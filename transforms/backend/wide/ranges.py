"""Finds which 64-bit values fit one int32 or float32 tensor.

The bounds of the IR let every dynamic size be 2^31 - 1, so that they cannot show even the sum of two sizes to fit.
Here they are worked out again for tensors that a device can hold, and through loops.
"""

from __future__ import annotations

import functools

import numpy as np

from onnx2mnn.limits import MAX_SIZE_IN_ARITHMETIC
from onnx2mnn.transforms.ir import Graph, Op, Value, dims, dtypes, ops
from onnx2mnn.transforms.ir.dtypes import EXACT_IN_FLOAT, FLOAT64, INT32_MAX, INT32_MIN, Bounds, magnitude, within

INT32_RANGE = INT32_MIN, INT32_MAX
_SIZES = -MAX_SIZE_IN_ARITHMETIC, MAX_SIZE_IN_ARITHMETIC
_KEEP_DIGITS = (
    *(ops.Neg, ops.Abs, ops.Sign, ops.Floor, ops.Ceil, ops.Round, ops.Minimum, ops.Maximum, ops.Fmod),
    *(ops.ReduceMin, ops.ReduceMax, ops.Split, ops.Sort, ops.Opaque),
)


class Ranges:
    """The ranges of a graph's values, and whether each of them fits 32 bits."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._narrowed: dict[Value, Bounds] = {}
        self._carried: dict[Value, Bounds] = {}
        self._is_single = dict.fromkeys(graph.inputs, True)
        """For doubles: whether float32 holds them exactly. The app feeds them as float32."""
        self._is_settled = False
        while not self._is_settled:
            self._is_settled = True
            self._narrowed = dict(self._carried)
            self._follow(graph)

    def of(self, x: Value) -> Bounds:
        return self._narrowed.get(x) or x.bounds

    def fits(self, x: Value) -> bool:
        if x.dtype != FLOAT64:
            return not dtypes.is_wide(x.dtype) or within(self.of(x), INT32_RANGE)
        if x.const and x not in self._is_single:
            with np.errstate(all="ignore"):
                windows = x.const.windows()
                self._is_single[x] = all(np.array_equal(w, w.astype(np.float32), equal_nan=True) for w in windows)
        return self._is_single.get(x, False)

    def _follow(self, graph: Graph) -> None:
        for op in graph.ops:
            if isinstance(op.prim, ops.Loop):
                self._follow_loop(op, op.prim.body)
            elif isinstance(op.prim, ops.If):
                self._follow_branches(op)
            else:
                self._follow_op(op)

    def _follow_branches(self, op: Op) -> None:
        for branch in op.prim.graphs:
            self._follow(branch)
        for y, *sources in zip(op.outputs, *(branch.outputs for branch in op.prim.graphs)):
            self._narrow(y, _union(*map(self.of, sources)))
            self._is_single[y] = all(map(self.fits, sources))

    def _follow_loop(self, op: Op, body: Graph) -> None:
        """Find the ranges in a loop. A carried integer gets that of its start, and ever larger ones until one holds."""
        self._narrow(body.inputs[0], _SIZES)
        for x, start in zip(body.inputs[2:], op.inputs[2:]):
            self._carry(x, start)
        self._follow(body)
        for x, following, y in zip(body.inputs[2:], body.outputs[1:], op.outputs):
            self._is_settled &= not self._carry(x, following)
            self._narrow(y, self.of(x))
        count = len(op.inputs) - 2
        for row, y in zip(body.outputs[1 + count :], op.outputs[count:]):
            self._narrow(y, self.of(row))

    def _carry(self, x: Value, source: Value) -> bool:
        """Widen the range of a loop's input until it holds `source`. Return whether that changed it."""
        old = self._carried.get(x)
        if not dtypes.is_wide(x.dtype) or (old and within(self.of(source), old)):
            return False
        needed = _union(self.of(source), old or self.of(source))
        steps = (_SIZES, INT32_RANGE) if old else (needed,)
        self._carried[x] = self._narrowed[x] = next((step for step in steps if within(needed, step)), x.bounds)
        return self._carried[x] != old

    def _follow_op(self, op: Op) -> None:
        y = op.outputs[0]
        if y.dtype == FLOAT64:
            self._is_single.update(dict.fromkeys(op.outputs, self._stays_single(op)))
        if y.is_float and len(op.outputs) == 1 and self._narrowed.keys().isdisjoint(op.inputs):
            return
        if all(within(result.bounds, _SIZES) for result in op.outputs):
            return
        inferred = op.prim.infer(*map(self._limit_sizes, op.inputs))
        for result, guess in zip(op.outputs, [inferred] if isinstance(inferred, Value) else inferred):
            self._narrow(result, guess.bounds)
        if isinstance(op.prim, ops.ReduceMin | ops.ReduceMax) and not y.is_float:  # of nothing, it is int32's extreme
            self._narrow(y, _union(self.of(op.inputs[0]), INT32_RANGE))
        if not y.is_float and not within(self.of(y), _SIZES) and self._counts_elements(y):
            self._narrow(y, _SIZES)

    def _stays_single(self, op: Op) -> bool:
        x = op.inputs[0] if op.inputs else None
        if x is not None and isinstance(op.prim, ops.Cast):
            return x.is_float or bool(magnitude(self.of(x)) <= EXACT_IN_FLOAT)
        is_relu = isinstance(op.prim, ops.Relu) and not op.prim.slope
        keeps = op.prim.moves is not None or isinstance(op.prim, _KEEP_DIGITS) or is_relu
        return keeps and all(self.fits(x) for x in op.inputs if x.is_float)

    def _limit_sizes(self, x: Value) -> Value:
        """Return a stand-in for `x`, with its narrowed range and with sizes that a device can hold."""
        if x.const:
            return x
        shape = x.shape and tuple(n if dims.high(n) <= _SIZES[1] else _make_unknown_size(dims.low(n)) for n in x.shape)
        return Value(x.dtype, shape, self.of(x))

    def _counts_elements(self, y: Value) -> bool:
        """Return whether `y` holds only sizes, positions, or products of the sizes of one tensor."""
        if isinstance(y.prim, ops.Shape | ops.Iota | ops.NonMaxSuppression):
            return True
        if isinstance(y.prim, ops.Assume) and y.prim.bounds == (0, INT32_MAX) and not self.fits(y.args[0]):
            return True
        return y.entries is not None and all(map(self._is_a_size, y.entries.flat))

    def _is_a_size(self, entry: dims.Dim) -> bool:
        if isinstance(entry, int):
            return within((entry, entry), _SIZES)
        if entry in self._tensor_sizes:
            return True
        atoms = set(dims.atoms_of(entry))
        candidates = (total for total, own in self._tensor_sizes.items() if atoms <= own)
        return any(dims.exact_quotient(total, entry) is not None for total in candidates)

    @functools.cached_property
    def _tensor_sizes(self) -> dict[dims.Dim, set[dims.Atom]]:
        """The dynamic lengths and element counts of all tensors, each with its unknowns."""
        values = [*self._graph.inputs, *(y for op in self._graph.walk() for y in op.outputs)]
        shapes = {x.shape for x in values if x.shape}
        sizes = {n for shape in shapes for n in (*shape, dims.product(shape)) if not isinstance(n, int)}
        return {n: set(dims.atoms_of(n)) for n in sizes}

    def _narrow(self, y: Value, bounds: Bounds) -> None:
        old = self.of(y)
        new = max(old[0], bounds[0]), min(old[1], bounds[1])
        if new != old and new[0] <= new[1]:
            self._narrowed[y] = new


def _make_unknown_size(low: int) -> dims.Dim:
    return dims.unknown(min(max(low, 0), 2), _SIZES[1])


def _union(*ranges: Bounds) -> Bounds:
    return min(low for low, _ in ranges), max(high for _, high in ranges)
