"""The Translator, which takes lines of raw text and returns one translation for each."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, overload

from raymt.config.convert import decoding
from raymt.config.schema import DecodeSettings
from raymt.data.corpus import CorpusSource
from raymt.errors import RaymtError
from raymt.files import require_local
from raymt.inference.engines import Engine, ModelEngine
from raymt.inference.export import ExportEngine
from raymt.inference.language_resolution import resolve_model_language
from raymt.inference.leg import leg_translator
from raymt.inference.lines import Problem, translate_lines
from raymt.inference.text.patterns import check_patterns
from raymt.inference.text.pipeline import Pipeline, Protect, TextOptions
from raymt.inference.text.sentences import Split
from raymt.languages import Direction
from raymt.storage.export_folder import is_export
from raymt.storage.model_folder import ModelPath


class Translator:
    """Translates with a model, a run, a checkpoint or an export. Modules load when first needed.

    >>> Translator("runs/joint").translate(["Ein Hund rennt."], source="de", target="fr")
    ['Un chien court.']

    `repaired_lines` counts the lines so far whose best translation needed repair. `problems` maps
    the index of each such line in the latest call to "repaired", or to "untranslated".
    """

    def __init__(self, model: ModelPath, *, device: str = "auto") -> None:
        require_local(model)
        folder = Path(model).expanduser()
        self._engine: Engine = (ExportEngine if is_export(folder) else ModelEngine)(folder, device)
        self.repaired_lines = 0
        self.problems: dict[int, Problem] = {}

    @property
    def languages(self) -> list[str]:
        return list(self._engine.languages)

    @property
    def directions(self) -> list[tuple[str, str]]:
        """Every (source, target) that the model can translate."""
        return list(self._engine.directions)

    @overload
    def translate(  # type: ignore[overload-overlap]
        self,
        lines: str,
        source: str,
        target: str,
        *,
        via: str | None = None,
        beam: int | None = None,
        length_penalty: float | None = None,
        no_repeat: int | None = None,
        split: Split = "auto",
        protect: Protect = "auto",
        glossary: CorpusSource | None = None,
        patterns: Sequence[str] = (),
        domain: str | None = None,
    ) -> str: ...

    @overload
    def translate(
        self,
        lines: Iterable[str],
        source: str,
        target: str,
        *,
        via: str | None = None,
        beam: int | None = None,
        length_penalty: float | None = None,
        no_repeat: int | None = None,
        split: Split = "auto",
        protect: Protect = "auto",
        glossary: CorpusSource | None = None,
        patterns: Sequence[str] = (),
        domain: str | None = None,
    ) -> list[str]: ...

    def translate(
        self,
        lines: str | Iterable[str],
        source: str,
        target: str,
        *,
        via: str | None = None,
        beam: int | None = None,
        length_penalty: float | None = None,
        no_repeat: int | None = None,
        split: Split = "auto",
        protect: Protect = "auto",
        glossary: CorpusSource | None = None,
        patterns: Sequence[str] = (),
        domain: str | None = None,
    ) -> str | list[str]:
        """Return one translation for each line, or a string for a string.

        Each line is split into sentences, unless `split` is "none". `via` pivots through a third
        language. With `no_repeat`, no run of that many pieces comes twice. `beam`, `length_penalty`
        and `no_repeat` default to the model's own settings.

        Placeholders, tags, addresses, numbers and the like are kept, as is the source's case,
        unless `protect` is "none". `glossary` is a table of terms with a column for each language.
        `patterns` are regular expressions for more text to keep. `domain` names adapters that
        fine-tuning has added.
        """
        settings = decoding(
            self._engine.decode, beam=beam, length_penalty=length_penalty, no_repeat=no_repeat
        )
        options = TextOptions(split, protect, glossary, check_patterns(patterns))
        found = self._translate_lines(lines, (source, target), via, domain, settings, options, 1)
        text = [candidates[0][1] for candidates in found]
        return "\n".join(text) if isinstance(lines, str) else text

    def n_best(
        self,
        lines: str | Iterable[str],
        source: str,
        target: str,
        count: int,
        *,
        via: str | None = None,
        beam: int | None = None,
        length_penalty: float | None = None,
        no_repeat: int | None = None,
        split: Split = "auto",
        protect: Protect = "auto",
        glossary: CorpusSource | None = None,
        patterns: Sequence[str] = (),
        domain: str | None = None,
    ) -> list[list[dict[str, Any]]]:
        """Return up to `count` different translations of each line, best first.

        Each has a `text` and a `score`. A string is split into its lines. The beam is widened to
        `count`, if it is smaller.
        """
        if not 1 <= count <= 100:
            raise RaymtError(f"An n-best list can have from 1 to 100 entries, not {count}.")
        settings = decoding(
            self._engine.decode, beam=beam, length_penalty=length_penalty, no_repeat=no_repeat
        )
        settings = dataclasses.replace(settings, beam=max(settings.beam, count))
        options = TextOptions(split, protect, glossary, check_patterns(patterns))
        lists = self._translate_lines(
            lines, (source, target), via, domain, settings, options, count
        )
        return [[{"text": text, "score": round(score, 4)} for score, text in own] for own in lists]

    def translate_document(
        self,
        document: str,
        source: str,
        target: str,
        format: str,
        *,
        via: str | None = None,
        beam: int | None = None,
        length_penalty: float | None = None,
        no_repeat: int | None = None,
        split: Split = "auto",
        protect: Protect = "auto",
        glossary: CorpusSource | None = None,
        patterns: Sequence[str] = (),
        domain: str | None = None,
    ) -> str:
        """Return a document with its text translated, and everything else as it was.

        `document` is the content of a file, and `format` is "html", "markdown", "po", "xliff" or
        "srt". Save the result as UTF-8. The options are those of `translate`.
        """
        from raymt.inference.documents.formats import translate_document
        from raymt.inference.documents.job import Job

        options: dict[str, Any] = {"via": via, "beam": beam, "split": split, "protect": protect}
        options |= {"length_penalty": length_penalty, "no_repeat": no_repeat}
        options |= {"glossary": glossary, "patterns": patterns, "domain": domain}

        def translate(lines: list[str]) -> list[str]:
            return self.translate(lines, source, target, **options)

        translate([])  # checks the options, also for a document that has no text
        job = Job("The document", source, target, translate, lambda: self.problems)
        return translate_document(document, format, job)

    def _translate_lines(
        self,
        lines: str | Iterable[str],
        direction: Direction,
        via: str | None,
        domain: str | None,
        settings: DecodeSettings,
        options: TextOptions,
        count: int,
    ) -> list[list[tuple[float, str]]]:
        """Return up to `count` scored translations of each line, through a pivot if need be."""
        engine = self._engine.in_domain(domain)
        source, target = (resolve_model_language(code, engine.languages) for code in direction)
        via = via and resolve_model_language(via, engine.languages)
        legs = engine.legs((source, target), via)
        pipeline = Pipeline(options, (source, target))
        given = lines.split("\n") if isinstance(lines, str) else list(lines)
        along = leg_translator(engine, settings, options, count)
        found = translate_lines(given, pipeline, legs, along, count)
        self.repaired_lines += sum(own[0].repaired for own in found)
        self.problems = {index: own[0].problem for index, own in enumerate(found) if own[0].problem}
        return [[(one.score, one.text) for one in own] for own in found]
