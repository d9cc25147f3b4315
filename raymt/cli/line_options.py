"""What `raymt translate` does to a group of lines, in its own process or in a worker's."""

import json
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raymt.inference.translator import Translator


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LineOptions:
    """The options that decide what a line's output is. `keywords` are the `Translator`'s."""

    source: str
    target: str
    n_best: int | None
    keywords: dict[str, Any]

    def translate(self, translator: "Translator", lines: list[str]) -> list[str]:
        """Return one line of output for each line: its translation, or its n-best list as JSON."""
        if self.n_best is None:
            return translator.translate(lines, self.source, self.target, **self.keywords)
        lines = [line.removesuffix("\r") for line in lines]
        lists = translator.n_best(lines, self.source, self.target, self.n_best, **self.keywords)
        return [json.dumps({"translations": found}, ensure_ascii=False) for found in lists]


def report_problems(translator: "Translator", preceding_count: int) -> None:
    """Log each line of the latest call that needs review. `preceding_count` lines came earlier."""
    from raymt.inference.lines import PROBLEM_DESCRIPTIONS

    for index, problem in translator.problems.items():
        log.warning("Line %d: %s.", preceding_count + index + 1, PROBLEM_DESCRIPTIONS[problem])
