"""What the fuzzer does with each kind of damaged sample. Each use returns "read" or "refused", or fails."""

import contextlib
import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from mmreplay import NStep, Offsets, Prioritized, ReplayBuffer, Window, import_dataset
from mmreplay.errors import DamageError, NotEnoughStepsError, ReplayError
from mmreplay.store.lead import describe_limit
from mmreplay.store.queues import places
from mmreplay.store.system.folder import Folder
from tests.helpers import listed

from . import seeds
from .in_step import drain
from .roles import QUEUE


def attempt(call: Callable[[], object], root: Path) -> str:
    try:
        call()
    except NotEnoughStepsError:  # the answer of any store with too few steps
        pass
    except ReplayError as error:
        names = [str(root), seeds.URL, *map(repr, seeds.step(0))]
        assert any(name in str(error) for name in names), f"{error!r} names no file or field"
        return "refused at the memory cap" if "MemoryError" in str(error) else "refused"
    return "read"


class Undecoded:
    """A view that reads what a copy reads."""

    def read(self, steps: Any, ids: Any, fields: tuple[str, ...]) -> Any:
        return steps.read(ids, fields, decode=False), steps.sizes(ids, fields)


def use_store(root: Path, *, damaged: bool, sound: bool) -> str:
    outcomes = set()

    def use(mode: Any) -> None:
        with ReplayBuffer(root, mode=mode, seed=0) as buf:
            ids = buf.ids[-20:]
            try:
                buf.verify()
                assert not damaged, "verify missed a changed byte"
            except DamageError:
                outcomes.add("refused")
            calls: list[Callable[[], object]] = [
                partial(buf.get, ids),
                partial(buf.get, list(ids)),
                partial(buf.sample, 16),
                partial(buf.sample, 16, view=Window(3)),
                partial(buf.sample, 16, view=Window(7, pad=True, before=2)),
                partial(buf.sample, 16, view=NStep(3, 0.9)),
                partial(buf.sample, 16, selector=Prioritized(buf)),
                partial(buf.sample, 16, view=Window(3, stride=2), selector=Prioritized(buf)),
                partial(buf.sample, 16, view=NStep(2, next="film", stack=2)),
                partial(buf.sample, 16, view=Offsets({"jpeg": [-1, 0], "ragged": range(9)})),
                partial(buf.sample_episodes, 4),
                partial(buf.get, ids, view=Undecoded()),
                buf.episodes,
                lambda: buf.history and buf.episodes(history=True),
                lambda: len(buf.subset(lambda table: table["length"] > 2)),
                lambda: buf.holdout(0.5)[0].sample(4),
                *(partial(buf.episode, i, fields=()) for i in ids[::4]),
            ]
            if mode == "r+":
                calls += [*(partial(buf.add, seeds.step(n)) for n in range(3)), partial(buf.sample, 16), buf.flush]
                calls += [lambda: buf.end_episode(more=1) if buf.stop > ids.stop else None, buf.episodes]
            outcomes.update(attempt(call, root) for call in calls)

    outcomes.update([attempt(partial(use, mode), root) for mode in ("r", "r+")])
    assert not sound or outcomes == {"read"}, "a sound store was refused"
    return max(outcomes)


def use_dataset(root: Path) -> str:
    [source] = root.iterdir()
    outcome = attempt(lambda: import_dataset(source, root / "out", progress=False).verify(), root)
    left = {entry.name for entry in root.iterdir() if entry != source}
    assert left == ({"out"} if outcome == "read" else set()), f"the import was {outcome}, and left {left}"
    return outcome


def _steps_of(path: Path) -> tuple[range, dict[str, Any]]:
    """All that a checksum covers."""
    with ReplayBuffer(path, mode="r") as buf:
        batch = buf.get(buf.ids, fields=[name for name, field in buf.schema.items() if not field.mutable])
        return buf.ids, {name: listed(rows) for name, rows in batch.items()}


def _require_both_sides_go_on(buf: ReplayBuffer) -> None:
    added = sampled = 0
    for n in range(60):
        with contextlib.suppress(TimeoutError):
            buf.add(seeds.step(n))
            added += 1
        with contextlib.suppress(TimeoutError):
            sampled += len(buf.sample(4, fields=()).ids)
    assert added and sampled, f"{added} steps could be added and {sampled} sampled, at a lead of {buf.lead}"


def use_in_step(root: Path, sound: Path) -> str:
    """The files of a limit and of a queue are not synced. So no damage to them may be an error, or hold anybody."""
    path, place = root / "store", places(Folder(str(sound / "store")))[QUEUE]
    describe_limit(Folder(str(path)))
    with ReplayBuffer(path, limit=seeds.LIMIT) as buf:
        left = [*place.held_back.tolist(), *range(place.cursor, buf.stop)]
        assert drain(buf).tolist() in (left, list(buf.ids)), "the queue neither goes on nor starts again"
        _require_both_sides_go_on(buf)
        buf.load_state_dict(buf.state_dict())
    return "read"


def _use_way_back(buf: ReplayBuffer, go_back: Callable[[], object], root: Path, sound: Path | None) -> str:
    """It must leave the store as it was, or else sound. With `sound`, it must then have the steps of that store."""
    before = _steps_of(buf.path)
    if (outcome := attempt(go_back, root)) != "read":
        assert _steps_of(buf.path) == before, "a call that was refused has changed the store"
    elif sound:
        assert buf.verify() and _steps_of(buf.path) == _steps_of(sound), "damage has been restored"
    return outcome


def use_checkpoint(root: Path, sound: Path, *, is_forged: bool) -> str:
    def load() -> None:
        try:
            buf.load_state_dict(state)
        except (ValueError, TypeError) as error:
            if isinstance(error, ReplayError) or not re.search("state|got the path", str(error)):
                raise
            raise DamageError(f"{root}: {error}") from None  # a clear error about an argument

    try:
        state = json.loads((root / "state.json").read_bytes())
    except ValueError:  # which is the trainer's own affair
        return "refused"
    [checkpoint] = (sound / "store.checkpoints").iterdir()
    with ReplayBuffer(root / "store", limit=seeds.LIMIT) as buf:
        outcome = _use_way_back(buf, load, root, None if is_forged else checkpoint)
        if outcome == "read" and is_forged:
            if buf.capacity < seeds.LIMIT.min_steps:  # sampling rightly refuses such a limit
                return attempt(buf.verify, root)
            return max(attempt(call, root) for call in (buf.verify, partial(drain, buf), partial(buf.sample, 4)))
        _require_both_sides_go_on(buf)
        buf.load_state_dict(buf.state_dict(keep=1))  # a damaged checkpoint must not spoil the next
    return outcome


def use_bucket(root: Path, sound: Path, *, is_forged: bool) -> str:
    with seeds.bucket_in(root / "objects"), ReplayBuffer(root / "store", schema=seeds.SCHEMA) as buf:
        buf.add(seeds.step(0))
        outcome = _use_way_back(buf, partial(buf.restore, seeds.URL), root, None if is_forged else sound)
        attempt(buf.verify, root)
        attempt(partial(buf.snapshot, seeds.URL, overwrite=outcome != "read"), root)
    return outcome
