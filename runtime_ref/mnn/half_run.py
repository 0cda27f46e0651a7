"""Runs one op as the runtime's ARM build does under `Precision_Low`: on its backend, with its rounding."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Sequence

import numpy as np

from onnx2mnn.runtime_ref.mnn.call import COPIES, KERNELS, PACKED, OpCall, Tensor
from onnx2mnn.runtime_ref.mnn.copying import DESCRIBERS
from onnx2mnn.runtime_ref.mnn.faults import Unreproduced, require
from onnx2mnn.runtime_ref.mnn.half_kernels import ARM_KERNELS, half_arithmetic
from onnx2mnn.runtime_ref.mnn.placement import SPREADING, Placement, computes_on_copies
from onnx2mnn.runtime_ref.mnn.strided import MAX_AXES
from onnx2mnn.schema import params
from onnx2mnn.schema.enums import BinaryKind
from onnx2mnn.schema.modules import runs_subgraphs

_MOVES = {*COPIES, "Gather", "GatherElements", "GatherND", "GatherV2", "Select"}
_NEVER_PINNED = {"ELU", "LSTM", "RNN", "RNNSequenceGRU", "Selu"}
"""These have several results, or are composed of ops whose results the file cannot name."""
_HAS_HALF_KERNEL = {
    *(*_MOVES, *SPREADING, *_NEVER_PINNED, "Attention", "BatchMatMul", "BinaryOp", "Const", "ConvTranspose3D"),
    *("Convolution", "Convolution3D", "ConvolutionDepthwise", "Deconvolution", "DeconvolutionDepthwise", "Eltwise"),
    *("Fill", "GridSample", "LRN", "LayerNorm", "MatMul", "PReLU", "Pooling3D", "ROIAlign", "Scale", "ScatterElements"),
    *("ScatterNd", "Sigmoid", "Softmax", "TanH", "UnaryOp", "While"),
}
_COMPARISONS = {BinaryKind[name] for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")}


def run_on_arm(call: OpCall, placement: Placement) -> list[Tensor]:
    """Run an op, and mark each result with whether it lies in half precision and whether a pin spreads from it."""
    node, precision, kind = call.node, call.session.precision, call.op.type
    kernel = KERNELS[kind]._replace(function=ARM_KERNELS[kind]) if kind in ARM_KERNELS else KERNELS[kind]
    operands = zip(node.inputs, call.inputs)
    spreading = [index in placement.pins or (x.spreads and placement.passes_pin(index, node)) for index, x in operands]
    has_pin = not placement.pinned.isdisjoint(node.outputs) and kind not in _NEVER_PINNED
    planned = node in placement.planned
    half = not planned and _has_half_kernel(call) and (not has_pin or kind == "Const")
    inherits = half and (placement.is_copy(node) or kind in SPREADING) and spreading[0] and _is_one_copy(call)
    half = half and not inherits
    if half:
        call.arithmetic = half_arithmetic(precision)
        mixed = kind == "Concat" and any(x.data.dtype != np.float32 for x in call.inputs)
        require(not mixed, "in half precision it would take two bytes of each integer for a float")
    if call.session.callers and not planned and not runs_subgraphs(call.op):
        _check_copies(call, placement, half)
    staged = [] if planned else _copied_operands(call)
    arrays = [
        precision.convert(x.data)
        if not x.half and (half or (at in staged and not _is_copied_in_float32(call, at, spreading)))
        else x.data
        for at, x in enumerate(call.inputs)
    ]
    results = call.evaluate(kernel, arrays)
    if runs_subgraphs(call.op):
        return [y._replace(spreads=False) for y in results]
    if half and kind not in _MOVES and kind != "Const":
        results = [y._replace(data=precision.round(y.data)) for y in results]
    elif not (half or planned or has_pin or inherits) and _copies_result(call):
        half, results = True, [y._replace(data=precision.convert(y.data)) for y in results]
    return [Tensor(y.data, y.layout, half=half, spreads=inherits) for y in results]


def _check_copies(call: OpCall, placement: Placement, half: bool) -> None:
    """Raise if a subgraph may read a stale input.

    A module copies an input that lies on the other backend, and may keep that copy when the input changes.
    """
    kinds, inputs = [caller.op.type for caller in call.session.callers], call.node.graph.inputs
    renewed = inputs[:1] if kinds == ["While"] else inputs
    memory = call.history if "If" in kinds else call.session.copied_inputs.setdefault(call.node, {})
    for index, x in zip(call.node.inputs, call.inputs):
        if x.half != half and (index in renewed or placement.crosses_modules(index, call.node)):
            digest = zlib.crc32(x.data.tobytes())
            if memory.setdefault(f"input {index}", digest) != digest:
                is_iteration = kinds[-1] == "While" and index == inputs[0]
                quirk = "loop-overwrites-iteration" if is_iteration else "half-stale-copy"
                raise Unreproduced(quirk, "in half precision it may read what an earlier run was given")


def _has_half_kernel(call: OpCall) -> bool:
    """Return whether the op has a half-precision kernel. Ops whose results are integers have none."""
    kind, table = call.op.type, call.op.main
    if isinstance(table, params.Binary):
        if kind != "BinaryOp":  # a scatter that accumulates
            return table.kind < 0
        if table.kind in _COMPARISONS:
            return False
    typed_by = call.inputs[-1:] if kind == "Concat" else call.inputs
    has_floats = kind in ("Const", "Fill") or any(x.data.dtype == np.float32 for x in typed_by)
    whole = isinstance(table, params.While) or (kind == "Pooling" and call.output_count > 1)
    return kind in _HAS_HALF_KERNEL and has_floats and not whole


def _is_one_copy(call: OpCall) -> bool:
    """Return whether the op has one float operand, and moves it in one piece. Only then does a pin spread forwards."""
    if sum(x.data.dtype == np.float32 for x in call.inputs) != 1 or not call.inputs[0].data.size:
        return False
    if call.op.type not in DESCRIBERS:
        return True
    outputs = call.evaluate(KERNELS[call.op.type], [x.data for x in call.inputs])
    parts = DESCRIBERS[call.op.type](call, outputs) if all(y.data.size for y in outputs) else None
    return parts is not None and all(len(pieces) == 1 for pieces in parts)


def _copies_result(call: OpCall) -> bool:
    return computes_on_copies(call.node) or (call.op.type == "Reduction" and call.inputs[0].layout == PACKED)


def _copied_operands(call: OpCall) -> Sequence[int]:
    """Return the positions of the operands that the runtime copies before the op reads them.

    Such a copy is an op of its own.
    """
    kind, arrays = call.op.type, [x.data for x in call.inputs]
    if _copies_result(call):
        return [0]
    if kind not in ("BinaryOp", "Select") or (kind == "BinaryOp" and 1 in (arrays[0].size, arrays[1].size)):
        return []
    size = math.prod(np.broadcast_shapes(*(array.shape for array in arrays)))
    smaller = [at for at, array in enumerate(arrays) if array.size != size]
    if kind == "Select":
        return [1, 2] if 1 in smaller else []
    plain = all(x.layout != PACKED for x in call.inputs) and not call.table(params.Binary).activation
    return [] if plain and len(smaller) == 1 else smaller


def _is_copied_in_float32(call: OpCall, at: int, spreading: Sequence[bool]) -> bool:
    """Return whether the copy of an operand is made in float32."""
    if not spreading[at] or call.op.type not in ("BinaryOp", "Select"):
        return spreading[at]
    shape = np.broadcast_shapes(*(x.data.shape for x in call.inputs))
    own = (1,) * (len(shape) - call.inputs[at].data.ndim) + call.inputs[at].data.shape
    return len(list(itertools.groupby(mine == 1 for mine, size in zip(own, shape) if size > 1))) <= MAX_AXES
