"""Keeps tests and benchmarks on this machine, and starts a local Ray cluster or S3 server."""

import atexit
import contextlib
import ctypes
import fcntl
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x40000000, 0x8914, 1
S3_KEY, S3_SECRET = "dummy-key", "dummy-secret"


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
    # Without keys, an S3 client asks a cloud metadata address for some. With the user's own, it could reach a bucket.
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID=S3_KEY, AWS_SECRET_ACCESS_KEY=S3_SECRET, AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(AWS_ENDPOINT_URL="http://127.0.0.1:9", MINIO_UPDATE="off")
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

    def kill(self, name: str, worker_pid: int) -> None:
        """Kill a node and one of its workers at one stroke, as a power cut does.

        The worker goes first, because Linux wakes a stopped process when its parent dies. The node is frozen before
        that, so that it cannot start the worker again.
        """
        node = self.nodes.pop(name)
        node.all_processes["raylet"][0].process.send_signal(signal.SIGSTOP)
        os.kill(worker_pid, signal.SIGKILL)
        self._cluster.remove_node(node, allow_graceful=False)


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


def find_minio() -> str | None:
    """The scripts install it into the virtual environment, if they can."""
    return shutil.which("minio", path=f"{sys.prefix}/minio/bin") or shutil.which("minio")


@contextlib.contextmanager
def s3_server(folder: Path, *buckets: str) -> Iterator[str]:
    """Run MinIO on loopback, with its objects in `folder`. Yields its endpoint."""
    enter()
    for bucket in buckets:
        (folder / bucket).mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    settings = {"MINIO_ROOT_USER": S3_KEY, "MINIO_ROOT_PASSWORD": S3_SECRET, "MINIO_BROWSER": "off"}
    command = [find_minio() or "minio", "server", "--quiet", "--address", address, str(folder)]
    with subprocess.Popen(command, env={**os.environ, **settings}, stdout=subprocess.DEVNULL) as server:
        try:
            while not _answers(f"http://{address}/minio/health/cluster"):
                if server.poll() is not None:
                    raise RuntimeError(f"MinIO ended with the status {server.returncode}")
                time.sleep(0.05)
            yield f"http://{address}"
        finally:
            server.kill()


def _answers(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(url, timeout=5).close()
    except urllib.error.HTTPError as response:
        response.close()
        return False
    except OSError:
        return False
    return True
