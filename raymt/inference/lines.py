"""Translate lines from end to end, in the same way for translating and for scoring."""

import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from raymt.data.spans import Marked
from raymt.data.text import check_text
from raymt.inference.candidates import Candidate, best_joins
from raymt.inference.text import icu
from raymt.inference.text.pipeline import Pipeline, as_source
from raymt.inference.text.sentences import regroup, space_in
from raymt.inference.text.spacing import restore_spacing
from raymt.languages import Direction

# Returns each text's candidates along one leg. Its last argument says whether that leg is the last.
LegTranslator = Callable[[Direction, list[Marked], bool], list[list[Candidate]]]


Problem = Literal["repaired", "untranslated"]
PROBLEM_DESCRIPTIONS: dict[Problem, str] = {
    "repaired": "repaired, to keep placeholders, tags, numbers, terms or letters",
    "untranslated": "untranslated, in whole or in part",
}

_TWO_WORDS = re.compile(r"[^\W\d_]{2} [^\W\d_]{2}")  # a single word may be its own translation


class Translation(NamedTuple):
    """One finished translation of a line."""

    score: float
    text: str
    repaired: bool
    untranslated: bool = False  # whether `text` is the source, or has an untranslated ICU branch

    @property
    def problem(self) -> Problem | None:
        return "untranslated" if self.untranslated else "repaired" if self.repaired else None


def translate_lines(
    lines: Sequence[str],
    pipeline: Pipeline,
    legs: Sequence[Direction],
    translate_leg: LegTranslator,
    count: int = 1,
) -> list[list[Translation]]:
    """Return up to `count` different translations of each line, best first.

    The model reads each line cleaned, and the line's own spacing is restored in its translations.
    """
    cleaned = list(map(check_text, lines))
    quoting = {
        line: icu.unquote(line)
        for line in cleaned
        if pipeline.options.protect == "auto" and icu.has_message(line)
    }
    sources = [quoting[line][0] if line in quoting else line for line in cleaned]

    def finish(line: str, cleaned_line: str, translation: Translation) -> Translation:
        text = translation.text
        if cleaned_line in quoting:
            source, quoted = quoting[cleaned_line]
            text = cleaned_line if text == source else icu.requote(text, quoted)
        if line != cleaned_line:
            text = restore_spacing(line, text, pipeline.spans)
        return translation._replace(text=text)

    results = _translate_cleaned(sources, pipeline, legs, translate_leg, count)
    return [
        [finish(line, cleaned_line, translation) for translation in translations]
        for line, cleaned_line, translations in zip(lines, cleaned, results, strict=True)
    ]


def _translate_cleaned(
    lines: Sequence[str],
    pipeline: Pipeline,
    legs: Sequence[Direction],
    translate_leg: LegTranslator,
    count: int,
) -> list[list[Translation]]:
    groups = list(map(pipeline.sentences, lines))
    texts = [sentence for group in groups for sentence in group]
    messages = icu.messages_in(texts)
    repaired = [False] * len(texts)
    for leg in legs[:-1]:
        found = translate_leg(leg, texts, False)
        texts = [as_source(own[0].text) for own in found]
        repaired = [was or own[0].repaired for was, own in zip(repaired, found, strict=True)]
    found = translate_leg(legs[-1], texts, True)

    by_branch: dict[str, Translation] = {}

    def translate_branches(branches: list[str]) -> list[str]:
        found = _translate_cleaned(branches, pipeline, legs, translate_leg, 1)
        by_branch.update((branch, own[0]) for branch, own in zip(branches, found, strict=True))
        return [own[0].text for own in found]

    translated = icu.translate_messages(messages, translate_branches) if messages else {}

    def check_messages(sentences: Sequence[Marked]) -> tuple[bool, bool]:
        """Return whether the sentences' ICU messages were repaired, and were left untranslated."""
        is_repaired = is_untranslated = False
        for span in (span for sentence in sentences for span in sentence.spans):
            if span.kind == "placeholder" and icu.has_message(span.text):
                branches = {branch: by_branch[branch] for branch in icu.list_branches(span.text)}
                is_rejected = translated.get(span.text) == span.text and any(
                    own.text != branch for branch, own in branches.items()
                )
                is_repaired |= any(own.repaired for own in branches.values())
                is_untranslated |= any(own.untranslated for own in branches.values())
                is_untranslated |= is_rejected or not branches
        return is_repaired, is_untranslated

    results = []
    by_line = zip(lines, groups, regroup(found, groups), regroup(repaired, groups), strict=True)
    for line, sentences, parts, flags in by_line:
        different: dict[str, Translation] = {}
        has_repaired_branch, has_untranslated_branch = check_messages(sentences)
        for candidate in best_joins(parts, space_in(legs[-1][1]), count):
            text, mended = pipeline.finish(line, candidate.text)
            is_copy = text == line and (mended or any(_TWO_WORDS.search(s.text) for s in sentences))
            text = icu.with_messages(text, translated)
            was_repaired = mended or candidate.repaired or any(flags) or has_repaired_branch
            translation = Translation(
                candidate.score, text, was_repaired, is_copy or has_untranslated_branch
            )
            different.setdefault(text, translation)
        results.append(list(different.values()))
    return results
