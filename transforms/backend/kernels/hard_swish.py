"""Keeps `HARDSWISH` at full speed after a convolution on x86.

The convolution's assembly kernel returns with the upper halves of the AVX registers in use. SSE code such as
`HARDSWISH` is then slow until some compiled AVX function has cleared them.
"""

from __future__ import annotations

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import DataType, UnaryKind
from onnx2mnn.transforms.backend.guarding import apply_native_like, guard
from onnx2mnn.transforms.backend.quirk import Affected, Quirk
from onnx2mnn.transforms.ir import Builder, Value, dims, ops
from onnx2mnn.transforms.target import CPU

_TILE = 24
"""The assembly kernel takes this many positions at a time. Compiled code takes the rest, and clears the registers."""
_SMALLEST = 4096
"""On fewer elements there is nothing to gain."""
_COPIES = ops.View, ops.Transpose, ops.Relayout, ops.Concat, ops.Pad, ops.Slice, ops.Split, ops.Expand, ops.Tile
"""The runtime may never store the results of these, and reading one could make it."""
_HARD_SWISH = params.Unary(kind=UnaryKind.HARDSWISH, dtype=DataType.FLOAT)
_SLICE = params.StridedSlice(from_type=1)


@guard(
    ops.HardSwish,
    Quirk.slowness(
        "hardswish-after-avx",
        "On x86, `HARDSWISH` is up to eight times as slow after a convolution whose area is a multiple of 24.",
        on=Affected("default", CPU, "fp32", since=(3, 6)),
    ),
    "laid-out",
)
def clear_registers_first(b: Builder, y: Value) -> Value | None:
    """Put an op on one element between the two, and keep it alive as a second operand, which the kernel ignores."""
    (x,) = y.args
    conv = x.prim.conv if isinstance(x.prim, ops.CodedConv) else x.prim
    if not isinstance(conv, ops.Conv) or conv.group > 1 or conv.transposed:
        return None
    area = dims.product([x.dims[0], *x.dims[2:]])
    if dims.high(area * x.dims[1]) < _SMALLEST or (isinstance(area, int) and area % _TILE):
        return None
    if (tiny := _take_one_element(b, x)) is None:
        return None
    count = len(b.graph.ops)
    while len(b.graph.ops) == count:  # another branch may have this very op, which has then run too early
        tiny = b.apply(ops.Maximum(), tiny, tiny)  # a sum would grow until it overflowed half precision
    return apply_native_like(b, y, "UnaryOp", _HARD_SWISH, x, tiny)


def _take_one_element(b: Builder, x: Value) -> Value | None:
    """Take at most one element of a tensor that `x` is computed from. An op on constants would run only at load."""
    while x.packed or isinstance(x.prim, _COPIES):
        if isinstance(x.prim, ops.Native) and x.prim.main is _HARD_SWISH:
            return x.args[1]
        x = next((arg for arg in x.args if not arg.const and arg.is_float), x.args[0])
    if x.const or not x.shape or not x.is_float:
        return None
    operands = map(b.vector, ([0] * x.rank, [1] * x.rank, range(x.rank), [1] * x.rank))
    corner = ops.Result(x.dtype, tuple(dims.minimum(size, 1) for size in x.shape))
    return b.native("StridedSlice", _SLICE, [x, *operands], corner)[0]
