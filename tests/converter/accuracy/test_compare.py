import ml_dtypes
import numpy as np
import pytest

from onnx2mnn.converter.accuracy.compare import Tolerance, compare
from onnx2mnn.converter.verify.draws import check_distribution, find_dependent_pair
from onnx2mnn.schema.metadata import Draw

NAN, INF = float("nan"), float("inf")


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize("tolerance", [Tolerance(), Tolerance(atol=1e30), Tolerance(rel_l2=1e30)])
@pytest.mark.parametrize(("got", "want"), [(NAN, 1), (1, NAN), (INF, 1), (1, INF), (INF, -INF), (NAN, INF)])
def test_no_tolerance_lets_a_special_value_stand_for_another(got, want, tolerance):
    result = compare(floats(1, got), floats(1, want), tolerance)
    assert "first at [1]" in result.problem
    assert result.error == INF


def test_equal_special_values_agree():
    assert compare(floats(NAN, INF, -INF, 2), floats(NAN, INF, -INF, 2), Tolerance())[:3] == ("", 0, 0)


def test_shapes_and_kinds_of_type_must_be_equal():
    assert "shape [2, 1]" in compare(np.ones((2, 1)), np.ones(2), Tolerance()).problem
    assert "type" in compare(np.ones(2, np.int32), np.ones(2), Tolerance()).problem
    assert not compare(np.ones(2, np.int32), np.ones(2, bool), Tolerance()).problem
    assert not compare(floats(1), np.ones(1, ml_dtypes.bfloat16), Tolerance()).problem
    assert not compare(np.zeros((0, 3)), np.zeros((0, 3)), Tolerance()).problem


def test_the_floor_follows_the_largest_value_but_not_a_mask():
    assert not compare(floats(100, 0.019), floats(100, 0), Tolerance()).problem
    assert compare(floats(100, 0.021), floats(100, 0), Tolerance()).problem
    assert compare(floats(-1e30, 3), floats(-1e30, 0), Tolerance()).problem


def test_integers_are_exact_unless_atol_is_given():
    got, want = np.array([100_001]), np.array([100_000])
    assert compare(got, want, Tolerance()).problem
    assert compare(got, want, Tolerance(rel_l2=0.5)).problem
    assert not compare(got, want, Tolerance(atol=1)).problem


def test_figures_span_chunks():
    want = np.random.default_rng(0).standard_normal((3, 50_000))
    got = want.copy()
    got[2, 7] += 2
    result = compare(got, want, Tolerance())
    assert result.problem.startswith("1 of 150,000 values differ, first at [2, 7]")
    assert result.max_abs == pytest.approx(2)
    assert result.rel_l2 == pytest.approx(2 / np.linalg.norm(want))
    assert result.cosine == pytest.approx((got * want).sum() / np.linalg.norm(got) / np.linalg.norm(want))


NORMAL, UNIFORM = Draw("t", "", "n", "y", "normal", 1, 2), Draw("u", "", "m", "z", "uniform", -1, 3)


def test_draws_are_tested_against_their_distribution():
    rng = np.random.default_rng(0)
    for size in (1, 10, 20_000):
        assert not check_distribution(NORMAL, [rng.normal(1, 2, size)])
        assert not check_distribution(UNIFORM, [rng.uniform(-1, 3, size)])
    assert "not normal(1, 2)" in check_distribution(NORMAL, [rng.normal(1, 4, 2000)])
    assert "not uniform" in check_distribution(UNIFORM, [rng.uniform(0, 3, 2000)])
    assert "outside" in check_distribution(UNIFORM, [floats(3.5)])
    assert "finite" in check_distribution(NORMAL, [floats(NAN)])
    assert check_distribution(NORMAL._replace(b=0), [floats(1, 1.5)])
    assert not check_distribution(NORMAL._replace(b=0), [floats(1, 1)])


def test_shared_and_correlated_streams_are_found():
    x, y = np.random.default_rng(0).uniform(-1, 3, (2, 1000))
    assert find_dependent_pair([(UNIFORM, x), (UNIFORM, y)]) is None
    assert find_dependent_pair([(UNIFORM, x), (UNIFORM, x[:4])])
    assert find_dependent_pair([(UNIFORM, x), (UNIFORM, 2 - x)])
