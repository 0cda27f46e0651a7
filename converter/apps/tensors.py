"""Converts arrays between the types of an ONNX model and the four that the runtime takes and gives."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from onnx2mnn.converter.reports.text import format_shape
from onnx2mnn.converter.runners.servers.mnn_runtime import to_array
from onnx2mnn.errors import BadFileError, RunError, UsageError, printable
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.metadata import Port

_TYPE_NAMES = """- float32 uint8 int8 uint16 int16 int32 int64 - bool float16 float64 uint32 uint64 - - bfloat16
    float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4 float4_e2m1fn float8_e8m0fnu uint2 int2"""
_TYPES = dict(enumerate(_TYPE_NAMES.split()))
"""NumPy's name for each of ONNX's element types that a file can take. Those from 16 on are ml_dtypes'."""
_FIRST_NARROW_TYPE = 16
_ONNX_RUNTIME_NAMES = {"float32": "float", "float64": "double"}
_MARK = -(2**31)


class NodeArg(NamedTuple):
    """Describes an input or an output, as ONNX Runtime's class of that name does."""

    name: str
    type: str
    shape: list[int | str | None]


class TensorPort:
    """Checks and converts the values of one input or output. The runtime holds an optional input in 32 bits."""

    def __init__(self, port: Port, is_optional: bool = False) -> None:
        self.name, self._shape = port.name, port.shape
        if port.onnx_type >= _FIRST_NARROW_TYPE:
            import ml_dtypes  # noqa: F401  (NumPy then knows its types by name)
        try:
            self.dtype = np.dtype(name := _TYPES[port.onnx_type])
        except (KeyError, TypeError):
            raise BadFileError(
                printable(f"the type of '{port.name}' is not known; upgrade onnx2mnn and ml_dtypes")
            ) from None
        is_byte = name in ("int8", "uint8") and not is_optional
        self._stored = np.dtype(np.float32 if port.is_float else name if is_byte else np.int32)
        self._has_reader, self._may_be_marked = self._stored != np.int8, self._stored == np.int32
        self._accepted: tuple[int, ...] | None = None
        self._fixed = [(axis, size) for axis, size in enumerate(port.shape or ()) if isinstance(size, int)]
        label = _ONNX_RUNTIME_NAMES.get(name, name.replace("_", ""))
        self.description = NodeArg(port.name, f"tensor({label})", list(port.shape or ()))

    def to_runtime(self, value: Any) -> Array:
        """Return a value that is fed in the runtime's type. It is not copied if it has that type already."""
        try:
            array = (
                value
                if isinstance(value, np.ndarray)
                else np.asarray(value.numpy() if hasattr(value, "numpy") else value)
            )
        except (TypeError, ValueError) as error:
            raise self._refuse(f"takes an array, and this {type(value).__name__} is none ({error})") from None
        if array.shape != self._accepted:
            array = self._check_shape(array)
        return array if array.dtype == self._stored == self.dtype else self._convert(array)

    def _check_shape(self, array: Array) -> Array:
        shape = array.shape
        if self._shape is None or (len(shape) == len(self._shape) and all(shape[at] == n for at, n in self._fixed)):
            self._accepted = shape
            return array
        if self._shape or array.size != 1:  # ONNX Runtime takes any one number for a scalar
            raise self._refuse(f"has the shape {format_shape(self._shape)}, not {format_shape(shape)}")
        return array.reshape(())

    def _convert(self, array: Array) -> Array:
        is_float = self._stored.kind == "f"
        is_own = array.dtype == self.dtype
        if array.size and not is_own and array.dtype.kind not in ("fiu" if is_float else "iub"):
            raise self._refuse(f"takes {self.dtype} values, not {array.dtype}")
        with np.errstate(all="ignore") if is_float else nullcontext():
            stored = (array if is_own else array.astype(self.dtype)).astype(self._stored, copy=False)
        if not is_own or self.dtype.itemsize > 4 or self.dtype == np.uint32:
            misfits = np.isinf(stored) & np.isfinite(array) if is_float else stored != array
            if np.count_nonzero(misfits):
                kind = self.dtype if self.dtype.itemsize < 4 else f"{self._stored}, in which MNN takes it"
                raise self._refuse(f"has the value {array[misfits].flat[0]}, which does not fit {kind}")
        return stored

    def _refuse(self, cause: str) -> UsageError:
        return UsageError(printable(f"the input '{self.name}' {cause}"))

    def from_runtime(self, variable: Any) -> Array:
        """Copy a result out in the model's own type, or raise if it has the mark of a call that was not valid."""
        array: Array = variable.read() if self._has_reader and variable.size else to_array(variable)
        if self._may_be_marked and array.min(initial=0) == _MARK:
            causes = "an index is out of range, an integer is divided by 0 or does not fit int32, or an input has NaN"
            raise RunError(printable(f"the output '{self.name}' is not valid for these inputs: {causes}"))
        return array.astype(self.dtype)
