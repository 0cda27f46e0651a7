"""The bundled executor has every wrong value in the table of quirks, or says that it cannot reproduce it."""

import re

import numpy as np
import pytest

from onnx2mnn import verify
from onnx2mnn.converter.convert import convert_model
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.runtime_ref.mnn import MnnExecutor, RuntimeFault
from onnx2mnn.schema import params
from onnx2mnn.schema.enums import BinaryKind, ReduceKind
from onnx2mnn.schema.file import read_model
from onnx2mnn.transforms.options import Options
from onnx2mnn.transforms.pipeline import Pipeline
from onnx2mnn.transforms.target import Target
from tests.harness.runtime import run_on_runtime
from tests.runtime_ref.mnn.harness import check, noise, one_op, x86_only
from tests.support import assert_runs_close, feeds_for, model_of
from tests.transforms.backend.test_quirks import WITHOUT_ONNXRUNTIME, WRONG_VALUES

pytestmark = x86_only
ON_LINUX = [
    quirk
    for quirk in WRONG_VALUES
    if quirk.on.includes(Target()) and not (quirk.on.in_fast_math_builds or quirk.on.mode)
]
every_quirk = pytest.mark.parametrize("quirk", ON_LINUX, ids=lambda quirk: quirk.name)


def smallest_case(quirk, folder, *disabled):
    model = model_of(f"g {quirk.shown_by}", WITHOUT_ONNXRUNTIME.get(quirk.name, 21))
    path = convert_model(
        model, folder / "model.mnn", Options(**quirk.options), pipeline=Pipeline(frozenset(disabled))
    ).path
    return model, path, [feeds_for(model, given, seed) for seed, given in enumerate(quirk.at)]


def run_bundled(path, calls):
    executor = MnnExecutor(read_model(path))
    return [executor.run(feeds) for feeds in calls]


@every_quirk
def test_without_the_guard_it_gives_the_runtimes_values_or_names_the_fault(quirk, tmp_path):
    _, path, calls = smallest_case(quirk, tmp_path, quirk.name)
    try:
        results = run_bundled(path, calls)
    except RuntimeFault as fault:
        assert fault.op
    except CannotVerifyError as error:
        assert re.match(rf"\w+ op .*\({quirk.name}\)", str(error))
    else:
        assert_runs_close(results, run_on_runtime(path, calls), "MNN executor")


@every_quirk
def test_without_the_guard_the_file_does_not_verify(quirk, tmp_path):
    """It is strict, because a wrong last bit that a comparison shows is otherwise a near tie, on any engine."""
    model, path, calls = smallest_case(quirk, tmp_path, quirk.name)
    assert not verify(model, path, inputs=calls, onnx_engine="reference", mnn_engine="reference", strict=True).ok


@every_quirk
def test_with_the_guard_it_gives_the_runtimes_values(quirk, tmp_path):
    _, path, calls = smallest_case(quirk, tmp_path)
    assert_runs_close(run_bundled(path, calls), run_on_runtime(path, calls), "MNN executor")


def in_turn(graph, output, *operands):
    """Call one executor with each tuple of operands, and return the last result."""
    executor = graph.executor(output)
    return [executor.run(dict(zip(graph.feeds, arrays)))[output] for arrays in operands][-1]


def test_a_product_keeps_the_pairing_of_an_earlier_call():
    paired, broadcast = (noise(2, 3, 2, 2), noise(2, 3, 2, 2)), (noise(2, 3, 2, 2), noise(1, 3, 2, 2))
    graph, (y,) = one_op("MatMul", params.MatMul(), *broadcast)
    graph.check(y)
    np.testing.assert_allclose(in_turn(graph, y, broadcast, paired), np.matmul(*paired), atol=1e-5)
    with pytest.raises(CannotVerifyError, match="matmul-batch-pairing"):
        in_turn(graph, y, paired, broadcast)


def test_a_comparison_that_broadcasts_only_in_a_later_call_is_not_trusted():
    same, broadcast = (-abs(noise(3, 4)), -abs(noise(3, 4, seed=1))), (-abs(noise(1, 4)), -abs(noise(3, 4)))
    graph, (y,) = one_op("BinaryOp", params.Binary(kind=BinaryKind.GREATER), *broadcast)
    np.testing.assert_array_equal(graph.check(y)[0], np.greater(*broadcast))
    with pytest.raises(CannotVerifyError, match="broadcast-compares-bits"):
        in_turn(graph, y, same, broadcast)


@pytest.mark.parametrize("kind", ["LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL"])
@pytest.mark.parametrize("shapes", [((25,), (25,)), ((25,), ()), ((5, 1), (1, 5)), ((5,), (5, 5))], ids=str)
def test_comparisons_of_negative_numbers_and_zeros(kind, shapes):
    values = np.float32([-2, -1, -0.0, 0, 1])
    a, b = np.resize(values, shapes[0]), np.resize(values.repeat(5) if 25 in shapes[1] else values, shapes[1])
    check("BinaryOp", params.Binary(kind=BinaryKind[kind]), a, b)


@pytest.mark.parametrize("kind", [ReduceKind.SUM, ReduceKind.MEAN])
@pytest.mark.parametrize("inner", [1, 3, 4])
def test_long_sums_drift_as_on_the_runtime(kind, inner):
    check("Reduction", params.Reduction(kind=kind, axes=[0]), np.full((300_000, inner), 0.7, np.float32), rtol=1e-6)


@pytest.mark.parametrize("size", [3, 7, 41])
def test_window_averages_have_the_runtimes_last_bit(size):
    table = params.Pool(kind=1, kernel_x=size, kernel_y=size, stride_x=1, stride_y=2, pad_x=1, pad_y=1, ceil=False)
    check("Pooling", table, np.ones((1, 2, size + 3, size + 3), np.float32), rtol=0, atol=0)


def test_a_reduction_of_several_empty_axes_is_not_trusted():
    graph, (y,) = one_op("Reduction", params.Reduction(kind=ReduceKind.SUM, axes=[0, 1]), noise(0, 2, 3))
    with pytest.raises(CannotVerifyError, match="reduce-empty-axis"):
        graph.run(y)
