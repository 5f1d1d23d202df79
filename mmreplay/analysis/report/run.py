"""What the pages read from one store: its episodes, and what is wrong with it."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..._util.arrays import Array
from ...buffer import ReplayBuffer
from ...errors import DamageError
from ...sampling.episodes import has_ended_whole, one_axis_each
from ...sampling.table import Table, pick_rows, without_hidden
from ...schema.labels import HIDDEN
from ..episodes import comparable, is_partial
from .markup import counted
from .streams import streams_from_links

_SUCCESS_NAMES = ("success", "is_success", "succeeded", "successful")
_MAX_DAMAGE_LINES = 20


@dataclass(frozen=True)
class Run:
    """The episodes of a store that are not hidden.

    Attributes
    ----------
    episodes : Table
        The whole history if the store has one, and otherwise the live episodes. It always has the column "stream",
        which is -1 where the writer is not known.
    shown : Table
        Those of them that are `comparable`, in the order in which they ended. Others would distort the charts.
    live : Table
        The rows of `episodes` that have a live step.
    last_steps : ndarray
        The newest id of each stream, even if its episode is hidden.
    hidden : int
        How many were left out of `episodes`.
    labels : dict of str
        The type of each label, except "hidden".
    has_history : bool
        Whether `episodes` comes from the history.
    missed_steps : int
        How many steps had expired before the history began.
    """

    episodes: Table
    shown: Table
    live: Table
    last_steps: Array
    hidden: int
    labels: dict[str, str]
    has_history: bool
    missed_steps: int

    @classmethod
    def read(cls, buf: ReplayBuffer) -> "Run":
        has_history = buf.history
        ids = buf.ids
        episodes = one_axis_each(buf.episodes(hidden=True, history=has_history))
        missed_steps = max(0, ids.stop - int(episodes["length"].sum())) if has_history else 0
        if not has_history:
            episodes["stream"] = streams_from_links(buf, episodes)
        known = episodes["stream"] >= 0
        last_steps = np.full(episodes["stream"].max(initial=-1) + 1, episodes["last_id"].min(initial=0))
        np.maximum.at(last_steps, episodes["stream"][known], episodes["last_id"][known])
        hidden = int(np.count_nonzero(episodes[HIDDEN]))
        episodes = without_hidden(episodes)
        live = pick_rows(episodes, episodes["last_id"] >= ids.start)
        rows = np.flatnonzero(comparable(episodes))
        shown = pick_rows(episodes, rows[np.argsort(episodes["last_id"][rows], kind="stable")])
        # A writer may have added a label since the table was made.
        labels = {name: kind for name, kind in buf.labels.items() if name != HIDDEN and name in episodes}
        return cls(episodes, shown, live, last_steps, hidden, labels, has_history, missed_steps)

    def __len__(self) -> int:
        return len(self.episodes["length"])

    @functools.cached_property
    def shows_parts(self) -> bool:
        """Whether no episode is whole, so that `shown` has partial ones."""
        return bool(is_partial(self.shown).any())

    @functools.cached_property
    def success_label(self) -> str | None:
        """The label that says whether an episode succeeded: one with a usual name, that is a bool or only 0 or 1."""
        for usual in _SUCCESS_NAMES:
            for name, kind in self.labels.items():
                if name.lower() == usual and kind != "text":
                    values = self.episodes[name]
                    if ((values == 0) | (values == 1) | np.isnan(values)).all():
                        return name
        return None

    def scope(self) -> str:
        """Say which episodes the charts show."""
        if not self.has_history:
            sentences = ["These are the episodes with live steps."]
        elif self.missed_steps:
            sentences = ["This is the store's history."]
        else:
            sentences = ["This is the store's whole history."]
        shown = len(self.shown["length"])
        if shown < len(self):
            which = "are complete" if has_ended_whole(self.shown).any() else "have ended and have lost no steps"
            sentences.append(f"Returns, lengths and labels are shown for the {shown:,} that {which}.")
        return " ".join([*sentences, "A dot is an episode, and a line is a moving mean."])

    def warnings(self) -> Iterator[str]:
        """Yield what is wrong with the episodes, or could mislead a reader of the charts."""
        if not len(self):
            if self.hidden:
                yield "Every episode is hidden."
            return
        if self.missed_steps:
            yield f"The history lacks the first {counted(self.missed_steps, 'step')}, which had already expired."
        not_finite = int(np.count_nonzero(~np.isfinite(self.episodes["return"])))
        if 0 < not_finite < len(self):  # all are NaN if there is no reward
            yield f"The return of {counted(not_finite, 'episode')} is not finite."
        ends = self.episodes["end"]
        if cut_short := np.count_nonzero(ends == "cut short"):
            yield f"{cut_short:,} of {len(self):,} episodes were cut short, by a reset, a close or a kill."
        if np.isin(ends, ["cut short", "open"]).all():
            yield "No episode has ended by a flag."
        expired = 0 if self.has_history else int(np.count_nonzero(self.episodes["expired"]))
        advice = " A store opened with history=True keeps the whole return of each." if expired else ""
        if self.shows_parts:
            yield f"No episode is whole, so all returns and lengths here are those of parts of episodes.{advice}"
        elif expired > 1 and expired > len(self.shown["length"]) / 10:
            yield (
                f"The first steps of {counted(expired, 'episode')} have expired. Those that remain whole tend to be "
                f"the short ones.{advice}"
            )


def find_damage(buf: ReplayBuffer, progress: bool | None) -> list[str]:
    """Verify a store. Returns the warnings about its damage, of which a sound store has none."""
    try:
        buf.verify(progress=progress)
    except DamageError as error:
        lines = [f"Damaged: {damage}." for damage in error.damage[:_MAX_DAMAGE_LINES]] or [f"Damaged: {error}."]
        return [*lines, "Nothing is drawn from a damaged store. `mmreplay copy --salvage` keeps its sound episodes."]
    return []
