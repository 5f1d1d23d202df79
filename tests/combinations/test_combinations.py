"""Each combination of choices either reads what a naive model says, or is refused as docs/combinations.md says.

One plan of cases has every pair of choices. `MMREPLAY_COMBINATIONS=20` runs 20 plans, each with other cases.
"""

import itertools

import pytest

from .calls import Reading
from .cases import AXES, CALLS, LOADERS, PLANS, name_of, pairs_of, plan_of_calls, plan_of_loaders, run
from .refusals import REFUSALS, TABLE, refusals_of

CASES = [plan_of_calls(seed) for seed in PLANS]


@pytest.mark.parametrize("case", list(itertools.chain(*CASES)), ids=name_of)
def test_case(case, fast):
    run(case, fast, Reading)


@pytest.fixture(scope="module")
def planned():
    """The choices of each case of the default run."""
    return [{axis: getattr(case, axis) for axis in [*AXES, "call"]} for case in CASES[0] + plan_of_loaders(0)]


def test_every_pair_is_read_unless_it_is_refused_in_itself(planned):
    axes = {**AXES, "call": CALLS + LOADERS}
    tried = set().union(*map(pairs_of, planned))
    read = set().union(*(pairs_of(case) for case in planned if not refusals_of(case)))
    for two in itertools.combinations(axes, 2):
        for values in itertools.product(*(axes[axis] for axis in two)):
            pair = dict(zip(two, values, strict=True))
            assert pairs_of(pair) <= (tried if refusals_of(pair) else read)


def test_each_row_of_the_table_is_the_only_refusal_of_some_case(planned):
    """`test_case` then sees it raised. A refusal that the table lacks fails there."""
    assert list(TABLE) == list(REFUSALS)
    assert {rows[0] for rows in map(refusals_of, planned) if len(rows) == 1} == set(TABLE)
