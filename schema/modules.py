"""Finds where the runtime's Module API splits a graph into modules, which it plans and runs in turn."""

from __future__ import annotations

from collections.abc import Sequence

from onnx2mnn.schema import params
from onnx2mnn.schema.net import Op

OUTSIDE = -1
"""The module of inputs and constants."""
SHAPE_READERS = {"Rank", "Shape", "Size", "ZerosLike"}
SIZING_INPUTS: dict[str, Sequence[int]] = {
    **dict.fromkeys(("BroadcastTo", "ExpandDims", "Interp", "OneHot", "Padding", "Reduction", "Reshape"), (1,)),
    **dict.fromkeys(("Slice", "Tile", "TopKV2", "Transpose"), (1,)),
    **dict.fromkeys(("Fill", "RandomNormal", "RandomUniform", "TensorArray"), (0,)),
    **dict.fromkeys(("GatherV2", "LinSpace", "ScatterNd"), (2,)),
    "Range": (0, 1, 2),
    "SliceTf": (1, 2),
    "StridedSlice": (1, 2, 3, 4),
}
"""The inputs whose values the runtime needs to work out the shape of an op's result."""


def runs_subgraphs(op: Op) -> bool:
    return op.type == "If" or isinstance(op.main, params.While)


def always_stands_alone(op: Op) -> bool:
    return runs_subgraphs(op) or op.type in ("NonMaxSuppressionV2", "Unique", "Where")


def module_numbers(ops: Sequence[Op]) -> list[int]:
    """Return the number of each op's module.

    An op whose shape depends on data has one to itself, and its number is odd.
    """
    constants = {index for op in ops if op.type == "Const" for index in op.outputs or ()}
    numbers, number, known = [], 0, set[int]()
    for op in ops:
        unknown = {at for at, index in enumerate(op.inputs or ()) if index not in known and index not in constants}
        alone = always_stands_alone(op) or not unknown.isdisjoint(SIZING_INPUTS.get(op.type, ()))
        numbers.append(OUTSIDE if op.type in ("Const", "Input") else number + alone)
        number += 2 * alone
        if always_stands_alone(op):
            known.clear()
        elif op.inputs and (not unknown or op.type in SHAPE_READERS):
            known.update(op.outputs or ())
    return numbers


def first_split(ops: Sequence[Op]) -> Op | None:
    """Return the first op that has a module to itself. Only the Module API runs a graph with such an op."""
    return next((op for op, number in zip(ops, module_numbers(ops)) if number != OUTSIDE and number % 2), None)
