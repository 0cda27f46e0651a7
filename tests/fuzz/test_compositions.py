"""About a minute of the fuzzer, on fixed seeds. `python -m tests.fuzz` runs it for longer, or on other seeds."""

from collections import Counter

import pytest

from tests.fuzz.campaign import reports_of, verdict_on
from tests.fuzz.judging import FAILURES

GRAPHS_IN_A_TEST = 500


@pytest.mark.parametrize("first", range(0, 2000, GRAPHS_IN_A_TEST))
def test_random_graphs_give_onnxruntimes_values(first):
    outcomes = {seed: verdict_on(seed).outcome for seed in range(first, first + GRAPHS_IN_A_TEST)}
    if failures := {seed: outcome for seed, outcome in outcomes.items() if outcome in FAILURES}:
        pytest.fail(f"{failures}\n\n{next(reports_of(failures))}", pytrace=False)
    assert Counter(outcomes.values())["right"] > 0.95 * GRAPHS_IN_A_TEST, "too many graphs prove nothing"
