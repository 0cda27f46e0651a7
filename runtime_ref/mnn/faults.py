"""Defines what a kernel can raise, and the errors that this becomes once the op is known."""

from __future__ import annotations

import math
from collections.abc import Iterable

from onnx2mnn import limits
from onnx2mnn.errors import CannotVerifyError, Onnx2MnnError, UsageError, printable
from onnx2mnn.schema.net import Op

USE_THE_RUNTIME = "install the real runtime with: pip install MNN"


class RuntimeFault(Onnx2MnnError):
    """The real runtime would fail, crash or read garbage on this file. `op` is the op at fault, if there is one."""

    def __init__(self, message: str, op: Op | None = None) -> None:
        super().__init__(printable(message))
        self.op = op


class KernelFault(Exception):
    """Raised by a kernel where the real one would fail, crash or read garbage."""


class NotSimulated(Exception):
    """Raised by a kernel for something that the real one does and this one lacks."""


class Unreproduced(Exception):
    """Raised where a call meets a quirk of the runtime, and the wrong values that it gives cannot be worked out."""

    def __init__(self, quirk: str, what: str) -> None:
        super().__init__(f"{what}. The bundled MNN executor cannot reproduce this quirk ({quirk})")


def require(condition: object, cause: str) -> None:
    if not condition:
        raise KernelFault(cause)


def check_shape(shape: Iterable[int]) -> tuple[int, ...]:
    """Check the shape of a tensor before it is allocated, and return it as a tuple."""
    dims = tuple(map(int, shape))
    require(len(dims) <= limits.MAX_RANK, f"rank {len(dims)} is above the runtime's {limits.MAX_RANK}")
    if min(dims, default=0) < 0 or math.prod(dims) > limits.MAX_ELEMENTS:
        raise KernelFault(f"the runtime cannot hold a tensor of shape {list(dims)}")
    check_bytes(4 * math.prod(dim or 1 for dim in dims))  # an empty tensor's other axes still get index vectors
    return dims


def check_bytes(size: int) -> None:
    if size > limits.MAX_EXECUTOR_TENSOR_BYTES:
        raise NotSimulated(f"a tensor of more than {limits.MAX_EXECUTOR_TENSOR_BYTES} bytes")


def wrap_error(error: Exception, op: Op, label: str) -> Onnx2MnnError:
    """Turn what a kernel raised into the error for callers.

    NumPy's complaints about shapes and indices are the runtime's failures too.
    """
    if isinstance(error, UsageError):
        return UsageError(printable(error))
    if isinstance(error, Unreproduced):
        return CannotVerifyError(printable(f"{label}: {error}; {USE_THE_RUNTIME}"))
    if isinstance(error, NotSimulated | MemoryError):
        what = error if isinstance(error, NotSimulated) else "a tensor larger than the free memory"
        return CannotVerifyError(printable(f"{label}: the bundled MNN executor cannot run {what}; {USE_THE_RUNTIME}"))
    if isinstance(error, TypeError | AttributeError | NameError | AssertionError):  # these say nothing of the file
        fault = f"the bundled MNN executor failed on {label} with {type(error).__name__}: {error}"
        return CannotVerifyError(printable(f"{fault}; {USE_THE_RUNTIME}"))
    is_explained = isinstance(error, KernelFault | Onnx2MnnError)
    cause = error if is_explained else f"its inputs or parameters are invalid ({error})"
    return RuntimeFault(f"the MNN runtime cannot run {label}: {cause}", op)
