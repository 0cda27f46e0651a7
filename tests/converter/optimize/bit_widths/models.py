"""Small models with inputs that are correlated, as real ones are, and the error of their files on the runtime."""

import numpy as np

from tests.harness.runtime import run_on_runtime
from tests.support import model_of, run_onnxruntime


def weights(**shapes):
    rng = np.random.default_rng(1)
    return {name: (rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))).astype("f4") for name, shape in shapes.items()}


def network(**changed):
    """Every kind of convolution. `faint` reaches the output at a hundredth of the strength of the others."""
    text = """g (float[1, 16, 8, n] x) => (y) <float small = {0.01}> {
        [first] a = Conv <pads=[1, 1, 1, 1]> (x, wa) r = Relu(a)
        [depthwise] d = Conv <group=64, pads=[1, 1, 1, 1]> (r, wd)
        [strong] s = Conv(d, ws) [faint] f = Conv(d, wf) t = Tanh(f) q = Mul(t, small) sum = Add(s, q) u = Relu(sum)
        [groups] p = Conv <group=2> (u, wg) [up] y = ConvTranspose <strides=[2, 2]> (p, wt) }"""
    shapes = {"wa": (64, 16, 3, 3), "wd": (64, 1, 3, 3), "ws": (128, 64, 1, 1), "wg": (32, 64, 1, 1)}
    return model_of(text, weights=weights(**shapes, wf=(128, 64, 1, 1), wt=(32, 8, 2, 2)) | changed)


def images(count, seed=0):
    """Three patterns of channels make up nearly all of each."""
    rng, patterns = np.random.default_rng(seed), np.random.default_rng(9).normal(size=(16, 3))
    draws = (np.einsum("cp,bphw->bchw", patterns, rng.normal(size=(1, 3, 8, 6 + n % 3))) for n in range(count))
    return [{"x": (x + 1 + 0.05 * rng.normal(size=x.shape)).astype("f4")} for x in draws]


def encoder():
    """A table, a constant that is added, and a product."""
    text = (
        "g (int64[48] x) => (y) { [table] e = Gather(t, x) [add] s = Add(e, p) h = Tanh(s) [dense] y = MatMul(h, w) }"
    )
    return model_of(text, weights=weights(t=(300, 96), p=(48, 96), w=(96, 64)))


def tokens(count, seed=0):
    return [{"x": row} for row in np.random.default_rng(seed).integers(0, 300, (count, 48))]


def error_of(path, model, samples, run=run_on_runtime):
    pairs = [(got["y"], want["y"]) for got, want in zip(run(path, samples), run_onnxruntime(model, samples))]
    gaps = sum(np.square(got - want, dtype="f8").sum() for got, want in pairs)
    return float(np.sqrt(gaps / sum(np.square(want - want.mean(), dtype="f8").sum() for _, want in pairs)))


def said(done):
    return "\n".join(note.text for note in done.notes)
