"""Write and read `events.jsonl`, the log of everything that happens in a run.

Training writes only to this file. The progress display and MLflow get their figures by following
it.
"""

import json
import math
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from raymt.files import writing_to
from raymt.storage.run_folder import RunFolder

Event = dict[str, Any]


class EventLog:
    """The events of one run folder, as one JSON object a line."""

    def __init__(self, run: Path) -> None:
        self.path = RunFolder(run).events

    def write(self, event: str, **fields: Any) -> None:
        """Append an event of this name, with its fields and the time."""
        self.append(json.dumps(_finite({"event": event, **fields, "time": round(time.time(), 3)})))

    def append(self, line: str) -> None:
        """Append an event that is already JSON."""
        line += "\n"
        with writing_to(self.path), self.path.open("ab+") as file:
            if file.tell():
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":  # an earlier writer was killed in mid-line
                    line = "\n" + line
            file.write(line.encode())

    def size(self) -> int:
        """Return the file's size, which is the offset from which `read` gives only new events."""
        return self.path.stat().st_size if self.path.exists() else 0

    def read(self, offset: int = 0) -> tuple[list[Event], int]:
        """Return the events in the whole lines after a byte offset, and the next offset."""
        if not self.path.exists():
            return [], offset
        with self.path.open("rb") as file:
            file.seek(offset)
            content = file.read()
        content = content[: content.rfind(b"\n") + 1]
        events = []
        for line in content.splitlines():
            try:
                events.append(json.loads(line))
            except ValueError:  # a line that a kill cut short
                continue
        return events, offset + len(content)


def _finite(value: Any) -> Any:
    """Replace NaN and infinity with None throughout a value, since JSON has neither."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Follower:
    """A background thread that calls `catch_up` every `interval` seconds, and once at the end."""

    def __init__(self, catch_up: Callable[[], None], interval: float) -> None:
        self._catch_up, self._interval = catch_up, interval
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def finish(self, patience: float) -> bool:
        """Stop after one last call, and return whether that ended within `patience` seconds."""
        self._finished.set()
        self._thread.join(patience)
        return not self._thread.is_alive()

    def _run(self) -> None:
        last = False
        while not last:
            last = self._finished.wait(self._interval)
            self._catch_up()
