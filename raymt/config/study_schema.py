"""A study's settings, checked when they are built. docs/guides/studies.md explains each one."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from raymt.config.schema import Corpus, TrackingSettings
from raymt.config.trees import Tree
from raymt.errors import RaymtError, suggest


@dataclass(frozen=True)
class TableSettings:
    """A table of scores, with a column for each system."""

    runs: tuple[str, ...]  # the first is the baseline; `NAME via en` pivots through English
    title: str = "Scores"
    directions: tuple[str, ...] = ("*",)

    def __post_init__(self) -> None:
        if not self.directions:
            raise RaymtError(
                f"The table '{self.title}' lists no `directions`. Omit the key to score them all."
            )


@dataclass(frozen=True)
class ProbeSettings:
    """A probe of the runs' encoders, with the arguments of `raymt probe`."""

    runs: tuple[str, ...]
    title: str = "Probe"
    train: str | None = None
    test: str | None = None
    language: str = "en"
    data: Corpus | None = None
    target: str | None = None

    def __post_init__(self) -> None:
        if bool(self.train) != bool(self.test):
            raise RaymtError(f"The probe '{self.title}' needs both `train` and `test`, or neither.")


@dataclass(frozen=True)
class MapSettings:
    """A map of the runs' sentence vectors, with the arguments of `raymt visualize`."""

    runs: tuple[str, ...]
    title: str = "Map of sentences"
    data: Corpus | None = None
    target: str | None = None
    sentences: int = 100

    def __post_init__(self) -> None:
        check_sentences(self.sentences)


def check_sentences(count: int) -> None:
    if not 3 <= count <= 10_000:
        raise RaymtError(f"A map can show from 3 to 10,000 sentences of a language, not {count}.")


@dataclass(frozen=True)
class ReportSettings:
    """What a study's report shows."""

    title: str | None = None
    note: str | None = None
    examples: int = 3
    tables: tuple[TableSettings, ...] = ()
    probes: tuple[ProbeSettings, ...] = ()
    maps: tuple[MapSettings, ...] = ()

    def __post_init__(self) -> None:
        if not 0 <= self.examples <= 100:
            raise RaymtError(f"report.examples must be from 0 to 100, not {self.examples}.")
        parts: list[TableSettings | ProbeSettings | MapSettings]
        parts = [*self.tables, *self.probes, *self.maps]
        for part in parts:
            if not part.runs or len(set(part.runs)) < len(part.runs):
                raise RaymtError(f"'{part.title}' must list one or more runs, each of them once.")

    @property
    def runs(self) -> list[str]:
        """The name of every run that a table, a probe or a map shows."""
        return [
            *(column_parts(column)[0] for table in self.tables for column in table.runs),
            *(name for probe in self.probes for name in probe.runs),
            *(name for one in self.maps for name in one.runs),
        ]


def column_parts(column: str) -> tuple[str, str | None]:
    """Split a column such as `modular via en` into its run and its pivot language, if any."""
    name, _, via = column.partition(" via ")
    return name.strip(), via.strip() or None


@dataclass(frozen=True)
class StudyRun:
    """One run folder of a study."""

    tree: Tree  # a whole config, with absolute paths
    tokens: int | None  # the budget that sets train.steps
    after: str | None  # the run that is its base
    system: str  # the name that it shares with its other seeds
    seed: int | None  # if it is one of `seeds`
    sweep: Tree  # its swept values, by dotted key


@dataclass(frozen=True)
class Study:
    """A loaded study. Its tables name systems, and its probes and maps name run folders."""

    name: str
    output: Path
    runs: dict[str, StudyRun]  # those that it needs, by folder name, each after its base
    systems: dict[str, tuple[str, ...]]  # each system's runs, one for each seed
    parallel: int = 1
    report: ReportSettings = field(default_factory=ReportSettings)
    tracking: TrackingSettings = field(default_factory=TrackingSettings)
    # The study's own settings that came from the environment, unresolved and by dotted key.
    from_environment: Tree = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.parallel < 1:
            raise RaymtError(f"parallel must be at least 1, not {self.parallel}.")

    @property
    def title(self) -> str:
        return self.report.title or self.name


def require_run(name: str, known: Iterable[str]) -> None:
    if name not in known:
        raise RaymtError(f"The study has no run '{name}'. {suggest(name, known)}")
