"""The keys of an environment's info that are stored with a step."""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from ..._util.arrays import Array
from ..._util.warn import warn
from ...errors import SchemaError

InfoKeys = str | Iterable[str] | Mapping[str, Any]

_ABSENT = object()


def info_defaults(info: InfoKeys) -> dict[str, Any]:
    """Turn the argument `info` into a dict from each key to its default. A bare `object()` stands for no default."""
    if isinstance(info, Mapping):
        return dict(info)
    keys = [info] if isinstance(info, str) else info
    return dict.fromkeys(keys, object())


def _is_required(default: Any) -> bool:
    """Whether a key has no default. This tests the type, since pickles and deep copies lose an object's identity."""
    return type(default) is object


def _find(info: Any, key: str) -> Any:
    """The value of a key, or `_ABSENT`. A key with slashes may also be a path through nested dicts."""
    if key in info:
        return info[key]
    group, _, rest = key.partition("/")
    if rest and isinstance(info.get(group), Mapping):
        return _find(info[group], rest)
    return _ABSENT


def _has(info: Any, key: str) -> bool:
    return key in info or _find(info, key) is not _ABSENT


def select_info(info: Mapping[str, Any], defaults: dict[str, Any], owner: str = "a step") -> dict[str, Any]:
    """Take the keys that are to be stored from one step's info. `owner` names the step in error messages."""
    selected = {}
    for key, default in defaults.items():
        value = _find(info, key)
        if value is _ABSENT and _is_required(default):
            raise _missing_key_error(key, info, owner)
        selected[key] = default if value is _ABSENT else _checked(key, value, default)
    return selected


def _checked(key: str, value: Any, default: Any) -> Any:
    """Return `value`. Raises if it and its default are dicts with different keys."""
    if type(default) is dict and isinstance(value, Mapping) and set(value) != set(default):
        raise SchemaError(
            f"the info has the keys {list(value)} under {key!r}, expected those of its default, {list(default)}. To "
            f"store only some, name each by its path, as in info={{'{key}/{next(iter(value), 'name')}': default}}"
        )
    return value


def _missing_key_error(key: str, keys: Iterable[str], owner: str = "a step") -> SchemaError:
    return SchemaError(
        f"got {owner} whose info has the keys {list(keys)}, expected {key!r} too; "
        f"pass info={{{key!r}: default}} to allow steps without it"
    )


class _EnvInfo(Mapping[str, Any]):
    """One environment's part of a vector's info, in which the mask "_key" says which environments have "key".

    A value is indexed only when it is read, because a vector's info may also have values that are not batched.
    """

    def __init__(self, infos: Mapping[str, Any], env: int) -> None:
        self._infos, self._env = infos, env

    def __contains__(self, key: object) -> bool:
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in self._infos
        if is_mask or key not in self._infos:
            return False
        return f"_{key}" not in self._infos or bool(self._infos[f"_{key}"][self._env])

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        values = self._infos[key]
        if isinstance(values, Mapping):
            return _EnvInfo(values, self._env)
        try:
            return values[self._env]
        except (IndexError, TypeError):
            raise SchemaError(f"the info has {values!r:.60} for {key!r}, expected a row for each environment") from None

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._infos if key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def info_of_env(infos: Any, env: int) -> Mapping[str, Any]:
    """One environment's info. A vector's is a dict of arrays, or behind `DictInfoToList` a list of dicts."""
    return _EnvInfo(infos, env) if isinstance(infos, Mapping) else infos[env]


class StepInfos:
    """Finds the info of each step, for environments that may be reset within the call that ends an episode.

    The info that such a call returns is a mixture. It has the keys of the reset, the keys that wrappers add about the
    step, and perhaps the step's own info under "final_info". They are told apart by what `reset` has returned.
    """

    def __init__(self, defaults: dict[str, Any], wrapped: bool) -> None:
        self._defaults = defaults
        self._wrapped = wrapped  # whether a wrapper may have added keys after the reset
        self._reset_keys: set[str] = set()  # the keys that a reset has given
        self._step_keys: set[str] = set()  # the keys that a step without a reset has given
        self._warned: set[str] = set()

    @classmethod
    def for_old_pickle(cls, defaults: dict[str, Any]) -> Self:
        """A recorder of release 0.1 did not note which keys a reset gives, so this assumes that it gives all."""
        step_infos = cls(defaults, wrapped=False)
        step_infos._reset_keys.update(defaults)
        return step_infos

    def note_reset(self, infos: Iterable[Mapping[str, Any]]) -> None:
        """Learn which keys a reset gives, from the infos of the environments that were reset."""
        self._reset_keys.update(key for info in infos for key in self._defaults if _has(info, key))

    def rows(self, infos: Any, stepped: Array, were_reset: Container[int]) -> Any:
        """The group `info` of a vector's step, with a row for each environment.

        The mask `stepped` has those that took a step, and `were_reset` those of them that the same call has reset.
        """
        selected = {}
        for env in np.flatnonzero(stepped).tolist():
            info = info_of_env(infos, env)
            selected[env] = self.with_reset(info) if env in were_reset else self.without_reset(info)
        filler = next(iter(selected.values()))  # for the environments that took no step, whose rows are not stored
        return _stack_dicts([selected.get(env, filler) for env in range(len(stepped))], "info")

    def without_reset(self, info: Mapping[str, Any]) -> dict[str, Any]:
        """The keys to store for a step that came without a reset."""
        if len(self._step_keys) < len(self._defaults):
            self._step_keys.update(key for key in self._defaults if _has(info, key))
        return select_info(info, self._defaults)

    def with_reset(self, info: Mapping[str, Any]) -> dict[str, Any]:
        """The keys to store for the last step of an episode, from a call that has also reset the environment."""
        return {key: self._value_before_reset(info, key, default) for key, default in self._defaults.items()}

    def _value_before_reset(self, info: Mapping[str, Any], key: str, default: Any) -> Any:
        final = info.get("final_info")
        if final is not None and _has(final, key):
            return _checked(key, _find(final, key), default)
        # If there is a "final_info", only a wrapper can have put a value of the step beside it.
        if _has(info, key) and (final is None or self._wrapped):
            if key not in self._reset_keys:
                return _checked(key, _find(info, key), default)
            if final is None or key in self._step_keys:  # the step had a value, and the reset's has replaced it
                self._report_lost(key, default)
        if _is_required(default):
            raise _missing_key_error(key, info if final is None else final)
        return default

    def _report_lost(self, key: str, default: Any) -> None:
        problem = (
            f"the info's {key!r} is not known for the last step of an episode: the environment was reset within that "
            "step, and gave no 'final_info' with this key, so the value that came is from after the reset"
        )
        remedy = "make the environment with autoreset_mode='NextStep'"
        if _is_required(default):
            raise SchemaError(f"{problem}. Pass info={{{key!r}: default}} to store a default there, or {remedy}")
        if key not in self._warned:
            self._warned.add(key)
            warn(f"{problem}. The default {default!r} is stored there. To get the true value, {remedy}")


def _stack_dicts(rows: list[Any], name: str) -> Any:
    """Turn a list of nested dicts into nested dicts of lists."""
    keys = [set(row) if isinstance(row, Mapping) else None for row in rows]
    for row, own_keys in zip(rows, keys, strict=True):
        if own_keys != keys[0]:
            got = [list(one) if isinstance(one, Mapping) else one for one in (rows[0], row)]
            raise SchemaError(
                f"field {name!r} got {got[0]!r:.60} and {got[1]!r:.60}, expected the same keys for every environment; "
                "a default must have the keys of the value that it stands for"
            )
    if keys[0] is None:
        return rows
    return {key: _stack_dicts([row[key] for row in rows], f"{name}/{key}") for key in rows[0]}
