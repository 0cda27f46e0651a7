"""ONNX Runtime and the MNN runtime, as `io/wire.py` serves them in a child process.

This file imports nothing of ours, so that it starts fast and runs wherever NumPy and the engine are installed.
"""

from __future__ import annotations

import ctypes
import importlib
import platform
import sys
from typing import Any

import numpy as np

_M_PERTURB = -6
_STORAGE = {"dtype.float": "float32", "dtype.int": "int32", "dtype.uint8": "uint8", "dtype.int8": "int8"}
_FEATURES = {"AVX": "AVX", "AVX2": "AVX2", "AVX512F": "AVX-512", "NEON": "NEON", "ASIMDHP": "NEON-FP16"}
_PRECISION_LOW = {"backend": 0, "precision": 2, "memory": 0, "numThread": 1}


def cpu_description() -> str:
    """The architecture, and those of its features by which the runtime picks kernels."""
    core = "core" if np.__version__.startswith("1.") else "_core"
    present = getattr(importlib.import_module(f"numpy.{core}._multiarray_umath"), "__cpu_features__", {})
    return " ".join([platform.machine(), *(label for name, label in _FEATURES.items() if present.get(name))])


class OnnxRuntime:
    def start(self) -> str:
        import onnxruntime

        return str(onnxruntime.__version__)

    def load(self, model: str | bytes, settings: dict[str, Any]) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.enable_cpu_mem_arena = 4, False
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # some change values
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def run(self, feeds: dict[str, Any], names: list[str]) -> list[Any]:
        return list(self._session.run(names, feeds))


class Mnn:
    def start(self) -> str:
        import MNN

        # Fresh memory is zero, which would hide a read of memory that was never written until an app meets it.
        if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
            libc.mallopt(_M_PERTURB, 0xBD)
        return str(MNN.version())

    def load(self, path: str, settings: dict[str, Any]) -> None:
        """Only note the path: a module is made for given outputs, which `run` names."""
        import MNN

        self._path, self._mode = path, {}
        if settings["precision"] == "fp16":
            self._mode["runtime_manager"] = MNN.nn.create_runtime_manager((_PRECISION_LOW,))
        self._modules: dict[tuple[str, ...], Any] = {}

    def run(self, feeds: dict[str, Any], names: list[str]) -> list[Any]:
        """Run the model. The first module serves all runs, as in an app: it has to survive a change of shape."""
        import MNN

        if tuple(names) not in self._modules:
            self._modules = dict(list(self._modules.items())[:1])
            self._modules[tuple(names)] = MNN.nn.load_module_from_file(self._path, list(feeds), names, **self._mode)
        results = self._modules[tuple(names)].forward([_variable(array) for array in feeds.values()])
        results = results if isinstance(results, list) else [results]
        if len(results) != len(names):
            raise RuntimeError("it gave no outputs")
        return [_array(result) for result in results]


class FarMnn(Mnn):
    """The runtime on a machine that has none of our files. It works in a temporary folder."""

    def cpu(self) -> str:
        return cpu_description()

    def append(self, name: str, data: bytes) -> None:
        with open(name, "ab") as file:
            file.write(data)

    def has_half_precision(self) -> bool:
        """Whether `Precision_Low` really rounds to 11 bits. The CPU must have that, and so must this build of MNN."""
        import MNN.expr as F

        x = F.placeholder([2], F.NCHW)
        y = F.multiply(x, x)
        x.name, y.name = "x", "y"
        F.save([y], "squares.mnn")
        probe = Mnn()
        probe.load("squares.mnn", {"precision": "fp16"})
        return bool(probe.run({"x": np.array([45, 47], np.float32)}, ["y"])[0].tolist() == [2025, 2208])


def _variable(array: Any) -> Any:
    import MNN.expr as F

    dtype = {"float32": F.float, "int32": F.int, "uint8": F.uint8, "int8": F.int8}[array.dtype.name]
    data = np.array(array, order="C")
    if data.size and data.dtype == np.int8:  # write() has no int8
        return F.const(data.ctypes.data, list(data.shape), F.NCHW, dtype)
    variable = F.placeholder(list(data.shape), F.NCHW, dtype)
    if data.size:
        variable.write(data)
    return variable


def _array(variable: Any) -> Any:
    import MNN.expr as F

    if variable.data_format == F.NC4HW4:
        variable = F.convert(variable, F.NCHW)
    shape, dtype = tuple(variable.shape), _STORAGE[str(variable.dtype)]
    if 0 in shape:
        return np.zeros(shape, dtype)
    if dtype == "int8":  # nor has read()
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(variable.ptr, None)
        return np.frombuffer(ctypes.string_at(address, int(np.prod(shape))), np.int8).reshape(shape)
    return np.array(variable.read()).reshape(shape)
