"""Adds ops to one graph, inferring their results, folding constants and merging equal ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from contextvars import Token
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from onnx2mnn import limits
from onnx2mnn.schema.lazy import Array, Computed, Held, Lazy
from onnx2mnn.schema.table import Table
from onnx2mnn.transforms.ir import dims, dtypes
from onnx2mnn.transforms.ir.context import Context
from onnx2mnn.transforms.ir.dims import Dim, Expr
from onnx2mnn.transforms.ir.graph import Graph, Op, Value, active_builder
from onnx2mnn.transforms.ir.notes import Topic
from onnx2mnn.transforms.ir.ops import Check, Native, Result
from onnx2mnn.transforms.ir.primitive import Constant, Primitive
from onnx2mnn.transforms.ir.refusal import Refusal

OpHook = Callable[[Any, Op], Sequence[Value] | None]

_CONSTANT = Constant()
_MAX_TRACED = 32
_ALWAYS_FOLDED = 4096
_MAX_RECIPE_STEPS = 48


class BaseBuilder:
    """Appends ops to `graph`. Inside `with`, it is the builder that Python's operators on values use."""

    def __init__(self, context: Context, graph: Graph, parent: Self | None = None) -> None:
        self.context, self.graph, self.parent = context, graph, parent
        self.options = context.options
        self.rewriter: OpHook | None = parent.rewriter if parent else None
        self._built: dict[Hashable, Sequence[Value]] = {}
        self._scalars: dict[Dim, Value] = {}
        self._tokens: list[Token[Any]] = []

    def __enter__(self) -> Self:
        self._tokens.append(active_builder.set(self))  # type: ignore[arg-type]
        return self

    def __exit__(self, *error: object) -> None:
        active_builder.reset(self._tokens.pop())

    def note(self, topic: Topic, text: str) -> None:
        """Tell the user something about the node being converted."""
        self.context.note(topic, text, self.context.origin.node)

    def needs_float32(self, what: str) -> None:
        """Declare that the node would go wrong in the runtime's half-precision mode, because of `what`."""
        self.context.needs_float32(what, self.context.origin.node)

    def check(self, fault: Value, what: str) -> None:
        """Make a call fail loudly if any element of the bool tensor `fault` is true. `what` is wrong in that case."""
        if fault.bounds[1] and fault.size != 0 and self.context.checks_calls:
            node = self.context.origin.node
            self.apply(Check(message=f"{what} at node {node}" if node else what), fault)

    def const(self, data: Any, dtype: DTypeLike | None = None) -> Value:
        """Make a constant from a number, a list, an array or a lazy array. Python's floats become float32."""
        if type(data) in (int, bool) or (type(data) is float and data):  # 0.0 equals -0.0, so it cannot be a key
            key: Any = data, type(data), dtype
            if key not in self.context.constants:
                self.context.constants[key] = self._array_const(data, dtype)
            return self.context.constants[key]
        return self._lazy_const(data, dtype) if isinstance(data, Lazy) else self._array_const(data, dtype)

    def _array_const(self, data: Any, dtype: DTypeLike | None) -> Value:
        array = np.asarray(data)
        if dtype is None:
            plain_floats = array.dtype == np.float64 and not isinstance(data, np.ndarray | np.generic)
            dtype = dtypes.FLOAT32 if plain_floats else array.dtype
        with np.errstate(all="ignore"):
            array = array.astype(dtypes.working_type(dtypes.require_numeric(np.dtype(dtype))), copy=False)
        return self._lazy_const(Held(array), dtype)

    def _lazy_const(self, data: Lazy, dtype: DTypeLike | None) -> Value:
        dtype = dtypes.require_numeric(data.dtype if dtype is None else np.dtype(dtype))
        key = data.key, dtype
        value = self.context.constants.get(key)
        if value is None:
            value = Value(dtype, data.shape)
            check_size(value)
            value.prim, value.const = _CONSTANT, data.astype(dtypes.working_type(dtype))
            self.context.constants[key] = value
        return value

    def native(self, op_type: str, main: Table | None, inputs: Sequence[Value], *results: Result) -> Sequence[Value]:
        """Add an MNN op that is written to the file as it is, and whose results are as stated."""
        return self.apply_all(Native(op_type=op_type, main=main, results=results), *inputs)

    def apply(self, prim: Primitive, *inputs: Value) -> Value:
        return self.apply_all(prim, *inputs)[0]

    def apply_all(self, prim: Primitive, *inputs: Value) -> Sequence[Value]:
        key = _make_key(prim, inputs)
        if prim.pure and (built := self._lookup(key)) is not None:
            return built
        inferred = prim.infer(*inputs)
        outputs = [inferred] if isinstance(inferred, Value) else inferred
        for output in outputs:
            check_size(output)
        if prim.pure and len(outputs) == 1 and (known := self._find_known(prim, inputs, outputs[0])) is not None:
            outputs = [known]
        else:
            outputs = self._add(Op(prim, list(inputs), outputs, self.context.origin))
        self._built[key] = outputs
        return outputs

    def keep(self, op: Op) -> Sequence[Value]:
        """Take over an op from before a pass, and return what now stands for its outputs."""
        key = _make_key(op.prim, op.inputs)
        if op.prim.pure and (built := self._lookup(key)) is not None:
            return built
        outputs = self._built[key] = self._add(op)
        return outputs

    def _add(self, op: Op) -> Sequence[Value]:
        if self.rewriter and (replacements := self.rewriter(self, op)) is not None:
            return replacements
        self.context.op_count += 1
        self.graph.ops.append(op)
        for output in op.outputs:
            if output.entries is not None and output.shape == ():
                self.remember(output.entries.item(), output)
        return op.outputs

    def _lookup(self, key: Hashable) -> Sequence[Value] | None:
        built = self._built.get(key)
        return built if built is not None or self.parent is None else self.parent._lookup(key)

    def remember(self, dim: Dim, scalar: Value) -> None:
        """Record that `scalar` holds `dim`, so that it is computed once."""
        if scalar.dtype == dtypes.INT64:
            self._scalars.setdefault(dim, scalar)

    def recall(self, dim: Dim) -> Value | None:
        """Return the scalar that holds `dim` in this graph or one around it, if there is one."""
        scalar = self._scalars.get(dim)
        return scalar if scalar is not None or self.parent is None else self.parent.recall(dim)

    def entries(self, x: Value) -> Array | None:
        """Return the entries of a small integer tensor as `Dim`s. One that nothing is known about is a new unknown."""
        if x.entries is None and _is_traceable(x):
            assert x.shape is not None
            if x.const:
                x.entries = np.array([int(entry) for entry in x.const.read().flat], object).reshape(x.const.shape)
            else:
                unknowns = [dims.unknown(*x.bounds, "entry") for _ in range(x.size or 0)]
                x.entries = np.array(unknowns, object).reshape(dims.static(x.shape) or ())
                if x.shape == ():
                    self.remember(unknowns[0], x)
        return x.entries

    def _find_known(self, prim: Primitive, inputs: Sequence[Value], result: Value) -> Value | None:
        """Return a value that makes the op needless, if any: a constant, or one that holds the same sizes."""
        if result.size == 0:
            return self.const(np.zeros(dims.static(result.shape) or (), "int8"), result.dtype)
        if inputs and all(x.const for x in inputs):
            return self._fold(prim, inputs, result)
        if result.entries is None and _is_traceable(result) and all(map(_is_traceable, inputs)):
            result.entries = prim.trace(*map(self.entries, inputs))
        if result.entries is None:
            return None
        entries = list(result.entries.flat)
        if Expr not in map(type, entries):
            return self.const(_wrap_to_int64(entries).reshape(result.entries.shape), result.dtype)
        if not _check_no_wrap(result, entries):
            result.entries = None
            return None
        return self._find_same_sizes(prim, result, entries) if result.dtype == dtypes.INT64 else None

    def _find_same_sizes(self, prim: Primitive, result: Value, entries: list[Dim]) -> Value | None:
        return self.recall(entries[0]) if result.shape == () else None

    def _fold(self, prim: Primitive, inputs: Sequence[Value], result: Value) -> Value | None:
        """Fold an op on constants: a small result now, and a weight when it is written.

        Return None for a large new tensor, which is left as an op.
        """
        shape, working = dims.static(result.shape), dtypes.working_type(result.dtype)
        if shape is None or type(prim).fold is Primitive.fold:
            return None
        sources = [x.const for x in inputs if x.const]
        size, given = result.size or 0, sum(source.size for source in sources)

        def compute() -> Array | None:
            with np.errstate(all="ignore"):
                array = prim.fold(*(source.read() for source in sources))
                return None if array is None else np.asarray(array).astype(working, copy=False)

        if size > max(given, _ALWAYS_FOLDED):
            return None
        cost = 1 + sum(x.cost for x in inputs)
        if max(size, given) > _ALWAYS_FOLDED and cost <= _MAX_RECIPE_STEPS:
            recipe = prim.defer(result, *sources)
            if recipe is None and size * working.itemsize > limits.MAX_FOLDED_BYTES:
                recipe = Computed(shape, working, (repr(prim), *(source.key for source in sources)), compute)  # type: ignore[arg-type]
            if recipe is not None and (size > _ALWAYS_FOLDED or prim.moves):
                value = self.const(recipe if size > _ALWAYS_FOLDED else recipe.read(), result.dtype)
                value.cost = cost if size > _ALWAYS_FOLDED else 1
                return value
        array = compute() if size * working.itemsize <= limits.MAX_FOLDED_BYTES else None
        return None if array is None else self.const(array, result.dtype)


def _make_key(prim: Primitive, inputs: Sequence[Value]) -> tuple[object, ...]:
    """Return a key that is the same for equal ops."""
    return type(prim), *vars(prim).values(), *inputs


def _is_traceable(x: Value) -> bool:
    """Return whether `x` is an integer tensor so small that its entries are followed as symbolic sizes."""
    return x.dtype.kind in "biu" and x.shape is not None and len(x.shape) <= 2 and 0 < (x.size or 0) <= _MAX_TRACED


def _wrap_to_int64(entries: list[Any]) -> Array:
    return np.array([(int(entry) + 2**63) % 2**64 - 2**63 for entry in entries], np.int64)


def _check_no_wrap(result: Value, entries: list[Dim]) -> bool:
    """Return whether symbolic entries can be trusted not to have wrapped.

    If so, tighten the result's bounds by them.
    """
    least, most = min(map(dims.low, entries)), max(map(dims.high, entries))
    sizes = result.dtype in (dtypes.INT32, dtypes.INT64) and all(map(dims.is_size, entries))
    sizes = sizes and _is_modest(entries, result.dtype)
    if not sizes and not dtypes.within((least, most), dtypes.limits_of(result.dtype)):
        return False
    low, high = result.bounds
    if least < 0 and all(dims.at_most(0, entry) for entry in entries):
        least = 0
    result._bounds = max(low, min(least, high)), min(high, max(most, low))
    return True


def _is_modest(sizes: list[Dim], dtype: dtypes.DType) -> bool:
    """Return whether these are sums and products of sizes, as in a shape, and not of large constants, as in a hash."""
    largest = limits.MAX_ELEMENTS if dtype == dtypes.INT64 else 1 << 12
    return all(abs(factor) <= largest for n in sizes if isinstance(n, Expr) for factor in n.terms.values())


def check_size(value: Value) -> None:
    """Refuse a tensor whose rank or size the runtime cannot hold."""
    if value.shape is None:
        return
    if len(value.shape) > limits.MAX_RANK:
        cause = f"a tensor has rank {len(value.shape)}, and the runtime holds at most rank {limits.MAX_RANK}"
        raise Refusal("limit", cause, "merge axes with a Reshape before you export")
    known = [dim for dim in value.shape if isinstance(dim, int)]
    if known and min(known) < 0:
        raise Refusal("invalid", f"a tensor would have the shape {list(value.shape)}", "check the node's operands")
    if known and max(math.prod(known), *known) > limits.MAX_ELEMENTS:
        cause = f"a tensor of shape {list(value.shape)} is too large: the runtime holds under 2^31 elements"
        raise Refusal("limit", cause, "split the tensor, or use smaller sizes")
