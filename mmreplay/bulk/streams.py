"""Giving the episodes of a copy to streams of the new store, so that they keep their order and their positions."""

import heapq

import numpy as np

from .._util.arrays import Array
from ..buffer import ReplayBuffer
from ..schema.flags import Flags
from ..schema.names import flatten
from ..writer import VectorWriter, streams_of


def find_continued(source: ReplayBuffer, table: dict[str, Array]) -> Array:
    """For each episode in `table`, the row of the one from which only a flag of the source parts it, or -1."""
    first_ids, last_ids = table["first_id"], table["last_id"]
    previous = np.full(len(first_ids), -1)
    previous[~table["expired"]] = source.links(first_ids[~table["expired"]])["prev"]
    by_last_id = np.argsort(last_ids)
    rows = by_last_id.take(last_ids.searchsorted(previous, sorter=by_last_id), mode="clip")
    flags = Flags(source.schema, source.ends or ())
    values = flatten(source.get(last_ids, fields=flags.end_fields))
    # In release 0.1, NaN ended an episode too.
    was_flagged = flags.ended({name: some != 0 for name, some in values.items()}, len(last_ids))
    return np.where((last_ids[rows] == previous) & was_flagged[rows], rows, -1)


def open_streams(
    source: ReplayBuffer, target: ReplayBuffer, table: dict[str, Array], continued: Array
) -> tuple[VectorWriter, Array]:
    """Return a writer to `target`, and for each episode in `table`, the number of the stream to write it to.

    An episode goes to the same stream as the one whose row is in `continued`, if that is not -1.
    """
    heads = np.flatnonzero(continued < 0)  # each starts a series of episodes that continue each other
    series = np.cumsum(continued < 0) - 1
    for row in np.flatnonzero(continued >= 0).tolist():
        series[row] = series[continued[row]]
    last_ids = np.zeros(len(heads), np.int64)
    np.maximum.at(last_ids, series, table["last_id"])
    expired_steps = source.links(table["last_id"][heads])["position"] + 1 - table["length"][heads]
    partly_expired = expired_steps > 0
    streams = _assign_streams(table["first_id"][heads], last_ids, partly_expired)
    writer = target.vector_writer(int(streams.max()) + 1)
    lost_steps = zip(streams[partly_expired].tolist(), expired_steps[partly_expired].tolist(), strict=True)
    streams_of(writer).lost_steps = dict(lost_steps)
    return writer, streams[series]


def _assign_streams(first_ids: Array, last_ids: Array, partly_expired: Array) -> Array:
    """Give each episode the number of a stream, so that the episodes of one stream do not overlap in their ids.

    The stream that has been free for longest is used again. A partly expired episode always gets a new stream, or it
    would seem to continue the episode before it.
    """
    streams = []
    in_use: list[tuple[int, int]] = []  # a heap of the last id and the number of each stream
    episodes = zip(first_ids.tolist(), last_ids.tolist(), partly_expired.tolist(), strict=True)
    for first_id, last_id, needs_new_stream in episodes:
        if in_use and in_use[0][0] < first_id and not needs_new_stream:
            _, stream = heapq.heappop(in_use)
        else:
            stream = len(in_use)
        heapq.heappush(in_use, (last_id, stream))
        streams.append(stream)
    return np.array(streams)
