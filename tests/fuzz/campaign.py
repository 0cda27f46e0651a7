"""Judge many seeds, and report each kind of failure once."""

from tests.fuzz.generation import case_of
from tests.fuzz.judging import Trial
from tests.fuzz.shrinking import shrink


def verdict_on(seed, backends=()):
    return Trial(case_of(seed), backends).judge()


def _operators(case):
    return {node.op for node in case.graph.all_nodes()} - {"Identity"}


def reports_of(failures, disabled=(), backends=None):
    """A small test for each kind of failure. `failures` maps seeds to their outcomes, and `backends` to where.

    A graph is passed over if it has the outcome and all the operators of a test before it. So one fault may hide
    another until it is mended.
    """
    cases, kinds = {seed: case_of(seed) for seed in failures}, []
    for seed in sorted(cases, key=lambda seed: len(list(cases[seed].graph.all_nodes()))):
        if not any(outcome == failures[seed] and needed <= _operators(cases[seed]) for outcome, needed in kinds):
            where = [backends[seed]] if backends and backends[seed] else ()
            case = shrink(cases[seed], disabled, where)
            kinds.append((failures[seed], _operators(case)))
            verdict = Trial(case, where).judge(disabled)
            outcome = " on ".join([verdict.outcome, *where])
            yield f"# {outcome}: {verdict.detail}\n{case.as_test(f'seed_{seed}', verdict.excuse)}"
