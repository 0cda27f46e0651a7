import numpy as np
import pytest

import onnx2mnn
from onnx2mnn.converter.samples.given import Sample, write_data_set
from tests.converter.verify.models import BUNDLED, as_foreign, converted, rewrite
from tests.support import model_of

NOISY = """g (float[n,500] x) => (float[n,500] y) {
    [noise] e = RandomNormalLike <scale = 2.0> (x) [jitter] u = RandomUniformLike (x) s = Add (e, u) y = Mul (x, s)
}"""
LOOP = """g (float[50] x) => (float[50] y) {
    y = Loop (count, go, x) <body = b (int64 i, bool c, float[50] a) => (bool d, float[50] z) {
        d = Identity (c) [noise] e = RandomUniformLike (a) z = Add (a, e)
    }>
}"""


@pytest.mark.parametrize("options", [{"mnn_engine": "mnn"}, BUNDLED])
def test_both_sides_get_the_same_draws(tmp_path, options):
    report = onnx2mnn.verify(*converted(tmp_path, NOISY), runs=1, **options)
    assert report.ok
    assert [(check.name, check.against) for check in report.checks] == [
        ("y", "onnx"),
        ("noise", "draws"),
        ("jitter", "draws"),
    ]


@pytest.mark.parametrize("node", ["y = Bernoulli (x)", "m = Multinomial <sample_size = 50> (x) y = Cast <to = 1> (m)"])
def test_operators_that_are_built_on_draws(tmp_path, node):
    files = converted(tmp_path, f"g (float[4,50] x) => (float[4,50] y) {{ {node} }}", random="seed-input")
    assert onnx2mnn.verify(*files, **BUNDLED).ok


def test_draws_in_a_loop_come_from_the_bundled_executor(tmp_path):
    report = onnx2mnn.verify(*converted(tmp_path, LOOP, {"count": np.int64(3), "go": np.True_}))
    assert (report.ok, report.engines["mnn"].name) == (True, "reference")
    assert "subgraph" in report.notes[1]


def test_draws_of_another_distribution_fail_though_the_outputs_agree(tmp_path):
    _, file = converted(tmp_path, NOISY)
    report = onnx2mnn.verify(model_of(NOISY.replace("2.0", "5.0")), file, runs=1, **BUNDLED)
    assert [check.status for check in report.checks] == ["pass", "fail", "pass"]


def test_another_converters_draws_are_found_by_name_or_it_is_never_a_pass(tmp_path):
    model, file = converted(tmp_path, NOISY)
    rewrite(file, as_foreign)
    assert onnx2mnn.verify(model, file, **BUNDLED).ok
    rewrite(file, lambda net: as_foreign(net, rename=["e"]))
    assert onnx2mnn.verify(model, file, **BUNDLED).exit_status == 3


def test_stored_outputs_count_only_where_the_draws_do_not(tmp_path):
    files, ones = converted(tmp_path, NOISY), np.ones((1, 500), np.float32)
    write_data_set(tmp_path / "loud", Sample("", {"x": ones}, {"y": ones}), [])
    report = onnx2mnn.verify(*files, inputs=tmp_path / "loud", **BUNDLED)
    assert report.ok
    assert "other random draws" in report.warnings[0]
    write_data_set(tmp_path / "quiet", Sample("", {"x": 0 * ones}, {"y": ones}), [])
    assert onnx2mnn.verify(*files, inputs=tmp_path / "quiet", **BUNDLED).status == "fail"
