"""The types that say what a run trains: tasks, phases and the synthetic data that they need.

A corpus is known here only by a key, which `TrainPlan.corpora` maps to its files.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from raymt.languages import Direction

Kind = Literal["supervised", "denoise", "copy", "pivot", "back-translation"]

REVERSED = ":reversed"  # ends the key of a synthetic corpus that is read with its sides swapped


@dataclass(frozen=True)
class Task:
    """One training objective: a direction, the kind of data for it, and its sampling share.

    `denoise` and `copy` tasks have one language on both sides. `pivot` and `back-translation` tasks
    read synthetic data.
    """

    source: str
    target: str
    kind: Kind
    share: float = field(compare=False)  # of the batches, relative to the other tasks
    corpora: tuple[tuple[str, float], ...] = field(compare=False)  # (key, share) for each

    @property
    def direction(self) -> Direction:
        return self.source, self.target

    @property
    def name(self) -> str:
        name = f"{self.source}-{self.target}"
        return name if self.kind == "supervised" else f"{name}.{self.kind}"


@dataclass(frozen=True)
class Synthesis:
    """One corpus of synthetic data, which the workers generate when a phase starts.

    The model translates the source side of a real corpus, and each translation is paired with the
    real target side.
    """

    key: str  # of the synthetic corpus that results
    corpus: str  # the key of the real corpus whose source side is translated
    direction: Direction  # of that translation
    batches: int  # how much to translate, in training batches


@dataclass(frozen=True)
class Phase:
    """A stretch of steps with a fixed set of tasks. It lasts until the next phase starts."""

    name: Literal["main", "back-translation", "pivot"]
    start: int  # the number of steps before it
    tasks: tuple[Task, ...]
    syntheses: tuple[Synthesis, ...] = ()


def sampling_shares(
    sizes: Mapping[str, int], weights: Mapping[str, float], temperature: float
) -> dict[str, float]:
    """Return the temperature-sampling share of each corpus of one direction.

    The direction as a whole gets its size to the power 1/T. Its corpora split that by size, and
    each part is multiplied by the corpus's weight.
    """
    total = sum(sizes.values())
    return {key: weights[key] * n / total * total ** (1 / temperature) for key, n in sizes.items()}


def in_rounds(tasks: Sequence[Task], languages: Sequence[str]) -> list[Task]:
    """Sort tasks as a round-robin tournament, so that neighbours use different modules.

    Round k pairs each language with the k-th after it, and so uses every encoder and every decoder
    once.
    """
    index = {code: i for i, code in enumerate(languages)}

    def round_and_source(task: Task) -> tuple[int, int]:
        return (index[task.target] - index[task.source]) % len(index), index[task.source]

    return sorted(tasks, key=round_and_source)
