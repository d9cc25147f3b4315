"""Training metrics: losses, speed, traffic and memory, for the whole run and for each direction."""

import time
from collections import Counter, defaultdict
from typing import Any

import torch

from raymt.languages import Direction
from raymt.model.backbones.base import SIDES, Side
from raymt.model.device import peak_resident
from raymt.training.step import StepResult, Usage
from raymt.training.timing import matrix_rate
from raymt.training.worker import Worker

_REPORT_SECONDS = 5.0  # the longest time without a report
_FLOAT = 4  # bytes


class Meter:
    """Adds up one worker's measurements, for the `step` and `measured` events."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._world = worker, worker.world
        self._matrix_rate = matrix_rate(self._world.device, worker.dtype)
        if self._world.device.type == "cuda":
            torch.cuda.empty_cache()  # forget that measurement
            torch.cuda.reset_peak_memory_stats(self._world.device)
        self._activations: Counter[tuple[Direction, Side]] = Counter()
        self._reset()
        self._reset_directions()

    def add(self, result: StepResult, usage: Usage, seconds: float, bytes_sent: int) -> int:
        """Add a step's measurements, and return its number of target tokens."""
        self._steps += 1
        self._seconds += seconds
        self._waiting += usage.waiting
        self._operations += usage.operations
        self._bytes += bytes_sent
        tokens = sum(count for _, _, count in result.losses)
        self._tokens += tokens
        for task, loss, count in result.losses:
            self._direction_tokens[task.direction] += count
            if result.updated:
                self._loss_and_tokens[task.name][0] += loss
                self._loss_and_tokens[task.name][1] += count
        for direction, spent in usage.seconds.items():
            self._direction_seconds[direction] += spent
        for key, size in usage.activations.items():
            self._activations[key] = max(self._activations[key], size)
        return tokens

    def overdue(self) -> bool:
        """Return whether it is time for a report, even if few steps have passed."""
        return time.monotonic() - self._since > _REPORT_SECONDS

    def report(self) -> dict[str, Any]:
        """Return the whole run's metrics since the last call. Every rank must call it."""
        share = self._operations / self._seconds / self._matrix_rate
        own = [self._peak_memory(), self._bytes, share, self._waiting / self._seconds]
        memory, traffic, shares, waiting = zip(*self._world.gather(own), strict=True)
        losses = {name: total / count for name, (total, count) in self._loss_and_tokens.items()}
        figures = {
            "losses": {name: round(loss, 4) for name, loss in losses.items()},
            "loss": round(sum(losses.values()) / len(losses), 4) if losses else None,
            "tokens_per_second": round(self._tokens / self._seconds, 1),
            "seconds_per_step": round(self._seconds / self._steps, 4),
            "bytes_per_step": sum(traffic) // self._steps,
            "peak_memory": memory,
            "matrix_rate_share": round(sum(shares) / len(shares), 4),
            "waiting_share": [round(value, 4) for value in waiting],
        }
        self._reset()
        return figures

    def directions(self) -> list[dict[str, Any]]:
        """Return each direction's speed since the last call, and its peak memory.

        Every rank must call it. The speed counts the time of the direction's own forward and
        backward passes, on whichever workers they ran.
        """
        directions = sorted(self._direction_tokens)
        own = [
            [self._direction_seconds[pair], *(self._activations[pair, side] for side in SIDES)]
            for pair in directions
        ]
        rows = []
        for pair, *workers in zip(directions, *self._world.gather(own), strict=True):
            seconds, *activations = zip(*workers, strict=True)
            memory = module_memory(self._worker, pair)
            memory["activations"] = sum(max(of_side) for of_side in activations)
            speed = round(self._direction_tokens[pair] / sum(seconds), 1)
            rows.append(
                {"source": pair[0], "target": pair[1], "tokens_per_second": speed, "memory": memory}
            )
        self._reset_directions()
        return rows

    def _peak_memory(self) -> int:
        if self._world.device.type == "cuda":
            return torch.cuda.max_memory_reserved(self._world.device)  # with the graphs' pools
        return peak_resident()

    def _reset(self) -> None:
        self._since = time.monotonic()
        self._steps = self._tokens = self._bytes = 0
        self._seconds = self._waiting = self._operations = 0.0
        self._loss_and_tokens: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0])

    def _reset_directions(self) -> None:
        self._direction_tokens: Counter[Direction] = Counter()
        self._direction_seconds: defaultdict[Direction, float] = defaultdict(float)


def module_memory(worker: Worker, direction: Direction) -> dict[str, int]:
    """Return the bytes of a direction's fp32 weights, gradients and optimiser state."""
    plan, names = worker.plan, worker.architecture.modules(direction)
    trainable = names & plan.trainable
    layouts = map(worker.architecture.layout, trainable)
    return {
        "weights": _FLOAT * sum(plan.sizes[name] for name in names),
        "gradients": _FLOAT * sum(plan.sizes[name] for name in trainable),
        "optimiser": sum(map(worker.optimiser.state_bytes, layouts)),
    }
