"""Tidying lists of damage, for a report."""

from collections.abc import Iterable, Sequence

from ..errors import Damage

_MOST_DESCRIBED = 10


def clip(damage: Iterable[Damage], start: int, stop: int) -> list[Damage]:
    """The part of `damage` that lies in the ids `[start, stop)`."""
    clipped = (found._replace(ids=range(max(found.ids.start, start), min(found.ids.stop, stop))) for found in damage)
    return [found for found in clipped if found.ids]


def merge(damage: Sequence[Damage]) -> list[Damage]:
    """Join neighbouring runs of ids that have the same cause."""
    by_cause: dict[tuple[str | None, str], list[range]] = {}
    for ids, field, reason in sorted(damage, key=lambda found: found.ids.start):
        spans = by_cause.setdefault((field, reason), [])
        if spans and ids.start <= spans[-1].stop:
            spans[-1] = range(spans[-1].start, max(ids.stop, spans[-1].stop))
        else:
            spans.append(ids)
    merged = [Damage(ids, *cause) for cause, spans in by_cause.items() for ids in spans]
    return sorted(merged, key=lambda found: found.ids.start)


def describe(damage: Sequence[Damage]) -> str:
    more = f"; and {len(damage) - _MOST_DESCRIBED} more" if len(damage) > _MOST_DESCRIBED else ""
    return "; ".join(map(str, damage[:_MOST_DESCRIBED])) + more
