"""The real MNN runtime, in a child process that is replaced when it dies."""

import ctypes
import functools
import sys

import numpy as np

from tests.harness.child import ChildFailed, call_in_child

M_PERTURB = -6  # the option of glibc's mallopt that fills new allocations with a byte
MODES = {"fp16": {"precision": 2, "memory": 0}, "low-memory": {"precision": 0, "memory": 2}}
STORAGE = {"dtype.float": np.float32, "dtype.int": np.int32, "dtype.uint8": np.uint8, "dtype.int8": np.int8}
_NO_OUTPUTS = "the runtime returned no outputs"


def to_variable(array, dtype):
    import MNN.expr as F

    if array.dtype.kind in "iu" and array.dtype.itemsize >= 4:
        array = np.clip(array.astype(np.float64), -(2**31), 2**31 - 1)
    data = np.array(array, dtype=STORAGE[str(dtype)], order="C")
    if data.size and data.dtype == np.int8:  # write() has no int8
        return F.const(data.ctypes.data, list(data.shape), F.NCHW, dtype)
    variable = F.placeholder(list(data.shape), F.NCHW, dtype)
    if data.size:
        variable.write(data)
    return variable


def from_variable(variable):
    shape, dtype = tuple(variable.shape), STORAGE[str(variable.dtype)]
    if 0 in shape:
        return np.zeros(shape, dtype)
    if dtype is np.int8:  # nor has read()
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(variable.ptr, None)
        return np.frombuffer(ctypes.string_at(address, int(np.prod(shape))), np.int8).reshape(shape)
    return np.array(variable.read()).reshape(shape)


@functools.cache
def _make_gpu_manager(*config):
    """One manager for all files, since it keeps the kernels that it has compiled."""
    import MNN

    return MNN.nn.create_runtime_manager((dict(config),))


def _run_here(path, data_sets, mode="fp32", gpu=None):
    """One module for all data sets, as an app would use it."""
    import MNN

    if sys.platform == "linux":  # fresh memory is zero, which would hide reads of memory that was never written
        ctypes.CDLL(None).mallopt(M_PERTURB, 0xBD)
    info = MNN.nn.load_module_from_file(str(path), [], []).get_info()
    dtypes = {name: variable.dtype for name, variable in zip(info["inputNames"], info["inputs"])}
    config = {"backend": 0, "numThread": 1, **MODES.get(mode, {})}
    settings = {"runtime_manager": MNN.nn.create_runtime_manager((config,))} if mode in MODES else {}
    if gpu:
        settings = {"runtime_manager": _make_gpu_manager(*gpu.items(), ("precision", 2 if mode == "fp16" else 1))}
    settings["rearrange"] = mode == "rearranged"  # the weights are packed on loading, as the LLM engine has it
    module = MNN.nn.load_module_from_file(str(path), list(dtypes), info["outputNames"], **settings)
    runs = []
    for feeds in data_sets:
        results = module.forward([to_variable(np.asarray(feeds[name]), dtype) for name, dtype in dtypes.items()])
        results = results if isinstance(results, list) else [results]
        if len(results) != len(info["outputNames"]):
            if gpu:  # an error would end this process, and the next would have to build every kernel again
                return None
            raise RuntimeError(_NO_OUTPUTS)
        runs.append(dict(zip(info["outputNames"], map(from_variable, results))))
    return runs


def run_on_runtime(path, data_sets, mode="fp32", gpu=None, **how):
    """The outputs, by name, for each of `data_sets`. `how` has the keywords of `call_in_child`.

    Raises `ChildFailed` if the runtime fails, crashes or hangs.
    """
    if (runs := call_in_child("MNN", _run_here, str(path), data_sets, mode, gpu, **how)) is None:
        raise ChildFailed(_NO_OUTPUTS)
    return runs
