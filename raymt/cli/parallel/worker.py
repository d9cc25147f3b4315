"""What each actor of `raymt translate --workers` runs, and what it is sent and sends back."""

import logging
import sys
from dataclasses import dataclass
from logging.handlers import BufferingHandler

import torch

from raymt.cli.line_options import LineOptions, report_problems
from raymt.cli.parallel.pinning import PinnedModel
from raymt.messages import warn_once
from raymt.model.device import choose_device


@dataclass(frozen=True)
class Chunk:
    """Consecutive lines of the input. `before` counts those that precede them."""

    before: int
    lines: list[str]

    def __str__(self) -> str:
        return f"lines {self.before + 1:,} to {self.before + len(self.lines):,}"


@dataclass(frozen=True)
class Translated:
    """A chunk's output, how many of its lines needed repair, and the warnings to pass on."""

    lines: list[str]
    repaired: int
    warnings: list[str]


class Worker:
    """Opens the model once, and then translates a chunk at each call."""

    def __init__(self, model: PinnedModel, options: LineOptions, device: str, threads: int) -> None:
        choose_device(device)  # so that a missing GPU is not reported as a missing model
        torch.set_num_threads(threads)
        self._options, self._translator = options, model.open(device)
        options.translate(self._translator, ["Text"])  # loads the modules while the files are there
        warn_once.cache_clear()  # nobody has seen what that warned of
        self._log = BufferingHandler(sys.maxsize)
        self._log.setLevel(logging.WARNING)
        logging.getLogger("raymt").addHandler(self._log)

    def __call__(self, chunk: Chunk) -> Translated:
        self._translator.repaired_lines = 0
        self._log.flush()
        lines = self._options.translate(self._translator, chunk.lines)
        report_problems(self._translator, chunk.before)
        warnings = [record.getMessage() for record in self._log.buffer]
        return Translated(lines, self._translator.repaired_lines, warnings)
