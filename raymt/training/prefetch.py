"""Read the coming steps' text in other processes, so that a GPU's training thread only launches.

Threads would take Python's global lock from that thread. `multiprocessing` would either fork a
process that has pinned memory, or import the user's main script again.
"""

import os
import pickle
import subprocess
import sys
import traceback
import weakref
from collections import deque
from contextlib import suppress
from typing import IO, Any

from raymt.errors import MEMORY_CURE, RaymtError
from raymt.model.device import cores, keep_freed_memory
from raymt.training.inputs import InputReader, InputRequest, StepInputs

_MAX_PROCESSES = 3  # for one worker
_REQUESTS_PER_PROCESS = 3  # outstanding; the pipe holds the replies, and blocks a process when full
_PIPE_BYTES = 1 << 20  # the most that Linux grants without privileges


def count_input_processes(local_workers: int) -> int:
    """Return how many input processes each of a machine's `local_workers` should start."""
    return max(1, min(_MAX_PROCESSES, cores() // local_workers - 1))


class Prefetcher:
    """Returns what `reader.read_step` does. Later steps are requested in advance, round robin."""

    def __init__(self, reader: InputReader, process_count: int) -> None:
        self._schedule = reader.plan.schedule
        self._processes = [_start_process() for _ in range(process_count)]
        self.close = weakref.finalize(self, _stop_processes, self._processes)
        # It is sent with the first request, so that the caller does not wait for the imports.
        self._arguments: Any = reader.plan, reader.placement, reader.rank, reader.device
        self._outstanding: deque[InputRequest] = deque()

    def read_step(self, request: InputRequest) -> StepInputs:
        try:
            reply = self._request_step(request)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise RaymtError(
                f"An input process ended while step {request.step + 1} was read, which usually "
                f"means that the machine ran out of memory. {MEMORY_CURE}"
            ) from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _request_step(self, request: InputRequest) -> StepInputs | Exception:
        if self._arguments:
            for process in self._processes:
                _send_message(process.stdin, self._arguments)
            self._arguments = None
        while self._outstanding and self._outstanding[0] != request:  # steps were skipped or redone
            self._receive_reply()
        phase, depth = self._schedule.phase_at(request.step), len(self._processes)
        stop = min(request.step + _REQUESTS_PER_PROCESS * depth, self._schedule.steps)
        for step in range(request.step + len(self._outstanding), max(stop, request.step + 1)):
            if self._schedule.phase_at(step) is not phase:
                break  # a later phase's synthetic pairs do not exist yet
            self._outstanding.append(request._replace(step=step))
            _send_message(self._processes[step % depth].stdin, self._outstanding[-1])
        return self._receive_reply()

    def _receive_reply(self) -> StepInputs | Exception:
        pipe = self._processes[self._outstanding.popleft().step % len(self._processes)].stdout
        assert pipe
        reply: StepInputs | Exception = pickle.load(pipe)
        return reply


def _start_process() -> subprocess.Popen[bytes]:
    """Start an input process, in a process group of its own so that Ctrl-C does not reach it."""
    # `ray job stop` signals every descendant, while the worker still has a step to finish.
    program = (
        "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); "
        f"import {__name__} as module; module.serve_requests()"
    )
    settings = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
    settings["PYTHONPATH"] = os.pathsep.join(sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-c", program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | settings,
        pipesize=_PIPE_BYTES,
        process_group=0,
    )


def _stop_processes(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        with suppress(BrokenPipeError), process:
            process.kill()


def _send_message(pipe: IO[bytes] | None, message: object) -> None:
    assert pipe
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def serve_requests() -> None:
    """Answer requests on standard input, until the worker closes its pipes or ends."""
    keep_freed_memory()
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    with suppress(EOFError, BrokenPipeError):
        reader = InputReader(*pickle.load(sys.stdin.buffer))
        while True:
            request = pickle.load(sys.stdin.buffer)
            try:
                reply: StepInputs | Exception = reader.read_step(request)
            except Exception as error:
                error.add_note(traceback.format_exc())
                reply = error
            _send_message(replies, reply)
    os._exit(0)  # an orderly exit would flush the broken pipe, and print an error
