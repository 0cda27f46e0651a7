"""Finds the ops that the runtime runs in int8, and simulates them by rounding to the int8 grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from onnx2mnn.runtime_ref.mnn.call import COPIES, JOINS
from onnx2mnn.runtime_ref.mnn.quantization import round_to_codes
from onnx2mnn.schema import params
from onnx2mnn.schema.enums import DataType, UnaryKind
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.net import QuantInfo, TensorInfo

if TYPE_CHECKING:
    from onnx2mnn.runtime_ref.mnn.plan import LoadedOp

_SPREADING = COPIES | {"ReLU", "ReLU6", "Pooling", "Interp"}
_ALWAYS_INT8 = {"BinaryOp", "ConvInt8", "Interp", "LayerNorm", "PReLU", "Scale", "Softmax"}


class Grids(NamedTuple):
    """Holds the scale and zero point of each tensor of an op that runs in int8. Shape and index inputs have none."""

    inputs: list[QuantInfo | None]
    output: QuantInfo


def assign_grids(nodes: Sequence[LoadedOp], infos: Sequence[TensorInfo]) -> None:
    grids = {info.index: info.quant for info in infos if info.quant}
    _propagate_grids(grids, [node for node in nodes if node.op.type in _SPREADING])
    for node in nodes:
        data = _data_inputs(node)
        known = [grids[index] for index in data if index in grids and grids[index].dtype == DataType.INT8]
        output = grids.get(node.outputs[0]) if node.outputs else None
        if output and data and len(known) == len(data) and _has_int8_kernel(node, known, output):
            node.grids = Grids([*known, *[None] * (len(node.inputs) - len(data))], output)


def _data_inputs(node: LoadedOp) -> Sequence[int]:
    return node.inputs[:1] if node.op.type in _SPREADING - JOINS else node.inputs


def _propagate_grids(grids: dict[int, QuantInfo], nodes: Sequence[LoadedOp]) -> None:
    """Give a tensor with no grid the grid of the one it is copied from, or else of the one it is copied to."""
    for _ in range(3):
        for node in nodes:
            sources = _data_inputs(node)
            if len(sources) == 1 and sources[0] in grids:
                for index in node.outputs:
                    grids.setdefault(index, grids[sources[0]])
        for node in reversed(nodes):
            if len(node.outputs) == 1 and node.outputs[0] in grids:
                for index in _data_inputs(node):
                    grids.setdefault(index, grids[node.outputs[0]])


def _has_int8_kernel(node: LoadedOp, inputs: Sequence[QuantInfo], output: QuantInfo) -> bool:
    kind, table = node.op.type, node.op.main
    if kind in ("Convolution", "ConvolutionDepthwise"):
        return len(inputs) == 1 and isinstance(table, params.Conv) and table.weight is None
    if kind in COPIES or kind == "Pooling":
        return output.scale != 0 and all((grid.scale, grid.zero) == (output.scale, output.zero) for grid in inputs)
    if kind == "ReLU":
        return inputs[0] is output and not (isinstance(table, params.Relu) and table.slope)
    if isinstance(table, params.Unary):
        return table.table_int8 is not None or table.kind in (UnaryKind.NEG, UnaryKind.ABS, UnaryKind.SIGN)
    return kind in _ALWAYS_INT8


def fake_quantize(array: Array, grid: QuantInfo | None) -> Array:
    """Round a float array to the int8 grid, by quantising and dequantising it."""
    if grid is None or array.dtype != np.float32:
        return array
    inverse = np.float32(1) / np.float32(grid.scale) if grid.scale else np.float32(0)
    return np.asarray((round_to_codes(array * inverse + grid.zero, grid.min, grid.max) - grid.zero) * grid.scale)
