"""A stream of episodes, and the links that each of its steps records."""

import numpy as np

from ..schema.field import Array
from .encodings.encoder import RecentFrames
from .layout import EPISODE, POSITION, PREV


class Stream:
    """What the next step of a stream continues.

    `last` is the id of the stream's previous step, or -1. `position` is the next step's position in its episode. If
    that is above 0, `episode` is the id of the episode's first step.
    """

    __slots__ = ("episode", "last", "position", "recent_frames")

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.last, self.episode, self.position = -1, 0, 0
        self.recent_frames: RecentFrames = {}

    def resume(self, position: int) -> None:
        """Make the next step the first of an episode that has lost `position` earlier ones."""
        self.reset()
        self.position = position

    def link(self, step: int, ended: bool) -> tuple[int, int, int]:
        """Advance by one step, and return its row of LINKS."""
        position = self.position
        if not position or self.last < 0:
            self.episode = step
        links = self.episode, position, self.last
        self.position, self.last = 0 if ended else position + 1, step
        return links

    def link_run(self, first: int, ended: Array) -> Array:
        """Advance by consecutive steps, and return their rows of LINKS."""
        ids, links = np.arange(first, first + len(ended)), np.empty((len(ended), 3), np.int64)
        # The steps are cut into episodes at `edges`. The first of those may continue the stream's open episode.
        edges = np.concatenate([[0], np.flatnonzero(ended[:-1]) + 1, [len(ended)]])
        links[:, EPISODE] = episodes = np.repeat(edges[:-1] + first, edges[1:] - edges[:-1])
        np.subtract(ids, episodes, out=links[:, POSITION])
        np.subtract(ids, 1, out=links[:, PREV])
        links[0, PREV] = self.last
        if self.position:
            links[: edges[1], EPISODE] = first if self.last < 0 else self.episode
            links[: edges[1], POSITION] += self.position
        self.last, self.episode = int(ids[-1]), int(links[-1, EPISODE])
        self.position = 0 if ended[-1] else int(links[-1, POSITION]) + 1
        return links
