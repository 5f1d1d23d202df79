"""The statistics that a LeRobot dataset has, with which policies normalise their inputs."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._util.arrays import Array
from ..analysis.quantiles import RowSample
from ..analysis.tally import tally_of

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_LEVELS = np.arange(256) / 255
_PIXELS_ALONG_A_SIDE = 100  # about so many are looked at


class _Colours(NamedTuple):
    """The statistics of some frames of a camera, for each channel."""

    steps: int
    pixels: Array
    """For each channel, how many pixels have each of the 256 levels."""

    @staticmethod
    def of(frames: Array) -> "_Colours":
        stride = max(1, max(frames.shape[1:3]) // _PIXELS_ALONG_A_SIDE)
        counts = [np.bincount(frames[:, ::stride, ::stride, channel].ravel(), minlength=256) for channel in range(3)]
        return _Colours(len(frames), np.array(counts))

    def join(self, later: "_Colours") -> "_Colours":
        return _Colours(self.steps + later.steps, self.pixels + later.pixels)

    def values(self) -> dict[str, Array]:
        """They go from 0 to 1, and have the shape (3, 1, 1)."""
        shares = self.pixels / self.pixels.sum(axis=1, keepdims=True)
        mean, is_seen = shares @ _LEVELS, shares > 0
        values = {
            "min": _LEVELS[is_seen.argmax(axis=1)],
            "max": _LEVELS[::-1][is_seen[:, ::-1].argmax(axis=1)],
            "mean": mean,
            "std": np.sqrt((shares * (_LEVELS - mean[:, None]) ** 2).sum(axis=1)),
        }
        values |= {name: _LEVELS[(shares.cumsum(axis=1) >= share).argmax(axis=1)] for name, share in _QUANTILES.items()}
        return {name: value.reshape(3, 1, 1) for name, value in values.items()}


class Statistics:
    """The statistics of each feature, over an episode or over the whole dataset.

    An episode gets its rows from `add`. The dataset's statistics take over those of each episode with `join`. Quantiles
    cannot be joined, so the dataset also gets all rows from `sample`.
    """

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], cameras: Collection[str]) -> None:
        """`shapes` has the shape of each feature of numbers."""
        self._shapes = {name: shape or (1,) for name, shape in shapes.items()}
        self._cameras = cameras
        shares = np.array(list(_QUANTILES.values()))
        self._samples = {name: RowSample(shares, shape, len(shapes)) for name, shape in self._shapes.items()}
        self._tallies: dict[str, Any] = {}

    def sample(self, rows: Mapping[str, Array]) -> None:
        for name, sample in self._samples.items():
            sample.add(rows[name])

    def add(self, rows: Mapping[str, Array]) -> None:
        self.sample(rows)
        with np.errstate(invalid="ignore", over="ignore"):  # the rows may have infinities
            numbers = {name: tally_of(rows[name].astype(float)) for name in self._shapes}
        self._join(numbers | {name: _Colours.of(rows[name]) for name in self._cameras})

    def join(self, episode: "Statistics") -> None:
        self._join(episode._tallies)

    def _join(self, tallies: Mapping[str, Any]) -> None:
        with np.errstate(invalid="ignore", over="ignore"):
            for name, tally in tallies.items():
                self._tallies[name] = self._tallies[name].join(tally) if name in self._tallies else tally

    def to_json(self) -> dict[str, dict[str, Any]]:
        """The statistics as LeRobot names them. This uses up the samples, so call it only once."""
        result = {}
        for name, tally in self._tallies.items():
            if name in self._cameras:
                values = tally.values()
            else:
                with np.errstate(invalid="ignore", divide="ignore"):  # an element may have no finite value
                    values = tally.summary(self._shapes[name])
                values |= zip(_QUANTILES, self._samples[name].quantiles()[0], strict=True)
            result[name] = {key: value.tolist() for key, value in values.items()} | {"count": [tally.steps]}
        return result
