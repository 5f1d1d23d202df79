"""Which episodes each subset has, as docs/episodes.md says it.

Each function returns the real subset, and a test of whether an episode is in it. Hidden episodes are left out later.
"""


def _everything(buffer, model, rng):
    return buffer, lambda episode: True


def _by_first_ids(buffer, model, rng):
    chosen = [episode.first_id for episode in model.episodes if rng.random() < 0.7]
    return buffer.subset(chosen), lambda episode: episode.first_id in chosen


def ends_well(table):
    return table["last_id"] % 4 > 0


def _by_rule(buffer, model, rng):
    return buffer.subset(ends_well), lambda episode: not episode.is_open and episode.ids[-1] % 4 > 0


def is_good(table):
    return table["good"]


def _by_label(buffer, model, rng):
    return buffer.subset(is_good), lambda episode: not episode.is_open and episode.good


def _holdout(buffer, model, rng):
    """The hash is not documented. So the model asks the other side which episodes it has, and expects all the rest."""
    side = rng.randrange(2)
    sides = buffer.holdout([0.3, 0.7][side], seed=rng.randrange(100))
    return sides[side], lambda episode: episode.first_id not in sides[1 - side].episodes()["first_id"]


def _nested(buffer, model, rng):
    outer, is_in_outer = _by_first_ids(buffer, model, rng)
    inner, is_in_inner = _by_rule(outer, model, rng)
    return inner, lambda episode: is_in_outer(episode) and is_in_inner(episode)


SUBSETS = {
    "none": _everything,
    "first ids": _by_first_ids,
    "rule": _by_rule,
    "label": _by_label,
    "holdout": _holdout,
    "nested": _nested,
}
