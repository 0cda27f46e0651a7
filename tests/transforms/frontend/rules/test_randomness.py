"""Random operators on the real runtime. Its streams and our hash are fixed, so the statistics never vary."""

import itertools
import math

import numpy as np
import pytest

from onnx2mnn.converter.convert import check_model, convert_model
from onnx2mnn.runtime_ref.mnn import MnnExecutor
from onnx2mnn.schema.file import read_model
from onnx2mnn.schema.metadata import metadata_of
from onnx2mnn.transforms.frontend.lib.noise import threefry
from onnx2mnn.transforms.options import Options
from tests.harness.runtime import run_on_runtime
from tests.support import assert_converts, assert_refused, feeds_for, model_of, op_counts

N = 20000
NOISE = 4.5 / math.sqrt(N)
modes = pytest.mark.parametrize("mode", ["native", "seed-input"])


@pytest.fixture
def sample(tmp_path):
    def run(text, mode, *runs, seeds=(7,), **weights):
        model = model_of(text, weights=weights)
        run.path = convert_model(model, tmp_path / "model.mnn", Options(random=mode)).path
        run.net = read_model(run.path).net
        feeds = [feeds_for(model, {"N": N} | given) for given in runs or [{}]]
        return run_on_runtime(run.path, [f | {"seed": np.array([seed], np.int32)} for f in feeds for seed in seeds])

    return run


def assert_distributed(x, cdf):
    """Kolmogorov and Smirnov's test, at a level of about 1e-4."""
    x = np.sort(x.ravel())
    assert np.abs(cdf(x) - np.arange(0.5, len(x)) / len(x)).max() < 2.2 / math.sqrt(len(x))


def normal_cdf(mean, scale):
    return np.vectorize(lambda x: (1 + math.erf((x - mean) / scale / math.sqrt(2))) / 2)


def assert_independent(rows):
    """No row correlates with another at any shift, nor do their squares; nor with itself at any shift but 0."""
    for power in (1, 2):
        centred = [(row - row.mean()) ** power for row in rows]
        spectra = [np.fft.rfft((row - row.mean()) / row.std()) for row in centred]
        for a, z in itertools.combinations_with_replacement(spectra, 2):
            correlations = np.fft.irfft(a * z.conj()) / len(rows[0])
            assert np.abs(correlations[int(a is z) :]).max() < 6.5 / math.sqrt(len(rows[0]))


@modes
def test_distributions(sample, mode):
    text = f"""g (int64[N,1] x) => (u, n, ul, nl) {{
        u = RandomUniform <shape = [2, {N // 2}], low = -2.0, high = 6.0> ()
        n = RandomNormal <shape = [{N + 1}], mean = 3.0, scale = 0.5, seed = 1.5> ()
        ul = RandomUniformLike <dtype = 1> (x)
        nl = RandomNormalLike <dtype = 11> (x) }}"""
    (got,) = sample(text, mode)
    assert [got[name].shape for name in got] == [(2, N // 2), (N + 1,), (N, 1), (N, 1)]
    assert got["u"].min() >= -2 and got["u"].max() < 6
    assert_distributed(got["u"], lambda x: (x + 2) / 8)
    assert_distributed(got["n"], normal_cdf(3, 0.5))
    assert_distributed(got["ul"], lambda x: x)
    assert_distributed(got["nl"], normal_cdf(0, 1))
    draws = [(draw.output, draw.distribution, draw.a, draw.b) for draw in metadata_of(sample.net).draws]
    assert draws[:2] == [("u", "uniform", -2, 6), ("n", "normal", 3, 0.5)]


@modes
def test_many_nodes_are_independent_at_a_bounded_cost(sample, mode):
    kinds = ["RandomNormalLike", "RandomUniformLike <seed = 3.0>"] * 6
    nodes = " ".join(f"y{i} = {kind} (x)" for i, kind in enumerate(kinds))
    (got,) = sample(f"g (float[N] x) => ({', '.join(f'y{i}' for i in range(12))}) {{ {nodes} }}", mode)
    assert_independent(list(got.values()))
    counts = op_counts(sample.net)
    assert counts["RandomNormal"] == counts["RandomUniform"] == (4 if mode == "native" else 0)


@modes
def test_seed_attributes_give_different_draws(sample, mode):
    text = "g () => (y) {{ y = RandomUniform <shape = [50], seed = {}> () }}"
    draws = [sample(text.format(seed), mode)[0]["y"] for seed in (0.0, 1.0, 2.0, 1.5, -1.0)]
    assert all((a != z).all() for a, z in itertools.combinations(draws, 2))


@modes
@pytest.mark.parametrize("trips", ["n", "three"])
def test_each_iteration_of_nested_loops_draws_anew(sample, mode, trips):
    text = f"""g (float[N] x, int64 n, bool flag) => (y) {{
        y = Loop ({trips}, "") <body = outer (int64 i, bool c) => (c, rows) {{
            rows = Loop ({trips}, "") <body = inner (int64 j, bool d) => (d, row) {{
                row = If (flag) <then_branch = a () => (r) {{ r = RandomNormalLike (x) }},
                                 else_branch = z () => (r) {{ r = Neg (x) }}> }}> }}> }}"""
    (got,) = sample(text, mode, {"n": 3, "flag": True}, three=np.int64(3))
    assert_independent(list(got["y"].reshape(9, N)))
    assert_distributed(got["y"][0], normal_cdf(0, 1))
    assert len(metadata_of(sample.net).draws) == 1


def test_each_seed_input_gives_fresh_reproducible_noise(sample):
    seeds = (0, 1, 2, -1, 2**31 - 1, 0)
    runs = [run["y"] for run in sample("g (float[N] x) => (y) { y = RandomNormalLike (x) }", "seed-input", seeds=seeds)]
    assert_independent(runs[:-1])
    assert (runs[0] == runs[-1]).all()
    assert [(port.name, port.onnx_type, port.shape) for port in metadata_of(sample.net).inputs][1] == ("seed", 6, [1])
    feeds = {"x": np.zeros(N, np.float32), "seed": np.array([1], np.int32)}
    np.testing.assert_allclose(MnnExecutor(read_model(sample.path)).run(feeds)["y"], runs[1], atol=1e-5)


@pytest.mark.parametrize(
    "ports",
    ["(float[2] seed) => (y) { y = RandomNormalLike (seed) }", "() => (seed) { seed = RandomNormal <shape = [2]> () }"],
)
def test_a_model_that_uses_the_name_seed_is_refused(ports):
    assert_refused(f"g {ports}", "already uses that name", random="seed-input")


@modes
def test_only_the_native_mode_warns_and_only_once(mode):
    model = model_of("g (float[N] x) => (y, z) { y = RandomNormalLike (x)  z = RandomUniformLike (x) }")
    result = check_model(model, Options(random=mode))
    assert [len(note.nodes) for note in result.notes if note.topic == "random"] == ([2] if mode == "native" else [])
    assert not result.needs_module_api


@modes
def test_empty_scalar_and_degenerate_draws(sample, mode):
    text = """g (float[N,2] x, float s) => (y, one, flat, still) {
        y = RandomNormalLike (x)  one = RandomUniformLike (s)
        flat = RandomUniformLike <low = 2.0, high = 2.0> (x)
        still = RandomNormalLike <mean = 4.0, scale = 0.0> (x) }"""
    for size, got in zip((0, 3, 0, 1), sample(text, mode, {"N": 0}, {"N": 3}, {"N": 0}, {"N": 1})):
        assert got["y"].shape == (size, 2) and got["one"].shape == () and 0 <= got["one"] < 1
        assert (got["flat"] == 2).all() and (got["still"] == 4).all()


@modes
def test_a_draw_of_unknown_rank(sample, mode):
    text = "g (float[N,M] x) => (y) { s = Squeeze (x)  y = RandomNormalLike (s) }"
    assert [got["y"].shape for got in sample(text, mode, {"N": 4, "M": 1}, {"N": 2, "M": 3})] == [(4,), (2, 3)]


@modes
def test_bernoulli_gives_one_with_probability_p(sample, mode):
    p = np.tile([0, 0.2, 0.9, 1], (N, 1))
    (got,) = sample("g (float[N,4] p) => (y) { y = Bernoulli <dtype = 7> (p) }", mode, {"p": p})
    np.testing.assert_allclose(got["y"].mean(0), p[0], atol=NOISE / 2)
    assert not got["y"][:, 0].any() and got["y"][:, 3].all()


@modes
@pytest.mark.parametrize("classes", ["4", "C"])
def test_multinomial_follows_the_softmax(sample, mode, classes):
    p = np.array([[0.1, 0.2, 0.3, 0.4], [0, 0.5, 0.5, 0]])
    text = f"g (float[B,{classes}] x) => (y) {{ y = Multinomial <sample_size = {N}> (x) }}"
    (got,) = sample(text, mode, {"x": np.where(p > 0, np.log(p + 1e-30) + 2, -np.inf)})
    shares = np.array([np.bincount(row, minlength=4) for row in got["y"]]) / N
    np.testing.assert_allclose(shares, p, atol=NOISE / 2)
    assert not shares[p == 0].any()


@modes
def test_dropout_with_computed_flags(sample, mode):
    text = "g (float[N] x, float ratio, bool training) => (y, mask) { y, mask = Dropout (x, ratio, training) }"
    runs = [{"x": np.full(N, 3), "ratio": ratio, "training": on} for ratio, on in ((0.25, 1), (0.25, 0), (0, 1))]
    dropped, *kept = sample(text, mode, *runs)
    assert abs(dropped["mask"].mean() - 0.75) < NOISE / 2
    np.testing.assert_allclose(dropped["y"], dropped["mask"] * 4.0, rtol=1e-6)
    assert all(got["mask"].all() and (got["y"] == 3).all() for got in kept)


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ("Dropout <ratio = 0.3> (x)", 7),
        ("Dropout (x)", 10),
        ("Dropout (x, half, no)", 13),
        ("Dropout (x, zero, yes)", 22),
    ],
)
def test_dropout_that_drops_nothing_draws_nothing(node, opset):
    weights = {"half": np.float32(0.5), "zero": np.float32(0), "yes": np.True_, "no": np.False_}
    text = f"g (float[N,2] x) => (y, mask) {{ y, mask = {node} }}"
    why = "Before opset 12, its mask says that nothing was kept." if opset < 12 else ""
    assert not metadata_of(assert_converts(text, opset=opset, weights=weights, onnxruntime_fails=why)).draws


@pytest.mark.parametrize(
    "node",
    [
        "RandomNormal <shape = [-1]> ()",
        "RandomNormal <shape = [2], dtype = 6> ()",
        "RandomUniform <shape = [100000, 100000]> ()",
        "Multinomial <sample_size = -1> (x)",
        "Multinomial <dtype = 1> (x)",
    ],
)
def test_invalid_nodes_are_refused(node):
    assert_refused(f"g (float[2,2] x) => (y) {{ y = {node} }}")


def test_the_hash_gives_threefry_s_known_answer():
    zeros = (np.zeros(1, np.int32),) * 2
    assert np.concatenate(threefry(zeros, zeros)).view(np.uint32).tolist() == [0x9D1C5EC6, 0x8BD50731]
