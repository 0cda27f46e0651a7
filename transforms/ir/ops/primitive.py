"""What every primitive provides: its result's type and shape, its value on constants, and its MNN op.

A primitive means what NumPy means. Where the runtime's kernel does not, `passes/guards.py` makes up the difference.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple, dataclass_transform

from onnx2mnn.schema.lazy import Array, Lazy
from onnx2mnn.schema.table import Table
from onnx2mnn.transforms.ir import dims
from onnx2mnn.transforms.ir.dims import Shape
from onnx2mnn.transforms.ir.dtypes import Bounds, DType
from onnx2mnn.transforms.ir.graph import Graph, Op, Value
from onnx2mnn.transforms.ir.refusal import invalid

LayoutNeed = Literal["plain", "packed", "either"]


class MnnOp(NamedTuple):
    type: str
    main: Table | None = None
    inputs: Sequence[Value] | None = None
    """The operands that stay tensors, if some have moved into `main`."""


@dataclass_transform(kw_only_default=True, frozen_default=True)
class _Fields:
    def __init__(self, **fields: Any) -> None:
        self.__dict__.update(fields)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in vars(self).items())})"


class Primitive(_Fields):
    """Subclasses declare their attributes as fields, which must be hashable: equal ops are built once."""

    moves: ClassVar[slice | None] = None
    """If it only moves elements about: the operands that they come from."""
    pure: ClassVar[bool] = True
    """False if two equal ops may give different values, so that they are neither merged nor folded."""
    reads_bytes: ClassVar[bool] = False
    """Whether the runtime's op takes int8 and uint8 as its first operand."""

    @property
    def kind(self) -> str:
        """Its name in patterns."""
        return type(self).__name__.lower()

    @property
    def layout(self) -> LayoutNeed:
        """`packed` wants NC4HW4 for its first operand and gives it; `either` follows its operands."""
        return "plain"

    @property
    def shape_operands(self) -> tuple[int, ...] | None:
        """The operands whose values decide the result's shape. None if only the Module API can run the op."""
        return ()

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return ()

    def replace(self, **changes: Any) -> Any:
        return type(self)(**{**vars(self), **changes})

    def infer(self, *inputs: Any) -> Value | Sequence[Value]:
        """New values for the results."""
        raise NotImplementedError

    def fold(self, *arrays: Any) -> Array | None:
        """The single result on constants, or None to leave it to the runtime."""
        return None

    def defer(self, result: Value, *sources: Any) -> Lazy | None:
        """`fold` for weights: a recipe that reads a window at a time."""
        return None

    def trace(self, *entries: Any) -> Array | None:
        """`fold` for small integer tensors whose entries are symbolic sizes."""
        if self.moves is None:
            return None
        moved = range(len(entries))[self.moves]
        if any(dims.Expr in map(type, entry.flat) for i, entry in enumerate(entries) if i not in moved):
            return None
        return self.fold(*(entry if i in moved else entry.astype("int64") for i, entry in enumerate(entries)))

    def emit(self, op: Op) -> MnnOp:
        raise NotImplementedError


class Result(NamedTuple):
    dtype: DType
    shape: Shape | None
    bounds: Bounds | None = None


class Native(Primitive):
    """An MNN op as it is, for a kernel that needs no inference, folding or rewriting of its own."""

    type: str
    main: Table | None = None
    results: tuple[Result, ...]
    needs: LayoutNeed = "plain"
    sized_by: tuple[int, ...] | None = ()

    @property
    def layout(self) -> LayoutNeed:
        return self.needs

    @property
    def shape_operands(self) -> tuple[int, ...] | None:
        return self.sized_by

    def infer(self, *inputs: Value) -> list[Value]:
        return [Value(*result) for result in self.results]

    def emit(self, op: Op) -> MnnOp:
        return MnnOp(self.type, self.main)


def broadcast_shapes(*shapes: Shape | None) -> Shape | None:
    result: Shape = ()
    for shape in shapes:
        if shape is None:
            return None
        if not result:
            result = shape
        elif shape and shape != result:
            pad = len(shape) - len(result)
            sizes = [dims.broadcast(a, b) for a, b in zip((1,) * pad + result, (1,) * -pad + shape)]
            if None in sizes:
                raise invalid(f"the shapes {list(result)} and {list(shape)} do not broadcast")
            result = tuple(size for size in sizes if size is not None)
    return result


def union_bounds(values: Sequence[Value]) -> Bounds:
    return min(value.bounds[0] for value in values), max(value.bounds[1] for value in values)
