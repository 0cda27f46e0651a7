"""The standard's own operator tests, with every element type and with sequences and optionals."""

import importlib.util
import warnings

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from onnx2mnn.runtime_ref.onnx import OnnxExecutor

RANDOM = ("bernoulli", "training_dropout")
OUT_OF_SCOPE = ("adagrad", "adam", "momentum", "label_encoder")  # training, and a table of strings
NEEDS_PILLOW = () if importlib.util.find_spec("PIL") else ("image_decoder",)


def value(x):
    if isinstance(x, list | tuple):
        return [value(item) for item in x]
    return numpy_helper.to_array(x) if isinstance(x, TensorProto) else x if x is None else np.asarray(x)


def same(got, want):
    if want is None:
        return got is None
    if isinstance(want, list):
        return len(got) == len(want) and all(map(same, got, want))
    if want.dtype.kind in "OU":
        return got.tolist() == want.tolist()
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    rtol, atol = (2e-2, 1e-2) if "float16" in want.dtype.name else (1e-3, 1e-4) if want.dtype.kind == "f" else (0, 0)
    return np.allclose(got.astype(np.float64), want.astype(np.float64), rtol, atol, equal_nan=True)


def passes(test):
    executor, names = OnnxExecutor(test.model), [info.name for info in test.model.graph.input]
    return all(same(list(executor.run(dict(zip(names, value(x)))).values()), value(y)) for x, y in test.data_sets)


def test_the_standards_operator_tests_pass():
    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases()
    tests = [test for test in tests if not any(word in test.name for word in RANDOM + OUT_OF_SCOPE + NEEDS_PILLOW)]
    assert len(tests) > 2000
    assert [test.name for test in tests if not passes(test)] == []
