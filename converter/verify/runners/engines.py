"""The program that runs a real engine, in a process of its own. It imports nothing of ours, so that it starts fast.

Requests and answers are pickled. They pass only between this process and its parent, over their own pipes.
"""

from __future__ import annotations

import ctypes
import os
import pickle
import sys
from typing import Any

import numpy as np

_M_PERTURB = -6
_STORAGE = {"dtype.float": "float32", "dtype.int": "int32", "dtype.uint8": "uint8", "dtype.int8": "int8"}


class OnnxRuntime:
    def start(self) -> str:
        import onnxruntime

        return str(onnxruntime.__version__)

    def load(self, model: str | bytes) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.enable_cpu_mem_arena = 4, False
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # some change values
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def run(self, feeds: dict[str, Any], names: list[str]) -> list[Any]:
        return list(self._session.run(names, feeds))


class Mnn:
    _module: Any = None
    _loaded: object = None

    def start(self) -> str:
        import MNN

        # Fresh memory is zero, which would hide a read of memory that was never written until an app meets it.
        if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
            libc.mallopt(_M_PERTURB, 0xBD)
        return str(MNN.version())

    def run(self, path: str, feeds: dict[str, Any], names: list[str]) -> list[Any]:
        """One module serves all runs, as in an app: it has to survive a change of shape."""
        import MNN

        if self._loaded != (path, names):
            self._module = self._loaded = None
            self._module, self._loaded = MNN.nn.load_module_from_file(path, list(feeds), names), (path, names)
        results = self._module.forward([_variable(array) for array in feeds.values()])
        results = results if isinstance(results, list) else [results]
        if len(results) != len(names):
            raise RuntimeError("it gave no outputs")
        return [_array(result) for result in results]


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


def serve(engine: object) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # MNN prints its errors to standard output
    while True:
        try:
            method, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            os._exit(0)
        try:
            answer = True, getattr(engine, method)(*arguments)
        except Exception as error:
            answer = False, str(error) or repr(error)
        if sys.platform != "win32":
            ctypes.CDLL(None).fflush(None)
        pickle.dump(answer, answers, protocol=5)
        answers.flush()
        del answer, arguments


if __name__ == "__main__":
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    serve({"onnxruntime": OnnxRuntime, "mnn": Mnn}[sys.argv[1]]())
