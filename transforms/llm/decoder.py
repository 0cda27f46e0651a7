"""Lowers a decoder for one sequence without padding, and evaluates parts of it on chosen numbers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import ValueInfoProto

from onnx2mnn.errors import Problem, Reason, RefusedError
from onnx2mnn.onnx_graphs import read_declared_dims
from onnx2mnn.schema.lazy import Array, Lazy
from onnx2mnn.transforms.ir import Builder, Context, Op, Origin, Refusal, Value, dims, dtypes, ops
from onnx2mnn.transforms.ir.dims import Atom, Dim
from onnx2mnn.transforms.ir.evaluation import evaluate, find_producers, operands_of

AS_PLAIN_GRAPH = "convert it as a plain graph, with `onnx2mnn convert`"
LENGTH_ERRORS = ValueError, IndexError, Refusal
"""What evaluation raises at a length that the model cannot run at."""

_WITH_CACHE = "export it for text generation with its key-value cache, as Optimum's task text-generation-with-past does"
_SHORTEST, _LONGEST = 16, 1 << 20
_DERIVED: dict[str, Callable[[int, int], int]] = {
    "floordiv": operator.floordiv,
    "min": min,
    "max": max,
    "broadcast": lambda a, z: z if a == 1 else a,
}


class Unrecognised(RefusedError):
    """Part of the decoder is not what the engine computes. `at` is a value of the node at fault."""

    def __init__(self, cause: str, at: Value | None, remedy: str = AS_PLAIN_GRAPH, reason: Reason = "limit") -> None:
        self.problem = Problem(reason, cause, remedy, *(at.op.origin if at is not None and at.op else Origin()))
        super().__init__("", [self.problem])


class ConfiguredSizes(NamedTuple):
    """The sizes in the model's configuration, which are used where its graph does not give them."""

    context: int | None = None
    """The most positions that it was made for."""
    vocabulary: int | None = None
    cache_heads: int | None = None
    head_width: int | None = None


class Lengths(NamedTuple):
    """The lengths of one call: `steps` new positions after `past` earlier ones."""

    steps: int
    past: int


class Decoder:
    """The lowered model. Its mask is all ones, and every length follows from the engine's `positions`."""

    ids: Value
    positions: Value
    past_length: Value

    def __init__(
        self, context: Context, sizes: ConfiguredSizes, has_past: bool = True, table: Lazy | None = None
    ) -> None:
        """Without `has_past`, the model sees each text whole. `table` has the embeddings, if it takes those for ids."""
        self.context, self.graph, self.sizes, self._table = context, context.graph, sizes, table
        self.steps, self.past = dims.unknown(1, _LONGEST), dims.unknown(0, _LONGEST) if has_past else 0
        self.caches: list[Value] = []
        self.states: list[Value] = []
        """The inputs of a fixed size that a hybrid model carries from call to call."""
        self._sizes: dict[Lengths, dict[Atom | None, int]] = {}

    def analyze(self, *names: str) -> None:
        """Find what depends on the tokens, and how long a text the model takes. Call it once the nodes are lowered.

        The first of the `names` that is an output becomes `logits`.
        """
        self.outputs = {port.name: value for port, value in zip(self.context.outputs, self.graph.outputs)}
        if not (found := [self.outputs[name] for name in names if name in self.outputs]):
            raise Unrecognised(f"the model has no output named '{names[0]}'", None, self._remedy, "input-type")
        self.logits = found[0]
        self.live = find_producers([self.logits])
        self.order = {op: index for index, op in enumerate(self.graph.ops)}
        self.live.sort(key=self.order.__getitem__)
        self.from_text = {self.ids, *self.caches, *self.states}
        """The values that depend on the tokens. All others are constants, or follow from the positions."""
        self.shapes: list[Value] = []
        """The shapes of such values, where the graph reads them and they follow from the lengths alone."""
        self._rests: dict[Atom, tuple[Value, int]] = {}
        """For each size that a Reshape leaves to be worked out: its result, and the axis."""
        for op in self.graph.ops:
            if not self.from_text.isdisjoint(operands_of(op)):
                is_shape = isinstance(op.prim, ops.Shape) and self._follows_lengths(op.inputs[0])
                (self.shapes.extend if is_shape else self.from_text.update)(op.outputs)
            for axis, dim in enumerate(op.prim.shape or () if isinstance(op.prim, ops.Reshape) else ()):
                if (atom := dims.as_atom(dim)) and atom.kind == "size" and not atom.operands:
                    self._rests.setdefault(atom, (op.outputs[0], axis))
        self.longest = self._find_longest_context() if self.caches else _LONGEST

    @property
    def _remedy(self) -> str:
        return _WITH_CACHE if self.past else "export it with Optimum's task feature-extraction"

    def bind_inputs(self, b: Builder, declared: Mapping[str, ValueInfoProto]) -> dict[str, Value]:
        if (tokens := "inputs_embeds" if self._table else "input_ids") not in declared:
            raise Unrecognised(f"the model has no input named '{tokens}'", None, self._remedy, "input-type")
        self.positions = b.input(dtypes.INT32, (1, self.steps), (0, _LONGEST))
        self.past_length = b.const(0)
        if self.past:
            self.past_length = b.cast(b.gather(b.flatten(self.positions), 0), dtypes.INT64)
            self.past_length.entries = np.array(self.past, object)
            b.remember(self.past, self.past_length)
        bound = {name: self._bind_input(b, name, info) for name, info in declared.items()}
        if self.past and not self.caches:
            remedy = f"{_WITH_CACHE}; for an embedding model, copy modules.json and 1_Pooling from its repository"
            raise Unrecognised("the model takes no key-value cache", None, remedy, "input-type")
        return bound

    def _bind_input(self, b: Builder, name: str, info: ValueInfoProto) -> Value:
        """Build what stands for one of the model's inputs, from those of the engine."""
        dtype, shape = dtypes.from_onnx(info.type.tensor_type.elem_type), read_declared_dims(info)
        rank = None if shape is None else len(shape)
        if shape and name in ("input_ids", "attention_mask") and isinstance(shape[-1], int):
            cause = f"input '{name}' has the fixed length {shape[-1]}, and the engine feeds any number of tokens"
            raise Unrecognised(cause, None, "export it with a dynamic length", "shape")
        match name, rank:
            case "inputs_embeds", 3 | None if self._table:
                self.ids = b.input(dtypes.INT64, (1, self.steps), (0, self._table.shape[0] - 1))
                return b.cast(b.gather(b.const(self._table), self.ids), dtype)
            case "token_type_ids", 2 | None:
                return b.fill([1, b.dim(self.positions, 1)], 0, dtype)
            case "input_ids", 2 | None if not self._table:
                self.ids = b.input(dtype, (1, self.steps), (0, (self.sizes.vocabulary or 1 << 24) - 1))
                return self.ids
            case "position_ids", 2 | None:
                return b.cast(self.positions, dtype)
            case "position_ids", 3 if shape and isinstance(axes := shape[0], int):  # in a text, all its axes are equal
                return b.cast(b.expand(b.unsqueeze(self.positions, 0), [axes, 1, 1]), dtype)
            case "cache_position", 1:
                return b.cast(b.flatten(self.positions), dtype)
            case "attention_mask", 2 | None:
                return b.fill([1, self.past_length + b.dim(self.positions, 1)], 1, dtype)
            case "use_cache_branch", _:  # Optimum's merged decoder, whose branch with a cache takes an empty one too
                return b.const(np.ones([1] * (rank or 0)), dtype)
            case "num_logits_to_keep" | "logits_to_keep", _:
                return b.const(np.zeros([1] * (rank or 0)), dtype)
        if shape and rank == 4 and dtypes.is_float(dtype) and not isinstance(shape[2], int):
            heads = shape[1] if isinstance(shape[1], int) else self.sizes.cache_heads
            width = shape[3] if isinstance(shape[3], int) else self.sizes.head_width
            if heads and width and not self.past:
                return b.const(np.zeros((1, heads, 0, width)), dtype)
            if heads and width:
                self.caches.append(b.input(dtype, (1, heads, self.past, width)))
                self.caches[-1].name = name
                return self.caches[-1]
        elif (
            self.past
            and shape
            and rank in (3, 4)
            and dtypes.is_float(dtype)
            and all(isinstance(n, int) for n in shape[1:])
        ):
            self.states.append(b.input(dtype, (1, *(int(n or 0) for n in shape[1:]))))
            self.states[-1].name = name
            return self.states[-1]
        cause = (
            f"the engine has nothing to feed to input '{name}', of shape {shape}: it knows token ids, a mask, "
            "positions, float caches [batch, heads, any length, head size], and float states of a fixed size"
        )
        raise Unrecognised(cause, None, reason="input-type")

    def _follows_lengths(self, x: Value) -> bool:
        """Return whether the lengths decide the shape of `x`.

        They do not for the tokens that are routed to one expert.
        """
        try:
            return x.shape is not None and self.shape_at(x, Lengths(1, 0)) is not None
        except Unrecognised:
            return False

    def _find_longest_context(self) -> int:
        """Find the most positions that the model was made for and that its tables hold."""
        tables = [y for op in self.live for y in op.outputs if y not in self.from_text]

        def runs(total: int) -> bool:
            try:
                self.evaluate(tables, Lengths(1, total - 1))
            except LENGTH_ERRORS:
                return False
            return True

        low, high = 1, min(self.sizes.context or 1 << 17, _LONGEST)
        while low < high and not runs(high):
            middle = (low + high) // 2
            low, high = (middle, high - 1) if runs(middle) else (low, middle - 1)
        if high < _SHORTEST:
            cause = f"the model does not run on {_SHORTEST} tokens, fed one at a time"
            raise Unrecognised(cause, None, "export it with dynamic lengths for the tokens and the cache", "shape")
        return high

    def evaluate(self, targets: Sequence[Value], at: Lengths, given: Mapping[Value, Array] = {}) -> list[Array]:
        positions = np.arange(at.past, at.past + at.steps, dtype=np.int32)[None]
        known = {self.positions: positions, **given}
        if self.shapes:
            read = {x for op in find_producers(targets, [*known, *self.shapes]) for x in operands_of(op)}.union(targets)
            known |= {y: np.array(self.shape_at(y.args[0], at)) for y in read.intersection(self.shapes)}
        return evaluate(targets, known)

    def describe_apart_from_text(self, op: Op) -> Hashable:
        """Return what is equal for two ops that do the same to values that depend on the tokens."""
        return repr(op.prim), *(x for x in op.inputs if x not in self.from_text)

    def shape_at(self, x: Value, at: Lengths) -> list[int]:
        """Return the shape of `x` in one call."""
        return [self._size_at(dim, at, x) for dim in x.dims]

    def _size_at(self, dim: Dim, at: Lengths, x: Value) -> int:
        if isinstance(dim, int):
            return dim
        terms = dim.terms.items()
        return sum(factor * math.prod(self._atom_at(atom, at, x) for atom in atoms) for atoms, factor in terms)

    def _atom_at(self, atom: Atom, at: Lengths, x: Value) -> int:
        known = self._sizes.setdefault(at, {dims.as_atom(self.steps): at.steps, dims.as_atom(self.past): at.past})
        if atom in known:
            return known[atom]
        if atom.operands:
            known[atom] = functools.reduce(_DERIVED[atom.kind], (self._size_at(dim, at, x) for dim in atom.operands))
        elif atom in self._rests and atom not in dims.atoms_of(*self._rests[atom][0].args[0].dims):
            y, axis = self._rests[atom]
            others = [self._size_at(dim, at, y) for index, dim in enumerate(y.dims) if index != axis]
            known[atom] = math.prod(self.shape_at(y.args[0], at)) // max(math.prod(others), 1)
        else:
            raise Unrecognised("the shape of its result does not follow from the number of tokens", x)
        return known[atom]
