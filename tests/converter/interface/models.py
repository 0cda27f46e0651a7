"""Small models with state."""

import numpy as np

from tests.support import model_of

STREAM = """g (float[N,8] x, float[N,8] state) => (float[N,1] y, float[N,8] after) {
    a = MatMul(state, w) s = Add(a, x) after = Tanh(s) y = ReduceMax(after, last) }"""
CACHE = """g (float[1,T,4] x, float[1,past,4] past_0, float[1,past,4] past_1)
    => (float[1,1,4] y, float[1,total,4] present_0, float[1,total,4] present_1) <int64[1] time = {1}> {
    present_0 = Concat<axis=1>(past_0, x) n = Neg(x) present_1 = Concat<axis=1>(past_1, n)
    p = Mul(present_0, present_1) y = ReduceSum(p, time) }"""
SUM = """g (float[1,64] x, float[1,64] state) => (float[1,64] y, float[1,64] after) {
    a = MatMul(x, w) after = Add(a, state) y = Sin(after) }"""
"""Its state is a running sum, so that an error which is small in each step builds up."""


def stream(seed=0):
    weight = np.random.default_rng(seed).normal(0, 0.2, (8, 8)).astype(np.float32)
    return model_of(STREAM, weights={"w": weight, "last": np.int64([-1])})


def running_sum():
    return model_of(SUM, weights={"w": np.random.default_rng(0).normal(0, 0.1, (64, 64)).astype(np.float32)})


def frames(count, *shape):
    return list(np.random.default_rng(1).normal(size=(count, *shape)).astype(np.float32))


def run_in_sequence(model, calls, **start):
    """ONNX Runtime's first output for each call. The later outputs are fed back to the inputs in `start`."""
    import onnxruntime

    session, results = onnxruntime.InferenceSession(model.SerializeToString()), []
    for feeds in calls:
        y, *state = session.run(None, feeds | start)
        start = dict(zip(start, state))
        results.append(y)
    return results
