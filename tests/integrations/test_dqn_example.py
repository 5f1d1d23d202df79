import subprocess
import sys

from mmreplay import Prioritized, ReplayBuffer

from ..helpers import ROOT


def test_an_actor_and_a_learner_run_to_the_end(tmp_path):
    command = [sys.executable, ROOT / "scripts/dqn.py", "--updates", "200"]
    processes = [subprocess.Popen([*command, role, tmp_path]) for role in ("actor", "learner")]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    buf = ReplayBuffer(tmp_path / "replay", mode="r")
    assert buf.verify() >= 1400 and Prioritized(buf).priorities(buf.ids).std() > 0
