import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest

from . import callers, faults, fuzz, machines, meddling, mutants, soak

# Each part, and how many faults, cases or laps it has at a budget of 1.
PARTS = {
    "kills": (faults.kills, 1000),
    "simulated-cuts": (faults.simulated_cuts, 1000),
    "real-cuts": (faults.real_cuts, 40),
    "changes": (faults.changes, 300),
    "resumes": (faults.resumes, 300),
    "first-steps": (meddling.first_steps, 200),
    "replacements": (meddling.replacements, 60),
    "lock-files": (meddling.lock_files, 40),
    "hard-links": (meddling.hard_links, 100),
    "slow-copies": (meddling.slow_copies, 100),
    "checkpoints": (meddling.checkpoints, 100),
    "failing-commits": (meddling.failing_commits, 8),
    "two-hosts": (machines.two_hosts, 12),
    "full-disks": (machines.full_disks, 16),
    "overlays": (machines.overlays, 40),
    "rereads": (callers.rereads, 40),
    "signals": (callers.signals, 8),
    "odd-requests": (callers.odd_requests, 20),
    "mutants": (mutants.run, 1000),
    "fuzz": (fuzz.run, 3000),
    "soak": (soak.run, 100),
}


def _cpu_seconds() -> float:
    """Of this process, and of its children that have ended."""
    return sum(os.times()[:4])


def main() -> None:
    parser = argparse.ArgumentParser("scripts/campaign", description="Try to make mmreplay lose or garble a step.")
    parser.add_argument("parts", nargs="*", help=f"by default all of: {' '.join(PARTS)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--budget", type=float, default=1, help="a factor on the size of each part")
    parser.add_argument("--dir", help="a folder on the disk to use")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"unknown parts: {sorted(unknown)}")
    for name in options.parts or PARTS:
        (part, count), began, used = PARTS[name], time.monotonic(), _cpu_seconds()
        folder = Path(tempfile.mkdtemp(prefix="campaign-", dir=options.dir)).resolve()
        try:
            summary = part(folder, options.seed, max(4, round(count * options.budget)))
        except pytest.skip.Exception as reason:  # this machine cannot mount the filesystem
            summary = f"skipped: {reason}"
        shutil.rmtree(folder)  # after a failure it stays, since the error may point into it
        print(f"{name} ({time.monotonic() - began:.0f} s, {_cpu_seconds() - used:.0f} s of CPU): {summary}", flush=True)


if __name__ == "__main__":
    main()
