"""What the next step of each of a writer's streams continues."""

from array import array
from collections import defaultdict

from ..kernel.append import EPISODE, POSITION, PREV
from .encodings.encoder import RecentFrames

_FRESH = array("q", [0, 0, -1])


class StreamStates:
    """The states of `count` streams, which are numbered from 0.

    Attributes
    ----------
    words : memoryview
        Three int64 for each stream, as `kernel/append.py` describes them.
    recent_frames : dict
        The pooled frames of each stream's previous step.
    """

    def __init__(self, count: int) -> None:
        self.words = memoryview(_FRESH * count)
        self.recent_frames: defaultdict[int, RecentFrames] = defaultdict(dict)

    def last(self, number: int) -> int:
        """The id of the stream's previous step, or -1."""
        return self.words[3 * number + PREV]

    def latest_episode(self, number: int) -> int:
        """The first id of the stream's open episode, or of the one that has just ended. -1 if it has had no step."""
        return self.words[3 * number + EPISODE] if self.last(number) >= 0 else -1

    def is_in_episode(self, number: int) -> bool:
        return self.words[3 * number + POSITION] > 0

    def set_position(self, number: int, position: int) -> None:
        """With 0, the next step starts an episode. In a fresh stream, more says that it has lost so many steps."""
        self.words[3 * number + POSITION] = position

    def reset(self, number: int) -> None:
        self.words[3 * number : 3 * number + 3] = _FRESH
        self.recent_frames.pop(number, None)
