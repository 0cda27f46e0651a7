"""Writes the static form of the ops that only move elements: boxes that a Raster copies, and loops over indices."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import PadMode
from onnx2mnn.schema.net import Op, View
from onnx2mnn.transforms.backend.static.boxes import Box
from onnx2mnn.transforms.backend.static.writer import NotStatic, StaticWriter, TensorSpec, ports, rule, table_of

_COPY = Op(type="UnaryOp")


@rule("Reshape", "Squeeze", "Unsqueeze", "Identity", "ConvertTensor")
def reshape(w: StaticWriter, op: Op) -> None:
    (x, *_), y = ports(op)
    w.define_view(y, Box.whole(w.find_contiguous(x).origin, w.specs[y].shape))
    if op.type == "Identity":  # it is there to give a tensor a name, such as that of a random draw
        w.materialize(y)


@rule("Permute")
def permute(w: StaticWriter, op: Op) -> None:
    (x,), y = ports(op)
    w.define_view(y, w.find_box(x).permute(table_of(op, params.Permute).dims or ()))


@rule("BroadcastTo")
def broadcast(w: StaticWriter, op: Op) -> None:
    (x, _), y = ports(op)
    w.define_view(y, w.find_box(x).broadcast(w.specs[y].shape))


@rule("Tile")
def tile(w: StaticWriter, op: Op) -> None:
    (x, _), y = ports(op)
    box = w.find_box(x)
    for axis, size in reversed(list(enumerate(w.specs[y].shape))):
        box = box.unsqueeze(axis).take(axis, 0, size // box.shape[axis], 0)
    w.fill(y, [(box, Box.whole(y, box.shape))])


@rule("StridedSlice")
def strided_slice(w: StaticWriter, op: Op) -> None:
    (x, *_), y = ports(op)
    box = w.find_box(x)
    for start, axis, step in zip(*(w.read_constant(op, position).ravel().tolist() for position in (1, 3, 4))):
        box = box.take(axis, start, w.specs[y].shape[axis], step)
    w.define_view(y, box)


@rule("Slice")
def split(w: StaticWriter, op: Op) -> None:
    box, axis, start = w.find_box(ports(op)[0][0]), table_of(op, params.Split).axis, 0
    for y in op.outputs or ():
        count = w.specs[y].shape[axis]
        w.define_view(y, box.take(axis, start, count))
        start += count


@rule("Concat", "Pack")
def join(w: StaticWriter, op: Op) -> None:
    inputs, y = ports(op)
    if isinstance(op.main, params.Axis):
        concatenate(w, y, [w.find_box(x) for x in inputs], op.main.axis)
    else:
        concatenate(w, y, [w.find_box(x).unsqueeze(0) for x in inputs], 0)


def concatenate(w: StaticWriter, y: int, boxes: Sequence[Box], axis: int) -> int:
    target, start, parts = Box.whole(y, w.specs[y].shape), 0, []
    for box in boxes:
        parts.append((box, target.take(axis, start, box.shape[axis])))
        start += box.shape[axis]
    return w.fill(y, parts)


@rule("Padding")
def pad(w: StaticWriter, op: Op) -> None:
    """Pad with zeros on all axes at once, since those need no copy. Join any other margin on, an axis at a time."""
    (x, _, *filling), y = ports(op)
    mode = table_of(op, params.Pad).mode
    box, counts = w.find_box(x), w.read_constant(op, 1).reshape(-1, 2).tolist()
    if mode == PadMode.CONSTANT and not filling:
        target = Box.whole(y, w.specs[y].shape)
        for axis, (before, _) in enumerate(counts):
            target = target.take(axis, before, box.shape[axis])
        w.fill(y, [(box, target)])
        return
    for axis, (before, after) in enumerate(counts):
        if before or after:
            size, step = box.shape[axis], -(mode == PadMode.REFLECT)
            margins = [box.take(axis, -before * step, before, step), box.take(axis, size - 1 + step, after, step)]
            if filling:
                margins = [w.find_box(filling[0]).broadcast(margin.shape) for margin in margins]
            shape = box.take(axis, 0, before + size + after).shape
            grown = w.add_tensor(TensorSpec(shape, w.specs[x].dtype))
            box = Box.whole(concatenate(w, grown, [margins[0], box, margins[1]], axis), shape)
    w.define_view(y, box)


def add_loop(w: StaticWriter, inputs: Sequence[int], y: int, count: int, **fields: object) -> int:
    """Add a region loop. In its commands the inputs are numbered from 0, and the output comes after them."""
    last = len(inputs)
    info = w.describe(y)
    info.index = last
    ends = {"tensor_count": last + 1, "inputs": range(last), "outputs": [last], "tensor_infos": [info]}
    return w.add("While", params.RegionLoop(**{"count": count, **ends, **fields}), inputs, y)  # type: ignore[arg-type]


@rule("GatherV2")
def gather(w: StaticWriter, op: Op) -> None:
    (x, indices, _), y = ports(op)
    shape, (axis,), count = w.specs[x].shape, w.read_constant(op, 2).ravel().tolist(), math.prod(w.specs[indices].shape)
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    views = [View(strides=[0, length * inner, 1]) for length in (count, shape[axis])]
    command = params.RegionCommand(
        op=_COPY, size=[1, outer, inner], indexes=[2, 0], views=views, steps=[inner, inner], iter_indexes=[-1, 1]
    )
    add_loop(w, [x, indices], y, count, commands=[command])


@rule("ScatterNd")
def scatter(w: StaticWriter, op: Op) -> None:
    (rows, updates, _, data), y = ports(op)
    (count, parts), size = w.specs[rows].shape, math.prod(w.specs[data].shape)
    if parts > 1:
        raise NotStatic("it scatters into more than 2^24 elements")
    width, views = size // w.specs[data].shape[0], [View(strides=[0, 0, 1])] * 2
    start = params.RegionCommand(op=_COPY, size=[1, 1, size], indexes=[3, 2], views=views)
    command = params.RegionCommand(
        op=_COPY, size=[1, 1, width], indexes=[3, 1], views=views, steps=[width, width], iter_indexes=[0, -1]
    )
    command.fuse = op.main.kind if isinstance(op.main, params.Binary) else -1
    add_loop(w, [rows, updates, data], y, count, commands=[command], init_commands=[start], parallel=False)
