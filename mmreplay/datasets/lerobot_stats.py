"""The statistics that a LeRobot dataset has, with which policies normalise their inputs."""

from typing import Any

import numpy as np

from ..schema.field import Array

FRACTIONS = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_LEVELS = np.arange(256) / 255
_SAMPLE_VALUES, _LEAST_SAMPLE_ROWS = 1 << 20, 200
_PIXELS_ALONG_A_SIDE = 100  # about so many are looked at


class Moments:
    """The least, greatest and mean value and the spread of each element of a feature, and quantiles of a sample."""

    def __init__(self) -> None:
        self.count, self._rng = 0, np.random.default_rng(0)
        self._sample, self._sampled, self._share = list[Array](), 0, 1.0

    def add(self, rows: Array) -> None:
        rows = rows.astype(float).reshape(len(rows), *(rows.shape[1:] or (1,)))
        with np.errstate(invalid="ignore", over="ignore"):  # the rows may have infinities
            least, most, mean = rows.min(axis=0), rows.max(axis=0), rows.mean(axis=0)
            squares = rows.var(axis=0) * len(rows)
            if self.count:
                least, most = np.minimum(least, self._least), np.maximum(most, self._most)
                share, shift = len(rows) / (self.count + len(rows)), mean - self._mean
                mean, squares = self._mean + shift * share, self._squares + squares + shift**2 * self.count * share
        self._least: Array = least
        self._most: Array = most
        self._mean: Array = mean
        self._squares: Array = squares
        self.count += len(rows)
        self._add_to_sample(rows)

    def _add_to_sample(self, rows: Array) -> None:
        """Each row has the same chance to be in the sample. That chance is halved whenever the sample is full."""
        kept = rows[self._rng.random(len(rows)) < self._share]
        self._sample += [kept] if len(kept) else []
        self._sampled += len(kept)
        while self._sampled > max(_LEAST_SAMPLE_ROWS, _SAMPLE_VALUES // rows[0].size):
            self._sample = [np.concatenate(self._sample)[self._rng.random(self._sampled) < 0.5]]
            self._sampled, self._share = len(self._sample[0]), self._share / 2

    def to_json(self) -> dict[str, Any]:
        values = {"min": self._least, "max": self._most, "mean": self._mean, "std": np.sqrt(self._squares / self.count)}
        with np.errstate(invalid="ignore"):
            values |= zip(
                FRACTIONS, np.quantile(np.concatenate(self._sample), [*FRACTIONS.values()], axis=0), strict=True
            )
        return {name: value.tolist() for name, value in values.items()} | {"count": [self.count]}


class Colours:
    """The same for a camera: for each channel, from 0 to 1, in the shape (3, 1, 1)."""

    def __init__(self) -> None:
        self.count, self._pixels = 0, np.zeros((3, 256), np.int64)

    def add(self, frames: Array) -> None:
        step = max(1, max(frames.shape[1:3]) // _PIXELS_ALONG_A_SIDE)
        for channel in range(3):
            self._pixels[channel] += np.bincount(frames[:, ::step, ::step, channel].ravel(), minlength=256)
        self.count += len(frames)

    def to_json(self) -> dict[str, Any]:
        shares = self._pixels / self._pixels.sum(axis=1, keepdims=True)
        mean, is_seen = shares @ _LEVELS, shares > 0
        values = {"min": _LEVELS[is_seen.argmax(axis=1)], "max": _LEVELS[::-1][is_seen[:, ::-1].argmax(axis=1)]}
        values |= {"mean": mean, "std": np.sqrt((shares * (_LEVELS - mean[:, None]) ** 2).sum(axis=1))}
        values |= {name: _LEVELS[(shares.cumsum(axis=1) >= share).argmax(axis=1)] for name, share in FRACTIONS.items()}
        return {name: value.reshape(3, 1, 1).tolist() for name, value in values.items()} | {"count": [self.count]}
