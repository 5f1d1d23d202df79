"""The folders in which snapshots, copies and exports are built."""

import os
from pathlib import Path

from mmreplay.store.system.scratch import remove_abandoned, scratch_beside

from ..helpers import finish, start


def test_whatever_a_kill_leaves_is_removed_later(fast):
    def killed_at(count):
        def counting(call):
            def counted(*args, **options):
                nonlocal count
                if (count := count - 1) < 0:
                    os._exit(0)
                return call(*args, **options)

            return counted

        for name in ("open", "mkdir", "rmdir", "unlink"):
            setattr(os, name, counting(getattr(os, name)))
        with scratch_beside(f"{fast}/out") as scratch:
            Path(scratch, "steps").write_text("many")
        (fast / "finished").write_text("")

    left = 0
    for count in range(100):
        finish(start(killed_at, count))
        if (fast / "finished").exists():
            break
        for folder in fast.iterdir():
            left += 1
            os.utime(folder, (0, 0))
        remove_abandoned(f"{fast}/out")
        assert not list(fast.iterdir())
    assert left >= 6 and count < 99


def test_a_folder_that_was_only_just_made_is_left_alone(fast):
    (fast / ".out.partial-1").mkdir()
    remove_abandoned(f"{fast}/out")
    assert os.listdir(fast) == [".out.partial-1"]
