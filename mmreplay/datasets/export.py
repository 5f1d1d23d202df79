"""What the writer of a format is given."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from .._util.progress import Advance
from ..buffer import ReplayBuffer
from ..bulk.blocks import Block
from ..bulk.by_episode import by_episode
from ..errors import DatasetError
from ..schema.field import Array
from .source import Marker


class Export:
    def __init__(self, buf: ReplayBuffer, table: dict[str, Array], advance: Advance) -> None:
        self.buf, self.table, self.advance = buf, table, advance
        self.schema = buf.schema if len(table["length"]) or buf.stop else {}
        self.stops = table["length"].cumsum()
        self.count = int(table["length"].sum())

    def blocks(self, fields: Iterable[str] | None = None, share: float = 1) -> Iterator[Block]:
        """`share` is the part of the whole work that this pass is."""
        for block in by_episode(self.buf, self.table, fields):
            yield block
            self.advance(round(len(block.last) * share))

    def flagged_blocks(self) -> Iterator[Block]:
        """With bool `terminated` and `truncated`, one of which is set at the end of each episode and nowhere else."""
        done = 0
        for rows, last in self.blocks():
            terminated = np.zeros(len(last), bool)
            terminated[last] = self.table["end"][done : (done := done + int(last.sum()))] == "terminated"
            also = (
                rows["truncated"].reshape(-1) != 0
                if "truncated" in rows and rows["truncated"].size == len(last)
                else False
            )
            yield Block({**rows, "terminated": terminated, "truncated": last & (~terminated | also)}, last)

    def marker(self, name_of: Callable[[str], str], *, flagged: bool = False, taken: Iterable[str] = ()) -> Marker:
        fields = list(dict.fromkeys([*self.schema, *(("terminated", "truncated") if flagged else ())]))
        names, used = {}, set(taken)
        for field in fields:
            if (name := name_of(field)) in used:
                raise DatasetError(
                    f"field {field!r} would be written as {name!r}, which is taken: copy it under another name"
                )
            names[name] = field
            used.add(name)
        return Marker(
            names, ["terminated", "truncated"] if flagged else list(self.buf.ends or ()), dict(self.buf.attrs)
        )

    def require(self, format: str, *groups: str) -> None:
        if missing := [group for group in groups if group not in {name.split("/")[0] for name in self.schema}]:
            raise DatasetError(
                f"{format} needs the fields {missing}, but got {list(self.schema)}: copy with rename= first"
            )
