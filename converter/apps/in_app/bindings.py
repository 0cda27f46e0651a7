"""Stands for ONNX Runtime's `IOBinding`, through which some apps pass their inputs and outputs."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np


def to_array(value: Any) -> Any:
    """Return a value of a call as an array. ONNX Runtime also takes lists, and its own OrtValue."""
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value)


def _view_memory(device_type: str, element_type: Any, shape: Any, address: int) -> Any:
    if device_type != "cpu":
        raise ValueError(f"onnx2mnn cannot reach a buffer on the device {device_type}; run the app on the CPU")
    dtype = np.dtype(element_type)
    size = int(np.prod(shape)) * dtype.itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address) if size else b"", dtype).reshape(shape)


class Binding:
    """Notes what an app binds. A buffer is read, or written, only when the model runs."""

    def __init__(self) -> None:
        self._inputs: dict[str, Callable[[], Any]] = {}
        self._outputs: dict[str, Any] = {}
        self._results: list[Any] = []

    def read_inputs(self) -> dict[str, Any]:
        return {name: np.array(read()) for name, read in self._inputs.items()}

    def run(self, session: Any) -> None:
        self._results = session.run(list(self._outputs), self.read_inputs())
        for target, result in zip(self._outputs.values(), self._results):
            if hasattr(target, "update_inplace"):
                target.update_inplace(result)
            elif target is not None:
                target[...] = result.reshape(target.shape)

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = lambda: arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._inputs[name] = ortvalue.numpy

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Any, buffer_ptr: int
    ) -> None:
        self._inputs[name] = functools.partial(_view_memory, device_type, element_type, shape, buffer_ptr)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        self._outputs[name] = None if buffer_ptr is None else _view_memory(device_type, element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._outputs[name] = ortvalue

    def get_outputs(self) -> list[Any]:
        from onnxruntime import OrtValue

        return [OrtValue.ortvalue_from_numpy(array) for array in self._results]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [array.copy() for array in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._outputs = {}

    def synchronize_inputs(self) -> None:
        """Do nothing, since no call is under way."""

    synchronize_outputs = synchronize_inputs


class WatchedBinding:
    """Passes everything on to a `real` binding, and also notes its inputs."""

    def __init__(self, real: Any) -> None:
        self.real, self.noted = real, Binding()

    def __getattr__(self, name: str) -> Any:
        own = getattr(self.real, name)
        if not (name.startswith(("bind_", "clear_")) and "input" in name):
            return own

        def call_both(*arguments: Any, **keywords: Any) -> None:
            own(*arguments, **keywords)
            getattr(self.noted, name)(*arguments, **keywords)

        return call_both
