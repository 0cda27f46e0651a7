"""Defines the base class of the primitives, which are the operations of the IR.

A primitive means what NumPy means, within the limits that its docstring states. Where a kernel of the runtime does
not, a guard in the back end makes up the difference.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, Literal, dataclass_transform

from onnx2mnn.schema.lazy import Array, Lazy
from onnx2mnn.transforms.ir import dims

if TYPE_CHECKING:
    from onnx2mnn.transforms.ir.graph import Graph, Value

LayoutNeed = Literal["plain", "packed", "either"]

_with_fields = dataclass(kw_only=True, eq=False, repr=False, match_args=False)


@dataclass_transform(kw_only_default=True, frozen_default=True)
class _Dataclass:
    """Makes each subclass that gains fields a dataclass.

    Only mypy holds it frozen: every method that `dataclass` generates is compiled at each start of the program.
    """

    def __init_subclass__(cls) -> None:
        if len(cls.__bases__) > 1 or any(not kind.startswith("ClassVar") for kind in cls.__annotations__.values()):
            cls.__doc__ = cls.__doc__ or cls.__name__  # or one is made from its signature
            _with_fields(cls)


class Primitive(_Dataclass):
    """Describes an operation and its attributes. Fields must be hashable, since equal ops are built only once."""

    moves: ClassVar[slice | None] = None
    """The operands that the result's elements are copied from, or None if the primitive computes new ones."""
    pure: ClassVar[bool] = True
    """False if two equal ops may give different values, so that they are neither merged nor folded."""
    layout: ClassVar[LayoutNeed] = "plain"
    """`packed` wants NC4HW4 for its first operand and gives it; `either` follows its operands."""
    packed_operands: ClassVar[tuple[int, ...]] = ()
    """The operands that it wants in NC4HW4, where `layout` is to speak only of its results."""
    shape_operands: ClassVar[tuple[int, ...] | None] = ()
    """The operands whose values decide the result's shape. None if the shape is known only once the op has run."""

    guarded: tuple[str, ...] = ()
    """The guards that have built this op, and must now leave it alone."""

    def __repr__(self) -> str:
        given = [item.name for item in fields(self) if vars(self)[item.name] != item.default]
        attributes = ", ".join(f"{name}={getattr(self, name)}" for name in given if name != "results")
        return type(self).__name__ + (f"<{attributes}>" if attributes else "")

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return ()

    def infer(self, *inputs: Any) -> Value | Sequence[Value]:
        """Return new values for the results, with their types, shapes and bounds."""
        raise NotImplementedError

    def fold(self, *arrays: Any) -> Array | None:
        """Compute the single result from constant operands, or return None to leave it to the runtime."""
        return None

    def defer(self, result: Value, *sources: Any) -> Lazy | None:
        """Fold an op on weights into a lazy array that is read a window at a time, or return None."""
        return None

    def trace(self, *entries: Any) -> Array | None:
        """Fold an op on small integer tensors whose entries are symbolic sizes, or return None."""
        if self.moves is None:
            return None
        moved = range(len(entries))[self.moves]
        if any(dims.Expr in map(type, entry.flat) for i, entry in enumerate(entries) if i not in moved):
            return None
        return self.fold(*(entry if i in moved else entry.astype("int64") for i, entry in enumerate(entries)))


class Input(Primitive):
    """Stands as the producer of a graph's inputs."""


class Constant(Primitive):
    """Stands as the producer of constants."""
