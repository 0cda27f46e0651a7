"""Grow a random graph a step at a time. Each node is evaluated on every call as it is added."""

import itertools
import math
import random
from typing import NamedTuple

import numpy as np
from onnx import helper

from tests.fuzz.case import Case, Graph, Node
from tests.fuzz.evaluation import Evaluator, carried, constant_of
from tests.fuzz.promise import may_be_output
from tests.fuzz.tensors import DOUBLE, FLOAT, HALF, Invalid, require, tensor_of

INT64, INT32, UINT64, UINT32, BOOL = map(np.dtype, ("int64", "int32", "uint64", "uint32", "bool"))
NARROW = [np.dtype(name) for name in ("uint8", "int8", "int16", "uint16")]
LOWEST = float(np.finfo(FLOAT).min)
MASKS = -np.inf, LOWEST, -1e9
STEPS = {}
"""Each step with its weight. A step takes a `Grower`, adds some nodes, and returns the values to go on from."""


def step(weight):
    def register(function):
        STEPS[function] = weight
        return function

    return register


class Value(NamedTuple):
    name: str
    arrays: list[np.ndarray]
    """One for each call."""
    exact: bool
    finite: bool

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def dims(self):
        """For each axis, its size in each call."""
        return list(zip(*(array.shape for array in self.arrays)))

    @property
    def filled(self):
        return all(array.size for array in self.arrays)

    def length(self, axis):
        """The size of an axis that is the same in every call, and not empty."""
        sizes = set(self.dims[axis])
        require(len(sizes) == 1 and 0 not in sizes)
        return sizes.pop()


class Grower:
    """A graph in the making. Wherever it takes a size, that is a number or a tuple with one for each call."""

    def __init__(self, seed, calls=None, most_elements=6000):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dynamic, self.empties = self.chance(0.65), self.chance(0.35)
        self.calls = calls or (self.between(2, 4) if self.dynamic else self.between(1, 2))
        self.most_elements, self.opset, self.depth = most_elements, 21, 0
        self.channels = self.pick(1, 2, 2, 3, 4, 4, 5, 8, 9, 16)
        self.least = self._least_call()
        self.lengths = [self._new_length() for _ in range(3)]
        self.styles = [self.pick(*FLOAT_STYLES) for _ in range(2)]
        self.wide_integers = self.chance(0.4)
        self.nodes, self.pool, self.inputs, self.types, self.constants = [], [], {}, {}, {}
        self.chosen = None
        self.scopes = [{} for _ in range(self.calls)]
        self.leaves = [{} for _ in range(self.calls)]
        self.evaluator, self.counter = Evaluator(self.types), itertools.count()
        # A graph draws on only a few kinds of step, which makes each pair of them likely to meet.
        self.steps = self.random.choices(list(STEPS), list(STEPS.values()), k=self.pick(2, 3, 5, 12))

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def pick(self, *options):
        return self.random.choice(options)

    def between(self, low, high):
        return self.random.randint(low, high)

    def shuffled(self, items):
        return self.random.sample(list(items), len(items))

    def _least_call(self):
        """By chance, a call in which all dynamic sizes are 1, or 0, with that size. Kernels keep state across it."""
        return {self.between(0, self.calls - 1): self.pick(1, int(not self.empties))} if self.chance(0.35) else {}

    def _new_length(self):
        """Few sizes are in use, so that they often coincide with each other, with a vector's, and with the channels."""
        sizes = [1, 1, 2, 3, 4, 4, 5, 8, self.channels, self.channels, *[0, 0] * self.empties]
        if not self.dynamic:
            return self.pick(*sizes[:11])
        return tuple(self.least.get(call, self.pick(*sizes)) for call in range(self.calls))

    def size(self):
        return self.pick(*self.lengths, *self.lengths, self.channels, self.channels, 1, 2, 3, 4)

    def shapes(self, dims):
        return [tuple(size if isinstance(size, int) else size[call] for size in dims) for call in range(self.calls)]

    def name(self, prefix="v"):
        return f"{prefix}{next(self.counter)}"

    def bind(self, name, tensors):
        for scope, tensor in zip(self.scopes, tensors):
            scope[name] = tensor
        finite = all(math.isfinite(tensor.peak) for tensor in tensors)
        return Value(name, [tensor.data for tensor in tensors], all(tensor.exact for tensor in tensors), finite)

    def _leaf(self, name, tensors):
        for leaves, tensor in zip(self.leaves, tensors):
            leaves[name] = tensor
        return self.bind(name, tensors)

    def constant(self, data, dtype=None):
        name, array = self.name("k"), np.asarray(data, dtype)
        self.constants[name] = array = array.astype(FLOAT) if array.dtype.kind == "f" and not dtype else array
        return self._leaf(name, [constant_of(array)] * self.calls)

    def input(self, arrays, loose=0.0):
        """A new input. A size that is the same in every call is still declared dynamic with the chance `loose`."""
        value = self._leaf(self.name("x"), [tensor_of(np.asarray(array), "input") for array in arrays])
        sizes = tuple(None if len(set(sizes)) > 1 or self.chance(loose) else sizes[0] for sizes in value.dims)
        self.inputs[value.name], self.types[value.name] = value, (value.dtype, sizes)
        return value

    def operand(self, dims, make, constant=0.5, loose=0.0):
        """A new input, or by chance a constant if its shape is fixed. `make(shape)` gives the data."""
        shapes = self.shapes(dims)
        require(all(math.prod(shape) <= self.most_elements for shape in shapes))
        if len(set(shapes)) == 1 and self.chance(constant):
            return self.constant(make(shapes[0]))
        return self.input([make(shape) for shape in shapes], loose)

    def data(self, dims, dtype=FLOAT, style=None, constant=0.5):
        """A new operand of random values."""
        if dtype in (HALF, DOUBLE):  # the interface has no such types
            return self.cast(self.data(dims, FLOAT, style, constant), dtype)
        loose = 0.2 * self.dynamic
        if dtype == FLOAT:
            draw = style or self.pick(*self.styles, eighths)
            return self.operand(dims, lambda shape: np.asarray(draw(self, shape), FLOAT), constant, loose)
        low, high = (0, 1) if dtype == BOOL else (-5 * (dtype.kind == "i"), 8)
        if dtype != BOOL and self.wide_integers and not style and self.chance(0.6):
            high = self.pick(300, 70_000, 2**25, 2**25, 2**30, 2**31 - 2)
            high = min(high, np.iinfo(dtype).max)
            low = self.pick(high // 2, -high * (dtype.kind == "i"))
        return self.operand(
            dims, lambda shape: self.numbers.integers(low, high + 1, shape).astype(dtype), constant, loose
        )

    def weight(self, *dims):
        return self.data(dims, style=self.pick(eighths, eighths, counts, normal), constant=0.85)

    def op(self, op, *inputs, outputs=1, **attributes):
        """Add a node. An input that is not a `Value` becomes a constant, and None is an absent input or attribute."""
        inputs = [x if x is None or isinstance(x, Value) else self.constant(x) for x in inputs]
        while inputs[-1] is None:
            inputs.pop()
        node = Node(
            op,
            tuple(x.name if x else "" for x in inputs),
            tuple(self.name() for _ in range(outputs)),
            {name: value for name, value in attributes.items() if value is not None},
        )
        results = []
        for scope in self.scopes:
            results.append(self.evaluator.run_node(node, scope))
            for y, first in zip(results[-1], results[0]):
                require(y.data.ndim == first.data.ndim or op == "If")
                require(y.data.ndim <= 6 and y.data.size <= self.most_elements)
        self.nodes.append(node)
        values = [self.bind(name, tensors) for name, tensors in zip(node.outputs, zip(*results))]
        return values[0] if outputs == 1 else values

    def take(self, kinds="f", ranks=range(5), exact=False, filled=False, finite=False, layout=None):
        """A value to go on from, most often the latest. If none fits, it is a new input with the sizes `layout`."""
        if x := self.chosen:
            self.chosen = None
            require(x.rank in ranks and x.exact >= exact and x.finite >= finite and x.filled >= filled)
            return x
        fits = [
            x
            for x in self.pool
            if x.dtype.kind in kinds and x.rank in ranks and x.exact >= exact and x.finite >= finite
            if not filled or x.filled
        ]
        if fits and self.chance(0.93):
            return fits[-1] if self.chance(0.7) else self.pick(*fits)
        rank = self.pick(*ranks)
        dims = layout(rank) if layout else [self.size() for _ in range(rank)]
        dims = [tuple(max(n, 1) for n in sizes) for sizes in zip(*self.shapes(dims))] if filled else dims
        dtypes = {"f": [FLOAT], "i": [INT64, INT64, INT32, INT32, *NARROW[1:3]], "u": NARROW[::3], "b": [BOOL]}
        x = self.data(dims, self.pick(*dtypes[self.pick(*kinds)]), constant=0)
        require(x.finite >= finite)
        self.pool.append(x)
        return x

    def apply(self, step, x):
        """The first result of a step that goes on from `x`, whatever its type. The pool stays as it is."""
        pool, self.chosen = list(self.pool), x
        try:
            made = step(self)
        finally:
            self.pool, self.chosen = pool, None
        return made if isinstance(made, Value) else made[0]

    def chain(self, x, links, count):
        """Pass `x` through `count` of `links`, each called as `link(g, x)`. One that does not suit is undone."""
        for _ in range(3 * count):
            nodes = len(self.nodes)
            try:
                x = self.pick(*links)(self, x)
            except Invalid:
                del self.nodes[nodes:]
                continue
            if not (count := count - 1):
                break
        return x

    def narrowed(self, x):
        """A value that an output can hold, and that depends on some of the bits of the wide integer `x`."""
        how = self.pick("Mod", "Mod", "Mod", "mask", "Clip", "int32", "float")
        if how == "Mod" and any(tensor.peak >= 2**63 for tensor in self.tensors_of(x)):
            how = "mask"  # a remainder of the lowest integer is not promised
        if how in ("int32", "float"):
            return self.cast(x, INT32 if how == "int32" else FLOAT)
        if how == "Clip":
            return self.op(how, x, *(self.constant(n, x.dtype) for n in (self.pick(0, 3), self.pick(1000, 2**30))))
        if how == "mask":
            return self.op("BitwiseAnd", x, self.constant(self.pick(255, 0x7FFF0000, 2**30 - 1), x.dtype))
        return self.op("Mod", x, self.constant(self.pick(7, 997, 1024, 1_000_003, 2**31 - 19), x.dtype))

    def partner(self, x, dtype=None, exact=False):
        """A value that broadcasts with `x`. An axis may be 1 in only some calls, and `x` may broadcast too."""

        def fits(z):
            pairs = (pair for a, b in zip(x.dims[::-1], z.dims[::-1]) for pair in zip(a, b))
            return z is not x and z.dtype == dtype and z.exact >= exact and all(m == n or 1 in (m, n) for m, n in pairs)

        dtype = dtype or x.dtype
        if self.chance(0.4) and (others := list(filter(fits, self.pool))):
            return self.pick(*others)
        dims = self.broadcasting(x.dims)[self.pick(0, 0, self.between(0, x.rank), x.rank) :]
        return self.data([self.size(), *dims] if len(dims) == x.rank and self.chance(0.15) else dims, dtype)

    def broadcasting(self, dims):
        def fitting(sizes):
            own = self.shapes([self.size()])
            grown = tuple(other if size == 1 else size for size, (other,) in zip(sizes, own))
            some = tuple(self.pick(1, size) for size in sizes) if self.dynamic else sizes
            return self.pick(sizes, sizes, 1, 1, grown, some)

        return [fitting(sizes) for sizes in dims]

    def axis(self, x):
        require(x.rank)
        return self.between(-x.rank, x.rank - 1)

    def cast(self, x, dtype):
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def length_of(self, x, axis):
        """The size of an axis as an int64[1], in one of the ways that exporters spell it."""
        if self.chance():
            return self.op("Shape", x, start=axis % x.rank, end=axis % x.rank + 1)
        return self.op("Gather", self.op("Shape", x), [axis])

    def number(self, low, high):
        """A small int64[1] from `low` to `high`: a constant, an input, or computed from a size."""
        if self.chance(0.75):
            return self.operand([1], lambda shape: self.numbers.integers(low, high + 1, shape), constant=0.65)
        x = self.take("fib", range(1, 5))
        n = self.length_of(x, self.axis(x))
        if self.chance(0.6):
            n = self.op(self.pick("Add", "Sub", "Mul", "Div", "Mod"), n, [self.pick(1, 2, 3, -2)])
        n = n if min(map(min, n.arrays)) >= low else self.op("Max", n, [low])
        return n if max(map(max, n.arrays)) <= high else self.op("Min", n, [high])

    def scalar(self, x):
        """The one element of `x`."""
        if x.name in self.constants:
            return self.constant(x.arrays[0].reshape(()))
        if x.rank == 1 and self.chance(0.6):
            return self.op(*self.pick(("Squeeze", x, [0]), ("Gather", x, 0)))
        return self.op("Reshape", x, np.int64([]))

    def grow(self, count, steps=None):
        """Take `count` steps. One that does not suit the values at hand is undone, and another is tried."""
        for attempt in range(4 * count + 4):
            nodes, pool = len(self.nodes), len(self.pool)
            try:
                made = self.pick(*steps or (self.steps if attempt < 2 * count + 2 else STEPS))(self)
            except Invalid:
                del self.nodes[nodes:], self.pool[pool:]
                continue
            self.pool += [made] if isinstance(made, Value) else made
            if not (count := count - 1):
                break

    def subgraph(self, inputs, build):
        """The graph of the values that `build(*values)` returns. `inputs` has, for each input, its first tensors."""
        outer = self.nodes, self.pool, self.scopes
        self.nodes, self.pool, self.scopes = [], list(self.pool), [dict(scope) for scope in self.scopes]
        self.depth += 1
        try:
            values = [self.bind(self.name("p"), [carried(x) for x in tensors]) for tensors in inputs]
            self.types.update({x.name: (x.dtype, (None,) * x.rank) for x in values})
            results, names = build(*values), []
            for y in results:  # ONNX Runtime wants each output to come from a node of its own
                own = any(y.name in node.outputs for node in self.nodes) and y.name not in names
                names.append(y.name if own else self.op("Identity", y).name)
            return Graph(tuple(x.name for x in values), tuple(self.nodes), tuple(names)), results
        finally:
            self.nodes, self.pool, self.scopes = outer
            self.depth -= 1
            for scope, leaves in zip(self.scopes, self.leaves):
                scope.update(leaves)

    def tensors_of(self, x):
        return [scope[x.name] for scope in self.scopes]

    def case(self):
        """The finished case. Its outputs are mostly values that nothing reads, since an output prevents fusions."""
        graph = Graph(tuple(self.inputs), tuple(self.nodes), ())
        read, computed = graph.names_read(), {name for node in self.nodes for name in node.outputs}
        ends = [x for x in self.pool if x.name in computed and (x.name not in read or self.chance(0.1))]
        outputs = [(x if all(map(may_be_output, self.tensors_of(x))) else self.narrowed(x)).name for x in ends]
        calls = [{name: x.arrays[call] for name, x in self.inputs.items()} for call in range(self.calls)]
        graph = graph._replace(nodes=tuple(self.nodes), outputs=tuple(dict.fromkeys(outputs)))
        return Case(graph, self.types, self.constants, calls, self.opset).pruned()


def eighths(g, shape):
    return g.numbers.integers(-24, 25, shape) / 8


def ties(g, shape):
    """Few distinct values, with halves and both zeros."""
    return g.numbers.choice([-2.5, -2, -1, -0.5, -0.0, 0, 0.5, 1, 1.5, 2.5], shape)


def counts(g, shape):
    return g.numbers.random(shape) < g.pick(0.5, 0.9)


def normal(g, shape):
    return g.numbers.normal(size=shape)


def offset(g, shape):
    """Values that are close to each other and far from 0."""
    return eighths(g, shape) * g.pick(1, 4) + g.pick(100, -100, 88, -200, 1000, 10_000)


def spread(g, shape):
    """Values of many magnitudes."""
    return np.round(normal(g, shape) * 10 ** g.numbers.uniform(0, g.pick(3, 11), shape))


def special(g, shape):
    """Some NaN or infinities among ties."""
    extremes = g.pick([np.nan], [-np.inf], [np.nan, np.inf, -np.inf])
    return np.where(g.numbers.random(shape) < 0.3, g.numbers.choice(extremes, shape), ties(g, shape))


def zero_region(g, shape):
    """Values that are exactly 0 past some point of the last axis, as after a letterbox or a mask."""
    return normal(g, shape) * _leading_part(g, shape)


def flat_region(g, shape):
    """Values that are all the same past some point of the last axis, as in silence or a clear sky."""
    level = g.pick(0.7, -23.025851, 273.15, 1000.0)
    return level + eighths(g, shape) * _leading_part(g, shape)


def _leading_part(g, shape):
    return np.arange(shape[-1]) < g.pick(0, 0.4, 0.4, 0.5) * shape[-1] if shape else 0


FLOAT_STYLES = [eighths, ties] * 4 + [offset] * 2 + [counts, normal, spread, special, zero_region, flat_region]
