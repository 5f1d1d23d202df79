"""How the steps of a copy differ from those of its source."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from .._util.arrays import Array
from .._util.warn import warn
from ..batch import Batch
from ..buffer import ReplayBuffer
from ..errors import SchemaError
from ..schema.field import Field, completed, spread
from ..schema.flags import renamed_ends
from ..schema.jpeg import JPEG
from ..schema.jpeg_rows import takes_files_of
from ..schema.names import Names, select
from ..schema.ragged import unpad
from ..schema.values import as_array, as_ids
from .blocks import read_block, unpadded_rows

Chooser = npt.ArrayLike | Callable[[dict[str, Array]], npt.ArrayLike]
"""The "first_id"s of some episodes, or a function that is given the episode table and returns a mask."""


@dataclass
class Changes:
    """How the new store differs from its sources. Most members are the arguments of `copy` that have those names."""

    schema: dict[str, Field]
    fields: Names
    rename: Mapping[str, str]
    derive: Mapping[str, Callable[[Batch], Any]]
    episodes: Chooser | None
    salvage: bool
    ends: tuple[str, ...] | None = None
    lists_sources: bool = False
    """Whether to write `attrs["sources"]`."""

    def new_names(self, buf: ReplayBuffer) -> dict[str, str]:
        """The new name of each field that is copied. A field that `derive` replaces is not."""
        kept = buf.schema if self.fields is None else select(buf.schema, self.fields)
        names = {name: name for name in kept}
        for old, new in self.rename.items():
            names.update({name: new + name[len(old) :] for name in select(names, old)})
        if len(set(names.values())) < len(names):
            raise SchemaError(f"got rename={dict(self.rename)}, which gives two fields one name")
        return {name: new for name, new in names.items() if new not in self.derive}

    def new_schema(self, buf: ReplayBuffer, names: dict[str, str]) -> dict[str, Field]:
        """The fields of the new store. A declared field that has no shape or dtype takes that of the source's."""
        old_schema = buf.schema
        schema = {new: old_schema[name] for name, new in names.items()}
        schema |= {name: Field(old_schema[name].shape) for name in self.derive if old_schema.get(name, Field()).ragged}
        for name, declared in spread(self.schema, schema).items():
            schema[name] = completed(name, declared, schema.get(name, declared))
        return schema

    def moved_files(self, source: ReplayBuffer, target: ReplayBuffer, names: dict[str, str]) -> set[str]:
        """The JPEG fields of `source` whose files go into the new store as they are."""
        old_schema, schema, moved = source.schema, target.schema, set()
        declared = spread(self.schema, schema)
        for old, new in names.items():
            if takes_files_of(schema[new], old_schema[old], has_own_quality=bool(declared.get(new, Field()).quality)):
                moved.add(old)
            elif schema[new].codec == JPEG and new not in declared:
                warn(
                    f"field {new!r} of {source.path} is encoded as JPEG, which is lossy, because the first store has "
                    "it so. Choose its encoding with schema="
                )
        return moved

    def new_ends(self, buf: ReplayBuffer, names: dict[str, str]) -> list[str] | None:
        """By default, the new names of the source's ends that are copied or derived. None if it has none yet."""
        if self.ends is not None:
            return list(self.ends)
        if buf.ends is None:
            return None
        return renamed_ends(buf.ends, buf.schema, {name: name for name in self.derive} | names)

    def warn_of_lost_ends(self, buf: ReplayBuffer) -> None:
        """Warn if `fields` leaves out a flag that ends episodes in `buf`, unless the copy's ends were named."""
        new_names = {name: name for name in self.derive} | self.new_names(buf)
        ends = buf.ends if buf.ends and self.ends is None else ()
        if lost := [flag for flag in ends if not renamed_ends([flag], buf.schema, new_names)]:
            warn(
                f"the new store lacks the flags {lost} of {buf.path}, so it cannot tell how those episodes ended, and "
                "NStep's discounts will differ there. If that matters, add them to fields="
            )

    def pick_episodes(self, buf: ReplayBuffer, table: dict[str, Array]) -> dict[str, Array]:
        """The rows of the episode table that `episodes` picks."""
        if self.episodes is None:
            return table
        if callable(self.episodes):
            mask = as_array("episodes", self.episodes(table))
            if mask.dtype != bool or mask.shape != table["length"].shape:
                raise ValueError(f"episodes= gave {mask.dtype} of shape {mask.shape}, expected a bool for each episode")
        else:
            chosen = as_ids(self.episodes)
            unknown = np.setdiff1d(chosen, table["first_id"])
            if unknown.size:
                raise ValueError(
                    f"got the episodes {unknown[:5].tolist()}, expected first_ids of episodes that have live steps in "
                    f"{buf.path}, and are not hidden"
                )
            mask = np.isin(table["first_id"], chosen)
        return {name: column[mask] for name, column in table.items()}

    def new_steps(
        self, source: ReplayBuffer, target: ReplayBuffer, ids: Array | range, names: dict[str, str], files: set[str]
    ) -> dict[str, Any]:
        """Read some steps, and give them by their new names, with the derived fields."""
        if self.derive:
            batch = source.get(ids)
            rows = unpadded_rows(batch) | read_block(source, ids, files, files)
        else:
            rows = read_block(source, ids, names, files)
        steps = {new: rows[name] for name, new in names.items()}
        for name, function in self.derive.items():
            steps[name] = function(batch)
            if target.schema.get(name, Field()).ragged and len(getattr(steps[name], "shape", ())) > 1:
                steps[name] = _cut_to_lengths(name, steps[name], batch)
        return steps


def _cut_to_lengths(name: str, derived: Any, batch: Batch) -> Any:
    """The rows of an array that was derived for a ragged field, without the padding that it may have taken over."""
    lengths = batch.lengths
    if name in lengths and tuple(derived.shape[:2]) == (len(batch.ids), lengths[name].max()):
        return unpad(derived, lengths[name])
    if lengths:
        raise SchemaError(
            f"derive= gave one array of shape {tuple(derived.shape)} for the ragged field {name!r}, which may have "
            "padding in it. Return a list of rows, cut to their `batch.lengths`"
        )
    return derived
