"""Turning a dataset's rows into the steps of a new store. Every decision is made from the first block."""

import contextlib
from collections.abc import Callable, Iterator

from ..._util.arrays import Array
from ...errors import DatasetError
from ...schema.field import Field
from ..marker import FLAGS
from .alignment import Alignment
from .arrays import require_arrays
from .blocks import evened, peek
from .declaring import declared_for
from .ends import Ends
from .facts import Labeller
from .images import Images
from .names import Naming, require_known_names
from .options import Options
from .reset_rows import ResetRows, has_reset_rows
from .source import Source, SourceBlock

_Opener = Callable[[contextlib.ExitStack], Source]


class Conversion:
    """Opens a dataset, and reads its first block. `asked` is the caller's schema.

    Attributes
    ----------
    blocks : iterator of SourceBlock
        The steps. `naming.stored` picks the fields to store from a block.
    first_steps : SourceBlock or None
        The first block of steps, with its images not yet converted. None if there are no steps.
    schema : dict of Field
        The fields to declare.
    flags : list of str
        The ends of the new store.
    naming : Naming
    ends : Ends
    alignment : Alignment
    labeller : Labeller
        What has been decided. The last three are set only if there are steps.
    """

    def __init__(self, open_source: _Opener, options: Options, asked: dict[str, Field], stack: contextlib.ExitStack):
        self.source = source = open_source(stack)
        self.options, self._open_source = options, open_source
        self._lengths_may_vary = source.is_table or any(field.ragged for field in (asked | source.schema).values())
        self._reset_rows: ResetRows | None = None
        first, rows = peek(self._rows_of(source, stack))
        self._require_options_used()

        self.first_steps: SourceBlock | None = None
        self.blocks: Iterator[SourceBlock] = iter(())
        if first is None and source.marker:  # only the export of a store may have no steps
            self.naming = Naming(source.marker.names, source, options)
            self.schema = declared_for(None, asked, source, self.naming, ()).schema
            self.flags = source.marker.ends_after(self.naming.fields)
            return
        if first is not None:
            self._judge_layout(first)
            self.first_steps, steps = peek(self._steps(rows))
        if self.first_steps is None:
            raise DatasetError("it has no steps")

        fields = self.naming.stored(self.first_steps.fields)
        declared = declared_for(
            self.first_steps._replace(fields=fields), asked, source, self.naming, self.alignment.with_next
        )
        images = Images(fields, declared.schema, declared.of_source, declared.files)
        self.schema, self.flags = images.schema, self._flags_among(fields)
        self.blocks = _closed_by(stack, images.converted(steps))

    def _rows_of(self, source: Source, stack: contextlib.ExitStack) -> Iterator[SourceBlock]:
        return evened(_closed_by(stack, source.blocks), lengths_may_vary=self._lengths_may_vary)

    def _require_options_used(self) -> None:
        if self.options.episodes is not None and "episodes" not in self.options.used:
            raise DatasetError("got episodes=, but this format does not number its episodes; import all, and then copy")
        if self.options.axes not in (None, "step") and "axes" not in self.options.used:
            raise DatasetError("got axes=, but this dataset has its own way to show its episodes; omit it")

    def _judge_layout(self, first: SourceBlock) -> None:
        """Decide, from the first block of rows, on the names, the ends, the alignment and the labels."""
        source, options = self.source, self.options
        self.naming = Naming(first.fields, source, options)
        require_arrays(self.naming.fields)
        first = self.naming.apply(first)
        if not source.marker and has_reset_rows(first, options):
            options.alignment = "reset-row"
            self._reset_rows = ResetRows(first, self.naming, options)
            first = next(self._reset_rows.dropped(iter([first])))
        self.ends = Ends(first, source, self.naming, options)
        self.alignment = Alignment(first, source, self.naming, self.ends, options)
        has_named_episodes = bool(self.ends.order.episode) and not source.marker
        self.labeller = Labeller(source, self.naming, options, finishes=source.finished or has_named_episodes)
        self.labeller.note_names(first)
        require_known_names(options, has_more_parts=bool(first.origin) or first.facts is not None)
        self._adds_truncated = "truncated" not in first.fields and self._needs_truncated()

    def _needs_truncated(self) -> bool:
        """Whether to add that field. A dataset that is quick to reread gets it only if some episode does time out."""
        if not self.ends.may_find_time_outs:
            return False
        if self.alignment.is_shifted or not self.source.is_quick_to_reread:
            return True
        with contextlib.ExitStack() as stack:
            rows = self._rows_of(self._open_source(stack), stack)
            return any(block.fields["truncated"].any() for block in self._marked(rows, add_truncated=True))

    def _marked(self, rows: Iterator[SourceBlock], *, add_truncated: bool) -> Iterator[SourceBlock]:
        """The rows under the names of their fields, with the last one of each episode marked."""
        named: Iterator[SourceBlock] = map(self.naming.apply, rows)
        if self._reset_rows:
            named = self._reset_rows.dropped(named)
        return self.ends.marked(named, add_truncated=add_truncated, has_final_rows=self.alignment.is_shifted)

    def _steps(self, rows: Iterator[SourceBlock]) -> Iterator[SourceBlock]:
        marked = self._marked(rows, add_truncated=self._adds_truncated)
        marked = self.ends.require_some_end(marked, derives_next=self.alignment.derives_next)
        return (self.ends.with_flags_only_at_ends(block) for block in self.alignment.steps(marked) if len(block.last))

    def _flags_among(self, fields: dict[str, Array]) -> list[str]:
        """The ends of the new store: those of the exported store or else the usual ones, and any that `ends=` names."""
        marker = self.source.marker
        usual = marker.ends_after(self.naming.fields) if marker else [name for name in FLAGS if name in fields]
        chosen = [] if self.options.ends is None else [name for name in self.ends.flags if name in fields]
        return list(dict.fromkeys([*usual, *chosen]))


def _closed_by(stack: contextlib.ExitStack, blocks: Iterator[SourceBlock]) -> Iterator[SourceBlock]:
    """Have `stack` close `blocks` if it is a generator, which may hold open files or threads until then."""
    stack.callback(getattr(blocks, "close", lambda: None))
    return blocks
