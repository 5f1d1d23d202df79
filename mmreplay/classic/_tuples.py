"""The base of the adapters whose steps are 5-tuples of numbers and arrays."""

from collections.abc import Sequence
from typing import Any

from .._util.arrays import Array
from ._old import Ring, storing_steps_of
from ._shapes import as_numbers, with_shape
from ._widening import WideningAdapter

_FIELDS = ("obs", "action", "reward", "next_obs", "done")


def _make_step(values: Sequence[Any], shapes: dict[str, tuple[int, ...]]) -> dict[str, Array]:
    """Name the values, and give each its shape from `shapes`. A shape that is not there yet is added to `shapes`."""
    step = {}
    for name, value in zip(_FIELDS, values, strict=True):
        if name not in shapes:
            shapes[name] = as_numbers(name, value).shape
        step[name] = with_shape(name, value, shapes[name])
    return step


class TupleAdapter(WideningAdapter):
    """A ring buffer of steps `(state, action, reward, next_state, done)`."""

    def push(self, state: Any, action: Any, reward: Any, next_state: Any, done: Any) -> None:
        """Store one step.

        The first step fixes the shapes, but not the dtypes. If a value does not fit the dtype of its field, the store
        is first rewritten with a wider one.

        Parameters
        ----------
        state, action, reward, next_state : array_like
            Numbers, or arrays of them. A shape may differ from that in the first step only by axes of length 1.
        done : bool, number or array_like
            Any value but 0 ends the episode, or only 0 in a memory with `mask=True`. If it has a value for each agent,
            the episode ends when all of them say so.

        Raises
        ------
        SchemaError
            If a value is not numeric, or has another shape. Nothing is stored.
        BusyError
            If the store has to be rewritten while another buffer has it open for writing.
        """
        form = self._form()
        shapes = {name: part.shape for name, part in form.parts} if form else {}
        self._push(_make_step((state, action, reward, next_state, done), shapes))

    def sample(self, batch_size: int) -> tuple[Array, Array, Array, Array, Array]:
        """Draw steps without replacement. The draw follows `random.seed`, unless the memory has its own `seed`.

        Parameters
        ----------
        batch_size : int
            The number of steps.

        Returns
        -------
        state, action, reward, next_state, done : ndarray
            The values that were pushed, joined as `np.stack` would join them.

        Raises
        ------
        NotEnoughStepsError
            If fewer than `batch_size` steps are live.
        """
        rows = self._sample(batch_size)
        state, action, reward, next_state, done = map(rows.stacked, _FIELDS)
        return state, action, reward, next_state, done

    def _load_ring(self, ring: Ring, source: object, **notes: Any) -> None:
        """Replace the store's contents by those of the old files `source`."""
        shapes: dict[str, tuple[int, ...]] = {}
        with storing_steps_of(source):
            steps = [_make_step(step, shapes) for step in ring.steps]
            self._replace_steps(steps, ring.capacity, ring.pushes, **notes)

    @property
    def capacity(self) -> int:
        """The most steps that can be live."""
        return self._slot_count()

    @property
    def position(self) -> int:
        """The slot of the ring that the next step goes into."""
        return self._push_count() % self.capacity
