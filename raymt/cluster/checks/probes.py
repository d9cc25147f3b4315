"""Run the checks of `raymt doctor` so that an error, a crash or a hang in one stops no other."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from raymt.errors import RaymtError, describe

NOT_APPLICABLE = "Does not apply: "

_CHILD = "import sys; from raymt.cluster.checks.probes import _answer; _answer(sys.argv[1])"


@dataclass(frozen=True)
class Check:
    """The result of one check."""

    name: str
    ok: bool
    detail: str  # what was found and, for a failure, its cure


@dataclass(frozen=True)
class Probe:
    """A check that has yet to run."""

    name: str
    test: Callable[[], str]  # returns what it found, or raises RaymtError with the cure
    cure: str  # for any other error, a crash or a hang
    seconds: float = 60.0

    def run(self) -> Check:
        """Run the test in this process. Any exception becomes a failed check."""
        try:
            return Check(self.name, True, self.test())
        except RaymtError as error:
            return Check(self.name, False, str(error))
        except OSError as error:
            return self.failed(describe(error).rpartition(". Check")[0])
        except Exception as error:
            summary = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
            return self.failed(summary[:200].rstrip(". "))

    def failed(self, cause: str) -> Check:
        return Check(self.name, False, f"{cause}. {self.cure}")

    def timed_out(self) -> Check:
        return self.failed(f"The check did not finish in {self.seconds:g} s")


def skipped(name: str, reason: str) -> Check:
    """Return a passing result for a check that does not apply."""
    return Check(name, True, f"{NOT_APPLICABLE}{reason}.")


def run_apart(probes: Sequence[Probe]) -> list[Check]:
    """Run the probes side by side, each in a process of its own, which may crash or hang."""
    with tempfile.TemporaryDirectory(prefix="raymt-checks-") as folder, ExitStack() as stack:
        started, paths = time.monotonic(), [Path(folder, probe.name) for probe in probes]
        children = [_start(probe, path, stack) for probe, path in zip(probes, paths, strict=True)]
        return [
            _outcome(probe, path, child, started)
            for probe, path, child in zip(probes, paths, children, strict=True)
        ]


def _start(probe: Probe, path: Path, stack: ExitStack) -> "subprocess.Popen[bytes]":
    """Start a child process that runs the probe. Closing `stack` kills it."""
    path.write_bytes(pickle.dumps(probe))
    with path.with_suffix(".log").open("wb") as log:
        child = subprocess.Popen(
            [sys.executable, "-c", _CHILD, str(path)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,  # so that its compilers can be ended with it
        )
    stack.callback(_end, child)
    return child


def _end(child: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError, subprocess.TimeoutExpired):  # one that is stuck in a driver may not die
        os.killpg(child.pid, signal.SIGKILL)
        child.wait(5)


def _outcome(probe: Probe, path: Path, child: "subprocess.Popen[bytes]", started: float) -> Check:
    """Wait for a child, and return its result, or else a check that reports its hang or crash."""
    try:
        code = child.wait(max(0, started + probe.seconds - time.monotonic()))
    except subprocess.TimeoutExpired:
        return probe.timed_out()
    with suppress(OSError, EOFError):
        check: Check = pickle.loads(path.with_suffix(".answer").read_bytes())
        return check
    how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
    last = path.with_suffix(".log").read_text(errors="replace").strip().splitlines()[-1:]
    return probe.failed(f"The check crashed ({': '.join([str(how), *last])[:200]})")


def _answer(path: str) -> None:
    """In the child: run the probe that is stored at `path`, and store its result beside it."""
    check = pickle.loads(Path(path).read_bytes()).run()
    Path(path).with_suffix(".answer").write_bytes(pickle.dumps(check))
