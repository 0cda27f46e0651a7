"""Writes the static form of the ops that compute. Their kernels do not broadcast, and take one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import BinaryKind, Coordinates, DataType, UnaryKind
from onnx2mnn.schema.net import Op, View
from onnx2mnn.schema.table import changed
from onnx2mnn.transforms.backend.static.boxes import Box, merge_axes
from onnx2mnn.transforms.backend.static.copies import add_loop, concatenate
from onnx2mnn.transforms.backend.static.writer import StaticWriter, TensorSpec, ports, rule, table_of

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
    start, stop, step = (w.read_constant(op, position).item() for position in range(3))
    w.add_constant(np.arange(start, stop, step, dtype=np.int32)[: w.specs[ports(op)[1]].shape[0]], ports(op)[1])


@rule("Shape")
def measure(w: StaticWriter, op: Op) -> None:
    (x,), y = ports(op)
    w.add_constant(np.array(w.specs[x].shape, np.int32), y)


@rule("BinaryOp", "Select")
def apply_elementwise(w: StaticWriter, op: Op) -> None:
    inputs, y = ports(op)
    result = w.specs[y]
    broadcasts = any(1 < math.prod(w.specs[x].shape) < math.prod(result.shape) for x in inputs)
    is_arithmetic = isinstance(op.main, params.Binary) and op.main.kind in _IN_LOOPS and not op.main.activation
    if not (broadcasts and is_arithmetic and _broadcast_in_a_loop(w, op)):
        w.add(op.type, op.main, [_broadcast_operand(w, x, result) for x in inputs], y)


def _make_command(
    op: Op, size: Sequence[int], strides: Iterable[Sequence[int]], steps: Sequence[int]
) -> params.RegionCommand:
    """Make a region loop's command for an op of two operands. `strides` and `steps` start with the result's."""
    inner, views = Op(type=op.type, main=op.main), [View(strides=own) for own in strides]
    return params.RegionCommand(op=inner, size=size, indexes=[2, 0, 1], views=views, steps=steps, iter_indexes=[-1] * 3)


def _broadcast_in_a_loop(w: StaticWriter, op: Op) -> bool:
    """Write a binary op as a region loop, and return whether its four axes were enough.

    The loop reads a small operand again and again, and so saves its copy.
    """
    inputs, y = ports(op)
    spec = w.specs[y]._replace(packed=False)
    axes = merge_axes([Box.whole(x, w.specs[x].shape).broadcast(spec.shape) for x in (y, *inputs)])
    if len(axes) > _LOOP_AXES:
        return False
    (count, *sizes), *strides = zip(*[(1, 0, 0, 0)] * (_LOOP_AXES - len(axes)), *axes)
    command = _make_command(op, sizes, [own[1:] for own in strides], [own[0] for own in strides])
    operands = [w.unpack(x) for x in inputs]
    result = add_loop(w, operands, w.add_tensor(spec) if w.specs[y].packed else y, count, commands=[command])
    if result != y:
        w.define_view(y, Box.whole(result, spec.shape))
    return True


def _broadcast_operand(w: StaticWriter, x: int, result: TensorSpec) -> int:
    """Give an operand the shape of the result. Only a scalar may stay as it is."""
    shape, _, packed = w.specs[x]
    if (shape, packed) == (result.shape, result.packed) or (math.prod(shape) == 1 and not packed):
        return x
    return w.add_view(w.find_box(x).broadcast(result.shape), x, result.packed)


def _add_binary(w: StaticWriter, kind: BinaryKind, a: int, b: int, y: int | None = None) -> int:
    result = w.add_tensor(w.specs[a]) if y is None else y
    table = params.Binary(kind=kind, dtype=w.specs[a].dtype)
    return w.add("BinaryOp", table, [a, _broadcast_operand(w, b, w.specs[a])], result)


def _add_unary(w: StaticWriter, kind: UnaryKind, x: int) -> int:
    return w.add("UnaryOp", params.Unary(kind=kind, dtype=DataType.FLOAT), [x], w.add_tensor(w.specs[x]))


@rule("ELU")
def elu(w: StaticWriter, op: Op) -> None:
    (x,), y = ports(op)
    plain = w.unpack(x)
    growth = _add_unary(w, UnaryKind.EXPM1, plain)
    below = _add_binary(w, BinaryKind.MUL, growth, w.add_scalar(table_of(op, params.Elu).alpha))
    zero, flags = w.add_scalar(0), w.add_tensor(w.specs[plain]._replace(dtype=DataType.INT32))
    above = _add_binary(w, BinaryKind.GREATER, plain, zero, flags)
    w.define_view(y, w.find_box(w.add("Select", None, [above, plain, below], w.add_tensor(w.specs[plain]))))


@rule("Reduction")
def reduce(w: StaticWriter, op: Op) -> None:
    (x,), y = ports(op)
    table = table_of(op, params.Reduction)
    axes = sorted((axis % len(w.specs[x].shape) for axis in table.axes or ()), reverse=True)
    for axis in axes:
        shape = w.specs[x].shape
        left = w.specs[y]._replace(shape=(*shape[:axis], *[1] * table.keep_dims, *shape[axis + 1 :]))
        step = changed(table, axes=[axis])
        x = w.add("Reduction", step, [x], y if axis == axes[-1] else w.add_tensor(left))


@rule("CumSum")
def cumulative_sum(w: StaticWriter, op: Op) -> None:
    """Add the sums so far to themselves, shifted by 1, 2, 4 and so on."""
    (x, _), y = ports(op)
    table = table_of(op, params.CumSum)
    (axis,), spec = w.read_constant(op, 1).ravel().tolist(), w.specs[x]
    length = spec.shape[axis]

    def shifted(source: int, by: int) -> int:
        result, (read_at, write_at) = w.add_tensor(spec), (by, 0) if table.reverse else (0, by)
        target = Box.whole(result, spec.shape).take(axis, write_at, length - by)
        return w.fill(result, [(w.find_box(source).take(axis, read_at, length - by), target)])

    if table.exclusive:
        x = shifted(x, 1) if length > 1 else _add_zeros(w, spec)
    for power in range((length - 1).bit_length()):
        x = _add_binary(w, BinaryKind.ADD, x, shifted(x, 1 << power))
    w.define_view(y, w.find_box(x))


def _add_zeros(w: StaticWriter, spec: TensorSpec) -> int:
    zeros = w.define_view(w.add_tensor(spec), w.find_box(w.add_scalar(0, spec.dtype)).broadcast(spec.shape))
    return w.materialize(zeros)


@rule("MatMul")
def matmul(w: StaticWriter, op: Op) -> None:
    inputs, y = ports(op)
    table = table_of(op, params.MatMul)
    *batch, rows, columns = w.specs[y].shape
    if not batch:
        keep(w, op)
        return
    operands, steps = [], [rows * columns]
    for x in inputs:
        *own, height, width = w.specs[x].shape
        alike = math.prod(own) in (1, math.prod(batch))
        operands.append(x if alike else w.add_view(w.find_box(x).broadcast([*batch, height, width]), x))
        steps.append(height * width if math.prod(own) > 1 else 0)
    depth = w.specs[inputs[0]].shape[-2 if table.transpose_a else -1]
    strides = (
        [columns, 0, 1],
        [1, rows, 0] if table.transpose_a else [depth, 1, 0],
        [0, 1, depth] if table.transpose_b else [0, columns, 1],
    )
    add_loop(w, operands, y, math.prod(batch), commands=[_make_command(op, [rows, depth, columns], strides, steps)])


@rule("Interp")
def interpolate(w: StaticWriter, op: Op) -> None:
    """Write an `Interp` with the scales and offsets that map the result's positions to the input's."""
    (x, _), y = ports(op)
    table = table_of(op, params.Interp)
    given, fields, half = w.read_constant(op, 1).ravel(), dict[str, float](), np.float32(0.5)
    for axis, side in (2, "height"), (3, "width"):
        old, new, mode = w.specs[x].shape[axis], w.specs[y].shape[axis], table.coordinates
        scale = 1 / np.float32(given[axis]) if given.dtype.kind == "f" else np.float32(old) / np.float32(new)
        if mode == Coordinates.ALIGN_CORNERS:
            scale = np.float32(old - 1) / np.float32(max(new - 1, 1))
        centred = mode == Coordinates.HALF_PIXEL or (mode == Coordinates.PYTORCH_HALF_PIXEL and new > 1)
        offset = half * scale - half if centred else half * scale if mode == Coordinates.TF_HALF_PIXEL else 0
        fields |= {f"{side}_scale": float(scale), f"{side}_offset": float(offset), f"output_{side}": new}
    w.add("Interp", changed(table, **fields), [x], y)


@rule("LSTM", "RNN")
def unroll_recurrent(w: StaticWriter, op: Op) -> None:
    """Unroll one direction of an RNN or an LSTM, whose gates are in the order input, output, forget, cell."""
    (x, weight, recurrence, bias, *starts), outputs = op.inputs or (), op.outputs or ()
    (steps, batch, depth), (_, gates, hidden) = w.specs[x].shape, w.specs[recurrence].shape

    def shaped(index: int, *shape: int) -> int:
        return w.add_view(Box.whole(w.find_contiguous(index).origin, shape), index)

    def product(rows: int, matrix: int) -> int:
        result = w.add_tensor(TensorSpec((w.specs[rows].shape[0], gates), DataType.FLOAT))
        return w.add("MatMul", params.MatMul(transpose_b=True), [rows, matrix], result)

    def gate(sums: int, number: int, function: UnaryKind) -> int:
        return _add_unary(w, function, w.add_view(w.find_box(sums).take(1, number * hidden, hidden), sums))

    fed = product(shaped(x, steps * batch, depth), shaped(weight, gates, depth))
    fed, recurrence = _add_binary(w, BinaryKind.ADD, fed, shaped(bias, gates)), shaped(recurrence, gates, hidden)
    state = [shaped(start, batch, hidden) for start in starts]
    state += [_add_zeros(w, TensorSpec((batch, hidden), DataType.FLOAT)) for _ in outputs[1 + len(state) :]]
    history = []
    for step in range(steps):
        sums = w.add_view(w.find_box(fed).take(0, step * batch, batch), fed)
        sums = _add_binary(w, BinaryKind.ADD, sums, product(state[0], recurrence))
        if op.type == "RNN":
            state = [_add_unary(w, UnaryKind.TANH, sums)]
        else:
            opened, shown, kept = (gate(sums, number, UnaryKind.SIGMOID) for number in range(3))
            added = _add_binary(w, BinaryKind.MUL, opened, gate(sums, 3, UnaryKind.TANH))
            memory = _add_binary(w, BinaryKind.ADD, _add_binary(w, BinaryKind.MUL, kept, state[1]), added)
            state = [_add_binary(w, BinaryKind.MUL, shown, _add_unary(w, UnaryKind.TANH, memory)), memory]
        history.append(Box.whole(state[0], (1, 1, batch, hidden)))
    concatenate(w, outputs[0], history, 0)
    for y, final in zip(outputs[1:], state):
        w.define_view(y, Box.whole(final, w.specs[y].shape))
