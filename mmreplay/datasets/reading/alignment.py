"""Turning rows into steps, where a step needs values from two rows.

In a step, `obs` comes first, then `action`, and then `reward`, the flags and `next_obs`. Datasets cut that sequence
into rows at different places.
"""

import re
from collections.abc import Iterator

import numpy as np

from ..._util.arrays import Array
from ...errors import DatasetError
from ..marker import FLAGS
from .blank_rows import blank_rows, guess_alignment
from .blocks import next_within_run, with_next_row
from .ends import Ends
from .flat_names import in_group
from .names import Naming, unstored_key
from .options import Options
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
_LIKE_NEXT_OBS = re.compile(r"(next|new)_?(obs|state)|(obs|observation|state)s?(_|2|_next|_prime)$", re.IGNORECASE)


class Alignment:
    """How the rows of a dataset become steps.

    A *final row* is the last row of an episode, if that is no step and only completes the step before it.

    Attributes
    ----------
    name : str
        One of `options.ALIGNMENTS`.
    is_shifted : bool
        Whether the dataset has final rows, so that an episode has a row more than it has steps.
    from_next_row : list of str
        The fields that a step takes from the row after its own.
    with_next : list of str
        The fields whose value in the next row becomes a field too, with "next_" before its name.
    derives_next : bool
        Whether `next_obs` can only be taken from the following step, so that the last step of an episode lacks it.
    """

    def __init__(self, first: SourceBlock, source: Source, naming: Naming, ends: Ends, options: Options) -> None:
        self._source, self._naming, self._ends, self._options = source, naming, ends, options
        rows = first.fields
        has_next = bool(in_group(rows, "next_obs"))
        stated = options.alignment or ("step" if has_next or source.marker else source.alignment)
        self._is_guess = stated is None
        self.name = stated or guess_alignment(first, naming, ends, options)
        self.is_shifted = self.name not in ("step", "reset-row")
        if self.is_shifted and has_next:
            raise DatasetError(f"got alignment={self.name!r}, but it has next observations, so each row is a step")

        of_action = naming.with_role("action", "logprob", "log_prob", *source.with_action)
        of_reward = naming.with_role("reward", "discount")
        self.from_next_row = {"action-before": of_action + of_reward, "reward-before": of_reward}.get(self.name, [])
        self._flags = list(dict.fromkeys([*FLAGS, *ends.flags]))
        # These fields mark first and final rows, and would say nothing true of the steps.
        self._row_marks = {ends.starts, *ends.done} if self.is_shifted else set()
        if self.is_shifted and source.final_flag:
            self._row_marks |= {naming.fields.get(source.final_flag), "is_first"}

        if not self.is_shifted:
            self.with_next = in_group(rows, "obs") if source.derive_next and not source.marker and not has_next else []
        elif source.has_next_of_obs_only:
            self.with_next = naming.with_role("obs")
        else:
            not_states = {*of_action, *of_reward, *self._flags, *self._row_marks, *ends.order.keys, ends.order.step}
            self.with_next = [
                name for name in naming.stored(rows) if name not in not_states and f"next_{name}" not in rows
            ]
        self.derives_next = bool(self.with_next) and not self.is_shifted
        if options.last_step == "no-next-obs":
            self.with_next = []

        has_steps_without_next = self.derives_next or bool(source.final_flag)
        self._drops_last_steps = options.last_step == "drop" and bool(self.with_next) and has_steps_without_next
        if options.last_step == "drop" and not has_steps_without_next:
            options.warn_once("last_step='drop' drops nothing, since no next_obs has to be made up for this dataset")
        overlooked = next(filter(_LIKE_NEXT_OBS.match, rows), None)
        if overlooked and self.derives_next and self.with_next:
            options.warn_once(
                f"next_obs is made from obs, though {overlooked!r} may have it. To use that, make it 'next_obs' with "
                "rename= or join="
            )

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
            is_final = self._final_rows(block)
            next_row_is_final = next_row is not None and self._final_rows(next_row)[0]
            before_final = np.append(is_final[1:], next_row_is_final) & ~block.last
            if self.is_shifted:
                self._check_dropped_values(block, np.append(starts_episode, block.last[:-1]), is_final)
            starts_episode = bool(block.last[-1])
            rows = self._completed(block, next_row, before_final)
            steps = block._replace(fields=rows, last=block.last | before_final)
            yield steps.cut(~is_final) if is_final.any() else steps

    def _final_rows(self, block: SourceBlock) -> Array:
        """A mask of the final rows. With `last_step="drop"`, the last step of an episode serves as one."""
        flag = self._source.final_flag
        if self._drops_last_steps or (self.is_shifted and not flag):
            return block.last
        if self.is_shifted and flag and unstored_key(flag) in block.fields:
            return np.asarray(block.last & (block.fields[unstored_key(flag)].reshape(-1) != 0))
        return np.zeros_like(block.last)

    def _completed(self, block: SourceBlock, next_row: SourceBlock | None, before_final: Array) -> dict[str, Array]:
        """The fields of each row, together with what its step takes from the next row."""
        rows = {name: values for name, values in block.fields.items() if name not in self._row_marks}
        for name in self.with_next:
            rows[f"next_{name}"] = next_within_run(name, block, next_row)
        for name in (*self.from_next_row, *self._naming.label_keys):  # a label is in an episode's very last row
            rows[name] = next_within_run(name, block, next_row)
        if self.is_shifted:
            for name in [name for name in self._flags if name in rows]:  # a flag of a final row moves to the last step
                takes_next = before_final.reshape(-1, *[1] * (rows[name].ndim - 1)) & (rows[name] == 0)
                rows[name] = np.where(takes_next, next_within_run(name, block, next_row), rows[name])
            self._add_flags(rows, before_final)
        if self._drops_last_steps:
            rows["truncated"] = before_final & ~rows["terminated"] if self.is_shifted else before_final
        return rows

    def _add_flags(self, rows: dict[str, Array], before_final: Array) -> None:
        """Give the steps both flags. An episode that has a final row and did not terminate has timed out.

        If the dataset has a flag such as "is_last", `Ends` has set `truncated` from that instead.
        """
        if "terminated" not in rows:
            rows["terminated"] = np.zeros_like(before_final)
            for name in self._naming.with_role("discount"):
                if rows[name].size == len(before_final):
                    rows["terminated"] = before_final & (rows[name].reshape(-1) == 0)
        truncated = rows.get("truncated", np.zeros_like(before_final))
        if not self._ends.done:
            truncated = truncated | before_final
        rows["truncated"] = truncated & ~rows["terminated"]

    def _check_dropped_values(self, block: SourceBlock, first: Array, final: Array) -> None:
        """Raise or warn if an action or a reward that belongs to no step is not blank."""
        if self._ends.starts:  # a dataset may start in the middle of an episode
            first = first & self._ends.first_rows(block)
        dropped, which = (block.cut(final), "last") if self.name == "final-obs" else (block.cut(first), "first")
        for role in ("action", "reward") if self.name == "action-before" else ("reward",):
            if blank_rows(dropped, self._naming.with_role(role)).all():
                continue
            if self._is_guess:
                raise DatasetError(
                    f"in its first episodes {_DESCRIPTIONS[self.name]}, but a later one has its {role} in the {which} "
                    "row: say which holds with alignment="
                )
            if not self._options.alignment:
                self._options.warn_once(
                    f"in this format {_DESCRIPTIONS[self.name]}, so the {role} of each episode's {which} row is "
                    f"dropped, though some are not zero. alignment='step' keeps all rows as they are, and "
                    f"alignment={self.name!r} drops them without a warning",
                    "alignment",
                )
