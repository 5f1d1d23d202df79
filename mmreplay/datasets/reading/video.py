"""Finding the frames of a video by their times."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..._util.arrays import Array
from ..._util.optional import require
from ...errors import DatasetError
from ...schema.ragged import as_objects

_SEEK_SECONDS = 5  # to skip less than this, decoding the frames in between is about as quick as seeking


class Video:
    """An open video. Asking for rising times decodes each frame once."""

    def __init__(self, path: Path, tolerance: float) -> None:
        self.path, self._tolerance = path, tolerance
        # The whitelist keeps a playlist that is named like a video from opening a URL.
        self._container = require("av", "video").open(str(path.absolute()), options={"protocol_whitelist": "file"})
        if not self._container.streams.video:
            self._container.close()
            raise DatasetError("there is no video stream")
        self._stream = self._container.streams.video[0]
        self._stream.codec_context.thread_type = "AUTO"
        self._stream.codec_context.options = {"err_detect": "explode"}  # by default, damage is painted over
        self._frames: Iterator[Any] = self._container.decode(self._stream)
        self._frame: Any = None

    def frames_at(self, times: Array) -> Array:
        """PyAV's frame at each of these times, in seconds."""
        return as_objects([self._frame_at(time) for time in times.tolist()])

    def _frame_at(self, time: float) -> Any:
        now = 0.0 if self._frame is None else self._frame.time
        if not now - self._tolerance <= time <= now + _SEEK_SECONDS:
            self._container.seek(int(max(0.0, time - self._tolerance) / self._stream.time_base), stream=self._stream)
            self._frames, self._frame = self._container.decode(self._stream), None
        while self._frame is None or self._frame.time < time - self._tolerance:
            self._frame = next(self._frames, None)
            if self._frame is None:
                raise DatasetError(f"there is no frame at {time:.3f} s, because the video ends before that")
        if self._frame.time > time + self._tolerance:
            raise DatasetError(f"there is no frame at {time:.3f} s: the next one is at {self._frame.time:.3f} s")
        if self._frame.is_corrupt:
            raise DatasetError(f"the frame at {time:.3f} s is damaged")
        return self._frame

    def close(self) -> None:
        """This also frees the decoder and its threads. A forked child that did so would wait for them for ever."""
        if self._container is not None:
            self._container.close()
        self._container = self._stream = self._frame = None
        self._frames = iter(())
