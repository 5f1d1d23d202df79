"""Running with the C kernel, or with its twins in Python, within one process and its forked children."""

import contextlib
from collections.abc import Iterator
from unittest import mock

from mmreplay import kernel


@contextlib.contextmanager
def in_turn(number: int) -> Iterator[None]:
    """An odd number has the effect of `MMREPLAY_KERNEL=0` on the buffers that are opened meanwhile."""
    with mock.patch.object(kernel, "native", None if number % 2 else kernel.native):
        yield


def describe() -> str:
    return f"{'with' if kernel.native else 'without'} the C kernel"
