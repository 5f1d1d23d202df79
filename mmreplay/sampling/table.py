"""The episode table, as `ReplayBuffer.episodes` describes it: from the live steps, or from the history."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from .._util.arrays import Array, ends_of_runs, starts_of_runs
from ..errors import SchemaError
from ..schema.labels import HIDDEN
from ..schema.meanings import find_reward
from ..schema.rewards import rewards_to_sum
from ..store import meta as metafile
from ..store.log import history
from ..store.log.labels import FINISHED_LABEL
from ..store.log.parts import ENDS, FINISHED, OPEN, Parts, merged
from ..store.log.state import HistoryState
from ..store.presence import last_seen, peers
from ..store.reader import Reader
from .episodes import sum_episodes, total_of
from .labels import Labels
from .steps import Steps

Table = dict[str, Array]


def live_table(steps: Steps, labels: Labels, reward: str | None) -> Table:
    """A row for each episode that has a live step, hidden or not."""
    shapes = rewards_to_sum(steps.schema, reward) if len(steps) else {}
    parts = sum_episodes(steps, range(steps.start, steps.stop), shapes)
    return as_table(parts, reward or find_reward(steps.schema), shapes, labels)


def as_table(
    parts: Parts,
    reward: str | None,
    shapes: Mapping[str, tuple[int, ...]],
    labels: Labels,
    more: Mapping[str, Array] | None = None,
) -> Table:
    """`reward` is the field or group that has been summed, and `shapes` has its fields."""
    codes = parts.end_codes
    if labels.exist:
        codes = np.where((codes <= OPEN) & labels.get(FINISHED_LABEL, parts.first_ids), FINISHED, codes)
    return {
        "first_id": parts.first_ids,
        "last_id": parts.last_ids,
        "length": parts.lengths,
        **_return_columns(reward or "", shapes, parts.returns),
        "end": ENDS.take(codes),
        "expired": parts.expired,
        **(more or {}),
        **{name: labels.get(name, parts.first_ids) for name in labels.types},
    }


def _read_history(reader: Reader) -> tuple[HistoryState, int, Iterator[Array]]:
    meta, found = metafile.load(reader.source), peers(reader.root)
    if not meta.history:
        raise SchemaError(
            f"got history=True, but {reader.path} keeps no history. Open it for writing with history=True, which "
            "starts one from the live steps"
        )
    tokens = [peer.token for peer in found if peer.seems_alive]
    return history.read(reader.source, meta, reader.stop, tokens, last_seen(found))


def history_rows(reader: Reader) -> tuple[HistoryState, Array]:
    """The rows as they are stored, in the order of their first ids."""
    state, _, blocks = _read_history(reader)
    rows = np.concatenate([np.empty(0, history.row_dtype(state)), *blocks])
    return state, rows[np.argsort(rows["first_id"], kind="stable")]


def history_table(reader: Reader, labels: Labels, reward: str | None) -> Table:
    """A row for each episode in the history, hidden or not."""
    state, count, blocks = _read_history(reader)
    if reward not in (None, state.reward) and state.shapes is not None:
        raise SchemaError(f"got reward={reward!r} with history=True, but the history has the sums of {state.reward!r}")
    dtype = history.row_dtype(state)
    columns = {name: np.empty(count, dtype[name]) for name in dtype.names or () if name != "check"}
    done = 0
    for rows in blocks:  # a block at a time, since one stays in the processor's cache for all of its columns
        for name, column in columns.items():
            column[done : done + len(rows)] = rows[name]
        done += len(rows)
    columns = _in_order_of_starts(columns)
    first_ids, whole = columns["first_id"], columns["whole"]
    expired = (first_ids < reader.start) | (whole != history.WHOLE)
    parts = Parts(first_ids, columns["length"], columns["return"], columns["last_id"], columns["end"], expired)
    more = {"whole": whole != history.PARTIAL, "stream": columns["stream"].astype(np.int64), "time": columns["time"]}
    table = as_table(parts, state.reward, state.shapes or {}, labels, more)
    maybe_open = np.flatnonzero(parts.end_codes == OPEN)
    table["time"][maybe_open[table["end"][maybe_open] == "open"]] = np.nan
    return table


def _in_order_of_starts(columns: Table) -> Table:
    first_ids = columns["first_id"]
    if (first_ids[1:] > first_ids[:-1]).all():
        return columns
    order = np.argsort(first_ids, kind="stable")
    columns = {name: columns.pop(name).take(order, 0) for name in list(columns)}
    last_rows = ends_of_runs(columns["first_id"])
    if len(last_rows) == len(first_ids):
        return columns
    # An update has set a mutable flag at the newest step of an episode that then went on, and so has two rows.
    names = ("first_id", "length", "return", "last_id", "end", "whole")
    joined = merged([Parts(*(columns[name] for name in names))])
    others = {"stream": columns["stream"][starts_of_runs(last_rows)], "time": columns["time"][last_rows]}
    return dict(zip(names, joined, strict=True)) | others


def _return_columns(reward: str, shapes: Mapping[str, tuple[int, ...]], returns: Array) -> Table:
    """A group of rewards has a column for each member, and their total as "return"."""
    by_value = returns[:, None] if returns.ndim == 1 else returns
    columns, first = {"return": total_of(returns)}, 0
    for name, shape in shapes.items():
        shape = () if shape == (1,) else shape
        stop = first + math.prod(shape)
        columns[f"return{name.removeprefix(reward)}"] = by_value[:, first:stop].reshape(len(returns), *shape)
        first = stop
    return columns


def pick_rows(table: Table, rows: Array) -> Table:
    return {name: column[rows] for name, column in table.items()}


def without_hidden(table: Table) -> Table:
    return pick_rows(table, ~table[HIDDEN]) if HIDDEN in table and table[HIDDEN].any() else table
