"""A shard's actor, called directly, with no cluster."""

import numpy as np
import pytest

from mmreplay import ReplayBuffer, Window
from mmreplay.errors import BusyError
from mmreplay.integrations.ray import ShardUnavailableError, disks, journal
from mmreplay.integrations.ray.shard import Parcel, Query, Shard
from mmreplay.schema.names import flatten
from mmreplay.store.meta import Meta

from ...helpers import numbers, steps
from ...store.faults import AtCall, each_point, kill, strike

FAMILY = disks.Family("f", 1, 8)


def parcel(lo, hi):
    return Parcel(lo, flatten(steps(range(lo, hi))), np.zeros(hi - lo, int), np.zeros(hi - lo, bool), [])


def test_a_parcel_sent_again_after_a_kill_at_any_point_is_stored_once(fast):
    def child(point, root):
        shard = Shard(root, FAMILY, 0)
        shard.join(7, Meta())
        shard.append(7, 1, parcel(0, 3))
        with point:
            shard.append(7, 1, parcel(3, 17))  # it overflows, so it appears a chunk at a time

    def attempt(n):
        disks.create(root := str(fast / str(n)), FAMILY, 0, {"split": 8})
        struck = strike(AtCall, n, kill, child, root)
        stops.add((shard := Shard(root, FAMILY, 0)).ids().stop)
        assert shard.append(7, 1, parcel(20, 22)) <= 17  # out of turn
        assert [shard.append(7, 1, parcel(*span)) for span in [(3, 17), (3, 17), (0, 3), (17, 20)]] == [17, 17, 17, 20]
        shard.close()
        with ReplayBuffer(f"{root}/shard-000", mode="r") as buf:
            assert buf.stop == 20 and numbers(buf) == list(range(12, 20))
        return struck

    stops = set()
    each_point(attempt, least=50, stride=7)
    assert len(stops) > 2


def test_one_server_at_a_time_and_no_memory_across_a_reboot(path, monkeypatch):
    disks.create(str(path), FAMILY, 0, {})
    (shard := Shard(str(path), FAMILY, 0)).join(7, Meta())
    monkeypatch.setattr(journal, "_WAIT_SECONDS", 0)
    with pytest.raises(BusyError, match="another Ray cluster"):
        Shard(str(path), FAMILY, 0)
    shard.close()
    monkeypatch.setattr(journal, "host", lambda: "rebooted")
    with pytest.raises(ShardUnavailableError, match="has restarted"):
        Shard(str(path), FAMILY, 0).append(7, 1, parcel(0, 3))


@pytest.mark.parametrize("priority", [None, (1.0, 0.0)])
def test_hidden_steps_give_a_shard_no_share_of_a_batch(path, priority):
    def mass(view):
        return shard.sample(Query(True, None, view, priority), 0, 0).mass

    disks.create(str(path), family := disks.Family("f", 2, None), 0, {})
    with ReplayBuffer(path / "shard-000") as buf:
        for length in (30, 2, 2):  # a window of 2 fits at half of the last four steps
            buf.extend(n=range(length))
            buf.end_episode()
        buf.label(0, hidden=True)
    shard = Shard(str(path), family, 0)
    assert mass(None) == 4 and mass(Window(2)) == pytest.approx(2, 0.1)
    shard.close()
