"""Facts about the machine and the process."""

import functools
import math
import platform
import resource
import socket
import sys
from pathlib import Path

from xxhash import xxh3_64_hexdigest

LINUX = sys.platform == "linux"

ORDERED_MEMORY = platform.machine().lower() in ("x86_64", "amd64")
"""Whether other cores see this core's writes to memory in the order in which it made them."""


@functools.cache
def host() -> str:
    """A name for the running kernel. Containers that have different host names still share its page cache."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    return xxh3_64_hexdigest(boot_id.read_bytes() if boot_id.exists() else socket.gethostname().encode())


def descriptor_limit() -> float:
    """How many files this process may have open."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit


def blocks_read() -> int:
    """A count that grows when this thread reads the disk. Major faults would not count what was prefetched."""
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_inblock
