"""Random histories of interleaved writers, with a plain model of what they wrote."""

import numpy as np

from ..helpers import create, steps


class History:
    def __init__(self, path, seed, encoding="raw"):
        self.rng = rng = np.random.default_rng(seed)
        self.encoding = encoding
        self.buf = create(
            path, encoding, capacity=[None, 60, 150][seed % 3], split=[16, 7, 1000][seed // 3 % 3], seed=seed
        )
        self.writers, self.vector = [self.buf.writer() for _ in range(2)], self.buf.vector_writer(3)
        self.streams = [[[]] for _ in range(5)]  # each a list of episodes, each a list of ids
        self.terminated, self.end_rate = set(), rng.choice([0.02, 0.15])
        self.mixture = rng.dirichlet([0.4] * 3)

    def grow(self, count):
        rng, goal = self.rng, self.buf.stop + count
        while (stop := self.buf.stop) < goal:
            kind, writer = rng.choice(3, p=self.mixture), rng.integers(2)
            if kind == 2:
                where, ended = rng.random(3) < 0.95, rng.random(3) < self.end_rate
                self.vector.add(steps(stop + where.cumsum() - 1, self.encoding, ended), where=where)
                owners, ended = 2 + np.flatnonzero(where), ended[where]
            else:
                ended = rng.random(rng.integers(1, 20) if kind else 1) < self.end_rate
                self.writers[writer].extend(steps(stop + np.arange(len(ended)), self.encoding, ended))
                owners = [writer] * len(ended)
            for step, (owner, last) in enumerate(zip(owners, ended, strict=True), stop):
                self.streams[owner][-1].append(step)
                if last:
                    self.terminated.add(step)
                    self.streams[owner].append([])
            if rng.random() < 0.02:
                self.writers[writer].end_episode()
                self.streams[writer].append([])

    def episodes(self):
        return sorted(episode for stream in self.streams for episode in stream if episode)

    def runs(self, across=False):
        """The live ids of each episode, or of each stream."""
        whole = [[i for episode in stream for i in episode] for stream in self.streams] if across else self.episodes()
        start = self.buf.start
        return [live for run in whole if (live := [i for i in run if i >= start])]

    def windows(self, length, across=False, before=0):
        """For each live id, its window, with -1 as padding."""
        padded = [(run, [-1] * before + run + [-1] * length) for run in self.runs(across)]
        return {i: around[at : at + length] for run, around in padded for at, i in enumerate(run)}
