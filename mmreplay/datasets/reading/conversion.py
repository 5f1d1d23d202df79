"""The way from a dataset's rows to the steps of a new store. The first rows settle all that has to be decided."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ...errors import DatasetError
from ...schema.field import Array, Field, completed, select, spread
from ...schema.meanings import find_reward
from ...schema.ragged import holds_arrays
from ..marker import FLAGS
from . import images
from .alignment import Alignment
from .blocks import evened
from .ends import Ends
from .facts import Labeller
from .files import within
from .names import Naming, require_known_names
from .options import Options
from .source import FOLLOWING, Source, SourceBlock

Opener = Callable[[contextlib.ExitStack], Source]


class Conversion:
    """Opens a dataset, and reads its first rows.

    Attributes
    ----------
    blocks : iterator of SourceBlock
        The steps, ready to be stored once `labeller.fields` has picked their fields.
    sample : SourceBlock or None
        The first steps, with their images not yet converted. None if there are none.
    schema : dict of Field
        The fields to declare.
    flags : list of str
        The ends of the new store.
    """

    def __init__(self, open_source: Opener, options: Options, declared: dict[str, Field], stack: contextlib.ExitStack):
        self.source, self.options, self._open = open_source(stack), options, open_source
        source = self.source
        self._lengths_may_vary = source.is_table or any(
            one.ragged for one in (*declared.values(), *source.schema.values())
        )
        stack.callback(getattr(source.blocks, "close", lambda: None))
        first, rows = _peek(evened(source.blocks, lengths_may_vary=self._lengths_may_vary))
        self._require_options_used()
        self.sample: SourceBlock | None = None
        self.blocks: Iterator[SourceBlock] = iter(())
        if first is None:
            self._start_empty(declared)
            return

        self.naming = Naming(first.fields, source, options)
        if not self.naming.fields:
            raise DatasetError("it has no arrays with a row for each step")
        first = self._named(first)
        self.ends = Ends(first, source, self.naming, options)
        self.alignment = Alignment(first, source, self.ends, options)
        self.labeller = Labeller(source, options, finishes=source.finished or self._has_named_episodes())
        self.labels = self.labeller.labels_at(first, 0)
        require_known_names(options)

        marked = self.ends.marked(
            map(self._named, rows), add_truncated=self._needs_truncated(first), extra_rows=self.alignment.is_shifted
        )
        marked = self.ends.require_some_end(marked, derives_next=self.alignment.derives_next)
        self.sample, steps = _peek(self.ends.tidied(one) for one in self.alignment.steps(marked) if len(one.last))
        if self.sample is None:
            raise DatasetError("it has no steps")
        fields = self.labeller.fields(self.sample)
        if source.marker:
            self.flags = source.marker.ends_after(self.naming.fields)
        else:
            self.flags = [name for name in dict.fromkeys([*FLAGS, *self._chosen_flags()]) if name in fields]
        self.blocks = self._declare(declared, fields).converted(steps)
        stack.callback(getattr(self.blocks, "close", lambda: None))

    def _chosen_flags(self) -> list[str]:
        return [] if self.options.ends is None else self.ends.flags

    def _has_named_episodes(self) -> bool:
        return bool(self.ends.order.episode) and not self.source.marker

    def _named(self, block: SourceBlock) -> SourceBlock:
        return block._replace(fields=self.naming.apply(block.fields))

    def _require_options_used(self) -> None:
        if self.options.episodes is not None and "episodes" not in self.options.used:
            raise DatasetError("got episodes=, but this format does not number its episodes; import all, and then copy")
        if self.options.axes not in (None, "step") and "axes" not in self.options.used:
            raise DatasetError("got axes=, but this dataset has its own way to show its episodes; omit it")

    def _start_empty(self, declared: dict[str, Field]) -> None:
        """Only the export of a store may have no steps."""
        source = self.source
        if not source.marker:
            raise DatasetError("it has no steps")
        self.naming = Naming([*source.marker.names, *source.label_columns], source, self.options)
        self.flags = source.marker.ends_after(self.naming.fields)
        self.schema = _completed(declared, self._of_source())

    def _needs_truncated(self, first: SourceBlock) -> bool:
        """Whether to add that field. A dataset that can be read twice gets it only if some episode does time out."""
        if "truncated" in first.fields or not self.ends.may_find_time_outs:
            return False
        if self.alignment.is_shifted or not self.source.is_quick_to_reread:
            return True
        with contextlib.ExitStack() as stack:
            again = self._open(stack).blocks
            stack.callback(getattr(again, "close", lambda: None))
            rows = map(self._named, evened(again, lengths_may_vary=self._lengths_may_vary))
            marked = self.ends.marked(rows, add_truncated=True, extra_rows=0)
            return any(block.fields["truncated"].any() for block in marked)

    def _of_source(self) -> dict[str, Field]:
        """The format's own declarations, by the names of the fields. A field's next value is declared as it is."""
        described = {
            field: self.source.schema[name.removesuffix(FOLLOWING)]
            for name, field in self.naming.fields.items()
            if name.removesuffix(FOLLOWING) in self.source.schema
        }
        with_next = self.alignment.with_next if self.sample else ()
        return described | {f"next_{name}": described[name] for name in with_next if name in described}

    def _declare(self, declared: dict[str, Field], rows: dict[str, Array]) -> images.Images:
        declared, of_source = _with_reward_dtypes(spread(declared, rows), rows), self._of_source()
        defaults, files = dict(of_source), []
        for name, values in rows.items():
            is_opaque = declared.get(name, Field()).opaque
            if name in of_source or (self.source.marker and name not in self._image_codecs()):
                continue
            if images.holds_images(values) and not is_opaque:
                files.append(name)
                with within(images.origin_of(name, self.sample)):
                    defaults[name] = self._image_field(name, rows)
            elif holds_arrays(values) and values.ndim == 1 and declared.get(name, Field()).codec != "jpeg":
                defaults[name] = Field((None, *values[0].shape[1:]), values[0].dtype)
        self.schema = _completed(declared, defaults)
        return images.Images(rows, self.schema, of_source, files)

    def _image_codecs(self) -> dict[str, str | None]:
        codecs, fields = self.source.image_codecs, self.naming.fields
        return {
            field: codecs[array] for name, field in fields.items() if (array := name.removesuffix(FOLLOWING)) in codecs
        }

    def _image_field(self, name: str, rows: dict[str, Array]) -> Field:
        """An image that is also the next image of another step is stored once, in a pool."""
        codecs = self._image_codecs()
        own = name.removeprefix("next_") if name.removeprefix("next_") in rows else name
        field = images.field_for(rows[name][0], codecs.get(own), is_chosen=own in codecs)
        is_repeated = f"next_{own}" in rows and field.codec is not None
        return replace(field, pool=own.replace("/", ".")) if is_repeated else field


def _peek(blocks: Iterator[SourceBlock]) -> tuple[SourceBlock | None, Iterator[SourceBlock]]:
    """The first block, and all of them again. The iterator does not keep the first one once it has yielded it."""
    held = list(itertools.islice(blocks, 1))

    def again() -> Iterator[SourceBlock]:
        while held:
            yield held.pop()
        yield from blocks

    return held[0] if held else None, again()


def _completed(declared: dict[str, Field], defaults: dict[str, Field]) -> dict[str, Field]:
    """The caller's fields, with the shapes and dtypes that they leave open, and the defaults for other fields."""
    return declared | {name: completed(name, declared.get(name, field), field) for name, field in defaults.items()}


def _with_reward_dtypes(declared: dict[str, Field], rows: dict[str, Array]) -> dict[str, Field]:
    """Declare the dtypes of integer rewards. A dataset has them on purpose, so the store need not warn of them."""
    reward = find_reward(rows)
    for name in select(rows, reward) if reward else ():
        field = declared.get(name, Field())
        if field.dtype is None and rows[name].dtype.kind in "biu":
            declared[name] = replace(field, dtype=np.dtype(rows[name].dtype))
    return declared
