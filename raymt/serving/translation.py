"""Translate one request's texts or file, through the same pipeline as `raymt translate`."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

from raymt.errors import RaymtError
from raymt.inference.documents.formats import translate_document
from raymt.inference.documents.job import Job
from raymt.inference.language_resolution import resolve_model_language
from raymt.inference.leg import leg_translator
from raymt.inference.lines import translate_lines
from raymt.languages import Direction, require_known
from raymt.serving.batcher import BatchedEngine
from raymt.serving.detection import SAMPLE
from raymt.serving.pipelines import add_request_terms
from raymt.serving.protocol import AUTO, LANGUAGE_ALIASES, Detection, get_language_name
from raymt.serving.versions import Version

# Characters that go through the pipeline at a time. Its Python code keeps the model's thread
# waiting, so a long text takes short turns.
_CHUNK = 16_000
# A text of a list follows the whole list's detection, unless its own likeliest language has over
# this many times the confidence of the next.
_CLEAR_LEAD = 3
# A line follows its text's detection, unless its own is clear and has at least this confidence.
_MIN_LINE_CONFIDENCE = 20


class Translated(NamedTuple):
    text: str
    alternatives: list[str]
    detected: Detection | None


class _Source(NamedTuple):
    """A text's source languages. `language` is the target only if no line needs translating."""

    language: str
    line_languages: Mapping[str, str]  # empty unless the source is `auto`
    detected: Detection | None

    def get_key(self, line: str) -> tuple[str, str]:
        """Return a line's language and the line, which identify its translations."""
        return self.line_languages.get(line, self.language), line


class RequestTranslator:
    """Translates for one request. `engine` is the version's, behind the batcher."""

    def __init__(self, version: Version, engine: BatchedEngine, longest_line: int) -> None:
        self._version, self._engine, self._longest_line = version, engine, longest_line
        self._terms: Mapping[str, str] = {}  # the request's `glossary`

    def detect(self, texts: Sequence[str]) -> list[Detection]:
        """Return the likeliest language of all `texts`, and any others with some confidence."""
        best, *others = self._version.detector.rank(" ".join(texts))
        return [best, *(other for other in others if other.confidence)]

    def translate(
        self,
        texts: Sequence[str],
        source: str,
        target: str,
        format: str,
        terms: Mapping[str, str],
        alternatives: int = 0,
    ) -> list[Translated]:
        """Translate plain texts, or documents of one format. Documents get no alternatives."""
        target, self._terms = self.language(target), terms
        if source.lower() == AUTO:
            sources = self._detect_sources(texts, target, format)
        else:
            sources = [_Source(self._source(source, target), {}, None)] * len(texts)
        indices = [index for index, own in enumerate(sources) if own.language != target]
        inputs = [(texts[index], sources[index]) for index in indices]
        if format == "text":
            results = self._plain(inputs, target, alternatives + 1)
        else:
            results = [[text] for text in self._documents(inputs, target, format)]
        done = {index: [text] for index, text in enumerate(texts)}  # if it is in the target already
        done.update(zip(indices, results, strict=True))
        return [Translated(done[n][0], done[n][1:], own.detected) for n, own in enumerate(sources)]

    def language(self, code: str) -> str:
        """Return the model's code for a client's."""
        if code not in self._engine.languages:
            code = LANGUAGE_ALIASES.get(code.lower(), code)
        code = resolve_model_language(code, self._engine.languages)
        require_known(code, self._engine.languages)
        return code

    def _source(self, code: str, target: str) -> str:
        code = self.language(code)
        if code != target and (code, target) not in self._version.directions:
            raise RaymtError(
                f"This model cannot translate from {code} to {target}. /languages lists the "
                "targets of each language."
            )
        return code

    def _detect_sources(self, texts: Sequence[str], target: str, format: str) -> list[_Source]:
        """Detect each line's language, among the target and the languages that lead to it."""
        among = {source for source, own in self._version.directions if own == target}
        if not among:
            raise RaymtError(
                f"This model cannot translate into {target}. /languages lists the targets of each "
                "language."
            )
        rank = cache(partial(self._rank_languages, sources=among, target=target))
        split = [
            _split_lines(text) if format == "text" else _segments(text, format, (AUTO, target))
            for text in texts
        ]
        samples = [" ".join(lines) for lines in split]
        sources = []
        for sample, lines in zip(samples, split, strict=True):
            ranked = rank(sample)
            if not _is_clear(ranked) and len(texts) > 1:
                ranked = rank(" ".join(own[: SAMPLE // 10] for own in samples))
            # A text that is taken for the target stays untranslated, which is the worse mistake.
            is_doubtful_target = ranked[0].language == target and not _is_clear(ranked)
            default = ranked[1 if is_doubtful_target else 0]
            detections = dict.fromkeys(lines, default)
            for line in detections:
                if _is_clear(own := rank(line)) and own[0].confidence >= _MIN_LINE_CONFIDENCE:
                    detections[line] = own[0]
            sources.append(_summarize_detections(detections, default, target))
        return sources

    def _rank_languages(self, text: str, sources: set[str], target: str) -> list[Detection]:
        """Rank `sources` and `target` for a text. Refuse one that is clearly in none of them."""
        self._engine.check_wanted()
        detector = self._version.detector
        ranked = detector.rank(text, {target, *sources})
        if code := detector.find_unsupported_language(text, ranked[0].language):
            raise RaymtError(
                f"The text that starts with '{text.strip()[:40]}' seems to be in "
                f"{get_language_name(code)} ({code}), which this model cannot translate into "
                f"{target}. If it is in another language, give that as the source."
            )
        return ranked

    def _plain(
        self, inputs: Sequence[tuple[str, _Source]], target: str, count: int
    ) -> list[list[str]]:
        """Return up to `count` different translations of each text, line for line."""
        split = [list(map(source.get_key, _split_lines(text))) for text, source in inputs]
        done = self._translate_keys((key for keys in split for key in keys), target, count)
        results = []
        for keys in split:
            lists = [done[key] for key in keys]
            # The nth alternative has each line's nth translation, or else its best.
            ranked = (
                "\n".join(own[rank] if rank < len(own) else own[0] for own in lists)
                for rank in range(count)
            )
            results.append(list(dict.fromkeys(ranked)))
        return results

    def _documents(
        self, inputs: Sequence[tuple[str, _Source]], target: str, format: str
    ) -> list[str]:
        done: dict[tuple[str, str], list[str]] = {}
        if len(inputs) > 1:  # so that the fragments of a list share their batches
            all_keys = (
                source.get_key(line)
                for text, source in inputs
                for line in _segments(text, format, (source.language, target))
            )
            done = self._translate_keys(all_keys, target, 1)

        def translate(source: _Source, lines: list[str]) -> list[str]:
            keys = list(map(source.get_key, lines))
            done.update(self._translate_keys((key for key in keys if key not in done), target, 1))
            return [done[key][0] for key in keys]

        results = []
        for text, source in inputs:
            job = Job("The document", source.language, target, partial(translate, source))
            results.append(translate_document(text, format, job))
        return results

    def _translate_keys(
        self, keys: Iterable[tuple[str, str]], target: str, count: int
    ) -> dict[tuple[str, str], list[str]]:
        """Return the translations of each (language, line). A line in `target` is unchanged."""
        lines_by_language: defaultdict[str, list[str]] = defaultdict(list)
        for language, line in keys:
            lines_by_language[language].append(line)
        done = {(target, line): [line] for line in lines_by_language.pop(target, [])}
        for language, lines in lines_by_language.items():
            translations = self._lines(lines, (language, target), count)
            done |= {(language, line): own for line, own in translations.items()}
        return done

    def _lines(self, lines: list[str], direction: Direction, count: int) -> dict[str, list[str]]:
        """Return up to `count` translations of each different line, best first."""
        lines = sorted(dict.fromkeys(lines), key=len)
        if lines and len(lines[-1]) > self._longest_line:
            raise RaymtError(
                f"A paragraph has {len(lines[-1]):,} characters, and the limit is "
                f"{self._longest_line:,}. Break it into shorter ones."
            )
        engine, pipeline = self._engine, self._version.pipelines[direction]
        if self._terms:
            pipeline = add_request_terms(pipeline, direction, self._terms)
        legs, settings = engine.legs(direction, None), self._version.decode
        settings = dataclasses.replace(settings, beam=max(settings.beam, count))
        along = leg_translator(engine, settings, pipeline.options, count)
        done = {}
        for chunk in _chunks(lines):
            found = translate_lines(chunk, pipeline, legs, along, count)
            for line, translations in zip(chunk, found, strict=True):
                done[line] = [translation.text for translation in translations]
        return done


def _split_lines(text: str) -> list[str]:
    return text.split("\n")


def _summarize_detections(
    detections: Mapping[str, Detection], default: Detection, target: str
) -> _Source:
    """Return a text's source from its lines' detections, under the most translated language."""
    letter_counts: Counter[str] = Counter()
    for line, detection in detections.items():
        if detection.language != target:
            letter_counts[detection.language] += sum(map(str.isalpha, line))
    language = max(letter_counts, key=letter_counts.__getitem__, default=default.language)
    candidates = (own for own in (default, *detections.values()) if own.language == language)
    line_languages = {line: detection.language for line, detection in detections.items()}
    return _Source(language, line_languages, next(candidates))


def _is_clear(ranked: Sequence[Detection]) -> bool:
    return ranked[0].confidence > _CLEAR_LEAD * ranked[1].confidence


def _chunks(lines: Sequence[str]) -> Iterator[Sequence[str]]:
    start = size = 0
    for end, line in enumerate(lines, 1):
        size += len(line)
        if size >= _CHUNK or end == len(lines):
            yield lines[start:end]
            start, size = end, 0


def _segments(document: str, format: str, direction: Direction) -> list[str]:
    """Return the lines of text that translating a document would give to the model."""
    found: list[str] = []

    def record(lines: list[str]) -> list[str]:
        found.extend(lines)
        return lines

    translate_document(document, format, Job("The document", *direction, record))
    return found
