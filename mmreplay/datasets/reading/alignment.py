"""Turning rows into steps, where a step needs values from two rows.

In a step, `obs` comes first, then `action`, and then `reward`, the flags and `next_obs`. Datasets cut that sequence
into rows at different places.
"""

import re
from collections.abc import Iterator

import numpy as np

from ...errors import DatasetError
from ...schema.field import Array
from ..marker import FLAGS
from .blocks import next_within_run, with_next_row
from .ends import Ends
from .options import Options
from .paths import top_level
from .source import Source, SourceBlock

_DESCRIPTIONS = {
    "step": "each row is a step",
    "final-obs": "the last row of an episode has only its final observation",
    "action-before": "a row has the action and the reward that led to its observation",
    "reward-before": "a row has the reward that led to its observation, and the action that was taken at it",
    "reset-row": "each row is a step, but the one after an end flag, which has the final observation",
}
_LAST_STEP = {
    "repeat": "next_obs is the next row's obs, and at the last step its own",
    "drop": "next_obs is the next row's obs, and the last step of each episode is dropped",
}
_NEXT_OBS = re.compile(r"(next|new)_?(obs|state)|(obs|observation|state)s?(_|2|_next|_prime)$", re.IGNORECASE)
_OF_THE_ACTION = ("action", "logprob", "log_prob")
_OF_THE_REWARD = ("reward", "discount")


class Alignment:
    """How the rows of a dataset become steps.

    Attributes
    ----------
    name : str
        One of `options.ALIGNMENTS`.
    is_shifted : bool
        Whether an episode has a row more than it has steps.
    from_next_row : list of str
        The fields that a step takes from the row after its own.
    with_next : list of str
        The fields whose value in the next row becomes a field too, with "next_" before its name.
    """

    def __init__(self, sample: SourceBlock, source: Source, ends: Ends, options: Options) -> None:
        self._source, self._ends, self._options = source, ends, options
        rows = sample.fields
        has_next = any(top_level(name) == "next_obs" for name in rows)
        stated = options.alignment or ("step" if has_next or source.marker else source.alignment)
        self._is_guess = stated is None
        self.name = stated or self._guess(sample)
        self.is_shifted = self.name not in ("step", "reset-row")
        if self.is_shifted and has_next:
            raise DatasetError(f"got alignment={self.name!r}, but it has next observations, so each row is a step")

        of_action = [name for name in rows if top_level(name) in (*_OF_THE_ACTION, *source.with_action)]
        of_reward = [name for name in rows if top_level(name) in _OF_THE_REWARD]
        self.from_next_row = {"action-before": of_action + of_reward, "reward-before": of_reward}.get(self.name, [])
        self._flags = list(dict.fromkeys([*FLAGS, *ends.flags]))
        self._spent = {ends.starts, source.final_flag, *ends.done} if self.is_shifted else set()
        if source.final_flag and self.is_shifted:
            self._spent.add("is_first")

        if self.is_shifted and not source.has_next_of_obs_only:
            others = {*of_action, *of_reward, *self._flags, *self._spent, *ends.order.keys, ends.order.step}
            self.with_next = [name for name in rows if name not in others and f"next_{name}" not in rows]
        else:
            wanted = self.is_shifted or (source.derive_next and not source.marker and not has_next)
            self.with_next = [name for name in rows if top_level(name) == "obs" and wanted]
        self.derives_next = bool(self.with_next) and not self.is_shifted
        if options.last_step == "no-next-obs":
            self.with_next = []
        if options.last_step == "drop" and not self.derives_next and not source.final_flag:
            options.warn_once("last_step='drop' drops nothing, since no next_obs has to be made up for this dataset")
        if self.derives_next and self.with_next and (unused := next(filter(_NEXT_OBS.match, rows), None)):
            options.warn_once(
                f"next_obs is made from obs, though {unused!r} may have it. To use that, make it 'next_obs' with "
                "rename= or join="
            )

    def _guess(self, sample: SourceBlock) -> str:
        """Blank rows alone may be chance, so they count only beside the arrays that Dreamer or dm_env would write."""
        rows = sample.fields
        if not any(top_level(name) == "action" for name in rows):
            return "step"
        first = self._ends.first_rows(sample)
        last = np.append(first[1:], False) & ~first
        for name in self._ends.done:
            last |= rows[name].reshape(-1) != 0
        no_action, no_reward = _blank(rows, "action", first), _blank(rows, "reward", first)
        if no_action[~first & ~last].all():
            return "step"
        is_empty = any(_is_nan(rows, group, first) for group in ("action", "reward"))
        starts_blank, ends_blank = (no_action & no_reward)[first].all(), last.any() and no_action[last].all()
        is_continuous = all(rows[name].dtype.kind == "f" for name in rows if top_level(name) == "action")
        has_marks = bool(self._ends.starts and (self._ends.done or "discount" in rows))
        if first.any() and starts_blank and not ends_blank:
            if has_marks or _is_nan(rows, "action", first) or ("discount" in rows and is_continuous):
                return "action-before"
        elif _is_nan(rows, "action", last) or (has_marks and ends_blank):
            if is_empty or (no_reward[first].all() and not no_reward[last].all()):
                return "reward-before"
            if not no_reward[first].all() or not any(top_level(name) == "reward" for name in rows):
                return "final-obs" if no_reward[last].all() else "step"
            raise DatasetError(
                "the last row of each episode has no action, but the rewards do not show which action they follow: "
                "pass alignment='reward-before' if a reward is in the row after its action, or else 'final-obs'"
            )
        is_suspect = (starts_blank and first.sum() > 1) or (ends_blank and last.sum() > 1)
        if is_suspect and (is_continuous or "discount" in rows):
            options = "'action-before'" if starts_blank else "'final-obs' or 'reward-before'"
            self._options.warn_once(
                f"the {'first' if starts_blank else 'last'} row of each episode has an action of zeros, but is read as "
                f"a step. Pass alignment='step' if it is one, and otherwise {options}"
            )
        return "step"

    def describe(self) -> str:
        text = f"{self.name}: {_DESCRIPTIONS[self.name]}"
        if self._source.final_flag and self.is_shifted:
            text += f", if {self._source.final_flag!r} is set in it"
        return f"{text}; {_LAST_STEP[self._options.last_step]}" if self.derives_next and self.with_next else text

    def steps(self, blocks: Iterator[SourceBlock]) -> Iterator[SourceBlock]:
        """Yield the steps of blocks whose `last` marks all ends."""
        if not self.is_shifted and not self.with_next:
            yield from blocks
            return
        starts_episode = True
        for block, next_row in with_next_row(blocks):
            rows = {name: some for name, some in block.fields.items() if name not in self._spent}
            for name in self.with_next:
                rows[f"next_{name}"] = next_within_run(name, block, next_row)
            is_final = self._final_rows(block)
            ends_next = np.append(is_final[1:], next_row is not None and self._final_rows(next_row)[0]) & ~block.last
            if self.is_shifted:
                first = np.append(starts_episode, block.last[:-1])
                self._check_unused_rows(block, first, is_final)
                rows |= {name: next_within_run(name, block, next_row) for name in self.from_next_row}
                for name in [name for name in self._flags if name in rows]:
                    takes_next = ends_next.reshape(-1, *[1] * (rows[name].ndim - 1)) & (rows[name] == 0)
                    rows[name] = np.where(takes_next, next_within_run(name, block, next_row), rows[name])
                self._complete_flags(rows, ends_next)
            if self._options.last_step == "drop" and self.with_next and (self.derives_next or self._source.final_flag):
                rows["truncated"] = ends_next & ~rows["terminated"] if self.is_shifted else ends_next
            starts_episode = bool(block.last[-1])
            steps = block._replace(fields=rows, last=block.last | ends_next)
            yield steps.cut(~is_final) if is_final.any() else steps

    def _final_rows(self, block: SourceBlock) -> Array:
        """A mask of the rows that are no steps, and only have the next observation of the row before them."""
        flag, drops = self._source.final_flag, self._options.last_step == "drop" and self.with_next
        if drops or (self.is_shifted and not flag):
            return block.last
        if self.is_shifted and flag in block.fields:
            return np.asarray(block.last & (block.fields[flag].reshape(-1) != 0))
        return np.zeros_like(block.last)

    def _complete_flags(self, rows: dict[str, Array], last: Array) -> None:
        """Where nothing says that an episode with a final observation timed out, it did unless it terminated."""
        if "terminated" not in rows:
            discount = rows.get("discount", np.empty(0))
            rows["terminated"] = last & (discount.reshape(-1) == 0 if discount.size == len(last) else False)
        if not self._ends.done:
            rows["truncated"] = rows.get("truncated", False) | last
        rows["truncated"] = rows.get("truncated", False) & ~rows["terminated"]

    def _check_unused_rows(self, block: SourceBlock, first: Array, final: Array) -> None:
        """Raise or warn if an action or a reward that is about to be dropped is not blank."""
        if self._ends.starts:  # a dataset may start in the middle of an episode
            first = first & self._ends.first_rows(block)
        unused, which = (final, "last") if self.name == "final-obs" else (first, "first")
        for group in ("action", "reward") if self.name == "action-before" else ("reward",):
            if _blank(block.cut(unused).fields, group, unused[unused]).all():
                continue
            if self._is_guess:
                raise DatasetError(
                    f"in its first episodes {_DESCRIPTIONS[self.name]}, but a later one has its {group} in the {which} "
                    "row: say which holds with alignment="
                )
            if not self._options.alignment:
                self._options.warn_once(
                    f"in this format {_DESCRIPTIONS[self.name]}, so the {group} of each episode's {which} row is "
                    f"dropped, though some are not zero. alignment='step' keeps all rows as they are, and "
                    f"alignment={self.name!r} drops them without a warning",
                    "alignment",
                )


def _blank(rows: dict[str, Array], group: str, like: Array) -> Array:
    """A mask of the rows in which all numbers of a field or group are zero or NaN."""
    blank = np.ones(len(like), bool)
    for name, values in rows.items():
        if top_level(name) == group and values.dtype.kind in "biuf" and values.size:
            blank &= ((values == 0) | (values != values)).reshape(len(like), -1).all(axis=1)
    return blank


def _is_nan(rows: dict[str, Array], name: str, where: Array) -> bool:
    """Whether a field is NaN in the rows `where`, and only there, as the empty cells of a table are."""
    if name not in rows or rows[name].dtype.kind != "f" or not where.any():
        return False
    is_nan = np.asarray(np.isnan(rows[name]).reshape(len(where), -1).all(axis=1))
    return bool(is_nan[where].all() and not is_nan[:-1][~where[:-1]].any())
