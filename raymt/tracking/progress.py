"""Show training's progress on standard error: a live bar on a terminal, or else plain lines."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from raymt.storage.events import Event, EventLog, Follower

log = logging.getLogger(__name__)

_LINE_SECONDS = 15.0  # between plain progress lines
_MOST_WORKERS = 16  # whose modules are listed at the start


def clock(seconds: float) -> str:
    """Format a duration as H:MM:SS."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


@contextmanager
def showing_progress(run: Path) -> Iterator[None]:
    """Display the events that are written to a run folder during the block."""
    display = _Display(EventLog(run))
    follower = Follower(display.catch_up, 0.25)
    try:
        yield
    finally:
        follower.finish(10)
        display.close()


class _Display:
    def __init__(self, events: EventLog) -> None:
        self._events, self._offset = events, events.size()
        self._console = Console(stderr=True)
        self._bar: Progress | None = None
        self._started: Event = {}
        self._last_line = -math.inf

    def catch_up(self) -> None:
        events, self._offset = self._events.read(self._offset)
        for event in events:
            if event["event"] == "started":
                self._start(event)
            elif event["event"] == "step":
                self._advance(event)
            elif event["event"] == "warning":
                log.warning("%s", event["message"])
            elif line := _message_for(event):
                log.info("%s", line)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def _start(self, event: Event) -> None:
        self.close()
        self._started = event
        for rank, share in enumerate(event["workers"][:_MOST_WORKERS]):
            names = share["modules"]
            listed = ", ".join(names) if len(names) <= 9 else f"{len(names)} modules"
            log.info(
                "Worker %d holds %s parameters: %s",
                rank,
                f"{share['parameters']:,}",
                listed or "nothing",
            )
        if event["path"] == "packed":
            log.info(
                "Training on the packed path%s, up to %s tokens a pass",
                " with CUDA graphs" if event.get("cuda_graphs") else "",
                f"{event['pack_tokens']:,}",
            )
        if self._console.is_terminal and log.isEnabledFor(logging.INFO):
            columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
            self._bar = Progress(
                *columns, console=self._console, refresh_per_second=2, redirect_stdout=False
            )
            self._bar.add_task("", total=event["steps"], completed=event["step"])
            self._bar.start()

    def _advance(self, event: Event) -> None:
        start, step = self._started, event["step"]
        pace = (event["time"] - start["time"]) / (step - start["step"])  # validation included
        left = clock(pace * (start["steps"] - step))
        state = f"loss {_loss(event)}, {event['tokens_per_second']:,.0f} tokens/s, {left} left"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=step, description=state)
        elif event["time"] - self._last_line >= _LINE_SECONDS or step == start["steps"]:
            self._last_line = event["time"]
            log.info("Step %d of %d: %s", step, start["steps"], state)


def _loss(event: Event) -> str:
    return "not finite" if event["loss"] is None else f"{event['loss']:.3f}"


def _message_for(event: Event) -> str | None:
    """Return the line to log for an event, or None if it is not shown."""
    step = event.get("step")
    match event["event"]:
        case "resumed":
            return f"Resumed from step {step}"
        case "restarting":
            return "Restarting from the last checkpoint"
        case "validated":
            best = ", the best so far" if event["best"] else ""
            return (
                f"Step {step}: validation loss {_loss(event)}{best}; BLEU {event['mean_bleu']:.1f}"
            )
        case "phase":
            return f"Step {step}: generating synthetic data for the {event['name']} phase"
        case "made":
            return f"Generated {event['pairs']:,} sentence pairs in {clock(event['seconds'])}"
        case "early_stop":
            return f"Step {step}: validation has stopped improving"
        case "chosen":
            steps = ", ".join(map(str, event["steps"]))
            choice = f"the mean of steps {steps}" if len(event["steps"]) > 1 else f"step {steps}"
            if event["earlier_model"]:
                choice = f"still {choice}, since nothing later validated better"
            work = f"{event['target_tokens']:,} target tokens in {clock(event['training_seconds'])}"
            return f"Trained on {work}. The model is {choice}."
    return None
