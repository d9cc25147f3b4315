"""The records that the driver, the supervisor and the workers pass to each other."""

from dataclasses import dataclass
from pathlib import Path

from raymt.buckets.lease import Lease
from raymt.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Attempt:
    """One start of the workers. A run that is restarted after a fault has several."""

    folder: Path  # the run folder
    name: str  # new each time: a name that Ray Train has seen would resume its own state
    task: bytes  # to be called as task(world, stop=event); pickled, so only workers import torch
    workers: int
    resources: dict[str, int]  # of one worker
    timeout: float  # seconds without progress that count as a stall
    lease: Lease | None = None  # if the run is in a bucket; the task then takes `events` too

    @property
    def scratch(self) -> Path:
        """The folder for Ray Train's own files."""
        return RunFolder(self.folder).ray_scratch / self.name


@dataclass(frozen=True)
class WorkerProcess:
    """Identifies a worker's process, so that it can be named in a message or killed."""

    node: str  # Ray's id
    host: str
    pid: int
    created: float  # tells it apart from a later process with the same pid

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"


@dataclass(frozen=True)
class Failure:
    """Why an attempt failed."""

    cause: str
    cure: str = ""  # what to do if it keeps happening
    details: str = ""  # for failure.log
    final: bool = False  # whether a restart would fail in the same way
    secondary: bool = False  # whether it is a broken connection, which another worker caused
