"""The storage plan: how each weight is stored, and in which arithmetic each op runs.

The weight flags fill it and the passes that write weights read it, so those need not know who decided.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from onnx2mnn.schema.lazy import Array, Lazy
from onnx2mnn.transforms.ir.ops import Conv, Grid
from onnx2mnn.transforms.options import Options

Arithmetic = Literal["int8", "float32"]
"""`int8` allows the int8 kernel, for an op whose operands the model has quantised."""


class WeightFormat(NamedTuple):
    method: Literal["exact", "float16", "nearest", "feedback"] = "exact"
    """`exact` keeps the values, in as little space as they came in. `nearest` rounds each to a code of `bits`.

    `feedback` chooses the codes on the conversion's samples, and is `nearest` for a weight that it cannot reach.
    """
    bits: int | None = None
    block: int | None = None
    """How many input channels share a scale. By default a filter has one."""
    block_shrinks: bool = False
    """Whether a block that does not divide the input channels gives way to a smaller one, and not to a whole filter."""
    half_scales: bool = False
    """Whether the scales are float16, where the weight's range suits that."""


class Weight(NamedTuple):
    """A float weight that may be stored in less space, with the first node that reads it."""

    node: str
    data: Lazy
    conv: Conv | None
    """The convolution whose kernel it is."""
    is_table: bool
    """Whether its rows are gathered, as those of an embedding are."""
    suits_int8: bool


class Substitute(NamedTuple):
    """What takes the place of a weight."""

    data: Lazy
    bias_shift: Array | None = None
    """What is added to the convolution's bias, to make up for the mean of the rounding error."""
    grids: tuple[Grid, Grid] | None = None
    """Those of the input and the result, if the convolution is to run in int8."""


class StoragePlan(NamedTuple):
    """Choices by the name of the ONNX node, and one for all other nodes."""

    weights: WeightFormat = WeightFormat()
    arithmetic: Arithmetic = "int8"
    weights_by_node: Mapping[str, WeightFormat] = {}
    arithmetic_by_node: Mapping[str, Arithmetic] = {}
    substitutes: Callable[[Weight], Substitute | None] | None = None
    """Gives the weights that a search has rounded on samples."""

    @staticmethod
    def from_options(options: Options) -> StoragePlan:
        if options.weight_bits:
            weights = WeightFormat("nearest", options.weight_bits, options.weight_block)
            return StoragePlan(weights, "int8" if options.weight_bits == 8 else "float32")
        return StoragePlan(WeightFormat("float16" if options.fp16 else "exact"))

    def weights_of(self, node: str) -> WeightFormat:
        return self.weights_by_node.get(node, self.weights)

    def arithmetic_of(self, node: str) -> Arithmetic:
        return self.arithmetic_by_node.get(node, self.arithmetic)
