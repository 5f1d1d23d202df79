"""The way from a dataset's rows to the steps of a new store. The first rows settle all that has to be decided."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

from ...errors import DatasetError
from ...schema.field import Field
from ..marker import FLAGS
from .alignment import Alignment
from .blocks import evened
from .declaring import declared_for
from .ends import Ends
from .facts import Labeller
from .images import Images
from .names import Naming, require_known_names
from .options import Options
from .paths import top_level
from .reset_rows import has_reset_rows, without_reset_rows
from .source import Source, SourceBlock

Opener = Callable[[contextlib.ExitStack], Source]


class Conversion:
    """Opens a dataset, and reads its first rows. `asked` is the caller's schema.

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

    def __init__(self, open_source: Opener, options: Options, asked: dict[str, Field], stack: contextlib.ExitStack):
        self.source, self.options, self._open_source = open_source(stack), options, open_source
        source = self.source
        self._lengths_may_vary = source.is_table or any(one.ragged for one in (asked | source.schema).values())
        first, rows = _peek(self._rows_of(source, stack))
        self._require_options_used()
        self.sample: SourceBlock | None = None
        self.blocks: Iterator[SourceBlock] = iter(())
        if first is not None:
            self.naming = Naming(first.fields, source, options)
            self.sample, steps = _peek(self._steps(first, rows))
        elif source.marker:  # only the export of a store may have no steps
            self.naming = Naming(source.marker.names, source, options)
        if self.sample is None and not (source.marker and first is None):
            raise DatasetError("it has no steps")

        with_next = self.alignment.with_next if self.sample else []
        self.schema, of_source, files = declared_for(self.sample, asked, source, self.naming, with_next)
        self.flags = source.marker.ends_after(self.naming.fields) if source.marker else []
        if self.sample:
            chosen = [] if options.ends is None else self.ends.flags
            flags = self.flags if source.marker else [name for name in FLAGS if name in self.sample.fields]
            self.flags = list(dict.fromkeys([*flags, *(name for name in chosen if name in self.sample.fields)]))
            self.blocks = _closed_by(stack, Images(self.sample.fields, self.schema, of_source, files).converted(steps))

    def _rows_of(self, source: Source, stack: contextlib.ExitStack) -> Iterator[SourceBlock]:
        return evened(_closed_by(stack, source.blocks), lengths_may_vary=self._lengths_may_vary)

    def _named(self, block: SourceBlock) -> SourceBlock:
        return block._replace(fields=self.naming.apply(block.fields))

    def _without_resets(self, blocks: Iterator[SourceBlock]) -> Iterator[SourceBlock]:
        has_next = any(top_level(name) == "next_obs" for name in self.naming.array_names)
        add_next = not has_next and self.options.last_step != "no-next-obs"
        return without_reset_rows(blocks, add_next=add_next) if self._has_reset_rows else blocks

    def _require_options_used(self) -> None:
        if self.options.episodes is not None and "episodes" not in self.options.used:
            raise DatasetError("got episodes=, but this format does not number its episodes; import all, and then copy")
        if self.options.axes not in (None, "step") and "axes" not in self.options.used:
            raise DatasetError("got axes=, but this dataset has its own way to show its episodes; omit it")

    def _steps(self, first: SourceBlock, rows: Iterator[SourceBlock]) -> Iterator[SourceBlock]:
        """Judge the layout by the `first` block of `rows`, and yield the steps."""
        source, options = self.source, self.options
        if not self.naming.fields:
            raise DatasetError("it has no arrays with a row for each step")
        first = self._named(first)
        self._has_reset_rows = not source.marker and has_reset_rows(first, options)
        if self._has_reset_rows:
            options.alignment = "reset-row"
            first = next(self._without_resets(iter([first])))
        self.ends = Ends(first, source, self.naming, options)
        self.alignment = Alignment(first, source, self.ends, options)
        has_named_episodes = bool(self.ends.order.episode) and not source.marker
        self.labeller = Labeller(source, options, finishes=source.finished or has_named_episodes)
        self.labeller.note_names(first)
        require_known_names(options, has_more_parts=bool(first.origin) or first.facts is not None)
        add_truncated = self._needs_truncated(first)
        del first

        marked = self.ends.marked(
            self._without_resets(map(self._named, rows)), add_truncated, extra_rows=self.alignment.is_shifted
        )
        marked = self.ends.require_some_end(marked, derives_next=self.alignment.derives_next)
        yield from (self.ends.tidied(block) for block in self.alignment.steps(marked) if len(block.last))

    def _needs_truncated(self, first: SourceBlock) -> bool:
        """Whether to add that field. A dataset that can be read twice gets it only if some episode does time out."""
        if "truncated" in first.fields or not self.ends.may_find_time_outs:
            return False
        if self.alignment.is_shifted or not self.source.is_quick_to_reread:
            return True
        with contextlib.ExitStack() as stack:
            rows = self._without_resets(map(self._named, self._rows_of(self._open_source(stack), stack)))
            return any(block.fields["truncated"].any() for block in self.ends.marked(rows, True, extra_rows=0))


def _closed_by(stack: contextlib.ExitStack, blocks: Iterator[SourceBlock]) -> Iterator[SourceBlock]:
    """A generator holds open files or threads until it is closed."""
    stack.callback(getattr(blocks, "close", lambda: None))
    return blocks


def _peek(blocks: Iterator[SourceBlock]) -> tuple[SourceBlock | None, Iterator[SourceBlock]]:
    """The first block, and all of them again. The iterator does not keep the first one once it has yielded it."""
    held = list(itertools.islice(blocks, 1))

    def again() -> Iterator[SourceBlock]:
        while held:
            yield held.pop()
        yield from blocks

    return held[0] if held else None, again()
