"""Find a stored model's held-out text, translate it, and score each direction."""

import dataclasses
import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from raymt.buckets import transfers
from raymt.config.schema import Corpus, DecodeSettings
from raymt.data.checks.text import garbled, tokenised
from raymt.data.corpus import CorpusReader, CorpusSource, link_reversed_pairs, open_corpus
from raymt.data.held_out import HeldOut
from raymt.data.spans import Marked, Span
from raymt.data.text import clean
from raymt.errors import RaymtError
from raymt.evaluation.faults import LanguageGuesser, fault_rates
from raymt.evaluation.kept import kept_rates
from raymt.evaluation.perturbations import PERTURBATIONS, perturbed, without_added_spans
from raymt.evaluation.scores import score, uncased_bleu
from raymt.files import cached_json
from raymt.inference.candidates import Candidate
from raymt.inference.engines import ModelEngine
from raymt.inference.export import ExportEngine
from raymt.inference.leg import translate_leg
from raymt.inference.lines import translate_lines
from raymt.inference.text.pipeline import Pipeline, TextOptions
from raymt.languages import Direction, direction_name
from raymt.storage.export_folder import StoredExport, is_export
from raymt.storage.model_folder import StoredModel
from raymt.storage.run_folder import MANIFEST, RunFolder, read_run

log = logging.getLogger(__name__)

_CHECKED_LINES = 1000  # of each language, that are searched for garbled text

Scorable = StoredModel | StoredExport
Row = dict[str, Any]  # one direction's scores; `raymt.results.Score` explains the keys
Runner = Callable[[Callable[[], list[Any]]], list[Any]]  # calls a function, perhaps on a worker


class Evaluator:
    """Scores one model on one test set, and translates no text twice.

    With a `cache` folder, translations are also kept on disk, so that models which share a
    direction's modules translate it once between them. `runner` chooses where translating runs.
    `test_set` names the text in each row, if it is one of several.
    """

    def __init__(
        self,
        model: Scorable,
        text: HeldOut,
        decode: DecodeSettings | None = None,
        device: str = "auto",
        cache: Path | None = None,
        runner: Runner = operator.call,
        options: TextOptions | None = None,
        test_set: str | None = None,
    ) -> None:
        self._label = {"test_set": test_set} if test_set else {}
        self._cache = cache / "translations" if cache else None
        self._model, self._text, self._device, self._runner = model, text, device, runner
        self.decode, self._options = decode or model.decode, options or TextOptions()
        self._pipeline = lru_cache(4)(partial(Pipeline, self._options))
        self._guesser = LanguageGuesser({c: text.lines(c) for c in model.languages})
        self._translated: dict[tuple[Direction, bool, tuple[Marked, ...]], list[Any]] = {}

    def translations(self, direction: Direction, via: str | None = None) -> list[str]:
        """Return the lines that `raymt translate` would give."""
        return self._translate(self._sources(direction), direction, via)[0]

    def perturbed_scores(self, direction: Direction, via: str | None) -> dict[str, Row]:
        """Score the test set as it is, as `clean`, and each perturbed copy of it."""
        scores = {}
        for name in ("clean", *PERTURBATIONS):
            log.info("Scoring %s, %s", direction_name(direction), name)
            sources, references = perturbed(
                name, self._sources(direction), self._text.references(direction), direction
            )
            lines, repaired = self._translate(sources, direction, via)
            words = list(map(without_added_spans, lines)) if name == "spans" else lines
            scores[name] = {
                "bleu": uncased_bleu(words, references, direction[1]),
                "spans_kept": kept_rates(self._pipeline(direction), sources, lines)["spans_kept"],
                "repaired_lines": repaired,
            }
        return scores

    def rows(self, directions: Sequence[Direction], via: str | None = None) -> list[Row]:
        """Score each direction and, with `via`, add a row for each that can pivot through it.

        A zero-shot row also gets the BLEU of pivoting, since that is the score it has to beat.
        """
        self._warn_about_text(directions)
        rows = []
        for direction in directions:
            log.info("Scoring %s", direction_name(direction))
            source, target = direction
            row = self._row(direction, self._model.kind(direction), None)
            legs = [(source, via), (via, target)] if via and via not in direction else []
            can_pivot = bool(legs) and all(map(self._model.is_direct, legs))
            hub = via if can_pivot else self._model.hub(direction)
            if row["kind"] == "zero-shot" and hub:
                row |= {"pivot": hub, "pivot_bleu": self._row(direction, "pivot", hub)["bleu"]}
            rows.append(row)
            if can_pivot:
                rows.append(self._row(direction, "pivot", via))
        return rows

    def _warn_about_text(self, directions: Sequence[Direction]) -> None:
        for code in dict.fromkeys(code for direction in directions for code in direction):
            for problem in garbled(self._text.lines(code)[:_CHECKED_LINES]):
                log.warning("The %s text %s", code, problem)
        for code in dict.fromkeys(target for _, target in directions):
            for problem in tokenised(self._text.lines(code)):
                log.warning(
                    "The %s reference %s Scores on it are not comparable with published ones.",
                    code,
                    problem,
                )

    def _sources(self, direction: Direction) -> list[str]:
        return [clean(source) for source, _ in self._text.pairs(direction)]

    def _translate(
        self, lines: Sequence[str], direction: Direction, via: str | None
    ) -> tuple[list[str], int]:
        """Translate cleaned lines one leg at a time. Also return how many needed repair."""
        pipeline, legs = self._pipeline(direction), self._model.legs(direction, via)

        def along(leg: Direction, texts: list[Marked], is_last: bool) -> list[list[Candidate]]:
            stored = self._translate_leg(leg, texts, is_last or not pipeline.glossary)
            return [
                [Candidate(0.0, Marked(text, tuple(Span(*s) for s in spans)), repaired)]
                for text, spans, repaired in stored
            ]

        best = [own[0] for own in translate_lines(lines, pipeline, legs, along)]
        return [own.text for own in best], sum(own.repaired for own in best)

    def _translate_leg(self, leg: Direction, texts: list[Marked], inflects: bool) -> list[Any]:
        key = leg, inflects, tuple(texts)  # pivots share their first legs with the direct rows
        if key not in self._translated:
            options = dataclasses.replace(self._options, glossary=None)  # the texts have its terms
            model = self._model.folder, self._model.domain, self._device
            arguments = *model, leg, texts, self.decode, options, inflects
            translate = partial(self._runner, partial(_translate, *arguments))
            inputs = self._cache_key(leg), inflects, texts
            self._translated[key] = cached_json(self._cache, inputs, translate)
        return self._translated[key]

    def _cache_key(self, leg: Direction) -> list[object]:
        """Return everything that a leg's translations depend on, besides the text."""
        if isinstance(self._model, StoredExport):
            return []  # only a run's own model is given a cache
        manifest, halves = self._model.manifest, self._model.architecture.halves(leg)
        files = [manifest.modules[name] for half in halves for name in half.modules]
        files += [manifest.vocabularies[half.vocabulary].sha256 for half in halves]
        settings = manifest.model, self.decode, manifest.lengths[leg[0]]
        handling = self._options.split, self._options.protect, self._model.knows_stand_ins(leg)
        return [leg, files, handling, *map(vars, settings)]

    def _row(self, direction: Direction, kind: str, via: str | None) -> Row:
        pairs, legs = self._text.pairs(direction), self._model.legs(direction, via)
        pipeline, sources = self._pipeline(direction), self._sources(direction)
        lines, repaired = self._translate(sources, direction, via)
        return {
            "source": direction[0],
            "target": direction[1],
            **self._label,
            "kind": kind,
            "bridge": self._model.bridge(direction) if kind == "zero-shot" else None,
            "via": legs[0][1] if len(legs) > 1 else None,
            "lines": len(pairs),
            "split_lines": sum(len(pipeline.sentences(line)) > 1 for line in sources),
            **score(lines, self._text.references(direction), direction[1]),
            **fault_rates(pairs, lines, direction[1], self._guesser),
            **kept_rates(pipeline, sources, lines),
            "repaired_lines": repaired,
            "pivot": None,
            "pivot_bleu": None,
        }


def _translate(
    model: Path,
    domain: str | None,
    device: str,
    leg: Direction,
    texts: list[Marked],
    settings: DecodeSettings,
    options: TextOptions,
    inflects: bool,
) -> list[Any]:
    """Translate with a new engine, so that only one direction's modules are in memory.

    Return each translation's text, its spans and whether it was repaired, which JSON can hold.
    """
    transfers.fetch(model / MANIFEST)  # a GPU worker may be on a node that shares no disk
    engine = (ExportEngine if is_export(model) else ModelEngine)(model, device).in_domain(domain)
    found = translate_leg(engine, leg, texts, settings, options, 1, inflects)
    return [(*own[0].text, own[0].repaired) for own in found]


def mean_bleu(rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Return the mean BLEU of each kind of direction, such as supervised or zero-shot."""
    by_kind: dict[str, list[float]] = {}
    for row in rows:
        by_kind.setdefault(row["kind"], []).append(row["bleu"])
    return {kind: round(sum(scores) / len(scores), 2) for kind, scores in by_kind.items()}


def held_out_readers(
    model: Scorable, data: CorpusSource | Sequence[CorpusSource] | None = None
) -> list[CorpusReader]:
    """Open `data`, or else the test data of the model's run, or else its validation data."""
    if not data:
        return _from_run(model)
    corpora = data if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    return [reader for corpus in corpora for reader in open_corpus(corpus, model.languages)]


def _from_run(model: Scorable) -> list[CorpusReader]:
    languages, cure = model.languages, "Give it with --data, as in --data 'test.{lang}'."
    if isinstance(model, StoredModel) and (run := model.run):
        record = read_run(run)
        data, version = record.config.data, record.data_version
        for name, corpora in (("test", data.test), ("valid", data.valid)):
            if corpora or data.hold_out:
                corpora = corpora or (Corpus(str(RunFolder(run).held_out(name))),)
                try:
                    return link_reversed_pairs(
                        CorpusReader(one, languages, data.root, version=version) for one in corpora
                    )
                except RaymtError as error:
                    raise RaymtError(f"{error}\nThat is the run's {name} data. {cure}") from None
    raise RaymtError(f"This model has no test data on record. {cure}")
