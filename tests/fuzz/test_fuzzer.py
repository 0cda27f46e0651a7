"""The fuzzer finds faults, shrinks them to tests, and raises no false alarms."""

import math

import numpy as np
import pytest
from onnx import helper

from tests.fuzz.case import Case, Graph, Node
from tests.fuzz.evaluation import Evaluator
from tests.fuzz.generation import case_of
from tests.fuzz.judging import Trial
from tests.fuzz.shrinking import shrink
from tests.fuzz.teeth import quirks_shown_by
from tests.fuzz.tensors import Invalid
from tests.support import assert_converts


def chain(x, *steps):
    """A case in which each step reads the one before it. A step is an operator, its constants and its attributes.

    Numbers are float32 unless they are NumPy's own.
    """

    def typed(data):
        return np.asarray(data, getattr(data, "dtype", np.float32))

    x, nodes, constants = typed(x), [], {}
    for index, (op, *operands) in enumerate(steps):
        attributes = operands.pop() if operands and isinstance(operands[-1], dict) else {}
        constants |= (own := {f"k{index}_{n}": typed(data) for n, data in enumerate(operands)})
        nodes.append(Node(op, (f"v{index}", *own), (f"v{index + 1}",), attributes))
    return Case(Graph(("v0",), tuple(nodes), nodes[-1].outputs), {"v0": (x.dtype, x.shape)}, constants, [{"v0": x}])


def cast(dtype):
    return "Cast", {"to": helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}


def outcome_of(case, y, monkeypatch):
    """The outcome if the runtime were to give `y`."""
    results = [{case.graph.outputs[0]: np.float32(y)}]
    monkeypatch.setattr("tests.fuzz.judging.run_on_runtime", lambda *_, **__: results)
    return Trial(case).judge(converted=b"a file").outcome


def test_a_seed_always_gives_the_same_case():
    assert [case_of(seed).as_test("t") for seed in range(20)] == [case_of(seed).as_test("t") for seed in range(20)]


def test_a_guard_that_is_off_is_missed_and_the_failure_shrinks_to_a_test():
    off = ["gather-negative-index"]
    seed = next(seed for seed in range(500) if quirks_shown_by(seed, off))
    small = shrink(case_of(seed), off)
    assert (len(small.graph.nodes), len(small.calls)) == (1, 1)
    assert Trial(small).judge(off).outcome in ("wrong", "unrunnable")
    names = {"np": np, "assert_converts": assert_converts}
    exec(small.as_test("pasted"), names)
    names["test_pasted"]()


def test_a_pasted_test_has_the_very_same_values():
    case = chain([np.nan, -np.inf, -0.0, 0.1, 1e-30], ("Add", np.zeros((0, 1))))
    calls = []
    names = {"np": np, "assert_converts": lambda *arguments, **options: calls.append((arguments, options))}
    exec(case.as_test("pasted") + "\ntest_pasted()", names)
    (((text, feeds), options),) = calls
    assert (text, feeds["v0"].tobytes()) == (case.text(), case.calls[0]["v0"].tobytes())
    assert options["weights"]["k0_0"].shape == (0, 1)


@pytest.mark.parametrize(("shift", "outcome"), [(1e-7, "rounding"), (1e-3, "wrong")])
def test_rounding_that_a_graph_magnifies_is_no_failure(shift, outcome):
    """The file is that of a model whose constant is off by `shift`."""
    steps = [("Sin",), ("Add", -math.sin(1)), ("Mul", 1e4)]
    other = Trial(chain([1.0, 1.0], steps[0], ("Add", shift - math.sin(1)), steps[2])).convert()
    assert Trial(chain([1.0, 1.0], *steps)).judge(converted=other).outcome == outcome


BLUR = "Conv", np.ones((2, 2, 3, 3), np.float32)
HALF_EMPTY = np.float32(np.broadcast_to(np.arange(6) < 3, (1, 2, 3, 6)) * 0.7)
POINTWISE = "Conv", np.float32(np.eye(2)[..., None, None])
ROOT = ("Add", 1e-12), ("Sqrt",)


def roots(last):
    """The roots of the blurred `HALF_EMPTY`, in the last of which every term is 0."""
    return np.broadcast_to([*np.sqrt([12.6, 8.4, 4.2]), last], (1, 2, 1, 4))


@pytest.mark.parametrize(
    ("case", "y", "outcome"),
    [
        (chain([1e-7], ("Tanh",), ("Div", 1e-7)), [1.19], "wrong"),
        (chain([1.5707964], ("Cos",), ("Abs",), ("Add", 1e-9), ("Reciprocal",)), [1e9], "rounding"),
        (chain([1.57], ("Cos",), ("Abs",), ("Add", 1e-9), ("Reciprocal",)), [1e9], "wrong"),
        (chain([-3e38], ("Sigmoid",), ("Mul", -3e38)), [-5.6], "wrong"),
        (chain(HALF_EMPTY, BLUR, *ROOT), roots(0.01), "wrong"),
        (chain(HALF_EMPTY, POINTWISE, BLUR, *ROOT), roots(0.01), "wrong"),
        (chain(HALF_EMPTY, POINTWISE, BLUR, POINTWISE, *ROOT), roots(0.01), "rounding"),
        (chain([0.3], cast(float), ("Add", np.float64(1e6)), ("Sub", np.float64(1e6)), cast("f")), [0.3125], "wrong"),
        (
            chain([0.3], cast(float), ("Add", np.float64(1e11)), ("Sub", np.float64(1e11)), cast("f")),
            [0.31],
            "rounding",
        ),
    ],
)
def test_rounding_excuses_only_what_the_limits_allow(case, y, outcome, monkeypatch):
    assert outcome_of(case, y, monkeypatch) == outcome


@pytest.mark.parametrize(
    ("y", "outcome"),
    [
        ([[3], [np.inf]], "right"),
        ([[3], [np.nan]], "right"),
        ([[3], [3.4e38]], "wrong"),
        ([[np.nan], [np.nan]], "wrong"),
    ],
)
def test_a_layer_may_give_nan_only_in_a_sample_that_is_not_finite(y, outcome, monkeypatch):
    assert outcome_of(chain([[1, 2], [1, np.inf]], ("MatMul", [[1], [1]])), y, monkeypatch) == outcome


def test_a_graph_that_mixes_samples_may_give_nan_in_all_of_them(monkeypatch):
    case = chain([[1, 2], [1, np.inf]], ("Transpose",), ("MatMul", [[1], [1]]))
    assert outcome_of(case, [[np.nan], [np.nan]], monkeypatch) == "right"


WIDE = np.int64(2**40 + 1)


@pytest.mark.parametrize(
    "case",
    [
        chain([np.nan], ("Relu",)),
        chain([[-np.inf]], ("MatMul", [[0]]), ("IsNaN",)),
        chain([-3e38], ("Softmax", {"axis": 0})),
        chain(np.int64([2**30]), ("Mul", WIDE), ("Mod", np.int64(997))),
        chain(np.uint32([7]), ("Sub", np.uint32(8)), cast(np.int32)),
        chain([70_000], cast(np.float16), ("IsInf",)),
    ],
)
def test_what_the_limits_allow_can_be_generated(case):
    Evaluator(case.types).run_case(case)


@pytest.mark.parametrize(
    "case",
    [
        chain([np.nan], ("ArgMax",)),
        chain([[np.nan]], ("MatMul", [[1]]), ("Less", 0)),
        chain([1e30], ("Mul", 1e30), ("Relu",)),
        chain([1], cast(float)),
        chain([1], cast(np.float16), ("Neg",), cast("f")),
        chain(np.int64([2**40]), cast("f")),
        chain(np.int64([2**30]), ("Mul", np.int64(4))),
        chain(np.int32([2**30]), ("Mul", np.int32(4))),
        chain(np.int64([1]), ("Less", WIDE)),
        chain(np.int64([1]), ("Sub", np.int64(0)), ("Less", WIDE)),
        chain(np.int64([0]), ("Mul", WIDE)),
        chain(np.int64([1]), ("Div", np.int64(0))),
    ],
)
def test_what_the_limits_exclude_is_not_generated(case):
    with pytest.raises(Invalid):
        Evaluator(case.types).run_case(case)
