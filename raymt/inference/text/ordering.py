"""Keep a translation's tags nested and around words, and its unnumbered placeholders in order."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

import regex

from raymt.data.spans import ALONE, CLOSE, OPEN, Marked, Part, Span

_ADDED = "added"  # the kind of a tag that `with_both_ends` adds
_WORD = regex.compile(r"\w+(?:[-'’]\w+)*")


def with_both_ends(sentence: Marked) -> list[Part]:
    """Return a sentence's parts, with an empty partner for each tag whose own is in another one."""
    if not sentence.spans:
        return [sentence.text]
    ends = Counter(span.pair for span in sentence.spans)
    lone = [span for span in reversed(sentence.spans) if ends[span.pair] == 1]
    return [
        *(Span("", _ADDED, OPEN, span.pair) for span in lone if span.role == CLOSE),
        *sentence.parts(),
        *(Span("", _ADDED, CLOSE, span.pair) for span in lone if span.role == OPEN),
    ]


def in_valid_order(translation: Marked, source: Marked) -> tuple[Marked, bool]:
    """Return the translation without added tags, and say whether spans had to change places.

    Pairs of tags may move as wholes, as long as each stays inside the same pair. Otherwise the tags
    fill the same places in the source's order, and so do spans such as `%s`.
    """
    if not source.spans:
        return translation, False
    parts = [p for p in translation.parts() if isinstance(p, str) or p.kind != _ADDED]
    given = list(parts)

    def reorder(belongs: Callable[[Span], bool]) -> None:
        places = [n for n, part in enumerate(parts) if isinstance(part, Span) and belongs(part)]
        for place, span in zip(places, filter(belongs, source.spans), strict=True):
            parts[place] = span

    if _outline([part for part in parts if isinstance(part, Span)]) != _outline(source.spans):
        reorder(_is_structure)
    reorder(lambda span: span.kind == "placeholder" and span.keeps_order)
    _fill_empty_pairs(parts, source)
    return Marked.of(parts), parts != given


def _fill_empty_pairs(parts: list[Part], source: Marked) -> None:
    """Move a neighbouring word into each pair that is empty only in the translation."""
    was_empty = {span.pair for span in _empty_pairs(source.parts()).values()}
    for (start, end), span in reversed(_empty_pairs(parts).items()):
        if span.pair in was_empty:
            continue
        before = parts[start - 1] if start else ""
        after = parts[end + 1] if end + 1 < len(parts) else ""
        opening, closing = parts[start], parts[end]
        gap = " " * (end > start + 1)
        if isinstance(after, str) and (word := _WORD.search(after)):
            outside = gap + after[: word.start()], after[word.end() :]
            parts[start : end + 2] = [outside[0], opening, word[0], closing, outside[1]]
        elif isinstance(before, str) and (words := list(_WORD.finditer(before))):
            outside = before[: words[-1].start()], before[words[-1].end() :] + gap
            parts[start - 1 : end + 1] = [outside[0], opening, words[-1][0], closing, outside[1]]


def _empty_pairs(parts: Sequence[Part]) -> dict[tuple[int, int], Span]:
    """Return the opening tag of each pair with only spaces inside, by the places of its tags."""
    solid = [(n, part) for n, part in enumerate(parts) if not isinstance(part, str) or part.strip()]
    return {
        (start, end): first
        for (start, first), (end, last) in pairwise(solid)
        if isinstance(first, Span)
        and isinstance(last, Span)
        and (first.role, last.role, first.pair) == (OPEN, CLOSE, last.pair)
    }


def _is_structure(span: Span) -> bool:
    return span.role != ALONE or (span.kind == "tag" and span.keeps_order)


def _outline(spans: Sequence[Span]) -> object:
    """Return each pair's parent, and the order of the tags that have no partner here.

    A pair also notes how many of those come before it. Tags that are not nested give None.
    """
    tags = list(filter(_is_structure, spans))
    ends = Counter(span.pair for span in tags)
    stack, parents, lone = [-1], {}, []
    for span in tags:
        if span.role == ALONE or ends[span.pair] == 1:
            lone.append((span, stack[-1]))
        elif span.role == OPEN:
            parents[span.pair] = stack[-1], len(lone)
            stack.append(span.pair)
        elif len(stack) == 1 or stack.pop() != span.pair:
            return None
    return parents, lone
