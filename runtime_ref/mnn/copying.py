"""Describes the strided copies into which the runtime turns each op that only rearranges elements.

Ops that repeat or reverse their elements are left out, since the runtime fuses no such copy.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from onnx2mnn.runtime_ref.mnn.call import KERNELS, OpCall, Tensor, read_int, read_ints
from onnx2mnn.runtime_ref.mnn.strided import MAX_AXES, Copy, CopyAxis, make_copies
from onnx2mnn.schema import params
from onnx2mnn.schema.enums import Layout, PadMode
from onnx2mnn.schema.lazy import Array

Parts: TypeAlias = list[tuple[int, Copy]]
"""The copies that fill one output, each with the position of the input that it reads."""
Describer: TypeAlias = Callable[[OpCall, Sequence[Tensor]], list[Parts] | None]


def contiguous_copy(size: int, loose: bool = False) -> list[Copy]:
    return [Copy((CopyAxis(size, 1, 1),) if size > 1 else (), loose=loose)] if size else []


def _from_input(position: int, found: Sequence[Copy]) -> Parts:
    return [(position, copy) for copy in found]


def _dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _describe_same_order(call: OpCall, outputs: Sequence[Tensor]) -> list[Parts] | None:
    (x, *_), (y,) = call.inputs, outputs
    turns = (x.layout == Layout.NHWC) != (y.layout == Layout.NHWC) and x.data.ndim > 2
    return None if turns or x.data.size != y.data.size else [_from_input(0, contiguous_copy(y.data.size))]


def _describe_transpose(call: OpCall, outputs: Sequence[Tensor]) -> list[Parts]:
    """Describe a transposition, in which neighbouring axes that stay neighbours are one axis.

    Of many axes, the three longest are copied at once.
    """
    x = call.inputs[0].data
    given = read_ints(call.inputs[1].data) if call.op.type == "Transpose" else call.table(params.Permute).dims
    strides, runs, previous = _dense_strides(x.shape), list[tuple[int, int]](), -2
    for axis in (axis % x.ndim for axis in given or reversed(range(x.ndim)) if x.shape[axis] > 1):
        merged = runs.pop()[0] if axis == previous + 1 else 1
        runs.append((merged * x.shape[axis], strides[axis]))
        previous = axis
    sizes = [size for size, _ in runs]
    axes = [CopyAxis(*run, write) for run, write in zip(runs, _dense_strides(sizes))]
    if len(axes) > MAX_AXES + 1 or (len(axes) > MAX_AXES and sizes[0] > sum(sizes[1:])):
        longest = sorted(range(len(axes)), key=sizes.__getitem__)[-MAX_AXES:]
        axes = [axes[at] for at in sorted(range(len(axes)), key=longest.__contains__)]
    return [_from_input(0, make_copies(axes))]


def _outer_and_inner(shape: Sequence[int], axis: int) -> tuple[int, int]:
    """Return the number of elements in the axes before `axis`, and in those after it."""
    return math.prod(shape[:axis]), math.prod(shape[axis:][1:])


def _describe_concat(call: OpCall, outputs: Sequence[Tensor]) -> list[Parts]:
    y = outputs[0].data
    axis = (call.table(params.Axis) if call.op.type == "Concat" else call.table(params.Pack)).axis
    (outer, inner), parts, at = _outer_and_inner(y.shape, axis), Parts(), 0
    for position, tensor in enumerate(call.inputs):
        row = tensor.data.size // outer
        axes = CopyAxis(outer, row, y.size // outer), CopyAxis(row // inner, inner, inner), CopyAxis(inner, 1, 1)
        parts += _from_input(position, make_copies(axes, 0, at))
        at += row
    return [parts]


def _copy_range(x: Array, axis: int, start: int, count: int) -> list[Copy]:
    outer, inner = _outer_and_inner(x.shape, axis)
    axes = CopyAxis(outer, x.size // outer, count * inner), CopyAxis(count, inner, inner), CopyAxis(inner, 1, 1)
    return make_copies(axes, start * inner)


def _describe_split(call: OpCall, outputs: Sequence[Tensor]) -> list[Parts]:
    table = call.table(params.Split) if call.op.type == "Slice" else call.table(params.Axis)
    x, axis = call.inputs[0].data, table.axis
    counts = [y.data.size * x.shape[axis] // x.size for y in outputs]
    starts = itertools.accumulate(counts, initial=0)
    return [_from_input(0, _copy_range(x, axis, start, count)) for start, count in zip(starts, counts)]


def _describe_gather(call: OpCall, outputs: Sequence[Tensor]) -> list[Parts] | None:
    """Describe a gather, which is a copy only if it has one or two constant indices."""
    x, indices, *given = (tensor.data for tensor in call.inputs)
    if indices.size > 2 or call.node.inputs[1] not in call.node.graph.constants:
        return None
    axis = call.op.main.axis if isinstance(call.op.main, params.Axis) else read_int(given[0]) if given else 0
    outer, inner = _outer_and_inner(x.shape, axis)
    axes = CopyAxis(outer, x.size // outer, indices.size * inner), CopyAxis(inner, 1, 1)
    rows = read_ints(indices)
    found = (make_copies(axes, row * inner, at * inner, len(rows) > 1) for at, row in enumerate(rows))
    return [_from_input(0, list(itertools.chain(*found)))]


def _describe_slice(call: OpCall, outputs: Sequence[Tensor]) -> list[Parts] | None:
    """Describe a slice, by the offset and strides of the view that its kernel takes of a blank tensor."""
    blank = np.empty(call.inputs[0].data.shape, np.int8)
    if isinstance(call.op.main, params.StridedSlice) and call.op.main.from_type != 1 and len(call.inputs) > 4:
        return None  # it writes into the slice
    view = KERNELS[call.op.type].function(call, blank, *(tensor.data for tensor in call.inputs[1:]))
    axes = [CopyAxis(*axis) for axis in zip(view.shape, view.strides, _dense_strides(view.shape))]
    axes = [axis for axis in axes if axis.size > 1 or call.op.type == "StridedSlice"]
    return [_from_input(0, make_copies(axes, view.ctypes.data - blank.ctypes.data))]


def _describe_padding(call: OpCall, outputs: Sequence[Tensor]) -> list[Parts]:
    """Describe padding as one copy for the middle, and one for each side and corner.

    Margins of constant zeros are not written.
    """
    (x, pads, *value), mode = (tensor.data for tensor in call.inputs), call.optional_table(params.Pad).mode
    counts, groups = read_ints(pads), list[tuple[int, int, int]]()
    for size, before, after in zip(x.shape, counts[::2], counts[1::2]):
        if groups and not (before or after or any(groups[-1][1:])):
            size *= groups.pop()[0]
        groups += [(size, before, after)] * bool(size > 1 or before or after)
    reads, writes = _dense_strides([group[0] for group in groups]), _dense_strides([sum(group) for group in groups])
    is_constant = mode == PadMode.CONSTANT
    zeros = is_constant and (not value or (not value[0].any() and call.node.inputs[2] in call.node.graph.constants))
    sides = [_split_pads(*row, mode)[: 1 if zeros else None] for row in zip(groups, reads, writes)]
    loose, parts = len(groups) > 1 and any(groups[-1][1:]), Parts()
    for number, box in enumerate(itertools.product(*sides)):
        axes, read_at, write_at = [side[0] for side in box], sum(s[1] for s in box), sum(s[2] for s in box)
        if number and is_constant:
            parts += _from_input(2, make_copies([axis._replace(read=0) for axis in axes], 0, write_at, loose))
        else:
            parts += _from_input(0, make_copies(axes, read_at, write_at, loose))
    return [parts]


def _split_pads(group: tuple[int, int, int], read: int, write: int, mode: PadMode) -> list[tuple[CopyAxis, int, int]]:
    """Return the middle of a padded axis and its two margins, each with the offsets at which it is read and written."""
    (size, before, after), skipped = group, int(mode == PadMode.REFLECT)
    back, first = (0, 0) if mode == PadMode.EDGE else (-read, before - 1 + skipped)
    return [
        (CopyAxis(size, read, write), 0, before * write),
        (CopyAxis(before, back, write), first * read, 0),
        (CopyAxis(after, back, write), (size - 1 - skipped) * read, (before + size) * write),
    ]


DESCRIBERS: dict[str, Describer] = {
    **dict.fromkeys(("BroadcastTo", "ConvertTensor", "Tile"), _describe_same_order),
    **dict.fromkeys(("Permute", "Transpose"), _describe_transpose),
    **dict.fromkeys(("Concat", "Pack"), _describe_concat),
    **dict.fromkeys(("Slice", "Unpack"), _describe_split),
    **dict.fromkeys(("Gather", "GatherV2"), _describe_gather),
    **dict.fromkeys(("SliceTf", "StridedSlice"), _describe_slice),
    "Padding": _describe_padding,
}
"""For each op, a function that gives the parts of its outputs, or None if this call is no copy. No tensor is empty."""
