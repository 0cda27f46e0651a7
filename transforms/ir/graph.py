"""Defines the graph of primitives, whose values are in single-assignment form and in ONNX's logical layout.

A subgraph uses the values of the graphs around it directly. They become explicit inputs only when the file is written.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from onnx2mnn.errors import InternalError, printable
from onnx2mnn.limits import MAX_RANK
from onnx2mnn.schema.lazy import Array, Lazy
from onnx2mnn.transforms.ir import dims, dtypes
from onnx2mnn.transforms.ir.dims import Shape
from onnx2mnn.transforms.ir.dtypes import Bounds, DType
from onnx2mnn.transforms.ir.primitive import Input, Primitive
from onnx2mnn.transforms.ir.refusal import FIX_SHAPES, Refusal, invalid

if TYPE_CHECKING:
    from onnx2mnn.transforms.ir.builder import Builder

Operand: TypeAlias = "Value | float"
Size: TypeAlias = "Value | int"
"""An integer that may be known only at run time, where it is a scalar value."""


P = TypeVar("P", bound=Primitive)
F = TypeVar("F", bound=type[enum.Flag])

_INPUT = Input()
active_builder: ContextVar[Builder] = ContextVar("active_builder")


def _remember_combinations(flags: F) -> F:
    """Cache the operators of a class of flags, since several passes combine the facts of every op."""
    for name in "__or__", "__and__", "__invert__", "__contains__":
        setattr(flags, name, functools.cache(getattr(enum.Flag, name)))
    return flags


class _Flags(enum.Flag):
    __hash__ = object.__hash__


@_remember_combinations
class May(_Flags):
    """Says what a float value may hold. The module `facts` works it out."""

    MASKED = enum.auto()
    """A huge or infinite number that the model puts there, as a mask does."""
    INFINITE = enum.auto()
    """An infinity that the model puts there."""
    RAW = enum.auto()
    """An infinity from the model's inputs, or from a division or an overflow."""
    NAN = enum.auto()
    NAN_FILLED = enum.auto()
    """A NaN that must be kept: the model puts it there, or no later op would show that it was lost."""
    ROUNDED = enum.auto()
    """Its last bits are certain to depend on the kernel that computes it."""
    FED = enum.auto()
    """Data that no layer has mixed since the app fed it, so that it may be flat or have any offset."""


@_remember_combinations
class Need(_Flags):
    """Says what the users of a float value can tell about it. The module `facts` works it out."""

    EXACT = enum.auto()
    """Its last bit, which can change the result of an op such as Floor or Equal."""
    ZERO = enum.auto()
    """Whether it is 0 or only tiny."""
    NAN = enum.auto()
    """Whether it is NaN."""
    SEEN = enum.auto()
    """It reaches an output or a decision with no layer in between."""
    CLOSE = enum.auto()
    """An error of a thousandth in it reaches an output or a decision with no product in between."""
    SMALL = enum.auto()
    """The digits of a small number, which an op such as a root or a division magnifies."""


_NO_NEED = Need(0)


class Origin(NamedTuple):
    """Names the ONNX node that an op comes from."""

    node: str = ""
    operator: str = ""
    opset: int | None = None

    def bug(self, error: Exception) -> InternalError:
        """Return the error that reports an unexpected exception at this node as our own bug."""
        what = f"{type(error).__name__} while converting node {self.node} ({self.operator}): {error}"
        return InternalError(printable(what))


def _make_operator(name: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda self, other: active_builder.get().operator(name, *((other, self) if reflected else (self, other)))


class Value:
    """Stands for a tensor. Python's operators build ops on it, except `==`, which compares identity: use `b.equal`.

    `/` truncates integers, as ONNX does, and `%` has the sign of the divisor, as in Python.
    A pattern matches its producer: `case Value(Mul(), [x, Value(Sigmoid(), [z])])`.
    """

    __slots__ = (
        *("_bounds", "args", "const", "cost", "dtype", "entries", "facts", "needs", "prim"),
        *("id", "name", "op", "packed", "replacement", "shape", "uses"),
    )
    __match_args__ = ("prim", "args")
    __array_ufunc__ = None  # so that `array * value` comes to `__rmul__`

    def __init__(self, dtype: DType, shape: Shape | None, bounds: Bounds | None = None) -> None:
        self.id = -1
        """The number by which a plan refers to this value, once `Program.assign_ids` has seen it."""
        self.dtype = dtype
        self.shape = shape
        """The sizes, or None if not even the rank is known."""
        self._bounds = bounds
        self.prim: Primitive = _INPUT
        self.op: Op | None = None
        self.args: list[Value] = []
        self.const: Lazy | None = None
        self.cost = 1
        """For a constant: the number of steps in its recipe."""
        self.entries: Array | None = None
        """For a small integer tensor: its entries, as an object array of `Dim`."""
        self.facts: May | None = None
        """What it may hold, once that is worked out: ask `facts.may`."""
        self.needs = _NO_NEED
        self.name: str | None = None
        self.uses = 0
        self.replacement: Value | None = None
        self.packed = False

    def __repr__(self) -> str:
        shape = "[...]" if self.shape is None else list(self.shape)
        return f"<{type(self.prim).__name__} {self.name or ''} {self.dtype}{shape}>"

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth while converting; compare it with None, or use b.where")

    def prim_as(self, kind: type[P]) -> P:
        """Return the producer's primitive, for a caller that knows its class."""
        assert isinstance(self.prim, kind)
        return self.prim

    @property
    def is_float(self) -> bool:
        return dtypes.is_float(self.dtype)

    @property
    def dims(self) -> Shape:
        """Return the shape, for callers that cannot do without the rank."""
        if self.shape is None:
            raise Refusal("shape", f"the rank of {self._label} is known only at run time", FIX_SHAPES)
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> int | None:
        """Return the number of elements, if it is known."""
        shape = dims.static(self.shape)
        return None if shape is None else math.prod(shape)

    @property
    def may_be_empty(self) -> bool:
        return self.shape is None or any(dims.low(size) < 1 for size in self.shape)

    @property
    def bounds(self) -> Bounds:
        """Return the least and the greatest value that an element may have. A NaN is not ruled out."""
        if self._bounds is None:
            self._bounds = _measure_bounds(self.const) if self.const else dtypes.limits_of(self.dtype)
        return self._bounds

    @property
    def scalar(self) -> Any:
        """Return the number in a constant of one element; otherwise None."""
        return self.const.read().item() if self.const and self.const.size == 1 else None

    def axis(self, axis: int, extra: int = 0) -> int:
        """Return `axis` counted from the front, among this value's axes and `extra` new ones."""
        rank = self.rank + extra
        if not -rank <= axis < rank:
            raise invalid(f"axis {axis} is out of range for rank {rank}")
        return axis % rank

    def any_axis(self, axis: int) -> int:
        """Return `axis` counted from the front if the rank is known, and as it is if not."""
        if self.shape is None and not -MAX_RANK <= axis < MAX_RANK:
            raise invalid(f"axis {axis} is out of range for any rank")
        return axis if self.shape is None else self.axis(axis)

    def length(self, axis: int) -> int:
        """Return the size along `axis`, or refuse the node if that is known only at run time."""
        dim = self.dims[self.axis(axis)]
        if not isinstance(dim, int):
            raise Refusal("shape", f"the size of axis {axis} of {self._label} is known only at run time", FIX_SHAPES)
        return dim

    def array(self, role: str = "") -> Array:
        """Return the contents of a constant, or refuse the node if it is computed. `role` names it in the refusal."""
        if self.const is None:
            cause = f"{role or self._label} is computed at run time, and must be a constant"
            raise Refusal("not-constant", cause, "make it an initializer when you export the model")
        return self.const.read()

    def ints(self, role: str = "") -> list[int]:
        return [int(entry) for entry in self.array(role).ravel().tolist()]

    @property
    def _label(self) -> str:
        return f"'{self.name}'" if self.name else "an operand"

    __add__, __radd__ = _make_operator("Add"), _make_operator("Add")
    __sub__, __rsub__ = _make_operator("Sub"), _make_operator("Sub", reflected=True)
    __mul__, __rmul__ = _make_operator("Mul"), _make_operator("Mul")
    __truediv__, __rtruediv__ = _make_operator("Div"), _make_operator("Div", reflected=True)
    __floordiv__, __rfloordiv__ = _make_operator("FloorDiv"), _make_operator("FloorDiv", reflected=True)
    __mod__, __rmod__ = _make_operator("Mod"), _make_operator("Mod", reflected=True)
    __lt__, __gt__ = _make_operator("Less"), _make_operator("Less", reflected=True)
    __le__, __ge__ = _make_operator("LessEqual"), _make_operator("LessEqual", reflected=True)
    __and__, __or__, __xor__ = _make_operator("And"), _make_operator("Or"), _make_operator("Xor")
    __pow__, __lshift__, __rshift__ = _make_operator("Pow"), _make_operator("ShiftLeft"), _make_operator("ShiftRight")

    def __invert__(self) -> Value:
        low, high = dtypes.limits_of(self.dtype)
        return self ^ (-1 if low else high)

    def __neg__(self) -> Value:
        return active_builder.get().negative(self)


def _measure_bounds(const: Lazy) -> Bounds:
    """Return the bounds of a constant.

    Weights are not read for them; wide integers are, since they must be shown to fit.
    """
    if not const.size:
        return 0, 0
    if const.size > 4096 and (const.dtype.kind == "f" or const.dtype.itemsize < 4):
        return dtypes.limits_of(const.dtype)
    ranges = [(window.min().item(), window.max().item()) for window in const.windows()]
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    return (low + 0, high + 0) if low <= high else dtypes.UNBOUNDED


class Op:
    """Applies a primitive to some values."""

    __slots__ = ("inputs", "origin", "outputs", "prim")

    def __init__(self, prim: Primitive, inputs: list[Value], outputs: Sequence[Value], origin: Origin) -> None:
        self.prim, self.inputs, self.outputs, self.origin = prim, inputs, outputs, origin
        for output in outputs:
            output.op, output.prim, output.args = self, prim, inputs

    def __repr__(self) -> str:
        return f"{list(self.outputs)} = {self.prim}{self.inputs}"


class Graph:
    """Holds ops in an order in which they can run. Constants belong to no graph."""

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.ops: list[Op] = []
        self.outputs: list[Value] = []

    def walk(self) -> Iterator[Op]:
        """Yield every op, those of subgraphs included."""
        for op in self.ops:
            for graph in op.prim.graphs:
                yield from graph.walk()
            yield op

    def nested(self) -> list[Graph]:
        """Return this graph, and its subgraphs at any depth."""
        return [self, *(inner for op in self.walk() for inner in op.prim.graphs)]

    def defined(self) -> list[Value]:
        """Return the inputs of this graph, and the results of its own ops."""
        return [*self.inputs, *(y for op in self.ops for y in op.outputs)]

    def captures(self) -> list[Value]:
        """Return the computed values of outer graphs that this one uses, in order of first use."""
        used: dict[Value, None] = {}
        for op in self.ops:
            used.update(dict.fromkeys([*op.inputs, *(v for graph in op.prim.graphs for v in graph.captures())]))
        own = set(self.defined())
        return [value for value in used | dict.fromkeys(self.outputs) if value not in own and value.const is None]
