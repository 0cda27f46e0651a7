"""The pass that rounds weights with error feedback, wherever the storage plan asks for it.

The graph is run on all the samples, an op at a time. Each layer is rounded when its inputs are known, and the later
ones see what the rounded layers give. The codes wait in a temporary file, so memory does not grow with the layers.
"""

from __future__ import annotations

import tempfile
import weakref
from collections.abc import Mapping, Sequence
from typing import IO

import numpy as np

from onnx2mnn.schema.feedback import Feedback
from onnx2mnn.schema.lazy import Array, Held, Lazy, cut
from onnx2mnn.schema.quantized import Quantized
from onnx2mnn.transforms.backend.storage import recipes, weights
from onnx2mnn.transforms.backend.storage.plan import StoragePlan
from onnx2mnn.transforms.ir import Builder, Context, Op, Refusal, Value
from onnx2mnn.transforms.ir.evaluation import operands_of, ops_behind, patches, run
from onnx2mnn.transforms.ir.ops import Conv
from onnx2mnn.transforms.ir.rewriting import prune


class Calibration:
    """Samples of the graph's inputs. It owns the file of codes, which goes when it does."""

    def __init__(self, samples: Sequence[Mapping[Value, Array]] = ()) -> None:
        self.samples = samples
        self._file: IO[bytes] | None = None

    def set_aside(self, array: Array) -> Lazy:
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        start = self._file.seek(0, 2)
        self._file.write(np.ascontiguousarray(array).data)
        return _SetAside(self, start, array)

    def read(self, start: int, count: int) -> bytes:
        assert self._file
        self._file.seek(start)
        return self._file.read(count)


class _SetAside(Lazy):
    def __init__(self, owner: Calibration, start: int, like: Array) -> None:
        super().__init__(like.shape, like.dtype, self)
        self.owner, self.start = owner, start

    def read(self) -> Array:
        return self.part(0, 0, self.shape[0])

    def part(self, axis: int, start: int, stop: int) -> Array:
        if axis:
            return cut(self.read(), axis, start, stop)
        row = self.nbytes // self.shape[0]
        data = self.owner.read(self.start + start * row, (stop - start) * row)
        return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])


def round_with_feedback(context: Context) -> None:
    """Replace each such weight by codes, which the passes that store weights then keep."""
    calibration, plan = context.shared(Calibration), context.shared(StoragePlan)
    if not calibration.samples:
        return
    prune(context.graph)
    b = Builder(context, context.graph)
    layers = [op for op in context.graph.ops if plan.weights_of(op.origin.node).method == "feedback"]
    waiting = {op: None for op in layers if _is_float_layer(op)}
    needed = {*waiting, *ops_behind(op.inputs[0] for op in waiting)}
    steps = [op for op in context.graph.ops if op in needed]
    last_use = {x: op for op in steps for x in operands_of(op)}
    samples, total = [dict(sample) for sample in calibration.samples], len(waiting)
    feedbacks: dict[tuple[Value, str], Feedback | None] = {}
    for op in steps:
        context.origin = op.origin
        if op in waiting:
            del waiting[op]
            context.progress(f"rounding layer {total - len(waiting)} of {total} with error feedback")
            key = op.inputs[0], repr((op.prim, op.inputs[1].dims[1:]))  # q, k and v share their inputs
            if key not in feedbacks:
                feedbacks = {key: _feedback(op, [sample[op.inputs[0]] for sample in samples])}
            _round(b, op, feedbacks[key], calibration)
        try:
            _advance(op, samples, last_use)
        except Refusal as refusal:
            b.note("weights", f"{refusal.cause}, so the layers after it are rounded without feedback")
            return


def _advance(op: Op, samples: list[dict[Value, Array]], last_use: Mapping[Value, Op]) -> None:
    """Run `op` on every sample, and forget what no later op reads."""
    constants = {x: x.array() for x in op.inputs if x.const}
    for sample in samples:
        if any(y in last_use for y in op.outputs):
            sample.update(zip(op.outputs, run(op, sample | constants)))
        for x in operands_of(op):
            if last_use.get(x) is op:
                sample.pop(x, None)


def _is_float_layer(op: Op) -> bool:
    """Whether it is a dense convolution by constant weights that are not codes yet."""
    if not isinstance(op.prim, Conv) or op.prim.transposed or op.prim.group > 1:
        return False
    _, weight, bias = op.inputs
    return weight.const is not None and bias.const is not None and recipes.as_codes(weight.const) is None


def _feedback(op: Op, inputs: list[Array]) -> Feedback | None:
    assert isinstance(op.prim, Conv)
    kernel = op.inputs[1].length(2), op.inputs[1].length(3)
    size = op.inputs[1].length(1) * kernel[0] * kernel[1]
    moments = np.zeros((size, size), np.float32)
    for x in inputs:
        columns = np.ascontiguousarray(patches(op.prim, x, kernel).reshape(-1, size))
        moments += columns.T @ columns
    return Feedback.of(moments) if np.isfinite(moments).all() else None


def _round(b: Builder, op: Op, feedback: Feedback | None, calibration: Calibration) -> None:
    weight = op.inputs[1]
    if feedback is None:
        b.note("weights", "the samples give a layer inputs that are not finite, so it is rounded without feedback")
        return
    assert weight.const
    held = Held(weight.const.read())
    if (grids := weights.new_codes(b, weight, held)) is None:
        return
    scale, zero = grids.scale.read(), grids.zero.read()
    codes = feedback.codes(held.array.reshape(grids.shape), scale, zero, (1 << grids.bits) - 1)
    aside = calibration.set_aside
    stored = Quantized(aside(codes), aside(scale), aside(zero), grids.bits, 0)
    stored.half_scales = grids.half_scales
    op.inputs[1] = b.const(stored.reshape(weight.const.shape), weight.dtype)
