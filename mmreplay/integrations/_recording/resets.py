"""How a Gymnasium environment resets itself, and where it then leaves the last observation of an episode."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import gymnasium
import numpy as np

from ..._util.warn import warn
from ...errors import SchemaError
from ...schema.leaves import leaves_of
from .infos import info_of_env
from .spaces import row_of

Mode: TypeAlias = gymnasium.vector.AutoresetMode
VectorEnv: TypeAlias = gymnasium.vector.VectorEnv[Any, Any, Any]
_FINAL_KEYS = ("final_obs", "final_observation")  # the second is from before Gymnasium 1.0


def as_mode(mode: Mode | str | None) -> Mode | None:
    """Check the argument `autoreset_mode`."""
    try:
        return None if mode is None else Mode(mode)
    except ValueError:
        raise ValueError(f"got autoreset_mode={mode!r}, expected one of {[one.value for one in Mode]}") from None


def declared_mode(envs: VectorEnv) -> Mode | None:
    """The mode that a vector environment says it has, if any."""
    inner = envs.unwrapped
    # Every class that has no `metadata` of its own shares this dict, and ale-py writes its own mode into it.
    is_shared = envs.metadata is gymnasium.vector.VectorEnv.metadata
    mode = None if is_shared else envs.metadata.get("autoreset_mode")
    if mode is None or envs.metadata is inner.metadata:  # otherwise a wrapper has declared its own
        # The attribute comes first because, before Gymnasium 1.4, all instances of a class share one `metadata`.
        mode = getattr(inner, "autoreset_mode", None) or mode
    return as_mode(mode)


def _wrappers_of(env: Any) -> Iterator[Any]:
    """The wrappers around an environment or a vector of them, from the outside in."""
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        yield env
        env = env.env


def will_autoreset(env: gymnasium.Env[Any, Any]) -> bool:
    """Whether Gymnasium's wrapper `Autoreset` will turn the next step into a reset."""
    return any(isinstance(one, gymnasium.wrappers.Autoreset) and one.autoreset for one in _wrappers_of(env))


def final_key(info: Mapping[str, Any]) -> str | None:
    """The key under which one environment's info has the last observation of an episode, if it has that."""
    return next((key for key in _FINAL_KEYS if key in info and info[key] is not None), None)


def final_observations(space: "gymnasium.Space[Any]", infos: Any, ended: list[int]) -> dict[int, Any]:
    """The last observations that a vector's info has for the environments `ended`."""
    found = {}
    for env in ended:
        info = info_of_env(infos, env)
        key = next((key for key in _FINAL_KEYS if key in info), None)
        if key is None:
            continue
        # In a vector's dict, the final observations may be batched part by part, which only the space can undo.
        observation = row_of(space, infos[key], env) if isinstance(infos, Mapping) else info[key]
        if observation is not None:
            found[env] = observation
    return found


def no_final_observation(info: Mapping[str, Any]) -> SchemaError:
    """The error for an environment in same-step mode that does not give an episode's last observation."""
    return SchemaError(
        f"an environment that resets within `step` ended an episode with the info keys {list(info)}, expected "
        "'final_obs' or 'final_observation' to store as `next_obs`; pass autoreset_mode='Disabled' to store the "
        "observation that came instead, which is the first of the next episode"
    )


def settle_mode(envs: VectorEnv, mode: Mode | None, has_final: bool) -> Mode:
    """Decide on a vector's mode when its first episode ends. `mode` is what it has declared."""
    if mode is None and has_final:
        return Mode.SAME_STEP
    if mode is None:
        warn(
            f"{envs.unwrapped} declares no autoreset mode, so the call of `step` after an episode's end is taken for a "
            "reset, and is not stored. Pass autoreset_mode='NextStep' if that is right, and 'Disabled' to store it"
        )
    elif mode is Mode.NEXT_STEP and has_final:
        warn(
            f"{envs.unwrapped} declares that it resets in the call after an episode's end, so that call is not stored. "
            "But it gave a final observation, as if it had been reset already. Pass autoreset_mode='SameStep' if it "
            "had, and 'NextStep' if not"
        )
    return mode or Mode.NEXT_STEP


class FinalChecks:
    """Looks at a vector's first few final observations, and warns if they do not seem to be the true ones."""

    _EPISODES = 20  # how many episodes it looks at
    _REPEATS = 4  # how many final observations must equal the next first one, since one may do so by chance

    def __init__(self) -> None:
        self._episodes = 0
        self._repeats: dict[str, int] = {}  # by field
        self._trusted: set[str] = set()  # the fields whose final value has differed from the next first one

    def check(self, envs: VectorEnv, ended: Iterable[int], before: Any, final: Any, first: Any) -> None:
        """The last three arguments are the batched observations before the step, after it, and after the reset."""
        if not self._episodes:
            _check_wrappers(envs)
        for env in ended:
            if self._episodes >= self._EPISODES:
                return
            self._episodes += 1
            befores, finals, firsts = (leaves_of({"obs": rows}, many=True) for rows in (before, final, first))
            for name in sorted(finals.keys() - self._trusted):
                if self._seems_overwritten(name, befores[name][env], finals[name][env], firsts[name][env]):
                    self._episodes = self._EPISODES  # one warning is enough
                    warn(
                        f"the final {name!r} of each episode so far equals the first of the next. If the environment "
                        "changes that array in place, the reset has overwritten it, and the last `next_obs` of each "
                        "episode is wrong. Have it return a copy, or make the vector with autoreset_mode='NextStep'"
                    )
                    return

    def _seems_overwritten(self, name: str, before: Any, final: Any, first: Any) -> bool:
        """Count one more episode of a field. A scalar cannot change in place, and a constant value shows nothing."""
        if not np.ndim(final) or not np.array_equal(final, first):
            self._trusted.add(name)
        elif not np.array_equal(final, before):
            self._repeats[name] = self._repeats.get(name, 0) + 1
        return self._repeats.get(name) == self._REPEATS


def _check_wrappers(envs: VectorEnv) -> None:
    """Warn of a wrapper that changes the observations, but not the final ones in the info."""
    for wrapper in _wrappers_of(envs):
        handles_same_step = getattr(wrapper, "autoreset_mode", None) is Mode.SAME_STEP
        if isinstance(wrapper, gymnasium.vector.VectorObservationWrapper) and not handles_same_step:
            warn(
                f"{type(wrapper).__name__} does not transform the final observation in the info, which is stored as "
                "the last `next_obs` of an episode. Put RecordVector inside that wrapper"
            )
            return
