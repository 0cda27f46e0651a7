"""Holds the table of kernels, and defines what a kernel is given."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from onnx2mnn.runtime_ref.mnn.faults import KernelFault, require
from onnx2mnn.schema.enums import DataType, Layout, member_name
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.table import Table

if TYPE_CHECKING:
    from onnx2mnn.runtime_ref.mnn.plan import LoadedOp
    from onnx2mnn.runtime_ref.mnn.session import Session

T = TypeVar("T", bound=Table)
F = TypeVar("F", bound=Callable[..., Any])

PACKED = Layout.NC4HW4
LANES = 8
"""The channels that the AVX2 kernels pack together."""

COPIES = {
    *("BroadcastTo", "Concat", "ConvertTensor", "DepthToSpace", "ExpandDims", "Flatten", "Identity", "Pack", "Padding"),
    *("Permute", "Raster", "Reshape", "Slice", "SliceTf", "SpaceToDepth", "Squeeze", "StridedSlice", "Tile"),
    *("Transpose", "Unpack", "Unsqueeze"),
}
"""The ops that the runtime turns into strided copies."""
JOINS = {"Concat", "Pack"}

Accepts: TypeAlias = Literal["any", "plain", "packed", "image"]
"""The layouts that a kernel reads correctly. An image kernel takes any, and is always given channels first."""

_TYPES: dict[int, type[np.generic]] = {
    DataType.FLOAT: np.float32,
    DataType.DOUBLE: np.float32,
    DataType.INT32: np.int32,
    DataType.INT64: np.int32,
    DataType.BOOL: np.int32,
    DataType.INT8: np.int8,
    DataType.UINT8: np.uint8,
}


class Tensor(NamedTuple):
    """Pairs an array in its logical shape with the layout in which the real runtime holds it."""

    data: Array
    layout: Layout
    rounded_by: str = ""
    """The convolution whose exact sums these are, if the runtime may have rounded them by Winograd's method."""
    half: bool = False
    """Whether the runtime holds it in half precision."""
    spreads: bool = False
    """Whether a pin has spread forwards to it. See `placement`."""


class BackendMath(NamedTuple):
    """Holds the operations in which the runtime's backends differ, for kernels that take several steps."""

    half: bool
    round: Callable[[Array], Array]
    product: Callable[[Array, Array], Array]
    sigmoid: Callable[[Array], Array]


class KernelEntry(NamedTuple):
    """Describes the kernel of an op.

    Its `function` takes a `OpCall` and arrays, and returns one or more arrays or `Tensor`s.
    """

    function: Callable[..., Any]
    accepts: Accepts
    floats: bool


KERNELS: dict[str, KernelEntry] = {}


def kernel(*types: str, accepts: Accepts = "any", floats: bool = False) -> Callable[[F], F]:
    """Register a kernel for these op types.

    A result that is a bare array gets the first input's layout. With `floats`, that input must be float32.
    """

    def register(function: F) -> F:
        KERNELS.update(dict.fromkeys(types, KernelEntry(function, accepts, floats)))
        return function

    return register


class OpCall:
    """Gives a kernel the op, the input tensors and the session of one execution."""

    def __init__(self, node: LoadedOp, inputs: Sequence[Tensor], session: Session) -> None:
        self.node, self.op, self.inputs, self.session = node, node.op, inputs, session
        self.output_count, self.arithmetic = len(node.outputs), session.arithmetic

    @property
    def history(self) -> dict[str, int]:
        """Return what this op keeps from earlier calls of the loaded module."""
        return self.session.histories.setdefault(self.node, {})

    def table(self, kind: type[T]) -> T:
        if not isinstance(self.op.main, kind):
            raise KernelFault(f"it has no {kind.__name__} table")
        return self.op.main

    def optional_table(self, kind: type[T]) -> T:
        return self.op.main if isinstance(self.op.main, kind) else kind()

    def load_weights(self, decode: Callable[[], Sequence[Array]]) -> Sequence[Array]:
        """Decode the op's stored arrays, at this call's precision.

        They are kept only where a loop or a search will need them again.
        """
        narrow = self.session.precision.convert if self.arithmetic.half and self.op.type != "LayerNorm" else np.asarray
        kept, key = self.node.graph.weights, (id(self.op.main), self.arithmetic.half and self.session.precision.largest)
        arrays = (kept and kept.get(key)) or [narrow(array) for array in decode()]
        if kept is not None:
            kept[key] = arrays
        return arrays

    def evaluate(self, kernel: KernelEntry, arrays: list[Array]) -> list[Tensor]:
        """Run `kernel`, after checking that the real one could read these types and layouts."""
        layout = self.inputs[0].layout if arrays else Layout.NCHW
        if kernel.floats and arrays[0].dtype != np.float32:
            raise KernelFault(f"it computes in float32 only, and its input is {arrays[0].dtype}")
        if kernel.accepts == "plain":
            require(not any(map(is_shuffled, self.inputs)), "it would read an NC4HW4 input as if it were NCHW")
        elif kernel.accepts == "packed":
            require(layout == PACKED, "it would read its input as NC4HW4, which it is not")
        channels_last = kernel.accepts == "image" and layout == Layout.NHWC
        if channels_last:
            arrays[0] = np.moveaxis(arrays[0], -1, 1)
        results = kernel.function(self, *arrays)
        results = results if isinstance(results, list) else [results]
        tensors = [result if isinstance(result, Tensor) else Tensor(np.asarray(result), layout) for result in results]
        tensors = [_narrow_to_32_bits(tensor) if tensor.data.itemsize == 8 else tensor for tensor in tensors]
        if channels_last:
            return [tensor._replace(data=np.moveaxis(tensor.data, 1, -1)) for tensor in tensors]
        return tensors


def _narrow_to_32_bits(tensor: Tensor) -> Tensor:
    """Narrow a 64-bit result, since the runtime has no such types.

    NumPy 1 may widen what meets a Python number, a scalar above all.
    """
    return tensor._replace(data=tensor.data.astype(f"{tensor.data.dtype.kind}4"))


def is_shuffled(tensor: Tensor) -> bool:
    """Return whether the runtime holds the tensor in another order than row-major.

    The channels of a single pixel are in the same order when they are packed.
    """
    shape = tensor.data.shape
    return tensor.layout == PACKED and math.prod(shape[:1] + shape[2:]) > 1


def dtype_of(declared: DataType) -> type[np.generic]:
    require(declared in _TYPES, f"the runtime has no tensors of type {member_name(declared)}")
    return _TYPES[declared]


def read_ints(array: Array) -> list[int]:
    """Return the values of a shape, axis or count input."""
    if array.dtype != np.int32:
        raise KernelFault(f"it would read a {array.dtype} input as int32")
    return list(array.reshape(-1).tolist())


def read_int(array: Array) -> int:
    require(array.size, "it would read a value from an empty input")
    return read_ints(array)[0]


def wrap_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is outside rank {rank}")
    return axis % rank


def lay_along(vector: Array, axis: int, rank: int) -> Array:
    """Reshape `vector` so that it broadcasts along one axis of a tensor of this rank."""
    return vector.reshape(-1, *[1] * (rank - axis - 1))
