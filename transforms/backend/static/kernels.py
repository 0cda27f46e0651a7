"""The static form of the ops that compute. Their kernels do not broadcast, and take one axis or matrix at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import BinaryKind, Coordinates, DataType, UnaryKind
from onnx2mnn.schema.net import Op, View
from onnx2mnn.schema.table import changed
from onnx2mnn.transforms.backend.static.boxes import Box, merged_axes
from onnx2mnn.transforms.backend.static.copies import add_loop, concatenate
from onnx2mnn.transforms.backend.static.writer import Kind, StaticWriter, ports, rule, table_of

_UNCHANGED = """Input Const Cast UnaryOp ReLU ReLU6 PReLU Scale Softmax LayerNorm Pooling Convolution
    ConvolutionDepthwise Deconvolution DeconvolutionDepthwise ConvInt8 FloatToInt8 Int8ToFloat GridSample ROIAlign
    ArgMax ArgMin TopKV2 RandomNormal RandomUniform RNNSequenceGRU"""

_IN_LOOPS = {BinaryKind[name] for name in ("ADD", "SUB", "MUL", "REALDIV", "MINIMUM", "MAXIMUM", "SQUARED_DIFFERENCE")}
_LOOP_AXES = 4


@rule(*_UNCHANGED.split())
def keep(w: StaticWriter, op: Op) -> None:
    w.add(op.type, op.main, op.inputs or (), *op.outputs or ())


@rule("Range")
def count(w: StaticWriter, op: Op) -> None:
    start, stop, step = (w.constant(op, position).item() for position in range(3))
    w.const(np.arange(start, stop, step, dtype=np.int32)[: w.kinds[ports(op)[1]].shape[0]], ports(op)[1])


@rule("Shape")
def measure(w: StaticWriter, op: Op) -> None:
    (x,), y = ports(op)
    w.const(np.array(w.kinds[x].shape, np.int32), y)


@rule("BinaryOp", "Select")
def elementwise(w: StaticWriter, op: Op) -> None:
    inputs, y = ports(op)
    result = w.kinds[y]
    broadcasts = any(1 < math.prod(w.kinds[x].shape) < math.prod(result.shape) for x in inputs)
    is_arithmetic = isinstance(op.main, params.Binary) and op.main.kind in _IN_LOOPS and not op.main.activation
    if not (broadcasts and is_arithmetic and _broadcast_in_a_loop(w, op)):
        w.add(op.type, op.main, [_spread(w, x, result) for x in inputs], y)


def _make_command(
    op: Op, size: Sequence[int], strides: Iterable[Sequence[int]], steps: Sequence[int]
) -> params.RegionCommand:
    """Make a region loop's command for an op of two operands. `strides` and `steps` start with the result's."""
    inner, views = Op(type=op.type, main=op.main), [View(strides=own) for own in strides]
    return params.RegionCommand(op=inner, size=size, indexes=[2, 0, 1], views=views, steps=steps, iter_indexes=[-1] * 3)


def _broadcast_in_a_loop(w: StaticWriter, op: Op) -> bool:
    """A region loop reads a small operand again and again, and so saves its copy. It has four axes in all."""
    inputs, y = ports(op)
    kind = w.kinds[y]._replace(packed=False)
    axes = merged_axes([Box.whole(x, w.kinds[x].shape).broadcast(kind.shape) for x in (y, *inputs)])
    if len(axes) > _LOOP_AXES:
        return False
    (count, *sizes), *strides = zip(*[(1, 0, 0, 0)] * (_LOOP_AXES - len(axes)), *axes)
    command = _make_command(op, sizes, [own[1:] for own in strides], [own[0] for own in strides])
    operands = [w.plain(x) for x in inputs]
    result = add_loop(w, operands, w.new(kind) if w.kinds[y].packed else y, count, commands=[command])
    if result != y:
        w.view(y, Box.whole(result, kind.shape))
    return True


def _spread(w: StaticWriter, x: int, result: Kind) -> int:
    """An operand in the shape of the result. Only a scalar may stay as it is."""
    shape, _, packed = w.kinds[x]
    if (shape, packed) == (result.shape, result.packed) or (math.prod(shape) == 1 and not packed):
        return x
    return w.viewed(w.box(x).broadcast(result.shape), x, result.packed)


def _binary(w: StaticWriter, kind: BinaryKind, a: int, b: int, y: int | None = None) -> int:
    result = w.new(w.kinds[a]) if y is None else y
    table = params.Binary(kind=kind, dtype=w.kinds[a].dtype)
    return w.add("BinaryOp", table, [a, _spread(w, b, w.kinds[a])], result)


def _unary(w: StaticWriter, kind: UnaryKind, x: int) -> int:
    return w.add("UnaryOp", params.Unary(kind=kind, dtype=DataType.FLOAT), [x], w.new(w.kinds[x]))


@rule("ELU")
def elu(w: StaticWriter, op: Op) -> None:
    (x,), y = ports(op)
    plain = w.plain(x)
    below = _binary(w, BinaryKind.MUL, _unary(w, UnaryKind.EXPM1, plain), w.scalar(table_of(op, params.Elu).alpha))
    above = _binary(w, BinaryKind.GREATER, plain, w.scalar(0), w.new(w.kinds[plain]._replace(dtype=DataType.INT32)))
    w.view(y, w.box(w.add("Select", None, [above, plain, below], w.new(w.kinds[plain]))))


@rule("Reduction")
def reduce(w: StaticWriter, op: Op) -> None:
    (x,), y = ports(op)
    table = table_of(op, params.Reduction)
    axes = sorted((axis % len(w.kinds[x].shape) for axis in table.axes or ()), reverse=True)
    for axis in axes:
        shape = w.kinds[x].shape
        left = w.kinds[y]._replace(shape=(*shape[:axis], *[1] * table.keep_dims, *shape[axis + 1 :]))
        step = changed(table, axes=[axis])
        x = w.add("Reduction", step, [x], y if axis == axes[-1] else w.new(left))


@rule("CumSum")
def cumulative_sum(w: StaticWriter, op: Op) -> None:
    """Add the sums so far to themselves, shifted by 1, 2, 4 and so on."""
    (x, _), y = ports(op)
    table = table_of(op, params.CumSum)
    (axis,), kind = w.constant(op, 1).ravel().tolist(), w.kinds[x]
    length = kind.shape[axis]

    def shifted(source: int, by: int) -> int:
        result, (read_at, write_at) = w.new(kind), (by, 0) if table.reverse else (0, by)
        target = Box.whole(result, kind.shape).taken(axis, write_at, length - by)
        return w.fill(result, [(w.box(source).taken(axis, read_at, length - by), target)])

    if table.exclusive:
        x = shifted(x, 1) if length > 1 else _zeros(w, kind)
    for power in range((length - 1).bit_length()):
        x = _binary(w, BinaryKind.ADD, x, shifted(x, 1 << power))
    w.view(y, w.box(x))


def _zeros(w: StaticWriter, kind: Kind) -> int:
    return w.real(w.view(w.new(kind), w.box(w.scalar(0, kind.dtype)).broadcast(kind.shape)))


@rule("MatMul")
def matmul(w: StaticWriter, op: Op) -> None:
    inputs, y = ports(op)
    table = table_of(op, params.MatMul)
    *batch, rows, columns = w.kinds[y].shape
    if not batch:
        keep(w, op)
        return
    operands, steps = [], [rows * columns]
    for x in inputs:
        *own, height, width = w.kinds[x].shape
        alike = math.prod(own) in (1, math.prod(batch))
        operands.append(x if alike else w.viewed(w.box(x).broadcast([*batch, height, width]), x))
        steps.append(height * width if math.prod(own) > 1 else 0)
    depth = w.kinds[inputs[0]].shape[-2 if table.transpose_a else -1]
    strides = (
        [columns, 0, 1],
        [1, rows, 0] if table.transpose_a else [depth, 1, 0],
        [0, 1, depth] if table.transpose_b else [0, columns, 1],
    )
    add_loop(w, operands, y, math.prod(batch), commands=[_make_command(op, [rows, depth, columns], strides, steps)])


@rule("Interp")
def interpolate(w: StaticWriter, op: Op) -> None:
    """In a static file the scales and offsets map the result's positions to the input's."""
    (x, _), y = ports(op)
    table = table_of(op, params.Interp)
    given, fields, half = w.constant(op, 1).ravel(), dict[str, float](), np.float32(0.5)
    for axis, side in (2, "height"), (3, "width"):
        old, new, mode = w.kinds[x].shape[axis], w.kinds[y].shape[axis], table.coordinates
        scale = 1 / np.float32(given[axis]) if given.dtype.kind == "f" else np.float32(old) / np.float32(new)
        if mode == Coordinates.ALIGN_CORNERS:
            scale = np.float32(old - 1) / np.float32(max(new - 1, 1))
        centred = mode == Coordinates.HALF_PIXEL or (mode == Coordinates.PYTORCH_HALF_PIXEL and new > 1)
        offset = half * scale - half if centred else half * scale if mode == Coordinates.TF_HALF_PIXEL else 0
        fields |= {f"{side}_scale": float(scale), f"{side}_offset": float(offset), f"output_{side}": new}
    w.add("Interp", changed(table, **fields), [x], y)


@rule("LSTM", "RNN")
def recur(w: StaticWriter, op: Op) -> None:
    """One direction, step by step. An LSTM's gates are in the order input, output, forget, cell."""
    (x, weight, recurrence, bias, *starts), outputs = op.inputs or (), op.outputs or ()
    (steps, batch, depth), (_, gates, hidden) = w.kinds[x].shape, w.kinds[recurrence].shape

    def shaped(index: int, *shape: int) -> int:
        return w.viewed(Box.whole(w.run_of(index).origin, shape), index)

    def product(rows: int, matrix: int) -> int:
        result = w.new(Kind((w.kinds[rows].shape[0], gates), DataType.FLOAT))
        return w.add("MatMul", params.MatMul(transpose_b=True), [rows, matrix], result)

    def gate(sums: int, number: int, function: UnaryKind) -> int:
        return _unary(w, function, w.viewed(w.box(sums).taken(1, number * hidden, hidden), sums))

    fed = product(shaped(x, steps * batch, depth), shaped(weight, gates, depth))
    fed, recurrence = _binary(w, BinaryKind.ADD, fed, shaped(bias, gates)), shaped(recurrence, gates, hidden)
    state = [shaped(start, batch, hidden) for start in starts]
    state += [_zeros(w, Kind((batch, hidden), DataType.FLOAT)) for _ in outputs[1 + len(state) :]]
    history = []
    for step in range(steps):
        sums = w.viewed(w.box(fed).taken(0, step * batch, batch), fed)
        sums = _binary(w, BinaryKind.ADD, sums, product(state[0], recurrence))
        if op.type == "RNN":
            state = [_unary(w, UnaryKind.TANH, sums)]
        else:
            opened, shown, kept = (gate(sums, number, UnaryKind.SIGMOID) for number in range(3))
            added = _binary(w, BinaryKind.MUL, opened, gate(sums, 3, UnaryKind.TANH))
            memory = _binary(w, BinaryKind.ADD, _binary(w, BinaryKind.MUL, kept, state[1]), added)
            state = [_binary(w, BinaryKind.MUL, shown, _unary(w, UnaryKind.TANH, memory)), memory]
        history.append(Box.whole(state[0], (1, 1, batch, hidden)))
    concatenate(w, outputs[0], history, 0)
    for y, final in zip(outputs[1:], state):
        w.view(y, Box.whole(final, w.kinds[y].shape))
