"""The folders in which snapshots, copies and exports are built."""

import os
from pathlib import Path

from mmreplay.store.system.scratch import remove_abandoned, scratch_beside

from .faults import AtCall, each_point, kill, strike


def test_whatever_a_kill_leaves_is_removed_later(fast):
    def child(point):
        with point, scratch_beside(f"{fast}/out") as scratch:
            Path(scratch, "steps").write_text("many")

    def attempt(n):
        struck = strike(AtCall, n, kill, child)
        for folder in fast.iterdir():
            left.append(folder)
            os.utime(folder, (0, 0))
        remove_abandoned(f"{fast}/out")
        assert not list(fast.iterdir())
        return struck

    left = []
    each_point(attempt, least=6)
    assert len(left) >= 6


def test_a_folder_that_was_only_just_made_is_left_alone(fast):
    (fast / ".out.partial-1").mkdir()
    remove_abandoned(f"{fast}/out")
    assert os.listdir(fast) == [".out.partial-1"]
