"""Defines the plan, which says how each weight is stored and what is done for half precision.

Options and searches fill it, and only the passes of `compile_graph` read it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from onnx2mnn.schema.lazy import Array, Lazy
from onnx2mnn.transforms.ir.ops import Grid
from onnx2mnn.transforms.options import Options


class WeightFormat(NamedTuple):
    """How a weight is stored. `bits` is the width of an integer code, 16 for float16, or 32 for the model's own."""

    bits: int = 32
    block: int | None = None
    """How many input channels share a scale. By default a whole filter or row does."""
    symmetric: bool = False
    int8: bool = False
    """Whether the layer runs on the int8 kernel."""
    block_shrinks: bool = False
    """Whether a block that does not divide the input channels gives way to a smaller one, and not to a whole filter."""
    half_scales: bool = False
    """Whether the scales are float16, where the weight's range suits that."""

    @property
    def code_bits(self) -> int | None:
        """The width of the integer codes, or None if the weight stays in floats."""
        return self.bits if self.bits <= 8 else None

    def __str__(self) -> str:
        if self.int8 or not self.code_bits:
            return "int8 kernel" if self.int8 else f"float{self.bits}"
        return f"{self.bits} bits" + (f" in blocks of {self.block}" if self.block else "")


EXACT, HALF, INT8 = WeightFormat(), WeightFormat(16), WeightFormat(8, symmetric=True, int8=True)


class WeightUse(NamedTuple):
    """One op's use of a weight, by the ids of the weight and of the op's first result."""

    weight: int
    result: int


class Substitute(NamedTuple):
    """A weight that has been rounded on samples, to take the place of the model's own."""

    data: Lazy
    bias_shift: Array | None = None
    """What is added to the convolution's bias, to make up for the mean of the rounding error."""
    grids: tuple[Grid, Grid] | None = None
    """The int8 grids of the input and the result, if the convolution is to run in int8."""


class Pin(NamedTuple):
    """A float tensor that stays in float32, by the name of its subgraph and its index there.

    It is no value's id, because the emitter adds tensors that hold no value. The main graph has no name.
    """

    graph: str
    tensor: int
    through_cast: bool = False
    """Whether the tensor is pinned behind a `Cast`, which runs in float32 and stores its result.

    A constant is rounded on loading without one, a copy may be fused with its readers, and an output loses its pin
    when the app still holds it from the call before.
    """


class Plan(NamedTuple):
    """The decisions that `compile_graph` follows.

    Each field is read by a later pass than those above it, so changing it moves none of the ids that they use.
    """

    allows_int8: bool = True
    """Whether a layer that the model itself has quantised may run on the int8 kernel."""
    substitutes: Mapping[WeightUse, Substitute] = {}
    steps_recurrent: bool = False
    """Whether recurrent layers run step by step, so that their ops can be pinned."""
    exponents: Mapping[int, int] = {}
    """The power of two by which a value is scaled down to fit half precision, by its id."""
    weights: WeightFormat = EXACT
    weights_by_node: Mapping[str, WeightFormat] = {}
    """The nodes whose weights have another format than `weights`."""
    spared_share: float = 0
    """The share of the weights' bytes that may be added to store the smallest kernels more finely."""
    pins: frozenset[Pin] = frozenset()
    simulated_graphs: frozenset[str] = frozenset()
    """The graphs for which `pins` were found on samples. The others are pinned by their bounds."""
    holds_in_half: bool = False
    """Whether the samples met the criterion for half precision."""
    half_error: float | None = None
    """The relative error that this criterion allows, if it does not go by single values alone."""

    @staticmethod
    def from_options(options: Options) -> Plan:
        if options.weight_bits:
            form = WeightFormat(options.weight_bits, options.weight_block)
            return Plan(options.weight_bits == 8, weights=form, spared_share=0.01)
        return Plan(weights=HALF if options.fp16 else EXACT)

    def format_of(self, node: str) -> WeightFormat:
        return self.weights_by_node.get(node, self.weights)
