"""What the usual names of fields mean. Writers, views and importers all ask here."""

from collections.abc import Iterable

SPELLINGS = {
    "obs": ("obs", "ob", "observation"),
    "next_obs": ("next_obs", "next_ob", "next_observation", "obs_next", "obs2", "new_obs"),
    "action": ("action", "act"),
    "reward": ("reward", "rew"),
    # The task itself has ended, so there is no value to bootstrap from.
    "terminated": ("terminated", "terminal", "termination", "is_terminal", "is_terminated"),
    # The episode was stopped from outside, usually by a time limit.
    "truncated": ("truncated", "truncation", "timeout", "time_out", "is_truncated", "timelimit.truncated"),
    # The episode has ended, in either way.
    "done": ("done", "is_done", "is_last", "episode_end", "end_of_episode"),
}
"""The names for each meaning. Case is ignored, and a name may also have a plural "s"."""

FLAG_MEANINGS = ("terminated", "truncated", "done")
"""The meanings of the flags that end an episode. Each is also the standard name of such a flag."""

_MEANINGS = {word + plural: meaning for meaning, words in SPELLINGS.items() for word in words for plural in ("", "s")}

# These say that an episode goes on, so they describe the same moment as the flags that end one.
_OPPOSITES_OF_DONE = ("not_done", "notdone", "nonterminal", "non_terminal", "not_terminal", "continue", "cont")
# The names below can mean other things too, so they count only for a single number, and never end an episode unasked.
_ZERO_AT_ENDS = (*_OPPOSITES_OF_DONE, "mask", "discount")
_SET_AT_ENDS = ("d", "dw", "term", "trunc", "done_no_max", "done_bool")
_SET_AT_STARTS = ("is_first", "episode_start", "step_type")

_NEXT_STATES = ("new_state", "new_observation", "state2", "nstate")


def meaning_of(name: str) -> str | None:
    """What the last part of a flat name stands for: a key of `SPELLINGS`, or None."""
    return _MEANINGS.get(_last_part(name))


def tells_of_an_end(name: str) -> bool:
    """Whether a field of this name, if it is a single number, probably says whether or how its step ends an episode."""
    word = _last_part(name).removeprefix("next_").removeprefix("next.")
    return meaning_of(word) in FLAG_MEANINGS or word.removesuffix("s") in (*_ZERO_AT_ENDS, *_SET_AT_ENDS)


def hints_at_ends(name: str) -> bool:
    """Whether a field of this name, if it is a single number, probably shows where episodes end."""
    return tells_of_an_end(name) or _last_part(name).removesuffix("s") in _SET_AT_STARTS


def is_zero_at_ends(name: str) -> bool:
    """Whether a flag of this name works the other way round, as a mask does."""
    return _last_part(name).removesuffix("s") in _ZERO_AT_ENDS


def is_next(name: str) -> bool:
    """Whether a field, or its group, holds a value from after the action, as `next_obs` and `mask_next` do."""
    top = name.partition("/")[0].lower()
    is_next_state = meaning_of(top) == "next_obs" or top.removesuffix("s") in _NEXT_STATES
    return top == "next" or top.startswith("next_") or top.endswith(("_next", "_tp1")) or is_next_state


def is_opposite_of_done(name: str) -> bool:
    return name.partition("/")[0].lower().removesuffix("s") in _OPPOSITES_OF_DONE


def top_levels(names: Iterable[str]) -> list[str]:
    """The first parts of flat names, each once."""
    return list(dict.fromkeys(name.partition("/")[0] for name in names))


def find_field(names: Iterable[str], meaning: str) -> str | None:
    """The top-level field or group with that meaning. None if there is none, or if it is not clear which one has it."""
    found = [top for top in top_levels(names) if meaning_of(top) == meaning]
    if meaning in found:
        return meaning
    return found[0] if len(found) == 1 else None


def find_reward(names: Iterable[str]) -> str | None:
    """`find_field` for the reward, which TorchRL keeps in a group."""
    names = list(names)
    if "next/reward" in names and not any(meaning_of(top) == "reward" for top in top_levels(names)):
        return "next/reward"
    return find_field(names, "reward")


def _last_part(name: str) -> str:
    return name.rpartition("/")[2].lower()
