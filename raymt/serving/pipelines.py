"""Build the text pipeline of each direction from the server's settings."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

from raymt.config.convert import build
from raymt.config.schema import Corpus
from raymt.data.corpus import CorpusReader, CorpusSource
from raymt.data.spans import Found
from raymt.data.text import clean
from raymt.errors import RaymtError
from raymt.inference.text.glossary import Glossary
from raymt.inference.text.patterns import check_patterns
from raymt.inference.text.pipeline import Pipeline, Protect, TextOptions
from raymt.inference.text.sentences import Split
from raymt.languages import Direction, direction_name
from raymt.messages import listed
from raymt.serving.settings import ServerSettings

log = logging.getLogger(__name__)

_MOST_NAMED = 30  # directions in a message


def build_pipelines(
    settings: ServerSettings, directions: Sequence[Direction]
) -> dict[Direction, Pipeline]:
    """Check the options, and read the glossary.

    The glossary need not have all of the model's languages, but it must be readable for each
    direction between those that it has.
    """
    split, protect = cast(Split, settings.split), cast(Protect, settings.protect)
    options = TextOptions(split, protect, settings.glossary, check_patterns(settings.pattern))
    pipelines, errors = {}, {}
    for direction in directions:
        try:
            pipelines[direction] = Pipeline(options, direction)
        except RaymtError as error:
            errors[direction] = error
            pipelines[direction] = Pipeline(replace(options, glossary=None), direction)
    if errors and settings.glossary:
        glossary_languages = _find_glossary_languages(settings.glossary, directions)
        for direction, failure in errors.items():
            if glossary_languages.issuperset(direction):
                raise failure
        if len(errors) == len(directions):
            raise next(iter(errors.values()))
        names = listed(map(direction_name, errors), _MOST_NAMED)
        log.info("The glossary has no terms for %s.", names)
    return pipelines


def add_request_terms(
    pipeline: Pipeline, direction: Direction, terms: Mapping[str, str]
) -> Pipeline:
    """Return a copy of `pipeline` that also applies the `glossary` field of a request."""
    glossary = _RequestGlossary(terms, pipeline.glossary)
    return Pipeline(replace(pipeline.options, glossary=cast(CorpusSource, glossary)), direction)


class _RequestGlossary(Glossary):
    """A request's terms, which take precedence over those of the server's glossary."""

    def __init__(self, terms: Mapping[str, str], server_glossary: Glossary | None) -> None:
        # A lower-case term matches in any case, as in LibreTranslate. The dict removes duplicates,
        # which `Glossary` would quote in the log.
        entries = {clean(term).lower(): clean(translation) for term, translation in terms.items()}
        super().__init__(entries.items())
        self._server_glossary = server_glossary

    def find(self, text: str) -> list[Found]:
        matches = super().find(text)
        covered = {index for start, end, _ in matches for index in range(start, end)}
        for found in self._server_glossary.find(text) if self._server_glossary else ():
            if covered.isdisjoint(range(found[0], found[1])):
                matches.append(found)
        return sorted(matches, key=lambda found: found[0])


def _find_glossary_languages(path: str, directions: Sequence[Direction]) -> set[str]:
    """Return the languages of `directions` that a glossary has a column, a label or a file for."""
    languages = list(dict.fromkeys(code for direction in directions for code in direction))
    try:
        reader = CorpusReader(build(Corpus, path, "glossary"), languages)
    except RaymtError:
        return set()
    reading = reader.reading()
    with suppress(RaymtError):  # the caller has the error of each direction
        for _ in reader.rows(reading):
            pass
    return {*reader.sides, *reading.find(tuple(reading.labels)).values()}
