"""Running the same code with the C kernel and with its twins."""

import collections
import contextlib

import pytest

from mmreplay import kernel

needs_kernel = pytest.mark.skipif(kernel.native is None, reason="the C kernel is not in use")


class Spy:
    """Stands in for the kernel, and counts the calls of each function that it did not decline."""

    def __init__(self):
        self.native, self.done = kernel.native, collections.Counter()

    def __getattr__(self, name):
        def counted(*args):
            result = getattr(self.native, name)(*args)
            self.done[name] += result is not None
            return result

        return counted


@contextlib.contextmanager
def using(native):
    """Writers must be made, and used, within the block. With None, the twins run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel, "native", native)
        yield native
