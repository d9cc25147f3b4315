"""The results of the public calls. Users name these types through `raymt.results`.

Each result is a dict with the keys of its command's `--json` output, and each annotated key is
also an attribute. The packages below `api` return plain dicts, and `from_dict` wraps them. To add
a field, return the new key there, annotate it here, and list it in docs/reference/python.md.
"""

import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Self, get_args, get_origin, get_type_hints

__all__ = [
    "AffectedDirection",
    "Changes",
    "Check",
    "Comparison",
    "CorpusReport",
    "DataReport",
    "Diagnosis",
    "Diff",
    "Direction",
    "Evaluation",
    "InferenceAccuracy",
    "Leak",
    "ModelDirection",
    "ModelInfo",
    "Plan",
    "PlannedDirection",
    "PlannedWorker",
    "Probe",
    "Result",
    "RetrievalAccuracy",
    "Run",
    "Score",
    "Study",
]

_NO_DEFAULT = object()
_annotations = cache(get_type_hints)


class Result(dict[str, Any]):
    """A dict whose documented keys can also be read and set as attributes.

    A key that has no annotation is kept, and is reached by indexing. An annotation's default is
    what the attribute gives when the key is absent; it is never added to the dict.
    """

    def __init_subclass__(cls) -> None:
        for key in inspect.get_annotations(cls):
            setattr(cls, key, _attribute(key, vars(cls).get(key, _NO_DEFAULT)))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Build a result, and those nested in it, from plain values such as `--json` prints."""
        hints = _annotations(cls)
        return cls({key: _typed(hints.get(key), value) for key, value in values.items()})

    def to_dict(self) -> dict[str, Any]:
        """Return a deep copy made of built-in types only, for code that refuses subclasses."""
        plain: dict[str, Any] = json.loads(json.dumps(self))
        return plain


def _attribute(key: str, default: object) -> property:
    def read(result: Result) -> Any:
        if (value := result.get(key, default)) is _NO_DEFAULT:
            raise AttributeError(f"This {type(result).__name__} has no '{key}'.")
        return value

    def write(result: Result, value: Any) -> None:
        result[key] = value

    return property(read, write)


def _typed(hint: Any, value: Any) -> Any:
    """Wrap a value whose annotation is a result type `R`, `R | None` or `list[R]`."""
    if value is None:
        return None
    if isinstance(hint, UnionType):
        return _typed(get_args(hint)[0], value)
    if get_origin(hint) is list:
        return [_typed(get_args(hint)[0], item) for item in value]
    return hint.from_dict(value) if isinstance(hint, type) and issubclass(hint, Result) else value


def _register_with_yaml(representer: Any) -> None:
    """Have PyYAML write results as plain mappings. By default it refuses a subclass of dict."""
    if "yaml_multi_representers" in vars(representer):  # other classes inherit their table
        representer.add_multi_representer(Result, lambda dumper, r: dumper.represent_dict(r))
    for subclass in representer.__subclasses__():
        _register_with_yaml(subclass)


with suppress(ImportError):  # planning from a dict needs no PyYAML
    from yaml.representer import BaseRepresenter

    _register_with_yaml(BaseRepresenter)


class Direction(Result):
    """A translation direction. Every row that describes one has these two fields."""

    source: str
    target: str


# train, add_language, finetune and evaluate


class Comparison(Result):
    """Another model's scores in one direction, with paired bootstrap resampling's p-values."""

    bleu: float
    bleu_p: float
    chrf: float
    chrf_p: float
    signature: str  # sacreBLEU's, for the significance test


class Score(Direction):
    """The scores of one direction. The fault rates are percentages of its lines."""

    test_set: str | None = None  # the corpus's name, if several corpora share a direction
    kind: str  # supervised, zero-shot, or pivot in the rows that `via` adds
    bridge: str | None  # a zero-shot direction's help in training: none, pivot or denoise
    via: str | None  # the language that the translation passed through
    lines: int  # sentence pairs scored
    split_lines: int = 0  # lines that were split into sentences; older runs did not record it
    bleu: float
    chrf: float
    signature: str  # sacreBLEU's, for BLEU
    chrf_signature: str
    empty: float  # outputs that are empty
    looping: float  # outputs with the same text three times in a row
    repeated: float | None = None  # outputs also given for a different line; None in older runs
    wrong_language: float  # outputs that look like another of the data's languages
    spans_kept: float | None = None  # a percentage of the source's; None if that has none
    numbers_kept: float | None = None
    terms_kept: float | None = None  # of the glossary's terms and names
    repaired_lines: int = 0  # lines whose output needed repair to keep those, or lost letters
    perturbed: dict[str, dict[str, Any]] | None = None  # each perturbed copy's scores
    pivot: str | None  # for a zero-shot direction, a language that it could pivot through
    pivot_bleu: float | None  # the BLEU of translating through that language
    against: Comparison | None = None

    @property
    def copy_rate(self) -> float:
        """Outputs that equal their source. The key is `copy`, which as an attribute is dict's."""
        return float(self["copy"])


class Evaluation(Result):
    """What `evaluate` returns: a model's scores, and the settings that they were taken with."""

    model: str  # the model's id
    data: list[str]  # the paths of the test corpora
    beam: int
    length_penalty: float
    no_repeat: int
    split: str
    protect: str = "none"  # older results do not record it
    domain: str | None = None  # whose adapters were used
    against: dict[str, Any] | None  # the other's id, as `model`, its `domain`, and how it decodes
    directions: list[Score]
    mean_bleu: dict[str, float]  # for each kind of direction


@dataclass(frozen=True)
class Run:
    """A finished run. It can be given wherever a model's path can."""

    folder: Path
    scores: list[Score] = field(default_factory=list)  # empty if the run had no text to score
    scores_before: list[Score] = field(default_factory=list)  # the base's, after `finetune`

    def __fspath__(self) -> str:
        return str(self.folder)


# plan, doctor and check_data


class PlannedDirection(Direction):
    """One task of a planned run, and how much of the training it gets."""

    kind: str  # supervised, denoise, copy, pivot or back-translation
    pairs: int | None  # sentence pairs of parallel data
    dropped: dict[str, int]  # sentence pairs left out, by reason
    share: float  # of all batches, from 0 to 1
    epochs: float | None  # None for synthetic data, which does not exist yet
    target_tokens: int


class PlannedWorker(Result):
    """What one worker of a planned run will hold and do."""

    modules: list[str]
    parameters: int
    memory: dict[str, int]  # bytes of weights, gradients, optimiser state and activations
    traffic: int  # bytes sent in an average step
    busy: float  # the share of a step that it computes for, from 0 to 1


class Plan(Result):
    """What `plan` returns: a prediction of a run's data, placement, memory and traffic."""

    action: str  # train, add-language or finetune
    architecture: str
    steps: int
    bridge: str  # the help that zero-shot directions will get
    islands: list[list[str]]  # groups of encoders and decoders, with no training between groups
    parameters: int  # of the modules that the run loads
    target_tokens: int  # in the whole run
    directions: list[PlannedDirection]
    workers: list[PlannedWorker]
    replicas: dict[str, int]  # the number of copies of each module that has several
    balance: float  # the mean of the workers' `busy`
    traffic: int  # bytes sent in an average step
    data_parallel_traffic: int  # these three are for every module held on every worker
    data_parallel_memory: int
    data_parallel_balance: float
    notes: list[str]  # warnings and advice


class Check(Result):
    """One of `doctor`'s checks."""

    name: str
    ok: bool
    detail: str  # what was found and, after a failure, how to fix it


class Diagnosis(Result):
    """What `doctor` returns."""

    checks: list[Check]

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return all(check["ok"] for check in self.checks)


class CorpusReport(Result):
    """What one corpus holds."""

    role: str  # train, mono, valid or test
    path: str
    format: str
    rows: int
    pairs: list[dict[str, Any]]  # for each pair of languages, the rows read, kept and dropped
    languages: dict[str, dict[str, Any]]  # for each, its line lengths and vocabulary coverage
    samples: list[dict[str, str]]  # a few rows, by language


class Leak(Result):
    """Validation or test sentences of one language that are also in the training data."""

    role: str  # valid or test
    path: str
    language: str
    lines: int  # that the corpus has in this language
    count: int  # of them that leak
    example: str
    found_in: str  # the training corpus and line that hold the example


class DataReport(Result):
    """What `check_data` returns."""

    corpora: list[CorpusReport]
    leaks: list[Leak]
    cleaning: list[dict[str, Any]]  # the counts and samples of what data.clean drops
    warnings: list[str]  # every problem that was found, the leaks included


# info and diff


class ModelDirection(Direction):
    """A direction that a model can translate."""

    kind: str  # supervised or zero-shot
    bridge: str | None  # as in `Score`
    via: str | None  # the language that it must pivot through, if it has no modules of its own


class ModelInfo(Result):
    """What `info` returns: a model's settings, directions, size and history."""

    id: str  # follows from the weights and vocabularies alone
    folder: str
    checkpoint: int | None = None  # its step, if this is a checkpoint
    export: dict[str, Any] | None = None  # an export's `int8`, and its weights' `bytes`
    languages: list[str]
    model: dict[str, Any]  # the config's section of that name
    decode: dict[str, Any]  # the default decoding settings
    parameters: int
    layer_parameters: int  # of one encoder and one decoder, without embeddings
    generator_parameters: int  # of a `cpg` model's parameter generators
    modules: dict[str, int]  # parameters, by module
    vocabularies: dict[str, int]  # pieces, by vocabulary
    directions: list[ModelDirection]
    domains: dict[str, list[Direction]]  # the directions that each has adapters for
    imported: dict[str, str | None] | None = None  # a public source's `name` and `licence`
    lineage: list[dict[str, str]]  # each step's `action`, and the id of the `model` that it made


class Changes(Result):
    """The names of the modules, or of the vocabularies, that differ between two models."""

    changed: list[str]
    added: list[str]
    removed: list[str]


class AffectedDirection(Direction):
    """A direction of the old model that the new one could translate differently."""

    reasons: list[str]  # such as the names of its changed modules


class Diff(Result):
    """What `diff` returns."""

    modules: Changes
    vocabularies: Changes
    settings: dict[str, dict[str, Any]]  # the `old` and `new` value of each that differs
    affected: list[AffectedDirection]
    unchanged: int  # the number of old directions that are not affected
    added: list[Direction]


# probe and study


class InferenceAccuracy(Result):
    """Natural language inference in one language at one encoder layer, in percent."""

    language: str
    layer: int  # counted from 1
    accuracy: float  # the mean over the classifiers' seeds
    spread: float  # between the best and the worst seed
    untrained: float  # the accuracy with an untrained encoder
    chance: float  # the share of the commonest label
    pairs: int


class RetrievalAccuracy(Direction):
    """How often a sentence's nearest neighbour is its translation, at one layer, in percent."""

    layer: int  # counted from 1
    accuracy: float
    untrained: float  # the accuracy with an untrained encoder
    chance: float
    pairs: int


class Probe(Result):
    """What `probe` returns."""

    model: str  # the model's id
    target: str | None  # the language that the encoders were told, if they depend on one
    trained_on: dict[str, Any] | None  # the classifier's `language` and number of `pairs`
    results: list[InferenceAccuracy]
    retrieval: list[RetrievalAccuracy]


class Study(Result):
    """What `study` returns: every figure of its report, and where the report is."""

    title: str
    note: str | None
    runs: list[dict[str, Any]]  # each run's size, time, memory and learning curves
    tables: list[dict[str, Any]]
    examples: list[dict[str, Any]]
    probes: list[dict[str, Any]]
    maps: list[dict[str, Any]]
    report: str  # the path of the HTML report
    markdown: str  # the path of the same report without pictures
