"""Subsets of a buffer's episodes, and the ways of reading that they share with the buffer."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import numpy.typing as npt

from ._util.arguments import whole_number
from ._util.arrays import Array
from ._util.optional import require
from ._util.prefetch import Prefetcher, batches
from .analysis.stats import FieldStats, stats
from .batch import Batch
from .bulk.arrow import record_batches
from .bulk.readable import Readable
from .errors import NotEnoughStepsError
from .sampling.choices import Choice, Choices, Listed, Rule, Side
from .sampling.draw import Selector, View
from .sampling.episodes import one_axis_each
from .sampling.queue import Queue
from .sampling.sampler import Sampler
from .sampling.waiting import sample_within_limit, wait_for_ids
from .sampling.whole import WholeEpisodes
from .schema.field import Field
from .schema.names import Names, as_names
from .schema.values import as_ids

if TYPE_CHECKING:
    import pandas
    import pyarrow

T = TypeVar("T")


class StepSource:
    """What can be read of a buffer and of a subset alike. All of it leaves hidden episodes out."""

    _sampler: Sampler
    _choices: Choices

    def _whole(self) -> Any:
        """The `ReplayBuffer`."""
        return self

    def sample(
        self,
        batch_size: int,
        *,
        replace: bool = True,
        fields: Names = None,
        selector: Selector | None = None,
        view: View | None = None,
        out: Batch | None = None,
        rng: np.random.Generator | None = None,
    ) -> Batch:
        """Draw a batch of live steps.

        Parameters
        ----------
        batch_size : int
            The number of rows.
        replace : bool
            Whether an id may be repeated within the batch.
        fields : str or iterable of str, optional
            The fields or groups of fields to read. By default, all.
        selector : Selector, optional
            Picks the ids, as `Prioritized` does. By default every step has the same chance.
        view : View, optional
            Says what to read around each id, as `Window` and `NStep` do. By default, the step itself.
        out : Batch, optional
            An earlier batch of the same form, to fill again.
        rng : numpy.random.Generator, optional
            Is used instead of the buffer's own random stream.

        Returns
        -------
        Batch
            New arrays, or `out`.

        Raises
        ------
        NotEnoughStepsError
            If the live steps cannot fill the request.
        SchemaError
            If a field is unknown, or `out` has another form or is given for a ragged field.
        TimeoutError
            If the buffer's `RateLimit` has kept the call waiting for its `timeout`.
        """
        if type(batch_size) is not int or batch_size < 1:
            batch_size = whole_number(batch_size, "batch_size")
        sampler, names = self._sampler, as_names(fields)
        if sampler.is_limited:
            request = batch_size, replace, names, selector, view, out
            return sample_within_limit(sampler, self._choices, sampler.sample, request, rng)
        return sampler.read(
            lambda steps: sampler.sample(steps, batch_size, replace, names, selector, view, out), rng, self._choices
        )

    def sample_episodes(
        self,
        count: int,
        *,
        replace: bool = True,
        fields: Names = None,
        selector: Selector | None = None,
        rng: np.random.Generator | None = None,
    ) -> Batch:
        """Draw whole episodes: those that have ended, by a flag or by being cut short, and have lost no steps.

        Parameters
        ----------
        count : int
            The number of episodes.
        replace : bool
            Whether an episode may be repeated within the batch.
        fields : str or iterable of str, optional
            The fields or groups of fields to read. By default, all.
        selector : Selector, optional
            Picks among the episodes' first steps. By default every episode has the same chance, whatever its length.
        rng : numpy.random.Generator, optional
            Is used instead of the buffer's own random stream.

        Returns
        -------
        Batch
            Arrays of shape `(count, longest, ...)`, with zeros after the end of each episode. `ids` are the first ids.
            It also has `valid`, `step_ids` and `episode_length`.

        Raises
        ------
        NotEnoughStepsError
            If there are too few such episodes.
        SchemaError
            If a field is unknown.
        """
        count = whole_number(count, "count")
        return self.sample(count, replace=replace, fields=fields, selector=selector, view=WholeEpisodes(), rng=rng)

    def batches(
        self, batch_size: int, *, count: int | None = None, prefetch: int = 2, **options: Any
    ) -> Prefetcher[Batch]:
        """Sample batches ahead of time, on a thread.

        Parameters
        ----------
        batch_size : int
            The number of rows in each batch.
        count : int, optional
            How many batches to give. By default there is no end.
        prefetch : int
            How many batches to keep ready.
        **options
            The other arguments of `sample`, except `out`.

        Returns
        -------
        Prefetcher
            An iterator of batches. If a `sample` raises, so does the iterator. It waits for the ids of a `Queue`.
        """
        return batches(functools.partial(next_batch, self), batch_size, count, prefetch, options)

    def wait(
        self,
        min_steps: int = 1,
        timeout: float | None = None,
        *,
        view: View | None = None,
        selector: Queue | None = None,
    ) -> int:
        """Block until enough steps are live, or can be drawn with a view, or are ready in a queue.

        Parameters
        ----------
        min_steps : int
            How many to wait for.
        timeout : float, optional
            The most seconds to wait. By default there is no limit.
        view : View, optional
            Only the steps count that are not hidden, and at which this view fits.
        selector : Queue, optional
            Only the ids count that this queue can give now, with that view. None is taken.

        Returns
        -------
        int
            How many steps count. With a view, or a queue that passes steps over, it may stop counting once there are
            enough.

        Raises
        ------
        TimeoutError
            If the time is up.
        ValueError
            If `min_steps` is more than the capacity.
        TypeError
            If `selector` is not a `Queue`.
        """
        return wait_for_ids(self._sampler, self._choices, min_steps, timeout, view, selector)

    def episodes(self, *, reward: str | None = None, hidden: bool = False, history: bool = False) -> dict[str, Array]:
        """List the episodes that have a live step, in the order of their starts.

        Parameters
        ----------
        reward : str, optional
            The field or group to sum for the returns. By default it is "reward", or one with another usual name.
        hidden : bool
            Whether to list the hidden episodes too.
        history : bool
            Whether to list every episode that the store's history has, with all of its steps counted.

        Returns
        -------
        dict of ndarray
            The *episode table*, with these columns:

            - "first_id" is the id of the episode's first step, and "last_id" that of its newest.
            - "length" and "return" count only its live steps. The return is NaN if there is no reward.
            - If a reward is an array, so is a return. If it is a group, each member has a column such as "return/red",
              and "return" is their total.
            - "end" is "terminated", "truncated", "finished", "cut short" or "open".
            - "expired" is true if its first steps are gone.
            - With `history`: "stream" tells writers and environments apart, and "time" is when the episode ended, in
              Unix seconds. "whole" is false if its first steps had expired before the history began.
            - Each label has a column, with False, NaN or "" where it is not set.

        Raises
        ------
        SchemaError
            If `reward` names no field or group of real numbers, or `history` is true and the store keeps none.
        """
        return self._sampler.table(self._choices, reward, hidden, history)

    def episodes_frame(
        self, *, reward: str | None = None, hidden: bool = False, history: bool = False
    ) -> "pandas.DataFrame":
        """Give the result of `episodes` as a pandas frame. It needs the extra `analysis`.

        Parameters
        ----------
        reward, hidden, history
            As for `episodes`.

        Returns
        -------
        pandas.DataFrame
            A row for each episode. If a return is an array, "return" is its total, and "return/0" its first element.
        """
        table = one_axis_each(self.episodes(reward=reward, hidden=hidden, history=history))
        frame: pandas.DataFrame = require("pandas", "analysis").DataFrame(table)
        return frame

    def stats(
        self, fields: Names = None, *, quantiles: npt.ArrayLike | None = None, progress: bool | None = False
    ) -> dict[str, FieldStats]:
        """Compute statistics of the live steps, in one pass.

        Parameters
        ----------
        fields : str or iterable of str, optional
            The fields or groups of fields. By default, all. Those that are not real numbers are left out.
        quantiles : sequence of float, optional
            Numbers from 0 to 1, such as `[0.01, 0.99]`. For these it keeps up to 128 MiB of each field's rows.
        progress : bool or None
            Whether to show a progress bar. None shows one only on a terminal.

        Returns
        -------
        dict of FieldStats
            By flat field name.

        Raises
        ------
        SchemaError
            If a field is unknown, or none of those named has real numbers.
        """
        return stats(self._whole(), self._keep, fields, quantiles, progress)

    def to_arrow(self, fields: Names = None, *, prefix: str = "") -> "pyarrow.RecordBatchReader":
        """Stream the steps that are live now to DuckDB, polars or pandas. It needs the extra `analysis`.

        Parameters
        ----------
        fields : str or iterable of str, optional
            The fields or groups of fields to read. By default, all.
        prefix : str
            Is put before the names of the columns "id", "episode", "position" and "priority".

        Returns
        -------
        pyarrow.RecordBatchReader
            Those four columns, and one for each field. It can be read only once, and is empty after that. Steps that
            expire before it reaches them are skipped.

        Raises
        ------
        SchemaError
            If a field is unknown, or has the name of one of the four columns.
        """
        return record_batches(self._whole(), self._sampler, self._keep, fields, prefix)

    def _keep(self, ids: range) -> Array | None:
        return self._sampler.member_mask(self._choices, ids)

    def subset(self, episodes: Callable[[dict[str, Array]], npt.ArrayLike] | npt.ArrayLike) -> "Subset":
        """Choose some episodes, without copying them.

        Parameters
        ----------
        episodes : callable or array of int
            The "first_id" of each, or a *rule*: a function that takes rows of the episode table, and returns a bool
            for each. A rule must judge each row alone. It is applied to an episode when that ends, and again whenever
            its labels change.

        Returns
        -------
        Subset
            It follows the buffer as steps are added, labelled and expired.

        Raises
        ------
        SchemaError
            If an id starts no episode, or the rule asks for a column that does not exist.
        NotLiveError
            If an id has not been given out.
        ValueError
            If the rule does not return a bool for each row.
        """
        if callable(episodes):
            chosen = self._narrowed(Rule(episodes))
            self._sampler.ask(chosen._choices, lambda members: None)  # so that a wrong rule raises here
            return chosen
        chosen_ids = np.asarray(list(episodes) if isinstance(episodes, set) else episodes)
        if chosen_ids.dtype == bool:
            raise TypeError('got a mask of bools, expected first ids, such as table["first_id"][mask], or a function')
        first_ids = np.unique(as_ids(chosen_ids))
        self._sampler.require_episodes(first_ids, "subset")
        return self._narrowed(Listed(first_ids))

    def holdout(self, fraction: float, *, seed: int = 0) -> tuple["Subset", "Subset"]:
        """Divide the episodes at random, those to come included. Within one store, none ever changes sides.

        Parameters
        ----------
        fraction : float
            The chance of each episode to be held out, from 0 to 1.
        seed : int
            Fixes the division.

        Returns
        -------
        train, validation : Subset
            The second has those that are held out.
        """
        if isinstance(fraction, bool) or not 0 <= fraction <= 1:
            raise ValueError(f"got fraction={fraction!r}, expected a number from 0 to 1")
        depth = sum(isinstance(part, Side) for part in self._choices.parts)  # a side can be divided again
        key = int(np.random.SeedSequence([whole_number(seed, "seed", 0), depth]).generate_state(1, np.uint64)[0])
        return self._narrowed(Side(float(fraction), key, False)), self._narrowed(Side(float(fraction), key, True))

    def _narrowed(self, choice: Choice) -> "Subset":
        return Subset(self._whole(), Choices(*self._choices.parts, choice))


class Subset(StepSource):
    """Some episodes of a buffer. Get one from `subset` or `holdout`.

    It goes wherever a buffer is read, and to another process if its rules can be pickled. Ids are the buffer's.

    Attributes
    ----------
    buffer : ReplayBuffer
        The buffer, which stays open for as long as the subset exists.
    """

    def __init__(self, buffer: Any, choices: Choices) -> None:
        self.buffer, self._sampler, self._choices = buffer, buffer._sampler, choices

    def _whole(self) -> Readable:
        whole: Readable = self.buffer
        return whole

    def __len__(self) -> int:
        return self._sampler.ask(self._choices, lambda members: members.count())

    @property
    def path(self) -> Path:
        """The store's folder."""
        return self._whole().path

    @property
    def schema(self) -> dict[str, Field]:
        """The buffer's fields."""
        return self._whole().schema

    def __repr__(self) -> str:
        return f"<Subset of {str(self.path)!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Subset, (self.buffer, self._choices)


def sampler_and_choices(source: StepSource) -> tuple[Sampler, Choices]:
    """For `Internals`."""
    return source._sampler, source._choices


def when_ready(source: StepSource, size: int, selector: object, view: View | None, sample: Callable[[], T]) -> T:
    """Call `sample`, which draws `size` ids from `source`. While a queue has too few, wait and call it again."""
    began = time.monotonic()
    while True:
        try:
            return sample()
        except NotEnoughStepsError:
            if not isinstance(selector, Queue) or size > (selector.buffer.capacity or size):
                raise
        limit = source._whole().limit
        timeout = limit.timeout if limit and selector.timeout is None else selector.timeout
        left = None if timeout is None else max(0, round(timeout - (time.monotonic() - began), 2))
        source.wait(size, left, view=view, selector=None if selector.fallback else selector)
        if left == 0:  # the last attempt
            return sample()


def next_batch(source: StepSource, size: int, **options: Any) -> Batch:
    """`source.sample`, which waits for a queue."""
    return when_ready(
        source, size, options.get("selector"), options.get("view"), lambda: source.sample(size, **options)
    )
