"""Train each run in a child process, so that its peak memory can be measured on its own."""

import logging
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import yaml

from raymt.config.trees import Tree

log = logging.getLogger(__name__)

_STOPPED = 130  # the exit code of a run that saved and stopped on a signal


class Processes:
    """The child processes of the runs that are training, by run name."""

    def __init__(self) -> None:
        self.active: dict[str, subprocess.Popen[str]] = {}
        self._ended: queue.SimpleQueue[tuple[str, str]] = queue.SimpleQueue()
        self._level = logging.INFO  # of the least important messages that are passed on

    def start(self, name: str, command: str, config: Tree) -> None:
        """Start `raymt COMMAND`. The config is piped, since a tracking URI may hold a password."""
        process = subprocess.Popen(
            [sys.executable, "-m", "raymt", command, "/dev/stdin"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
        self.active[name] = process
        text = yaml.safe_dump(config)
        threading.Thread(target=self._relay, args=(name, process, text), daemon=True).start()

    def wait(self) -> tuple[str, str | None]:
        """Wait for a run to end. Return its name and, if it did not finish, the reason."""
        name, error = self._ended.get()
        code = self.active.pop(name).returncode
        if code == 0:
            return name, None
        if code < 0 or code == _STOPPED:
            killed = code == -signal.SIGKILL
            return name, f"It was {'killed, perhaps for lack of memory' if killed else 'stopped'}."
        return name, error

    def stop(self) -> None:
        """Ask every run to save, and wait for that. Another Ctrl-C does not wait."""
        self._level = logging.WARNING  # a run's advice on going on does not fit a study's command
        try:
            for name, process in self.active.items():
                process.terminate()
                log.info("[%s] Stopping when any new steps are saved, or at another Ctrl-C.", name)
            while self.active:
                name, problem = self.wait()
                log.info("[%s] %s Repeat the command to go on.", name, problem or "It finished.")
        finally:
            for process in self.active.values():
                process.kill()

    def _relay(self, name: str, process: subprocess.Popen[str], config: str) -> None:
        """Send a process its config, log its messages under the run's name, and report its end."""
        assert process.stdin and process.stderr
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(config)
        error = last = ""
        with process.stderr:
            for line in filter(None, map(str.rstrip, process.stderr)):
                last = line
                if line.startswith("Error: "):
                    error = line.removeprefix("Error: ")
                    continue
                level = logging.WARNING if line.startswith("Warning: ") else logging.INFO
                if level < self._level:
                    continue
                with suppress(Exception):  # keep reading if logging fails, or the run would block
                    log.log(level, "[%s] %s", name, line.removeprefix("Warning: "))
        process.wait()
        self._ended.put((name, error or last))


@contextmanager
def supervised() -> Iterator[Processes]:
    """Yield a set of processes that save and stop when the block ends, even on SIGTERM."""

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # schedulers often send several
        raise KeyboardInterrupt

    processes, in_main = Processes(), threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, interrupt) if in_main else None
    try:
        yield processes
    finally:
        try:
            processes.stop()
        finally:
            if in_main:
                signal.signal(signal.SIGTERM, before)
