"""Arrays whose first two axes run over episodes or environments, and over steps."""

import math
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from ..._util.arrays import Array
from ...errors import DatasetError
from ...schema.meanings import FLAG_MEANINGS
from ...schema.ragged import holds_arrays
from .arrays import Arrays, count_rows, read_run, rows_per_block
from .files import within
from .names import stand_ins_for_obs
from .options import Options
from .source import SourceArray, SourceBlock

LENGTHS = re.compile(r"(episode|ep|traj|trajectory|path|seq)?_?len(gth)?s", re.IGNORECASE)
"""The names of an array that has the length of each episode."""
_STEP_MASKS = ("valid", "attention_mask")  # they are set at steps, and not at padding
_ADVICE = "pass axes='episode-step', 'env-step' or 'step-env' to say what its first two axes are"
_TABLE_ADVICE = "pass axes='episode-step' if each row is an episode"
_AS_STEPS = "rows that are read as steps"
_ROWS_TO_JUDGE_BY = 32
_MOST_CHANNELS = 4  # or frames in a stack


def axes_of(arrays: Arrays, options: Options, known: str | None = None, *, is_table: bool = False) -> str:
    """One of `options.AXES`. A second axis is looked for only if the reward has one, and all arrays agree with it."""
    options.used.add("axes")
    if axes := options.axes or known:
        return axes
    advice = _TABLE_ADVICE if is_table else _ADVICE
    reward = next(iter(_named("reward", arrays, options)), None)
    if reward and _is_ragged(arrays[reward]):
        return "episode-step"
    shape = arrays[reward].shape if reward else ()
    if reward is None or len(shape) < 2 or shape[1] < 2 or not _all_agree(arrays, reward, options):
        warn_if_rows_look_like_episodes(arrays, options, is_table=is_table)
        return "step"

    set_flags = [name for name in _flags(arrays, options) if arrays[name].whole().any()]
    for name in set_flags:
        if arrays[name].whole()[:, :-1].any():
            raise DatasetError(
                f"{name!r} has the shape {arrays[name].shape}, and is set before the end of a row, so the rows may "
                f"not be episodes: {advice}"
            )
    if set_flags:
        return "episode-step"

    has_final_obs = any(array.shape[1:2] > shape[1:2] for array in arrays.values())
    has_more_axes = any(len(array.shape) > len(shape) for array in arrays.values())
    if has_final_obs or has_more_axes:
        if shape[0] > shape[1]:  # a few agents or environments at each step would look the same
            options.warn_once(
                f"{reward!r} has the shape {shape}, which is read as {shape[0]:,} episodes of {shape[1]:,} steps. To "
                f"confirm or change that, {advice}, or axes='step' if each step has several rewards"
            )
        return "episode-step"
    if len(arrays) > 1:
        options.warn_once(f"{_as_steps(reward, shape)}. Pass axes='step' to confirm that, or else {advice}")
    return "step"


def warn_if_rows_look_like_episodes(arrays: Arrays, options: Options, *, is_table: bool) -> None:
    """For rows that are read as steps, but have an observation or a reward for each of several actions.

    The step of a team of agents looks the same, so only the caller can tell.
    """
    actions, observations, rewards = (_named(meaning, arrays, options) for meaning in ("action", "obs", "reward"))
    observations = observations or stand_ins_for_obs(arrays)
    if not actions or (lengths := _row_lengths(arrays[actions[0]])) is None:
        return
    reward_lengths = _row_lengths(arrays[rewards[0]]) if rewards else None
    has_rewards = reward_lengths is not None and np.array_equal(reward_lengths, lengths)
    has_observations = _could_be_observations_over_time([arrays[name] for name in observations], lengths)
    if sum([lengths.max() > 1, has_rewards, has_observations]) > 1:
        other = observations[0] if has_observations else rewards[0]
        options.warn_once(
            f"each row is read as one step, but its {actions[0]!r} and {other!r} have lengths that fit a whole "
            f"episode. Pass axes='step' to confirm that rows are steps, or else "
            f"{_TABLE_ADVICE if is_table else _ADVICE}",
            about=_AS_STEPS,
        )


def _could_be_observations_over_time(parts: list[SourceArray], actions: Array) -> bool:
    """Whether each part has an item for each action, or one more. A vector or a picture may have that by chance."""
    for part in parts:
        lengths = _row_lengths(part)
        if lengths is None or len(lengths) != len(actions) or set(lengths - actions) not in ({0}, {1}):
            return False
    shapes = [part.shape[1:] for part in parts]  # that of a ragged row is ()
    return any(len(shape) != 1 and not (len(shape) > 2 and shape[0] <= _MOST_CHANNELS) for shape in shapes)


def _row_lengths(array: SourceArray) -> Array | None:
    """The length of each of the first rows, or None if those are single values."""
    count = min(array.shape[0], _ROWS_TO_JUDGE_BY)
    if _is_ragged(array):
        return np.array([np.shape(row)[0] if np.ndim(row) else 0 for row in array.read(0, count)])
    return np.full(count, array.shape[1]) if count and len(array.shape) > 1 else None


def _named(meaning: str, arrays: Arrays, options: Options) -> list[str]:
    return [name for name in arrays if options.meaning(name) == meaning]


def _all_agree(arrays: Arrays, reward: str, options: Options) -> bool:
    """Whether all arrays have the first two axes of the reward, apart from those that could hold facts."""
    count, length = arrays[reward].shape[:2]
    usual = [name for name in arrays if options.meaning(name)]
    lacking = [
        name
        for name, array in arrays.items()
        if array.shape[:2] not in ((count, length), (count, length + 1)) and (name in usual or len(array.shape) > 1)
    ]
    if lacking and len(usual) > 1 and not set(lacking) & set(usual):
        options.warn_once(
            f"{_as_steps(reward, arrays[reward].shape)}, since {lacking[0]!r} lacks its second axis. Pass axes='step' "
            f"to confirm that, or else exclude={lacking}",
            about=_AS_STEPS,
        )
    return not lacking


def _as_steps(reward: str, shape: tuple[int, ...]) -> str:
    return f"{reward!r} has the shape {shape}, which is read as {shape[0]:,} steps with several rewards each"


def _is_ragged(array: SourceArray) -> bool:
    """Whether this is an array of arrays that differ in length."""
    return len(array.shape) == 1 and array.shape[0] > 0 and holds_arrays(array.read(0, 1))


def _flags(arrays: Arrays, options: Options) -> list[str]:
    return [name for name in arrays if options.meaning(name) in FLAG_MEANINGS]


def read_along(axes: str, arrays: Arrays, options: Options, origin: str, stack: ExitStack) -> Iterator[SourceBlock]:
    """Yield each episode, or the steps of each environment. An array with only the axis of episodes holds facts."""
    with within(origin):
        facts = {name: one.whole() for name, one in arrays.items() if len(one.shape) == 1 and not _is_ragged(one)}
        if facts and axes != "episode-step":
            name = next(iter(facts))
            raise DatasetError(f"{name!r} has one axis, expected two or more for {axes!r}; exclude=[{name!r}]")
        arrays = {name: array for name, array in arrays.items() if name not in facts}
        if axes != "episode-step":
            arrays = {name: _by_environment(array, axes, stack) for name, array in arrays.items()}
        counts = {name: array.shape[0] for name, array in (arrays | facts).items()}
        if len(set(counts.values())) > 1 or not arrays:
            raise DatasetError(f"its arrays have {counts} episodes or environments, expected one number; see exclude=")

        count, size = max(counts.values()), rows_per_block(arrays.values())
        for lo in range(0, count, size):
            hi = min(count, lo + size)
            runs = {name: array.read(lo, hi) for name, array in arrays.items()}
            for at in range(lo, hi):
                run = {name: SourceArray.of(values[at - lo]) for name, values in runs.items()}
                own_facts = {name: values[at] for name, values in facts.items()}
                if axes == "episode-step":
                    run = _without_padding(run, own_facts, options)
                yield from read_run(run, options, own_facts)


def _by_environment(array: SourceArray, axes: str, stack: ExitStack) -> SourceArray:
    rows = _mapped(array, stack)
    return SourceArray.of(rows.swapaxes(0, 1) if axes == "step-env" else rows)


def _mapped(array: SourceArray, stack: ExitStack) -> Array:
    """A copy of the array in a temporary file, from which any part can be read quickly."""
    first = array.read(0, min(1, array.shape[0]))
    if first.dtype.kind not in "biufc" or not first.size:
        return array.whole()
    file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    size = rows_per_block([array])
    for lo in range(0, array.shape[0], size):
        file.write(array.read(lo, min(lo + size, array.shape[0])).tobytes())
    file.flush()
    return np.asarray(np.memmap(file, first.dtype, "r", shape=array.shape))


def _without_padding(episode: Arrays, facts: dict[str, Any], options: Options) -> Arrays:
    """Cut an episode out of a row of a fixed length. A fact that gives its length is removed from `facts`."""
    count = count_rows(episode, options)
    lengths = [int(facts.pop(name)) for name in list(facts) if LENGTHS.fullmatch(name)]
    masked = _masked_steps(episode, count, options)
    if masked is not None:
        start, stop = masked
    else:
        start, stop = 0, min(lengths) if lengths else _length_by_flags(episode, count, options)
    if not 0 <= stop <= count:
        raise DatasetError(f"an episode has the length {stop}, expected at most its {count} rows")
    return {name: array.part(start, stop + array.shape[0] - count) for name, array in episode.items()}


def _masked_steps(episode: Arrays, count: int, options: Options) -> tuple[int, int] | None:
    """Where the steps start and stop, if an array marks them. Decision Transformer puts its padding first."""
    for name, array in episode.items():
        if array.shape[0] != count or math.prod(array.shape[1:]) != 1:
            continue
        known_as = options.renamed(name) or name
        if known_as in _STEP_MASKS:
            steps = np.flatnonzero(array.whole())
            start, stop = (int(steps[0]), int(steps[-1]) + 1) if len(steps) else (0, 0)
            if stop - start != len(steps):
                raise DatasetError(
                    f"{name!r} is not set between two steps of an episode, expected padding only before or after them. "
                    "If it does not mark padding, give it another name with rename="
                )
            return start, stop
        if known_as in ("mask", "masks") and count > 1 and not (array.whole()[:2].any() and array.whole()[-2:].any()):
            options.warn_once(f"{name!r} may mark padding, which is read as steps. If it does, rename= it to 'valid'")
    return None


def _length_by_flags(episode: Arrays, count: int, options: Options) -> int:
    """The number of rows up to the first one in which an end flag is set, for all agents if there are several."""
    length = count
    for name in _flags(episode, options):
        flag = episode[name].whole()
        ends = np.flatnonzero(flag.all(axis=tuple(range(1, flag.ndim))))
        if len(ends):
            length = min(length, int(ends[0]) + 1)
    if length < count:
        options.warn_once(
            "the rows after an episode's first end flag are taken for padding, and left out; axes='env-step' reads "
            "them as further episodes"
        )
    return length
