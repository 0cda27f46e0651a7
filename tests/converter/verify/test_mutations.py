"""The mutation benchmark, on one small model."""

from argparse import Namespace
from contextlib import closing

import numpy as np

from benchmarks.mutations import run_trials
from onnx2mnn.converter.runners.real import start_engine
from tests.harness.folders import write_case
from tests.support import model_of

TEXT = """g (float[3,4] x) => (y) {
    a = MatMul (x, w) b = LeakyRelu <alpha = 0.1> (a) c = Sub (b, k) d = Softmax <axis = 1> (c) y = Div (d, k)
}"""


def test_planted_faults_are_caught_and_named(tmp_path):
    model = model_of(TEXT, weights={"w": (4, 4), "k": np.float32(2)})
    write_case(tmp_path / "case", model, [{"x": np.random.default_rng(0).normal(0, 1, (3, 4)).astype("f")}])
    options = Namespace(seed=0, engines="bundled", per_small=14)
    with closing(start_engine("onnxruntime", 60)) as runner:
        clean, *faults = run_trials(tmp_path / "case", runner, tmp_path, options)
    assert clean[:2] == ("unmutated", "pass")
    assert len({kind for kind, _, _ in faults}) == 7
    assert {result for _, result, _ in faults} <= {"named", "in span", "no change"}
