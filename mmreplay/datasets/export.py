"""What the writer of a format is given."""

from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import numpy as np

from .._util.arrays import Array
from .._util.progress import Advance
from .._util.warn import warn
from ..buffer import ReplayBuffer
from ..bulk.blocks import Block
from ..bulk.by_episode import by_episode
from ..errors import DatasetError
from ..schema.field import Field, is_bfloat16
from ..schema.flags import Flags, is_per_agent
from ..schema.labels import HIDDEN
from ..schema.meanings import meaning_of
from ..schema.names import unused_name
from .marker import FLAGS, Marker
from .reading.flat_names import in_group


class Export:
    """The episodes to export, which a writer may read any number of times.

    Attributes
    ----------
    table : dict of ndarray
        The episode table.
    schema : dict of Field
        The fields, by flat name. It is empty if the store never had a step, since their shapes may then be unknown.
        Unless the format `holds_any_field`, none is ragged or bytes, and bfloat16 has become float32.
    stops : ndarray
        The index after the last step of each episode, in the order in which the steps are yielded.
    count : int
        The number of steps.
    labels : list of str
        The columns of `table` that are labels.
    attrs : dict
        The store's notes.
    destination : Path
        Where the dataset will be once it is complete.
    fps : int or None
        The caller's `fps=`: how many steps there are in a second.
    """

    def __init__(
        self,
        buf: ReplayBuffer,
        table: dict[str, Array],
        advance: Advance,
        destination: Path,
        *,
        holds_any_field: bool,
        fps: int | None,
    ) -> None:
        self._buf = buf
        self._advance = advance
        self.table, self.destination, self.fps = table, destination, fps
        self.attrs = dict(buf.attrs)
        self.labels = [name for name in buf.labels if name in table and name != HIDDEN]
        self.schema = buf.schema if len(table["length"]) or buf.stop else {}
        self._widened = set() if holds_any_field else self._simplify_schema()
        self.stops = table["length"].cumsum()
        self.count = int(table["length"].sum())

    def _simplify_schema(self) -> set[str]:
        """Refuse the fields that only some formats hold, and return those whose dtype is widened."""
        for name, field in self.schema.items():
            if field.ragged or field.opaque:
                raise DatasetError(
                    f"field {name!r} {'is ragged' if field.ragged else 'holds bytes'}, which this format cannot hold: "
                    "export to Parquet, or leave it out with `copy` and fields="
                )
        widened = {name for name, field in self.schema.items() if is_bfloat16(np.dtype(field.dtype))}
        self.schema.update({name: Field(self.schema[name].shape, np.float32) for name in widened})
        return widened

    def blocks(
        self, fields: Iterable[str] | None = None, share: float = 1, files: Collection[str] = ()
    ) -> Iterator[Block]:
        """Yield the steps, episode by episode. The JPEG fields in `files` are not decoded.

        `share` is the fraction of the progress bar that this pass fills.
        """
        for block in by_episode(self._buf, self.table, fields, files):
            for name in self._widened & block.fields.keys():
                block.fields[name] = block.fields[name].astype(np.float32)
            yield block
            self._advance(round(len(block.last) * share))

    def flagged_blocks(self) -> Iterator[Block]:
        """Like `blocks`, but with the bool fields `terminated` and `truncated`, whether or not the store has them.

        At least one of the two is set on the last step of each episode, and neither on any other step.
        """
        episode = 0
        flags = Flags(self.schema, self._buf.ends or ())
        if doubts := flags.unclear + flags.overlooked:
            warn(
                f"every flagged end is exported as a termination, though {doubts} may show that some are time-outs. "
                "To settle that, `copy` the store with rename= or derive=, so that it has a field `terminated`"
            )
        may_warn = "terminated" in self.schema
        for rows, last in self.blocks():
            if may_warn and (flags.terminated(rows, len(last)) & ~last).any():
                may_warn = False
                warn(
                    "`terminated` is set within some episodes, but this format has it only at their ends, so it is "
                    "cleared there. Export to Parquet or .npz, or `copy` the store with another field that keeps it"
                )
            ended = int(last.sum())
            terminated = np.zeros(len(last), bool)
            terminated[last] = self.table["end"][episode : episode + ended] == "terminated"
            episode += ended
            truncated = ~terminated | flags.timed_out(rows, len(last))  # a step may have both flags
            yield Block({**rows, "terminated": terminated, "truncated": last & truncated}, last)

    def marker(
        self,
        name_of: Callable[[str], str],
        *,
        flagged: bool = False,
        taken: Iterable[str] = (),
        label_prefix: str | None = None,
        not_for_labels: Iterable[str] = (),
    ) -> Marker:
        """Make the marker for a dataset in which each field becomes the array `name_of(field)`.

        `flagged` says that the steps will come from `flagged_blocks`. `taken` has the names of the format's own arrays.
        Raises `DatasetError` if a name would be used twice. With `label_prefix`, the labels get names too, which start
        with it, and differ from the others and from `not_for_labels`.
        """
        fields = self._flagged_fields(name_of) if flagged else list(self.schema)
        names = {}
        used = set(taken)
        for field in fields:
            name = name_of(field)
            if name in used:
                raise DatasetError(
                    f"field {field!r} would be written as {name!r}, which is taken: copy it under another name"
                )
            names[name] = field
            used.add(name)
        ends = FLAGS if flagged else self._buf.ends or ()
        labels: dict[str, str] = {}
        if label_prefix is not None:
            for label in self.labels:
                labels[unused_name(label_prefix + label, {*used, *labels, *not_for_labels})] = label
        return Marker(names, list(ends), self.attrs, labels)

    def _flagged_fields(self, name_of: Callable[[str], str]) -> list[str]:
        """The fields of `flagged_blocks` that are to be written."""
        fields = list(dict.fromkeys([*self.schema, *FLAGS]))
        for flag in FLAGS:
            if in_group(self.schema, flag) and is_per_agent(self.schema, flag):
                raise DatasetError(
                    f"field {flag!r} has a value for each agent, but this format has room for one. Export to Parquet "
                    "or .npz, or copy the field under another name"
                )
            # The store may have this flag under the format's own name for it, such as "terminals". It is replaced too.
            name = name_of(flag)
            is_same_flag = name != flag and name in self.schema and meaning_of(name) == flag
            if is_same_flag and not is_per_agent(self.schema, name):
                fields.remove(name)
        return fields

    def warn_of_labels(self, format: str) -> None:
        if self.labels:
            warn(
                f"the labels {self.labels} are left out, since {format} has no place for them; other formats keep them"
            )

    def require(self, format: str, *needed: str) -> None:
        """Raise `DatasetError` unless the store has each of these fields or groups. `format` is for the message."""
        if missing := [name for name in needed if not in_group(self.schema, name)]:
            raise DatasetError(
                f"{format} needs the fields {missing}, but got {list(self.schema)}: copy with rename= first"
            )
