"""The methods of `Builder` and `Value` that `docs/providers.md` calls stable."""

import math
import re
import sys
import types

import numpy as np
import pytest

import onnx2mnn
from onnx2mnn.provider import operator, random_normal, random_uniform
from tests import ROOT
from tests.harness.runtime import run_on_runtime
from tests.support import assert_close, model_of

# A provider's expression, and what it means in NumPy if that is not the same text. `x` is float32[n,4], `i` is
# int64[n,4] and `k` is the constant [2, 0].
EXPRESSIONS = {
    "b.const([x.rank, x.length(1), x.dtype == np.float32, *k.ints(), k.array()[0]])": "[2, 4, 1, 2, 0, 2]",
    "b.shape(x)": "x.shape",
    "b.iota(b.dim(x, 0) * 2 + b.dim(x, 1))": "np.arange(len(x) * 2 + 4)",
    "b.fill(b.dims(x), 1.5)": "np.full(x.shape, 1.5)",
    "b.const([1, 2], np.float32)": "[1.0, 2.0]",
    "b.cast(x, np.int32)": "x.astype(np.int32)",
    **dict.fromkeys(["x + 1", "1 + x", "x - 1", "1 - x", "x * x", "2 * x", "x / 2", "2 / x", "-x", "x ** 2"]),
    **dict.fromkeys(["i // 2", "7 // (i * i + 1)", "i % 3", "7 % (i * i + 1)", "x < 0.5", "x <= 0.5", "x > 0.5"]),
    **dict.fromkeys(["x >= 0.5", "(x > 0) & (i > 0)", "(x > 0) | (i > 0)", "(x > 0) ^ (i > 0)", "~(x > 0)"]),
    "i / 2": "np.trunc(i / 2).astype(int)",
    "b.equal(x, 0.5)": "x == 0.5",
    "b.not_equal(x, 0.5)": "x != 0.5",
    **{f"b.{name}(x)": f"np.{name}(x)" for name in ("abs", "exp", "square", "tanh", "floor", "ceil", "round")},
    **{f"b.{name}(x * x)": f"np.{name}(x * x)" for name in ("log", "sqrt")},
    **{f"b.unary('{name}', x)": f"np.{name}(x)" for name in ("sin", "cos")},
    "b.unary('erf', x)": "np.vectorize(math.erf)(x)",
    "b.sigmoid(x)": "1 / (1 + np.exp(-x))",
    "b.relu(x)": "np.maximum(x, 0)",
    "b.relu(x, slope=0.25)": "np.maximum(x, x / 4)",
    **{f"b.{call}": f"np.{call}" for call in ("minimum(x, -x)", "maximum(x, 0)", "clip(x, -1, 1)")},
    **{f"b.{call}": f"np.{call}" for call in ("where(i > 0, x, -x)", "argmax(x, 1)", "cumsum(x, 1)", "flip(x, 0)")},
    **{f"b.{call}": f"np.{call}" for call in ("reshape(x, [2, -1])", "transpose(x, [1, 0])", "tile(x, [2, 3])")},
    **{f"b.{call}": f"np.{call}" for call in ("concat([x, -x], 1)", "stack([x, -x], 1)", "pad(x, [(1, 0), (0, 2)])")},
    **{f"b.reduce('{name}', x, [1])": f"x.{name}(1)" for name in ("sum", "mean", "prod", "max", "min")},
    "b.reduce('sum', x, keep=True)": "x.sum(keepdims=True)",
    "b.softmax(x)": "np.exp(x) / np.exp(x).sum(-1, keepdims=True)",
    "b.matmul(x, b.transpose(x, [1, 0]))": "x @ x.T",
    "b.squeeze(b.unsqueeze(x, 0, 2), 0)": "x[:, None]",
    "b.expand(x, [2, *b.dims(x)])": "[x, x]",
    "b.split(x, 1, [1, 3])[1]": "x[:, 1:]",
    "b.slice(x, 1, 3, 0, -2)": "x[:, 3:0:-2]",
    "b.gather(x, k, 1)": "x[:, k]",
    "b.round(random_normal(b, b.dims(x), 5.0, 0.01))": "np.full(x.shape, 5.0)",
    "b.floor(random_uniform(b, b.dims(x), 2.25, 2.75))": "np.full(x.shape, 2.0)",
}


def test_every_name_that_the_manual_calls_stable_is_used_here():
    table = (ROOT / "docs/providers.md").read_text("utf-8").partition("## The builder")[2]
    used = " ".join(EXPRESSIONS)
    assert [name for name in re.findall(r"`[bx](\.\w+)", table) if name not in used] == []


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_a_provider_gets_the_right_values(expression, tmp_path):
    def transform(b, x, i, k):
        noise = {"random_normal": random_normal, "random_uniform": random_uniform}
        return eval(expression, {"np": np, "b": b, "x": x, "i": i, "k": k, **noise})

    def reference(x, i, k):
        return np.asarray(eval(EXPRESSIONS[expression] or expression, {"np": np, "math": math, "x": x, "i": i, "k": k}))

    provider = types.ModuleType("mine")
    provider.op = operator("Mine", inputs=dict.fromkeys("xik"), reference=reference)(transform)
    model = model_of("g (float[n,4] x, int64[n,4] i) => (y) { y = Mine (x, i, k) }", weights={"k": [2, 0]})
    x = np.float32([[0.5, -1.5, 2.5, -0.25], [1.75, 0.5, -3, 1], [-2.5, -1, -0.5, 3]])
    i = np.arange(-5, 7).reshape(3, 4)
    runs = [{"x": x[:rows], "i": i[:rows]} for rows in (3, 1)]
    path = onnx2mnn.convert(model, tmp_path / "model.mnn", providers=[provider]).path
    for got, feeds in zip(run_on_runtime(path, runs), runs, strict=True):
        assert_close(got["y"], reference(**feeds, k=np.array([2, 0])), expression)


def test_a_plug_in_is_found_by_its_entry_point(tmp_path, monkeypatch):
    info = tmp_path / "mine-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[onnx2mnn.providers]\nmine = my_plug_in\n")
    module = types.ModuleType("my_plug_in")
    module.op = operator("Mine", inputs={"x": None}, reference=lambda x: -x)(lambda b, x: -x)
    monkeypatch.setitem(sys.modules, "my_plug_in", module)
    monkeypatch.syspath_prepend(tmp_path)
    assert onnx2mnn.check(model_of("g (float[2] x) => (y) { y = Mine (x) }")).ok
