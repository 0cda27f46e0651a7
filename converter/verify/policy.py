"""Judging: how close a right conversion comes, and the verdict on what was measured."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from onnx import GraphProto, TensorProto

from onnx2mnn.converter.load.graphs import all_graphs
from onnx2mnn.converter.verify.compare import Tolerance, is_exact
from onnx2mnn.converter.verify.settings import Settings
from onnx2mnn.schema.decode import weight_bits
from onnx2mnn.schema.enums import DataType
from onnx2mnn.schema.file import ModelFile
from onnx2mnn.schema.net import Blob
from onnx2mnn.schema.params import Conv

Status = Literal["pass", "fail", "unverified"]


class Accuracy(NamedTuple):
    """How close a right conversion comes. `rounding` is the most that one sound node adds to the error."""

    rounding: float
    tolerance: Tolerance
    cause: str


PROBABILITIES = Tolerance(ratio=0.02)
FULL = Accuracy(2e-5, Tolerance(), "")
HALF = Accuracy(2e-3, Tolerance(1e-2, 2e-3), "16-bit floats")
FAST_MATH = HALF._replace(cause="fast math")
SIMULATED = Accuracy(4e-3, Tolerance(2e-2, 1e-2), "half-precision arithmetic")
BITS_8 = Accuracy(3e-2, Tolerance(rel_l2=0.1), "8-bit weights")
INT8_KERNELS = BITS_8._replace(cause="int8 kernels, which may round an activation to the next level")
BITS_4 = Accuracy(0.3, Tolerance(rel_l2=0.5), "4-bit weights")

_HALVES = {TensorProto.FLOAT16, TensorProto.BFLOAT16}
_QUANTISED = {TensorProto.INT8, TensorProto.UINT8, TensorProto.INT4, TensorProto.UINT4}


def verdict(found: set[Status], obstacle: str) -> Status:
    """The status of a verification, from those of its checks and any `obstacle` that kept it from finishing."""
    if "fail" in found:
        return "fail"
    return "pass" if found == {"pass"} and not obstacle else "unverified"


def accuracy_of(graph: GraphProto, file: ModelFile, options: Mapping[str, Any] | None, precision: str) -> Accuracy:
    """The accuracy to expect of `file`. `options` are those of our conversion, or None for another converter's."""
    types = {tensor.data_type for inner in all_graphs(graph) for tensor in inner.initializer if len(tensor.dims) > 1}
    ours = options is not None
    if options is None:
        options = {} if types & _QUANTISED else _compression_of(file)
    found = {
        HALF: types & _HALVES or options.get("fp16"),
        FAST_MATH: options.get("fast_math"),
        SIMULATED: precision == "fp16",
        BITS_8: options.get("weight_bits") == 8,
        INT8_KERNELS: ours and any(op.type == "ConvInt8" for op in file.net.ops),
        BITS_4: options.get("weight_bits") == 4,
    }
    return max((accuracy for accuracy, applies in found.items() if applies), default=FULL)


def _compression_of(file: ModelFile) -> dict[str, Any]:
    """The options that would give the file's weights. The widest integers count: a layer may be narrow by chance."""
    widths = {weight_bits(op.main, file) for op in file.net.ops if isinstance(op.main, Conv)}
    halves = any(isinstance(op.main, Blob) and op.main.dtype == DataType.HALF for op in file.net.ops)
    bits = max((width for width in widths if width <= 8), default=None)
    return {"fp16": halves or 16 in widths, "weight_bits": bits and (8 if bits > 6 else 4)}


def softmax_outputs(graph: GraphProto) -> set[str]:
    """The outputs that come straight from a Softmax, which hides a fault except in its small probabilities."""
    found: set[str] = set()
    for node in graph.node:
        if node.op_type == "Softmax" or (node.op_type == "Identity" and found.intersection(node.input)):
            found.update(node.output)
    return found.intersection(info.name for info in graph.output)


def tolerance_for(accuracy: Accuracy, settings: Settings, dtype: np.dtype[Any] | None = None) -> Tolerance:
    """The tolerance for an output of `dtype`. What the user gave replaces the default."""
    if settings.share is not None:
        return Tolerance(0, settings.share)
    if dtype is not None and dtype.itemsize <= 2 and not is_exact(dtype):
        accuracy = max(accuracy, HALF)
    if settings.rtol is None and settings.atol is None and settings.rel_l2 is None:
        return accuracy.tolerance
    rtol = accuracy.tolerance.rtol if settings.rtol is None else settings.rtol
    return Tolerance(rtol, accuracy.tolerance.share, settings.atol, settings.rel_l2)
