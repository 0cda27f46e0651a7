"""The fuzzer finds faults, shrinks them to tests, and raises no false alarms."""

import numpy as np
import pytest

from tests.fuzz.case import Case, Graph, Node
from tests.fuzz.evaluation import Evaluator, Invalid
from tests.fuzz.generation import case_of
from tests.fuzz.judging import Trial
from tests.fuzz.shrinking import shrink
from tests.fuzz.teeth import quirks_shown_by
from tests.support import assert_converts


def chain(x, *steps):
    """A case in which each step, an operator with its other operands as constants, reads the one before it."""
    x, nodes, constants = np.asarray(x, np.float32), [], {}
    for index, (op, *operands) in enumerate(steps):
        constants |= (own := {f"k{index}_{n}": np.float32(data) for n, data in enumerate(operands)})
        nodes.append(Node(op, (f"v{index}", *own), (f"v{index + 1}",), {}))
    return Case(Graph(("v0",), tuple(nodes), nodes[-1].outputs), {"v0": (x.dtype, x.shape)}, constants, [{"v0": x}])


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
    steps = [("Sin",), ("Add", -np.sin(1)), ("Mul", 1e4)]
    other = Trial(chain([1.0, 1.0], steps[0], ("Add", shift - np.sin(1)), steps[2])).convert()
    assert Trial(chain([1.0, 1.0], *steps)).judge(converted=other).outcome == outcome


@pytest.mark.parametrize(
    "case",
    [
        chain([np.nan], ("Relu",)),
        chain([-np.inf], ("Neg",), ("Neg",), ("Relu",)),
        chain([[-np.inf]], ("MatMul", [[0]])),
        chain([1e30], ("Mul", 1e30)),
    ],
)
def test_what_the_limits_exclude_is_not_generated(case):
    with pytest.raises(Invalid):
        Evaluator(case.types).run_case(case)
