"""The heartbeats tell which worker has stalled."""

from raymt.cluster.heartbeat import Heartbeats


def test_the_worker_that_holds_the_others_up_is_found():
    heartbeats = Heartbeats(3, timeout=10, now=0)
    assert heartbeats.stalled(100) == []  # still starting
    for now in (100, 105, 111):
        for rank, collective_count in enumerate([8, 7, 8]):
            heartbeats.hear(rank, "here", collective_count, now)
    assert heartbeats.stalled(109) == []
    assert heartbeats.stalled(111) == [1]
    for rank in (0, 1):
        heartbeats.hear(rank, "here", 8, 111)
        heartbeats.hear(rank, "here", 8, 130)
    assert heartbeats.stalled(130) == [2]
