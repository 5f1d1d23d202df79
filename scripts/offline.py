"""Keeps tests and benchmarks on this machine, Ray included, and starts a local Ray cluster."""

import atexit
import contextlib
import ctypes
import fcntl
import os
import shutil
import socket
import struct
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x40000000, 0x8914, 1


def enter() -> None:
    """For this process and its children. As root, they also get a network that has only loopback."""
    if os.environ.get("MMREPLAY_OFFLINE"):
        return
    # Without this file, Ray asks cloud metadata addresses where it is, even with usage statistics off.
    home = Path(tempfile.mkdtemp(prefix="home-"))
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    owner = os.getpid()
    atexit.register(lambda: owner == os.getpid() and shutil.rmtree(home, ignore_errors=True))
    os.environ.update(MMREPLAY_OFFLINE="1", HOME=str(home), RAY_TMPDIR=str(home), RAY_USAGE_STATS_ENABLED="0")
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")  # which keeps it on loopback
    if sys.platform == "linux" and ctypes.CDLL(None).unshare(_CLONE_NEWNET) == 0:
        with socket.socket() as control:
            fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


class LocalCluster:
    """Real Ray nodes on this machine. On each, `$DISK` is a folder of its own."""

    def __init__(self, folder: Path) -> None:
        from ray.cluster_utils import Cluster

        self.folder, self.nodes, self._cluster = folder, dict[str, Any](), Cluster()

    def start(self, name: str) -> None:
        os.environ["DISK"] = str(self.folder / name)
        try:
            options = {"num_cpus": 2, "resources": {name: 100}, "object_store_memory": 400 << 20}
            self.nodes[name] = self._cluster.add_node(include_dashboard=False, **options)
        finally:
            del os.environ["DISK"]

    def kill(self, name: str) -> None:
        self._cluster.remove_node(self.nodes.pop(name), allow_graceful=False)


@contextlib.contextmanager
def ray_cluster(folder: Path, *names: str) -> Iterator[LocalCluster]:
    """This process is connected to the first node."""
    enter()
    import ray

    cluster = LocalCluster(folder)
    try:
        cluster.start(names[0])
        ray.init(cluster._cluster.address, logging_level="error", log_to_driver=False)
        for name in names[1:]:
            cluster.start(name)
        yield cluster
    finally:
        ray.shutdown()
        cluster._cluster.shutdown()
