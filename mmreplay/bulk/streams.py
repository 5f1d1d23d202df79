"""Giving the episodes of a copy to streams of the new store, so that they keep their streams and their positions."""

import numpy as np

from .._util.arrays import Array
from ..buffer import ReplayBuffer
from ..schema.flags import Flags
from ..schema.names import flatten
from ..writer import VectorWriter, streams_of


def _find_previous(source: ReplayBuffer, table: dict[str, Array]) -> Array:
    """For each episode in `table`, the row of the one just before it in its stream, or -1."""
    first_ids, last_ids = table["first_id"], table["last_id"]
    previous = np.full(len(first_ids), -1)
    is_live = first_ids >= source.start
    previous[is_live] = source.links(first_ids[is_live])["prev"]
    by_last_id = np.argsort(last_ids)
    rows = by_last_id.take(last_ids.searchsorted(previous, sorter=by_last_id), mode="clip")
    return np.where(last_ids[rows] == previous, rows, -1)


def find_continued(source: ReplayBuffer, table: dict[str, Array]) -> Array:
    """For each episode in `table`, the row of the one from which only a flag of the source parts it, or -1."""
    rows, last_ids = _find_previous(source, table), table["last_id"]
    flags = Flags(source.schema, source.ends or ())
    values = flatten(source.get(last_ids, fields=flags.end_fields))
    # In release 0.1, NaN ended an episode too.
    was_flagged = flags.ended({name: some != 0 for name, some in values.items()}, len(last_ids))
    return np.where((rows >= 0) & was_flagged[rows], rows, -1)


def assign_streams(
    source: ReplayBuffer, table: dict[str, Array], known: dict[str, Array]
) -> tuple[Array, dict[int, int]]:
    """Return the number of a stream for each episode in `table`, and how many steps each stream's first episode lacks.

    `known` has those episodes and any others of the source, through which the streams are followed. Each stream of the
    source gets one of its own, so that a window across episodes never joins the steps of two writers.
    """
    # This comes first, since it raises if an episode has expired and so is missing from `known`.
    lost = source.links(table["last_id"])["position"] + 1 - table["length"]
    heads = np.arange(len(known["first_id"]))  # the first known episode of each one's stream
    for row, previous in enumerate(_find_previous(source, known).tolist()):
        if previous >= 0:
            heads[row] = heads[previous]
    streams = np.unique(heads[known["first_id"].searchsorted(table["first_id"])], return_inverse=True)[1]
    return streams, dict(zip(streams[lost > 0].tolist(), lost[lost > 0].tolist(), strict=True))


def open_streams(
    source: ReplayBuffer, target: ReplayBuffer, table: dict[str, Array], known: dict[str, Array]
) -> tuple[VectorWriter, Array]:
    """Return a writer to `target`, and the streams that `assign_streams` gives the episodes in `table`."""
    streams, lost_steps = assign_streams(source, table, known)
    writer = target.vector_writer(int(streams.max()) + 1)
    streams_of(writer).lost_steps = lost_steps
    return writer, streams
