import subprocess
import sys

import pytest

from mmreplay import Prioritized, ReplayBuffer

from ..helpers import ROOT


@pytest.mark.slow
def test_actors_and_a_learner_run_to_the_end_in_step(tmp_path):
    command = [sys.executable, ROOT / "scripts/dqn.py", "--updates", "200"]
    processes = [subprocess.Popen([*command, role, tmp_path]) for role in ("actor", "actor", "learner")]
    try:
        assert [process.wait(120) for process in processes] == [0, 0, 0]
    finally:
        for process in processes:
            process.kill()
    buf = ReplayBuffer(tmp_path / "replay", mode="r")
    assert abs(32 * (buf.verify() - 1000) - 200 * 128) <= 4096 + 128 and Prioritized(buf).priorities(buf.ids).std() > 0
