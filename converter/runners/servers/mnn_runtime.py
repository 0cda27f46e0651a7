"""Serves the MNN runtime."""

from __future__ import annotations

import ctypes
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from .machine import Timed, describe_cpu

_M_PERTURB = -6
_STORAGE = {"dtype.float": "float32", "dtype.int": "int32", "dtype.uint8": "uint8", "dtype.int8": "int8"}
_TYPES = {np.dtype(name).char: kind.partition(".")[2] for kind, name in _STORAGE.items()}
_NORMAL, _HIGH, _LOW = range(3)
_BACKENDS = {
    "cpu": (0, 0),
    "metal": (1, 0),
    "opencl": (3, 1),
    "opencl-buffers": (3, 65),
    "opencl-images": (3, 129),
    "vulkan": (7, 1),
}
"""Each backend's forward type, and the mode that a GPU takes in place of a count of threads: its memory, untuned."""
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 200
_BACKEND_IN_USE = 2


def make_config(backend: str, precision: str, threads: int) -> dict[str, int]:
    """Return the settings of a session or a runtime manager."""
    kind, gpu_mode = _BACKENDS[backend]
    mode = _LOW if precision == "fp16" else _HIGH if kind else _NORMAL
    return {"backend": kind, "precision": mode, "memory": 0, "numThread": gpu_mode or threads}


class Mnn(Timed):
    def start(self) -> str:
        import MNN

        # Fresh memory is zero, which would hide a read of memory that was never written until an app meets it.
        _fill_fresh_memory(0xBD)
        return str(MNN.version())

    def load(self, path: str, settings: dict[str, Any]) -> None:
        """Note the path, but load nothing yet: a module is made for given outputs, which `run` names."""
        import MNN

        if sys.platform == "win32" and not path.isascii():  # MNN would open a look-alike in the ANSI code page
            folder, path = os.path.split(path)
            os.chdir(folder)
        self._path, self._mode = path, {}
        threads = settings.get("threads")
        self._config = make_config(settings.get("backend", "cpu"), settings["precision"], threads or 1)
        # Without a manager, a module takes four threads whatever it is told.
        if threads or self._config["precision"] or self._config["backend"]:
            self._mode["runtime_manager"] = MNN.nn.create_runtime_manager((self._config,))
        if threads:
            _fill_fresh_memory(0)
        self._modules: dict[object, Any] = {}

    def run(self, feeds: dict[str, Any], names: list[str]) -> list[Any]:
        """Run the model. The first module serves all runs, as in an app: it has to survive a change of shape."""
        import MNN

        key = tuple(feeds), tuple(names)
        if key not in self._modules:
            self._modules = dict(list(self._modules.items())[:1])
            self._modules[key] = MNN.nn.load_module_from_file(self._path, list(feeds), names, **self._mode)
        results = self._modules[key].forward([to_variable(array) for array in feeds.values()])
        results = results if isinstance(results, list) else [results]
        if len(results) != len(names):
            raise RuntimeError("it gave no outputs")
        return [to_array(result) for result in results]

    def has_backend(self, backend: str) -> bool:
        """Tell whether a session really gets this backend. The build must have it, and its driver must start."""
        import MNN

        kind, mode = _BACKENDS[backend]
        with _save_squares() as path:
            interpreter = MNN.Interpreter(path)
            session = interpreter.createSession({"backend": kind, "numThread": mode or 1})
            return bool(interpreter.getSessionInfo(session, _BACKEND_IN_USE) == kind)

    def has_half_precision(self, backend: str = "cpu") -> bool:
        """Tell whether `Precision_Low` really rounds to 11 bits.

        The processor must have that, and so must this build of MNN.
        """
        with _save_squares() as path:
            probe = Mnn()
            probe.load(path, {"precision": "fp16", "backend": backend})
            return bool(
                probe.run({"x": np.array([45, 47], np.float32)}, ["y"])[0].tolist() in ([2025, 2208], [2025, 2210])
            )

    def _open(self, feeds: dict[str, Any], names: list[str]) -> Callable[[], object]:
        import MNN

        module = MNN.nn.load_module_from_file(self._path, list(feeds), names, **self._mode)
        variables = [to_variable(array) for array in feeds.values()]

        def call() -> dict[str, Any]:
            if len(results := module.forward(variables)) != len(names):
                raise RuntimeError("it gave no outputs")
            for result in results if self._config["backend"] else ():  # which waits for the GPU
                to_array(result)
            return dict(zip(names, results))

        return call

    def time_commands(self, feeds: dict[str, Any], seconds: float) -> list[tuple[str, str, float]]:
        """Return the name, type and median seconds of each command in a call.

        Only the Session API reports its commands. It raises if a session cannot do what the module of `time_first_call`
        does.
        """
        import MNN

        results: Any = self._call()
        shapes = {name: list(result.shape) for name, result in results.items()}
        del self._call, results  # a small board may lack the memory for both
        interpreter = MNN.Interpreter(self._path)
        interpreter.setExternalFile(self._path + ".weight")
        session = interpreter.createSession(self._config)
        inputs = interpreter.getSessionInputAll(session)
        for name, tensor in inputs.items():
            interpreter.resizeTensor(tensor, feeds[name].shape)
        interpreter.resizeSession(session)
        rounds: list[list[tuple[str, str, float]]] = []
        start, end = 0.0, time.perf_counter() + seconds

        def before(*_: object) -> bool:
            nonlocal start
            start = time.perf_counter()
            return True

        def after(_: object, command: Any) -> bool:
            taken = time.perf_counter() - start
            rounds[-1].append((command.getName(), command.getType().strip(), taken))
            return True

        while len(rounds) < _FEWEST_ROUNDS or (time.perf_counter() < end and len(rounds) < _MOST_ROUNDS):
            for name, tensor in inputs.items():
                if feeds[name].size:
                    tensor.copyFrom(_to_tensor(feeds[name]))
            rounds.append([])
            if interpreter.runSessionWithCallBackInfo(session, before, after):
                raise RuntimeError("the session failed")
        if any(list(interpreter.getSessionOutput(session, name).getShape()) != shapes[name] for name in shapes):
            raise RuntimeError("the session gave other shapes")
        return [(same[0][0], same[0][1], float(np.median([row[2] for row in same]))) for same in zip(*rounds)]


class FarMnn(Mnn):
    """Serves the runtime on a machine that has none of our files. It works in a temporary folder."""

    def cpu(self) -> str:
        return describe_cpu()

    def append(self, name: str, data: bytes) -> None:
        with open(name, "ab") as file:
            file.write(data)


@contextmanager
def _save_squares() -> Iterator[str]:
    """Give the path of a model that squares two floats."""
    import MNN.expr as F

    x = F.placeholder([2], F.NCHW)
    y = F.multiply(x, x)
    x.name, y.name = "x", "y"
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        F.save([y], "squares.mnn")
        if sys.platform == "win32":  # there it writes the file in text mode
            Path("squares.mnn").write_bytes(Path("squares.mnn").read_bytes().replace(b"\r\n", b"\n"))
        yield "squares.mnn"


def _fill_fresh_memory(byte: int) -> None:
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_PERTURB, byte)


def _to_tensor(array: Any) -> Any:
    """Convert an array for the Session API. It has no int8, whose bytes pass as uint8."""
    import MNN

    kind = {"float32": MNN.Halide_Type_Float, "int32": MNN.Halide_Type_Int}.get(array.dtype.name, MNN.Halide_Type_Uint8)
    data = np.ascontiguousarray(array).ravel().view(np.uint8 if array.itemsize == 1 else array.dtype)
    return MNN.Tensor(array.shape, kind, data, MNN.Tensor_DimensionType_Caffe)


def to_variable(array: Any, earlier: Any = None) -> Any:
    """Copy an array to MNN: into the `earlier` variable, if there is one of its shape. New memory costs a resize."""
    import MNN.expr as F

    shape, dtype = list(array.shape), getattr(F, _TYPES[array.dtype.char])
    if array.size and array.dtype.char == "b":  # write() has no int8
        data = np.ascontiguousarray(array)
        return F.const(data.ctypes.data, shape, F.NCHW, dtype)
    variable = earlier if earlier is not None and earlier.shape == shape else F.placeholder(shape, F.NCHW, dtype)
    if array.size:
        variable.write(array)
    return variable


def to_array(variable: Any) -> Any:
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
