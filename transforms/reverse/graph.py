"""These classes hold the ONNX graph while it is being built."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir.dtypes import DType, is_float
from onnx2mnn.transforms.ir.refusal import Refusal

Dim: TypeAlias = int | str
"""A size, or a symbol. Two sizes that have the same symbol are equal."""
Shape: TypeAlias = tuple[Dim, ...]
Sizes: TypeAlias = Sequence[Dim | None]
"""None is a size that nothing is known about."""

_symbols = itertools.count()


class OnnxValue:
    """Stands for a tensor.

    `entries` is what is known of a short vector of sizes: an array of numbers, symbols and None.
    """

    __slots__ = ("const", "dtype", "entries", "name", "node", "shape")

    def __init__(self, dtype: DType, shape: Sizes | None, const: Array | None = None) -> None:
        self.dtype, self.const, self.name = dtype, const, ""
        self.shape = None if shape is None else tuple(f"s{next(_symbols)}" if n is None else n for n in shape)
        self.node: OnnxNode | None = None
        self.entries: Array | None = None

    __match_args__ = ("kind", "args")

    @property
    def kind(self) -> str:
        return self.node.op_type if self.node else ""

    @property
    def args(self) -> list[OnnxValue]:
        return [x for x in self.node.inputs if x] if self.node else []

    @property
    def attributes(self) -> dict[str, Any]:
        return self.node.attributes if self.node else {}

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)

    @property
    def dims(self) -> Shape:
        if self.shape is None:
            raise Refusal("shape", "the rank of an input is known only at run time", FIX_RANKS)
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> int | None:
        sizes = static_sizes(self.shape)
        return None if sizes is None else math.prod(sizes)

    @property
    def scalar(self) -> Any:
        """Return the number in a constant of one element, or else None."""
        return self.const.item() if self.const is not None and self.const.size == 1 else None

    def ints(self) -> list[int]:
        if self.const is None:
            raise Refusal("not-constant", "an input that ONNX takes as an attribute is computed", ORIGINAL)
        return [int(number) for number in self.const.flat]

    def known_entries(self) -> list[Dim | None] | None:
        """Return the entries of a vector of sizes, as far as they are known."""
        if self.const is not None or self.entries is not None:
            return list(self.ints() if self.entries is None else self.entries.flat)
        return None if self.size is None or self.size > MOST_ENTRIES else [None] * self.size


class TensorList(OnnxValue):
    """Stands for an ONNX sequence. `shape` has the rank of one of its elements."""

    __slots__ = ()


@dataclass(eq=False)
class OnnxNode:
    op_type: str
    inputs: Sequence[OnnxValue | None]
    attributes: dict[str, Any]
    outputs: list[OnnxValue]
    name: str


@dataclass(eq=False)
class OnnxGraph:
    name: str
    inputs: list[OnnxValue] = field(default_factory=list)
    nodes: list[OnnxNode] = field(default_factory=list)
    outputs: list[OnnxValue] = field(default_factory=list)

    def prune(self, needed: set[OnnxValue]) -> None:
        """Drop the nodes that no output needs. `needed` gains every value that is read."""
        needed.update(self.outputs)
        kept = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed.update(filter(None, node.inputs))
                for inner in node.attributes.values():
                    if isinstance(inner, OnnxGraph):
                        inner.prune(needed)
        self.nodes = kept[::-1]


MOST_ENTRIES = 32
ORIGINAL = "ONNX has nothing that gives the same values; use the model that the file was made from"
FIX_RANKS = "make the .mnn file again from a model whose ranks are fixed"


def inexpressible(cause: str) -> Refusal:
    """Return the refusal for something that ONNX has no way to express."""
    return Refusal("attribute", cause, ORIGINAL)


def damaged(cause: str) -> Refusal:
    """Return the refusal for something that no valid .mnn file has."""
    return Refusal("invalid", cause, "the file is damaged or was converted wrongly; copy or convert it again")


def static_sizes(shape: Sizes | None) -> list[int] | None:
    """Return the sizes if all of them are numbers, or else None."""
    sizes = [size for size in shape or () if isinstance(size, int)]
    return sizes if shape is not None and len(sizes) == len(shape) else None


def drop_symbols(shape: Sizes | None) -> list[int | str | None] | None:
    """Return the shape with None in place of each symbolic size."""
    return None if shape is None else [size if isinstance(size, int) else None for size in shape]
