"""Holds what the rules remember from one node to the next."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from onnx2mnn.transforms.ir import Builder, Context, Value

Distribution = Literal["uniform", "normal"]


class CodeSource(NamedTuple):
    """Holds the floats that some integer codes were made from.

    `steps` are the codes less their zero point, as floats.
    """

    real: Value
    scale: Value
    zero: Value
    steps: Value


@dataclass(eq=False)
class LoweringContext(Context):
    """Holds a program while its nodes are lowered."""

    port_names: set[str] = field(default_factory=set)
    """The names of the model's inputs and outputs."""
    float_twins: dict[Value, Value] = field(default_factory=dict)
    """For each integer result, a value that is the same as a float, and is faster to compute."""
    code_sources: dict[Value, CodeSource] = field(default_factory=dict)
    """The floats behind each tensor of codes. Most codes are dequantised at once, and then need no integer tensor."""
    draw_count: int = 0
    """How many times the model has drawn random numbers so far."""
    stream_windows: Counter[Distribution] = field(default_factory=Counter)
    """How many of those draws have taken a window of each fixed stream."""
    seed_input: Value | None = None


def get_lowering(b: Builder) -> LoweringContext:
    """Return the context of a builder that a rule was given."""
    assert isinstance(b.context, LoweringContext)
    return b.context
