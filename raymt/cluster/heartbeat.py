"""Tell from the workers' heartbeats whether they have stalled, and who holds the others up."""

from dataclasses import dataclass

from raymt.cluster.attempt import WorkerProcess

_STARTUP_SECONDS = 180.0  # allowed for start-up, however short the timeout
_SILENT_SECONDS = 5.0  # without a heartbeat, after which a worker counts as silent


@dataclass(frozen=True)
class _Heartbeat:
    process: WorkerProcess | None
    collective_count: int  # the collectives that the worker has entered
    heard: float


class Heartbeats:
    """Keeps each rank's latest heartbeat.

    All times are read from the caller's clock, so the nodes' clocks need not agree.
    """

    def __init__(self, workers: int, timeout: float, now: float) -> None:
        self._heartbeats = [_Heartbeat(None, 0, now)] * workers
        self._timeout, self._last_progress = timeout, now

    def hear(self, rank: int, process: WorkerProcess, collective_count: int, now: float) -> None:
        """Record a heartbeat. The run has made progress if the rank's collective count changed."""
        if collective_count != self._heartbeats[rank].collective_count:
            self._last_progress = now
        self._heartbeats[rank] = _Heartbeat(process, collective_count, now)

    def process(self, rank: int) -> WorkerProcess | None:
        return self._heartbeats[rank].process

    def describe(self, ranks: list[int]) -> str:
        """Return the subject of a message, such as "Worker 1 (process 20 on node-a)"."""
        named = [f"{rank} ({self.process(rank) or 'not started'})" for rank in ranks[:4]]
        more = f" and {len(ranks) - 4} more" if ranks[4:] else ""
        return f"Worker{'s' if ranks[1:] else ''} {', '.join(named)}{more}"

    def silent(self, now: float) -> list[int]:
        """Return the ranks with no recent heartbeat."""
        silence = min(_SILENT_SECONDS, self._timeout / 2)
        return [
            rank
            for rank, heartbeat in enumerate(self._heartbeats)
            if now - heartbeat.heard > silence
        ]

    def stalled(self, now: float) -> list[int]:
        """Return the ranks that hold up the run, if it has made no progress within the timeout.

        They are those with no recent heartbeat, or else those that have entered the fewest
        collectives.
        """
        fewest = min(heartbeat.collective_count for heartbeat in self._heartbeats)
        allowed = self._timeout if fewest else max(self._timeout, _STARTUP_SECONDS)
        if now - self._last_progress <= allowed:
            return []
        behind = [
            rank
            for rank, heartbeat in enumerate(self._heartbeats)
            if heartbeat.collective_count == fewest
        ]
        return self.silent(now) or behind
