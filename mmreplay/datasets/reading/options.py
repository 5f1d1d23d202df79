"""The choices of the caller, and what an import has noticed about them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ..._util.warn import warn
from ...errors import DatasetError
from ...schema.meanings import meaning_of
from ...schema.names import is_within
from .flat_names import top_level

ALIGNMENTS = ("step", "final-obs", "action-before", "reward-before", "reset-row")
AXES = ("step", "episode-step", "env-step", "step-env")
LAST_STEPS = ("repeat", "drop", "no-next-obs")


@dataclass
class Options:
    """The arguments of `import_dataset` that affect how a dataset is read. An instance serves for one import."""

    rename: Mapping[str, str] = field(default_factory=dict)
    exclude: Sequence[str] = ()
    join: Mapping[str, Sequence[str]] = field(default_factory=dict)
    episodes: Sequence[int] | None = None
    episode_column: Sequence[str] = ()
    ends: Sequence[str] | None = None
    alignment: str | None = None
    axes: str | None = None
    last_step: str = "repeat"
    episode_length: int | None = None
    checkpoints: Sequence[int] | None = None
    fill_missing: bool = False
    trust: bool = False

    known: dict[str, None] = field(default_factory=dict, init=False)
    """The names that `wants` has been asked about."""
    left_out: dict[str, str] = field(default_factory=dict, init=False)
    """Why each part of the dataset is not imported."""
    used: set[str] = field(default_factory=set, init=False)
    """Which of the options "episodes" and "axes" the format has looked at. Giving another is an error."""
    _warned: set[str] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        for name, allowed in (("alignment", ALIGNMENTS), ("axes", AXES), ("last_step", LAST_STEPS)):
            value = getattr(self, name)
            if value is not None and value not in allowed:
                raise ValueError(f"got {name}={value!r}, expected one of {list(allowed)}")

    def wants(self, name: str) -> bool:
        """Whether to import the array or fact `name`. A format asks this before it opens an array."""
        self.known[name] = None
        if self.excludes(name):
            self.left_out[name] = "it is excluded"
        return not self.excludes(name)

    def excludes(self, name: str) -> bool:
        """Whether `exclude` names this array, or a group that it is in."""
        return any(is_within(name, excluded) for excluded in self.exclude)

    def renamed(self, name: str) -> str | None:
        """The name that `rename` gives to this array or to its group, if any."""
        closest = max((old for old in self.rename if is_within(name, old)), key=len, default=None)
        return None if closest is None else self.rename[closest] + name.removeprefix(closest)

    def meaning(self, name: str) -> str | None:
        """What an array probably stands for, such as "reward", before all names are known."""
        name = self.renamed(name) or name
        if name.startswith("next/"):  # TorchRL's group
            meaning = meaning_of(top_level(name.removeprefix("next/")))
            return "next_obs" if meaning == "obs" else meaning
        return meaning_of(top_level(name))

    def pick(self, numbers: Iterable[int]) -> list[int]:
        """Those of the dataset's episodes that are to be imported, in rising order."""
        self.used.add("episodes")
        present = set(numbers)
        if self.episodes is None:
            return sorted(present)
        absent = next((number for number in self.episodes if number not in present), None)
        if absent is not None:
            raise DatasetError(f"episodes= has {absent}, expected only some of {as_ranges(present)}")
        return sorted(set(self.episodes))

    def respell(self, spelling: Callable[[str], str | None]) -> None:
        """Change the caller's names for arrays into the format's. Where `spelling` gives None, the name is dropped."""

        def respelled(names: Iterable[str]) -> list[str]:
            return [new for new in map(spelling, names) if new is not None]

        self.rename = {new: field for old, field in self.rename.items() for new in respelled([old])}
        self.exclude, self.episode_column = respelled(self.exclude), respelled(self.episode_column)
        self.join = {field: respelled(names) for field, names in self.join.items()}
        self.ends = None if self.ends is None else [spelling(name) or name for name in self.ends]

    def leave_out(self, name: str, reason: str) -> None:
        """Warn that the array or fact `name` cannot be imported."""
        self.left_out[name] = reason
        self.warn_once(f"{name!r} is left out, because {reason}; exclude=[{name!r}] does that without a warning", name)

    def warn_once(self, message: str, about: str | None = None) -> None:
        """Warn, unless this import has given the same message already, or another one with the same `about`."""
        if (about or message) not in self._warned:
            self._warned.add(about or message)
            warn(message)


def as_ranges(numbers: Iterable[int]) -> str:
    """Numbers as in "0-2,7", which is how the command takes them."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:20])
    return f"{text},..." if len(runs) > 20 else text or "none"
