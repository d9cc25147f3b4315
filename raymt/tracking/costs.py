"""Aggregate a run's `measured` events, each of which covers one checkpoint interval."""

from collections import defaultdict
from collections.abc import Iterable

from raymt.languages import Direction
from raymt.storage.events import Event


def compute_mean_speeds(events: Iterable[Event]) -> dict[Direction, float]:
    """Return each direction's target tokens per second over all the intervals.

    The events have no token counts, so an interval's weight in the harmonic mean is its step count.
    """
    step_counts: defaultdict[Direction, int] = defaultdict(int)
    inverse_sums: defaultdict[Direction, float] = defaultdict(float)
    previous_step = 0
    for event in sorted(events, key=lambda event: event["step"]):
        step_count, previous_step = event["step"] - previous_step, event["step"]
        for row in event["directions"]:
            if speed := row["tokens_per_second"]:
                step_counts[row["source"], row["target"]] += step_count
                inverse_sums[row["source"], row["target"]] += step_count / speed
    return {direction: count / inverse_sums[direction] for direction, count in step_counts.items()}


def compute_peak_memory(events: Iterable[Event]) -> dict[Direction, dict[str, float]]:
    """Return each direction's peak megabytes of weights, gradients, optimiser and activations."""
    peaks: dict[Direction, dict[str, float]] = {}
    for event in events:
        for row in event["directions"]:
            by_kind = peaks.setdefault((row["source"], row["target"]), {})
            for kind, byte_count in row["memory"].items():
                by_kind[kind] = max(by_kind.get(kind, 0.0), byte_count / 1e6)
    return peaks
