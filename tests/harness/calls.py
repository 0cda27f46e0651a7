"""Calls of the real runtime that `run_on_runtime` does not make: with optional inputs, and in turn on one session."""

import numpy as np

from tests.harness.child import call_in_child
from tests.harness.runtime import from_variable, to_variable


def _feed_here(path, data_sets):
    import MNN

    outputs = MNN.nn.load_module_from_file(path, [], []).get_info()["outputNames"]
    module, runs = MNN.nn.load_module_from_file(path, list(data_sets[0]), outputs), []
    for feeds in data_sets:
        arrays = map(np.asarray, feeds.values())
        results = module.forward(
            [to_variable(x, MNN.expr.float if x.dtype.kind == "f" else MNN.expr.int) for x in arrays]
        )
        runs.append(dict(zip(outputs, map(from_variable, results), strict=True)))
    return runs


def run_feeding(path, data_sets):
    """Like `run_on_runtime`, on a module whose inputs are those that the first data set names."""
    return call_in_child("MNN", _feed_here, str(path), data_sets)


def _repeat_here(path, data_sets, outputs):
    from tests.harness.session import Session

    session = Session(path, 1)
    return [session.run(feeds, outputs) for feeds in data_sets]


def run_on_one_session(path, data_sets, outputs):
    """`Session.run` for each of `data_sets` in turn."""
    return call_in_child("MNN", _repeat_here, str(path), data_sets, outputs)
