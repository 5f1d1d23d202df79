"""The fields to declare for a new store: the caller's, the format's, and those that images and ragged rows need."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

from ..._util.arrays import Array
from ...schema.field import Field, completed, spread
from ...schema.jpeg import JPEG
from ...schema.meanings import find_reward
from ...schema.names import select
from ...schema.ragged import holds_arrays
from . import images
from .files import within
from .names import Naming
from .source import FOLLOWING, Source, SourceBlock

T = TypeVar("T")


class Declared(NamedTuple):
    schema: dict[str, Field]
    """The fields of the new store."""
    of_source: dict[str, Field]
    """The fields as the dataset itself describes them."""
    files: list[str]
    """The other fields that have image files, or frames of a video."""


def declared_for(
    first: SourceBlock | None, asked: dict[str, Field], source: Source, naming: Naming, with_next: Collection[str]
) -> Declared:
    """Complete the caller's schema, `asked`. `first` has the first steps, and `with_next` is that of `Alignment`."""
    rows = first.fields if first else {}
    asked = _with_reward_dtypes(spread(asked, rows), rows)
    of_source = _by_field(source.schema, naming, with_next)
    codecs = _by_field(source.image_codecs, naming, with_next)
    defaults, files = dict(of_source), []
    for name, values in rows.items():
        field = asked.get(name, Field())
        if name in of_source or (source.marker and name not in codecs):
            continue
        if images.holds_images(values) and not field.opaque:
            files.append(name)
            with within(images.origin_of(name, first)):
                defaults[name] = images.field_for(values[0], codecs.get(name), is_chosen=name in codecs)
        elif holds_arrays(values) and values.ndim == 1 and field.codec != JPEG:
            row = next((row for row in values if row.size), values[0])  # an empty one may lack the other axes
            defaults[name] = Field((None, *row.shape[1:]), row.dtype)
    for name in files:  # an image that is also the next image of another step is stored once
        following = f"next_{name}"
        if following in files and defaults[name].codec and defaults[name] == defaults[following]:
            defaults[name] = defaults[following] = replace(defaults[name], pool=name.replace("/", "."))
    schema = asked | {name: completed(name, asked.get(name, field), field) for name, field in defaults.items()}
    return Declared(schema, of_source, files)


def _by_field(by_array: Mapping[str, T], naming: Naming, with_next: Collection[str]) -> dict[str, T]:
    """What a format says about its arrays, by the names of their fields, and of the "next_" fields of those."""
    arrays = {field: name.removesuffix(FOLLOWING) for name, field in naming.fields.items()}
    arrays |= {f"next_{field}": arrays[field] for field in with_next if field in arrays}
    return {field: by_array[name] for field, name in arrays.items() if name in by_array}


def _with_reward_dtypes(asked: dict[str, Field], rows: dict[str, Array]) -> dict[str, Field]:
    """Declare the dtypes of integer rewards. A dataset has them on purpose, so the store need not warn of them."""
    reward = find_reward(rows)
    for name in select(rows, reward) if reward else ():
        field = asked.get(name, Field())
        if field.dtype is None and rows[name].dtype.kind in "biu":
            asked[name] = replace(field, dtype=rows[name].dtype)
    return asked
