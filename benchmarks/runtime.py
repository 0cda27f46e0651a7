"""The real MNN runtime, in a child process that is replaced when it dies."""

import ctypes
import functools
import os
import pickle
import subprocess
import sys
import threading

import numpy as np

M_PERTURB = -6  # the option of glibc's mallopt that fills new allocations with a byte
STORAGE = {"dtype.float": np.float32, "dtype.int": np.int32, "dtype.uint8": np.uint8, "dtype.int8": np.int8}


class RuntimeFailed(AssertionError):
    pass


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


def run_here(path, data_sets):
    """One module for all data sets, as an app would use it."""
    import MNN

    info = MNN.nn.load_module_from_file(str(path), [], []).get_info()
    dtypes = {name: variable.dtype for name, variable in zip(info["inputNames"], info["inputs"])}
    module = MNN.nn.load_module_from_file(str(path), list(dtypes), info["outputNames"])
    runs = []
    for feeds in data_sets:
        results = module.forward([to_variable(np.asarray(feeds[name]), dtype) for name, dtype in dtypes.items()])
        results = results if isinstance(results, list) else [results]
        if len(results) != len(info["outputNames"]):
            raise RuntimeFailed("the runtime returned no outputs")
        runs.append(dict(zip(info["outputNames"], map(from_variable, results))))
    return runs


def _serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the runtime prints its errors to standard output
    if sys.platform == "linux":  # fresh memory is zero, which would hide reads of memory that was never written
        ctypes.CDLL(None).mallopt(M_PERTURB, 0xBD)
    while sys.stdin.buffer.peek(1):
        try:
            answer = run_here(*pickle.load(sys.stdin.buffer))
        except Exception as error:
            answer = repr(error)
        pickle.dump(answer, answers)
        answers.flush()


@functools.cache
def _worker(python):
    return subprocess.Popen([python, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def run_on_runtime(path, data_sets, timeout=120, python=sys.executable):
    """The outputs, by name, for each of `data_sets`, from the MNN that is installed for `python`."""
    process = _worker(python)
    watchdog = threading.Timer(timeout, process.kill)
    watchdog.start()
    try:
        pickle.dump((str(path), data_sets), process.stdin)
        process.stdin.flush()
        answer = pickle.load(process.stdout)
    except (EOFError, OSError, pickle.UnpicklingError):
        answer = f"the runtime died or hung, and ended with status {process.wait()}"
    finally:
        watchdog.cancel()
    if isinstance(answer, str):
        process.kill()
        _worker.cache_clear()
        raise RuntimeFailed(answer)
    return answer


if __name__ == "__main__":
    _serve()
