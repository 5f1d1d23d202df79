"""The choices that make a case, a plan of cases that covers every pair of them, and the running of one case."""

import contextlib
import itertools
import math
import os
import random
import warnings
from collections import namedtuple

from mmreplay.errors import ReplayWarning

from .checks import Part
from .fields import ENCODINGS, KINDS, REWARDS, Fields
from .model import RINGS, WRITERS, Run
from .refusals import REFUSALS, raises_one_of, refusals_of
from .selectors import SELECTORS
from .sources import LIVE, SOURCES
from .subsets import SUBSETS
from .views import VIEWS

LOSSES_IN_EXPORTS = ".*(first steps|the task of each episode is empty|D4RL has no place)"
PLANS = range(int(os.environ.get("MMREPLAY_COMBINATIONS", 1)))
AXES = {
    "kind": KINDS,
    "encoding": ENCODINGS,
    "default": [False, True],
    "reward": REWARDS,
    "next_obs": [False, True],
    "writers": WRITERS,
    "ring": RINGS,
    "hidden": [False, True],
    "subset": SUBSETS,
    "source": SOURCES,
    "selector": SELECTORS,
    "view": VIEWS,
    "replace": [False, True],
    "fields": [False, True],
    "out": [False, True],
    "mix": [False, False, False, True],  # it needs a second store, so it comes up less often
}
CALLS, LOADERS = ["sample", "get", "batches"], ["loader", "epoch_loader"]
Case = namedtuple("Case", [*AXES, "call", "seed"])


def name_of(case):
    words = [axis if value is True else str(value) for axis, value in case._asdict().items() if value is not False]
    return ",".join(words).replace(" ", "_")


def pairs_of(choices):
    return {frozenset(pair) for pair in itertools.combinations(choices.items(), 2)}


def plan_of_calls(seed):
    return _plan({**AXES, "call": CALLS}, seed, lambda pair: True)


def plan_of_loaders(seed):
    """The other plan has the pairs in which no loader takes part."""
    return _plan({**AXES, "call": LOADERS}, seed, lambda pair: "call" in pair)


def _plan(axes, seed, wanted):
    """Cases that have every wanted pair of choices, and each refusal on its own.

    A refusal would hide whatever else is wrong with its case. So a pair that is not refused in itself is put in a case
    that is not refused.
    """
    rng, cases = random.Random(seed), []
    choices = [(axis, value) for axis in axes for value in dict.fromkeys(axes[axis])]
    pairs = [dict(pair) for pair in itertools.combinations(choices, 2) if pair[0][0] != pair[1][0]]
    pairs = sorted(filter(wanted, pairs), key=lambda pair: (-math.prod(len(axes[axis]) for axis in pair), rng.random()))
    missing = set().union(*map(pairs_of, pairs))

    def completed(start):
        for _ in range(20):
            case, unavoidable = dict(start), refusals_of(start)
            if unavoidable:  # little is left to check, so it gets the quickest store
                case = {"source": "writer", "mix": False, **start}
            for axis in rng.sample(list(axes), len(axes)):
                allowed = [value for value in axes[axis] if refusals_of({axis: value, **case}) == unavoidable]
                if not allowed:
                    break
                gain = {v: sum(frozenset([(axis, v), other]) in missing for other in case.items()) for v in allowed}
                case.setdefault(axis, max(allowed, key=lambda value: gain[value] + rng.random()))
            else:
                return case
        raise AssertionError(f"every case with {start} is refused, which the refusals do not say")

    for pair in sorted(pairs, key=lambda pair: bool(refusals_of(pair))):
        if pairs_of(pair) <= missing:
            cases.append(completed(pair))
            missing -= pairs_of(cases[-1])
    for _, *conditions in REFUSALS.values():
        for condition in conditions:
            possible = {axis: [value for value in axes[axis] if value in condition[axis]] for axis in condition}
            if wanted(condition) and all(possible.values()):
                cases.append(completed({axis: rng.choice(values) for axis, values in possible.items()}))
    return [Case(**case, seed=rng.randrange(10**6)) for case in cases]


def run(case, folder, reading):
    """Check one case. If its store happens to have nothing to draw or to refuse, others are tried."""
    refusals = refusals_of(case._asdict())
    with raises_one_of(refusals) if refusals else contextlib.nullcontext():
        for attempt in range(20):
            if _run(case, folder / str(attempt), reading, random.Random(f"{case.seed}/{attempt}")) and not refusals:
                return
        assert refusals, "no store had a row to check"


def _run(case, folder, reading, rng):
    def choose(buffer, model):
        source, has = SUBSETS[case.subset](buffer, model, rng)
        return source, model, has

    def make_part(run, source, selector):
        stack.enter_context(run.buffer)
        _change(run, case, rng.randint(40, 70))
        return Part(*SOURCES[source](run, choose, stack), SELECTORS[selector], rng)

    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", LOSSES_IN_EXPORTS, ReplayWarning)
        fields = Fields(case)
        first = Run(folder / "first/store", fields, rng)
        parts = [make_part(first, case.source, case.selector)]
        if case.mix:  # an export may widen bfloat16, and the two must agree in that
            source = case.source if "bfloat16" in (case.kind, case.reward) else "writer"
            second = Run(folder / "second/store", fields, rng, second=True)
            parts.append(make_part(second, source, rng.choice([case.selector, "uniform"])))

        reader = reading(case, parts, VIEWS[case.view](rng, fields), fields.ragged, rng)
        reader.read()
        if case.source in LIVE:
            _go_on(first, case, reader)
        return reader.rows_checked


def _go_on(run, case, reader):
    """Change the store under the same handle, subset, selector and view, which may have cached what they saw."""
    is_only_writer = case.source != "pickled"
    event = run.rng.choice(["none", "resize", "clear", "restore"]) if is_only_writer else "none"
    if event == "restore":
        run.snapshot()
    _change(run, case, run.rng.choice([1, 10, 25, 60]))
    reader.read()
    if event == "none":
        return
    getattr(run, event)()
    if event in ("clear", "restore"):
        reader.parts[0].picks.forget()
    _change(run, case, run.rng.choice([1, 10, 25, 60]))
    reader.read()


def _change(run, case, count):
    """Add steps, and change what else can change. No label brings an episode back to a queue, so none tries to."""
    known = run.stop
    run.grow(count)
    rng, may_return = run.rng, case.selector not in ("queue", "fallback")
    if case.subset == "label":
        episodes = [one for one in run.model.episodes if one.first_id >= known or may_return]
        run.label([one for one in episodes if rng.random() < 0.8], good=True)
        run.label([one for one in run.model.episodes if rng.random() < 0.1], good=False)
    if case.hidden:
        run.label([one for one in run.model.episodes if may_return and rng.random() < 0.5], hidden=False)
        run.label([one for one in run.model.episodes if rng.random() < 0.2], hidden=True)
    if run.is_mutable:
        run.update()
    if case.selector == "prioritized":
        run.prioritize()
