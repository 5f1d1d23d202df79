"""Real filesystems. They need root, and each skips its test if the kernel or the tools lack it."""

import contextlib
import errno
import os
import shutil
import subprocess

import pytest

_MKFS = {
    "ext4": (16, ["-q", "-b", "4096", "-m", "0"]),
    "xfs": (320, ["-q", "-m", "reflink=1"]),
    "btrfs": (128, ["-q"]),
    "exfat": (64, []),
}


def _run(*command):
    if os.geteuid() or not shutil.which(command[0]):
        pytest.skip(f"needs root and {command[0]}")
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"this machine refuses `{' '.join(map(str, command))}`: {done.stderr.strip()}")
    return done.stdout.strip()


@contextlib.contextmanager
def mounted(folder, *arguments, program="mount"):
    folder.mkdir(exist_ok=True)
    _run(program, *arguments, folder)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def image(file, kind="ext4", megabytes=None):
    least, options = _MKFS[kind]
    with open(file, "wb") as handle:
        handle.truncate((megabytes or least) << 20)
    _run(f"mkfs.{kind}", *options, file)
    return file


@contextlib.contextmanager
def disk(folder, kind, megabytes=None):
    """A small, empty filesystem at `folder`. "overlay/xfs" is an overlay whose layers lie on XFS."""
    with contextlib.ExitStack() as stack:
        if kind == "tmpfs":
            yield stack.enter_context(mounted(folder, "-t", "tmpfs", "-o", f"size={megabytes or 8}m", "tmpfs"))
        elif kind.startswith("overlay/"):
            below = stack.enter_context(disk(folder.with_name(f"{folder.name}-below"), kind[8:], megabytes))
            (below / "lower").mkdir()
            yield stack.enter_context(overlay(folder, below / "lower", below))
        else:
            stack.callback((file := image(folder.with_suffix(".img"), kind, megabytes)).unlink)
            if kind == "exfat":
                stack.callback(subprocess.run, ["losetup", "-d", device := _run("losetup", "--find", "--show", file)])
                yield stack.enter_context(mounted(folder, device, program="mount.exfat-fuse"))
            else:
                yield stack.enter_context(mounted(folder, "-o", "loop", file))


def overlay(folder, lower, scratch):
    for name in ("upper", "work"):
        (scratch / name).mkdir(parents=True)
    layers = f"lowerdir={lower},upperdir={scratch}/upper,workdir={scratch}/work"
    return mounted(folder, "-t", "overlay", "-o", layers, "overlay")


@contextlib.contextmanager
def two_hosts(folder):
    """Two `bindfs` mounts of one folder. As on two NFS clients with `nolock`, each has its own locks and cache."""
    (shared := folder / "shared").mkdir()
    with mounted(folder / "a", shared, program="bindfs") as a, mounted(folder / "b", shared, program="bindfs") as b:
        yield a, b


def fill(file):
    """Take all free space. Twice, since XFS and btrfs find some more once they have written out their caches."""
    with open(file, "ab", buffering=0) as handle:
        for size in (1 << 20, 4096, 4096):
            with pytest.raises(OSError) as caught:
                while True:
                    handle.write(bytes(size))
            assert caught.value.errno == errno.ENOSPC
            os.fsync(handle.fileno())
