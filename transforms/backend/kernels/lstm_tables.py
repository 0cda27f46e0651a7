"""Writes a large LSTM in the runtime's other form, which has its weights in the op's table."""

from __future__ import annotations

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import Layout
from onnx2mnn.schema.lazy import Taken
from onnx2mnn.schema.net import Blob
from onnx2mnn.transforms.backend.compilation import compilation_of, may_need_weight_file
from onnx2mnn.transforms.backend.guarding import guard
from onnx2mnn.transforms.backend.quirk import Affected, Quirk
from onnx2mnn.transforms.ir import Builder, Value, ops
from onnx2mnn.transforms.target import CPU

_FEWEST_WEIGHTS = 1 << 18
"""A smaller layer saves too little to pay for the copies of its input and its result."""


@guard(
    ops.Lstm,
    Quirk.slowness(
        "constants-copied-at-load",
        "A `Const` is copied while the runtime still holds the file twice, which sets the peak of memory.",
        on=Affected("default", CPU, "fp32"),
    ),
    "laid-out",
)
def move_weights_to_table(b: Builder, y: Value) -> list[Value] | None:
    """Put a large LSTM's weights in its table, which the first call copies. That form has no states to give or take."""
    assert y.op
    (x, *weights), (_, *finals), hidden = y.args, y.op.outputs, y.prim_as(ops.Lstm).hidden
    stored = [weight.const for weight in weights if weight.const]
    if not len(weights) == len(stored) == 3 or any(state.uses for state in finals) or not _keeps_weights_inline(b):
        return None
    if sum(data.size for data in stored) < _FEWEST_WEIGHTS:
        return None
    gates = [Taken(data.reshape([4, data.size // 4]), 0, np.array(params.SWAPPED_GATES)) for data in stored]
    blobs = [Blob(dims=[data.size], float32s=data) for data in gates]
    table = params.Lstm(hidden_size=hidden, weight=blobs[0], recurrence=blobs[1], bias=blobs[2])
    rows = b.apply(ops.Relayout(to=Layout.NC4HW4), b.unsqueeze(b.transpose(x, [1, 0, 2]), 2))
    (result,) = b.native("LSTM", table, [rows], ops.Result(y.dtype, (*rows.dims[:3], hidden)))
    result.packed = True
    return [b.transpose(b.apply(ops.Relayout(to=Layout.NCHW), result), [1, 2, 0, 3]), *finals]


def _keeps_weights_inline(b: Builder) -> bool:
    """Return whether the file holds plain weights, and is too small to need a `.weight` file, where no table can go."""
    options = b.options
    if options.has_weight_file or options.is_calibrated or compilation_of(b).target.static:
        return False
    return not may_need_weight_file(b)
