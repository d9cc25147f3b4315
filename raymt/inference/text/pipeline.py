"""The text pipeline's two ends: from a line to marked sentences, and from translations to a line.

`leg.py` translates the sentences in between.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from raymt.config.convert import convert
from raymt.data.corpus import CorpusSource
from raymt.data.spans import (
    ALONE,
    CLOSE,
    OPEN,
    ROLES,
    Found,
    Marked,
    Part,
    Span,
    find_compound_numbers,
    find_spans,
    is_nested,
)
from raymt.data.text import clean, one_line
from raymt.errors import RaymtError
from raymt.inference.text.glossary import IN_NAMES, Glossary, read_glossary
from raymt.inference.text.patterns import with_matches
from raymt.inference.text.sentences import Split, split_sentences
from raymt.languages import Direction

Protect = Literal["auto", "none"]

JOINT = Span("", "joint")  # ends a sentence that only markup parts from the next

_RESERVED = "%{}<>`"  # beside spans, a model may not write more of these than the source has
_SYNTAX = re.compile(r"[%{}<>`$&*_~#@\[\]\\/]")
_ROUNDS = 4  # of deleting invented spans, since a deletion can leave another


@dataclass(frozen=True)
class TextOptions:
    """How a caller wants text to be handled. Building it checks the values."""

    split: Split = "auto"
    protect: Protect = "auto"
    glossary: CorpusSource | None = None
    patterns: tuple[str, ...] = ()  # as `check_patterns` returns them

    def __post_init__(self) -> None:
        convert(Split, self.split, "split")
        convert(Protect, self.protect, "protect")
        if self.protect == "none" and (self.glossary is not None or self.patterns):
            raise RaymtError(
                "A glossary and patterns are part of the protection, which `protect` none turns "
                "off. Leave them out, or use `protect` auto."
            )


class Pipeline:
    """Marks what one direction's lines have to keep, and checks that their translations do."""

    def __init__(self, options: TextOptions, direction: Direction) -> None:
        self.options, self._source = options, direction[0]
        self.glossary: Glossary | None = None
        if options.glossary is not None:
            self.glossary = read_glossary(options.glossary, direction)

    def spans(self, line: str) -> list[Found]:
        """Return a cleaned line's built-in spans and the matches of the user's patterns."""
        return with_matches(find_spans(line), line, self.options.patterns)

    def mark(self, line: str) -> Marked:
        """Return a cleaned line with its spans, terms, names and numbers marked."""
        spans = self.spans(line)
        if self.glossary and any(span.kind in IN_NAMES for _, _, span in spans):
            spans = _with_names(spans, self.glossary.find(line))
        marked = Marked(line).marking(spans)
        if self.glossary:
            marked = marked.marking(self.glossary.find(marked.text))
        return marked.marking(find_compound_numbers(marked.text))

    def sentences(self, line: str) -> list[Marked]:
        """Return a cleaned line's sentences, marked unless protection is off."""
        marked = self.mark(line) if self.options.protect == "auto" else Marked(line)
        return split_marked(marked, self._source, self.options.split)

    def finish(self, line: str, translation: Marked) -> tuple[str, bool]:
        """Return the translation of `line` as text, and whether that needed repair.

        The translation holds each of the line's spans once. This is where the rest of the guarantee
        is enforced: the model's own words may not add a span, or change one that they touch. If
        they do, they lose those spans, and then all characters of markup. The last resort is the
        source line itself.
        """
        text = one_line(translation.plain())
        if self.options.protect == "none" or self._is_faithful(line, text, translation):
            return text, False
        for mend in (self._without_spans, self._without_markup):
            translation = mend(translation)
            text = one_line(translation.plain())
            if self._is_faithful(line, text, translation):
                return text, True
        return line, True

    def _is_faithful(self, line: str, text: str, translation: Marked) -> bool:
        found = [span for _, _, span in self.spans(text)]
        if not (found or translation.spans):
            return bool(text or not line)
        given = [span for span in translation.spans if span.kind != "number"]
        own = [span for _, _, span in self.spans(line)]
        inside = "".join(span.text for span in own)
        if own and any((translation.text + inside).count(c) > line.count(c) for c in _RESERVED):
            return False
        allowed = Counter(span.text for span in own)
        for name in (span.text for span in given if span.kind == "name"):
            # Only a term's translation may bring spans of its own.
            allowed.update(span.text for _, _, span in self.spans(name) if name not in line)
        if Counter(span.text for span in found) - allowed:
            return False
        # Marks such as ** are spans only in some places, so those of the source need not be found.
        tags = [_paired_tags(spans) for spans in (own, found)]
        return tags[0] == tags[1] and is_nested(given)

    def _without_spans(self, translation: Marked) -> Marked:
        """Delete the spans that the model made up."""
        text = translation.text
        for _ in range(_ROUNDS):
            kept, done = [], 0
            for start, end, _ in self.spans(text):
                kept += [text[done:start], *ROLES.findall(text[start:end])]
                done = end
            text = "".join([*kept, text[done:]])
        return translation._replace(text=text)

    def _without_markup(self, translation: Marked) -> Marked:
        """Delete the model's characters of markup, and put spaces around each single span."""
        text = _SYNTAX.sub("", translation.text).replace(ALONE, f" {ALONE} ")
        return self._without_spans(translation._replace(text=text))


def _with_names(spans: list[Found], entries: Sequence[Found]) -> list[Found]:
    """Replace the spans that lie inside a glossary's name, as in Acme® Cloud, by that name."""
    result: list[Found] = []
    done = 0
    for start, end, entry in entries:
        first = bisect_right(spans, start, done, key=lambda span: span[1])
        stop = bisect_left(spans, end, first, key=lambda span: span[0])
        fits = [start <= a and b <= end and s.kind in IN_NAMES for a, b, s in spans[first:stop]]
        if entry.kind == "name" and fits and all(fits):
            result += [*spans[done:first], (start, end, entry)]
            done = stop
    return result + spans[done:]


def _paired_tags(spans: Iterable[Span]) -> Counter[str]:
    return Counter(span.text for span in spans if span.kind == "tag" and span.role != ALONE)


def split_marked(marked: Marked, language: str, split: Split) -> list[Marked]:
    """Split a marked line into sentences. No span is cut, and a closing tag stays with its text."""
    if not marked.spans or split == "none":
        return [marked._replace(text=t) for t in split_sentences(marked.text, language, split)]
    # The splitter sees a tag as a bracket, and any other span as a word.
    parts = marked.parts()
    faces = [part if isinstance(part, str) else _face(part) for part in parts]
    seen, ends, done = "".join(faces), [], 0
    for sentence in split_sentences(seen, language)[:-1]:
        done = seen.index(sentence, done) + len(sentence)
        if seen[done - 2 : done + 1] != ").(":  # which is <b>object</b>.<b>method</b>
            ends.append(done)
    ends.reverse()
    groups: list[list[Part]] = [[]]
    start = 0
    for place, (part, face) in enumerate(zip(parts, faces, strict=True)):
        stop, taken = start + len(face), 0
        while ends and ends[-1] < stop:
            end = ends.pop()
            if isinstance(part, str):
                groups[-1].append(part[taken : end - start])
                taken = end - start
            elif end > start:
                continue
            if end == start and seen[end] != " " and _has_markup(parts[place - 1 : place + 1]):
                groups[-1].append(JOINT)
            groups.append([])
        groups[-1].append(part[taken:] if isinstance(part, str) else part)
        start = stop
    return [own._replace(text=own.text.strip()) for own in map(Marked.of, groups)]


def _has_markup(parts: Sequence[Part]) -> bool:
    return any(isinstance(part, Span) and part.kind in ("tag", "escape") for part in parts)


def _face(span: Span) -> str:
    if span.kind in ("number", "term", "name"):
        return span.text if span.kind == "number" else re.sub(r"\W", "x", span.text)
    if span.role == OPEN or span.kind == "prefix":
        return "("
    return ")" if span.role == CLOSE or span.kind in ("tag", "emoji", "escape", "joint") else "Xx"


def join_marked(sentences: Sequence[Marked], space: str) -> Marked:
    """Return sentences as one line, with `space` between them unless only markup was."""
    texts = []
    for sentence in sentences:
        is_glued = sentence.spans[-1:] == (JOINT,) and sentence.text.endswith(ALONE)
        texts += [sentence.text, "" if is_glued else space]
    return Marked("".join(texts[:-1]), tuple(s for sentence in sentences for s in sentence.spans))


def as_source(translation: Marked) -> Marked:
    """Clean a translation into a pivot language, as the next leg's input."""
    if not translation.spans:
        return Marked(clean(translation.text))
    # The bars keep the spaces at the ends of each part.
    parts = (clean(f"|{p}|")[1:-1] if isinstance(p, str) else p for p in translation.parts())
    cleaned = Marked.of(parts)
    return cleaned._replace(text=cleaned.text.strip())
