"""MNN's smallest build, which is compiled from its source. `mini.cpp` is our way into it."""

import atexit
import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.harness.child import call_in_child

LIBRARY = os.environ.get("ONNX2MNN_MINI_LIBRARY")


@functools.cache
def _interface():
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    source, built = Path(__file__).with_suffix(".cpp"), os.path.join(folder, "mini.so")
    flags = ["-shared", "-fPIC", "-I", os.environ["ONNX2MNN_MNN_INCLUDE"], f"-Wl,-rpath,{Path(LIBRARY).parent}"]
    subprocess.run(["c++", *flags, source, LIBRARY, "-o", built], check=True)
    return built


def _run_here(interface, path, data_sets, names):
    mini = ctypes.CDLL(interface)
    mini.load.restype = ctypes.c_bool
    ctypes.CDLL(None).mallopt(-6, 0xBD)  # fresh memory is zero, which would hide reads of what was never written

    def blank(name, is_input):
        count = mini.describe(name.encode(), is_input, numbers := (ctypes.c_int * 16)())
        return np.zeros(numbers[2:count], f"{'iuf'[numbers[0]]}{numbers[1] // 8}") if count else None

    def move(function, name, array):
        if array.size:
            function(name.encode(), ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes))
        return array

    if not mini.load(os.fsencode(path)):
        raise RuntimeError("it does not load")
    runs = []
    for feeds in data_sets:
        for name, data in feeds.items():
            if (array := blank(name, True)) is not None:  # a session drops an input that nothing reads
                array[...] = np.clip(data, -(2**31), 2**31 - 1) if data.dtype == np.int64 else data
                move(mini.feed, name, array)
        if status := mini.run():
            raise RuntimeError(f"the session failed with status {status}")
        runs.append({name: move(mini.fetch, name, blank(name, False)) for name in names})
    return runs


def run_on_mini(path, data_sets, names):
    """The outputs called `names`, for each of `data_sets`."""
    return call_in_child("ctypes", _run_here, _interface(), str(path), data_sets, list(names), quiet=True)
