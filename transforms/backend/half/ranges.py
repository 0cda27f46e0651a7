"""Says what fits half precision, and chooses pins from bounds where no sample shows a value's range."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from onnx2mnn.schema.net import Net, Subgraph
from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.plan import Pin
from onnx2mnn.transforms.ir import Value, ops
from onnx2mnn.transforms.ir.dtypes import magnitude

LARGEST = 65504
HEADROOM = 4
"""A value must still fit if an unseen input makes it this many times as large as the samples do."""
SENTINEL = 1e9
"""A number this large is a mask, or stands for no bound. Clamping it does no harm."""
MOST_TERMS = 64
"""A sum of this many terms in half precision is still accurate."""

_SHRINKING = ops.Sqrt, ops.Rsqrt, ops.Log, ops.Reciprocal, ops.Div, ops.LayerNorm, ops.Softmax


def is_large_constant(x: Value) -> bool:
    return x.const is not None and x.is_float and LARGEST < magnitude(x.bounds) < SENTINEL


def choose_pins_by_bounds(context: Compilation, graphs: Mapping[str, Net | Subgraph]) -> set[Pin]:
    """Choose pins in these graphs for the values that may not fit, and for the nodes that need float32."""
    exact = context.float32_nodes - {""}
    large, wanted = set[Value](), set[Value]()
    for op in context.graph.walk():
        y, floats = op.outputs[0], [x for x in op.inputs if x.is_float]
        if isinstance(op.prim, ops.ReduceSum | ops.ReduceMean) and _may_be_large_squares(op.inputs[0]):
            large.update(floats)
        reads_large = any(x in large or is_large_constant(x) for x in floats)
        window = op.prim.kernel if isinstance(op.prim, ops.Pool) and op.prim.name == "average" else None
        is_long_mean = math.prod(window or ()) > MOST_TERMS
        grows = magnitude(y.bounds) < SENTINEL and all(magnitude(x.bounds) <= LARGEST for x in floats)
        stays_large = grows or (reads_large and not isinstance(op.prim, _SHRINKING))
        if y.is_float and magnitude(y.bounds) > LARGEST and stays_large:
            large.add(y)
        if not op.prim.graphs and (reads_large or y in large or is_long_mean or op.origin.node in exact):
            wanted.update(x for x in floats if x.const or x in large)
            wanted.update(x for x in op.outputs if x.is_float)
    pins = set[Pin]()
    for name, graph in graphs.items():
        indices = {index for value, index in context.tensors[name].items() if value in wanted}
        pins.update(_pin_tensors(name, graph, indices))
    return pins


def _may_be_large_squares(x: Value) -> bool:
    return isinstance(x.prim, ops.Square | ops.SquaredDifference) and magnitude(x.bounds) > LARGEST


def _pin_tensors(name: str, graph: Net | Subgraph, indices: set[int]) -> Iterator[Pin]:
    """Yield the pins that keep these tensors in float32. Constants and outputs need a `Cast`; see `Pin`."""
    outputs = find_outputs(graph)
    for op in graph.ops:
        for index in indices.intersection(op.outputs or ()):
            if op.type == "Const" or (index in outputs and op.type != "Input"):
                yield Pin(name, index, through_cast=True)
            if index not in outputs:
                yield Pin(name, index)


def find_outputs(graph: Net | Subgraph) -> set[int]:
    if isinstance(graph, Subgraph):
        return set(graph.outputs or ())
    names = set(graph.output_names)
    return {index for index, name in enumerate(graph.tensors) if name in names}
