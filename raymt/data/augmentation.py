"""Augment training batches, so that a model learns what the text pipeline will show it.

The kinds of change follow Marian's OpusTrainer. All are drawn from the batch's own seed, so they
are the same on any worker and after a resume.
"""

import dataclasses
import random
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from raymt.data import stand_ins
from raymt.data.batching import Batch, pad
from raymt.data.casing import Casing
from raymt.data.spans import ALONE, CLOSE, OPEN, ROLES, Found, find_spans
from raymt.data.stand_ins import CLOSERS, HINT, OPENERS, SINGLES
from raymt.data.token_store import Ints
from raymt.data.typos import with_typo
from raymt.data.vocabulary import SpecialIds
from raymt.data.words import WordLinker, Words

# A uniform draw from one of these tables selects each value in proportion to its count.
_KINDS = tuple(Counter(spans=62, case=12, typo=13, no_stop=13).elements())
# An inserted span replaces words, lies between words, is a pair of tags, or is a hint. An entry is
# its kind, and the most source words that it includes before and after its anchor.
_SHAPES = tuple(
    (kind, before, after)
    for kind, percentage, befores, afters in (
        ("instead", 42, (0, 0, 0, 1, 2), (0,) * 4),
        ("between", 6, (0, 0, 0, 1, 2), (0,) * 4),
        ("pair", 36, (0, 0, 1, 2, 3), (0, 0, 1, 3)),
        ("hint", 16, (0,) * 5, (0,) * 4),
    )
    for before in befores
    for after in afters
    for _ in range(percentage)
)
_ROLE_OF = {"instead": ALONE, "between": ALONE, "pair": OPEN, "hint": OPEN}
# The number of a sentence's first stand-in: mostly 0, as in translating.
_FIRST_NUMBERS = tuple(n for first in range(len(SINGLES) * len(OPENERS)) for n in (0, 0, first))
_SPANS_A_SENTENCE = (1, 1, 2, 2, 3, 4)
_JOINED = 0.1  # the batches whose sentences are joined in twos, relative to the changed sentences
# Of the pairs with spans of their own, the rest stay as text for when protection is off.
_MASKED = 0.8
_SPAN_CHARACTERS = frozenset("%{<&$/@`*\\[")  # only rows with one are searched for spans
_GROWTH = 7  # pieces by which a batch may get wider, or by an eighth if that is more
_COMMON = 360  # the ids below this are the special tokens, the bytes and the commonest pieces
_COMMON_ANCHOR = 0.3  # words such as "the" and "with" are seldom marked in real text
_STOPS = (".", "。", "।")
_CLOSER_OF = dict(zip(OPENERS, CLOSERS, strict=True))

Pair = tuple[list[int], list[int]]
# Words that translate each other, as (source start, source stop, target start, target stop, kind of
# span). The ranges are half-open and count words. Plain tuples are quicker to create than classes.
Phrase = tuple[int, int, int, int, str]
# Replaces ids[start:stop], as (start, rank among the edits at `start`, stop, new ids).
Edit = tuple[int, int, int, list[int]]


class Augmenter:
    """Changes a share of the sentence pairs in one corpus's batches."""

    def __init__(
        self,
        words: tuple[Words, Words],
        casing: Casing,
        linker: WordLinker,
        share: float,
        max_length: int,
    ) -> None:
        """`casing` is the source's. No sentence grows past `max_length` pieces, with its EOS."""
        self._words, self._casing, self._linker = words, casing, linker
        self._source, self._target = (own.vocabulary for own in words)
        self._share, self._max_length = share, max_length
        self._starts_span = np.array([not _SPAN_CHARACTERS.isdisjoint(t) for t in words[0].texts])
        self._starts_span[list(dataclasses.astuple(self._source.special_ids)[:4])] = False
        self._stand_in_ids = [
            {c: stand_ins.ids_of(own.vocabulary, c) for c in stand_ins.WRITTEN + HINT}
            for own in words
        ]

    def augment(self, batch: Batch, seed: int) -> Batch:
        """Return the batch with its own spans masked, and with a share of its pairs changed."""
        chooser = random.Random(seed)
        # Joining a whole batch keeps its rows of one length, so it needs no more padding.
        width = max(batch.source.shape[1], batch.target.shape[1])
        if chooser.random() < self._share * _JOINED and 2 * width <= self._max_length:
            return _joined(batch)
        longest = min(self._max_length, width + max(_GROWTH, width // 8)) - 1
        changes = {
            row: pair
            for row, pair in self._change_rows(batch, chooser)
            if 0 < len(pair[0]) <= longest and 0 < len(pair[1]) <= longest
        }
        if not changes:
            return batch
        rows = np.array(list(changes))
        sources, targets = zip(*changes.values(), strict=True)
        source = _replace_rows(batch.source, rows, sources, batch.source_ids)
        target = _replace_rows(batch.target, rows, targets, batch.target_ids)
        return Batch(source, target, batch.source_ids, batch.target_ids)

    def _change_rows(self, batch: Batch, chooser: random.Random) -> Iterator[tuple[int, Pair]]:
        """Yield the index and the new pair of each row that is masked or changed."""
        draw, share, masked = chooser.random, self._share, set()
        has_span_start = self._starts_span.take(batch.source)
        if np.count_nonzero(has_span_start):
            candidates: list[int] = np.flatnonzero(has_span_start.any(1)).tolist()
            rows = [row for row in candidates if draw() < _MASKED]
            for row, pair in zip(rows, _read_pairs(batch, rows), strict=True):
                if changed := self._masked(pair):
                    masked.add(row)
                    yield row, changed
        rows = [row for row in range(len(batch.source)) if draw() < share and row not in masked]
        span_rows, span_pairs = [], []
        for row, pair in zip(rows, _read_pairs(batch, rows), strict=True):
            if (kind := _pick(_KINDS, draw)) == "spans":
                span_rows.append(row)
                span_pairs.append(pair)
            elif (changed := self._change_text(pair, kind, chooser)) is not pair:
                yield row, changed
        if span_rows:
            self._insert_spans(batch, span_rows, span_pairs, draw)
            yield from zip(span_rows, span_pairs, strict=True)

    def _change_text(self, pair: Pair, kind: str, chooser: random.Random) -> Pair:
        source, target = pair
        if kind == "no_stop":
            ends = self._words[0].texts[source[-1]], self._words[1].texts[target[-1]]
            return (source[:-1], target[:-1]) if ends[0] in _STOPS and ends[1] in _STOPS else pair
        original = text = self._words[0].decode(source)
        if kind == "typo":
            text = with_typo(text, chooser)
        elif chooser.random() < 0.7:  # capitals, as the pipeline hands them on
            text = self._casing.normalise_capitals(self._casing.upper(text))
        else:
            text = text.lower()
        if text == original:
            return pair
        return self._words[0].reencode(source, original, text), target

    def _masked(self, pair: Pair) -> Pair | None:
        """Replace a pair's own spans by stand-ins, if both sides have the same ones."""
        source, target = self._words[0].decode(pair[0]), self._words[1].decode(pair[1])
        source_spans = find_spans(source)
        if not source_spans or ROLES.search(source + target):
            return None
        target_spans = find_spans(target)
        source_keys, target_keys = _make_keys(source_spans), _make_keys(target_spans)
        if sorted(source_keys) != sorted(target_keys):
            return None
        chosen = stand_ins.choose([(span.role, span.pair) for _, _, span in source_spans])
        by_key: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for key, character in zip(reversed(source_keys), reversed(chosen), strict=True):
            by_key[key].append(character)
        matching = [by_key[key].pop() for key in target_keys]
        return (
            stand_ins.encode(self._source, [_replace_spans(source, source_spans, chosen)])[0],
            stand_ins.encode(self._target, [_replace_spans(target, target_spans, matching)])[0],
        )

    def _insert_spans(
        self, batch: Batch, rows: list[int], pairs: list[Pair], draw: Callable[[], float]
    ) -> None:
        """Put stand-ins at words that translate each other. `pairs`, of `rows`, change in place."""
        source_words, target_words = self._words
        source_tokens, target_tokens = _take_rows(batch, rows)
        source = source_words.segment(source_tokens, batch.source_ids.eos_id)
        target = target_words.segment(target_tokens, batch.target_ids.eos_id)
        links = self._linker.link(source, target)
        probabilities = np.full(source_tokens.size, _COMMON_ANCHOR)
        probabilities[source.word_indices[source_tokens >= _COMMON]] = 1
        anchor_probabilities = (probabilities[links.sources] * links.is_sure).tolist()
        alignment = Alignment(links.sources.tolist(), links.targets.tolist())
        columns, stop = source.columns, 0
        for pair, last_word in zip(pairs, source.word_indices[:, -1].tolist(), strict=True):
            start, stop = stop, bisect_right(alignment.sources, last_word, stop)
            anchors = [n for n in range(start, stop) if draw() < anchor_probabilities[n]]
            phrases: list[Phrase] = []
            for _ in range(min(len(anchors), _pick(_SPANS_A_SENTENCE, draw))):
                word = alignment.sources[anchors.pop(int(draw() * len(anchors)))]
                if not _is_content(source_words.text(pair[0][columns[word] : columns[word + 1]])):
                    continue
                kind, before, after = _pick(_SHAPES, draw)
                phrase = alignment.find_phrase(word - before, word + after, start, stop, kind)
                if phrase and _may_coexist(phrase, phrases):
                    phrases.append(phrase)
            if phrases:
                self._mark_phrases(pair, phrases, columns, target.columns, draw)

    def _mark_phrases(
        self,
        pair: Pair,
        phrases: list[Phrase],
        source_columns: list[int],
        target_columns: list[int],
        draw: Callable[[], float],
    ) -> None:
        """Write the stand-ins of `phrases` into `pair`, numbered in the source's order."""
        phrases.sort(key=lambda phrase: (phrase[0], -phrase[1]))
        tags = [(_ROLE_OF[phrase[4]], number) for number, phrase in enumerate(phrases)]
        characters = stand_ins.choose(tags, _pick(_FIRST_NUMBERS, draw))
        source_ids, target_ids = self._stand_in_ids
        source_edits: list[Edit] = []
        target_edits: list[Edit] = []
        for rank, (source_start, source_stop, target_start, target_stop, kind) in enumerate(
            phrases
        ):
            character = characters[rank]
            start, stop = target_columns[target_start], target_columns[target_stop]
            target_edits += _make_edits(kind, start, stop, rank, character, target_ids, [])
            hint = self._encode_hint(pair[1][start:stop], draw) if kind == "hint" else []
            start, stop = source_columns[source_start], source_columns[source_stop]
            source_edits += _make_edits(kind, start, stop, rank, character, source_ids, hint)
        for ids, edits in ((pair[0], source_edits), (pair[1], target_edits)):
            edits.sort(reverse=True)
            for start, _, stop, new_ids in edits:
                ids[start:stop] = new_ids

    def _encode_hint(self, target: list[int], draw: Callable[[], float]) -> list[int]:
        """Spell a target phrase in the source's pieces, at times without its last letters."""
        text = self._words[1].decode(target)
        if len(text) > 5 and draw() < 0.2:
            text = text[: -_pick((1, 2), draw)]
        return self._stand_in_ids[0][HINT] + self._words[0].encode(text)


class Alignment:
    """The links of several sentence pairs, as two lists of word indices. `sources` is sorted."""

    def __init__(self, sources: list[int], targets: list[int]) -> None:
        self.sources, self._targets, self._sorted_targets = sources, targets, sorted(targets)

    def find_phrase(self, first: int, last: int, start: int, stop: int, kind: str) -> Phrase | None:
        """Return the phrase of the linked source words from `first` to `last`, if it is whole.

        It is whole if no link leaves it, and its target is not much longer than its source.
        `start` and `stop` delimit the sentence's links, of which one must be in the phrase.
        """
        sources, sorted_targets = self.sources, self._sorted_targets
        start = bisect_left(sources, first, start, stop)
        stop = bisect_right(sources, last, start, stop)
        first, last, targets = sources[start], sources[stop - 1], self._targets[start:stop]
        low, high = min(targets), max(targets)
        link_count = bisect_right(sorted_targets, high) - bisect_left(sorted_targets, low)
        if link_count != stop - start or high - low > last - first + 2:
            return None
        return first, last + 1, low, high + 1, kind


def _pick[T](options: Sequence[T], draw: Callable[[], float]) -> T:
    """Return a uniformly drawn element, in less time than `Random.choice` takes."""
    return options[int(draw() * len(options))]


def _take_rows(batch: Batch, rows: Sequence[int]) -> tuple[Ints, Ints]:
    """Return the source and target tokens of `rows`, without their prompts."""
    indices = np.array(rows, np.int64)
    return (
        batch.source.take(indices, 0)[:, len(batch.source_ids.prompt) :],
        batch.target.take(indices, 0)[:, len(batch.target_ids.prompt) :],
    )


def _read_pairs(batch: Batch, rows: Sequence[int]) -> list[Pair]:
    """Return the piece ids of `rows`, without prompts, EOS and padding."""
    sources, targets = _take_rows(batch, rows)
    source_eos, target_eos = batch.source_ids.eos_id, batch.target_ids.eos_id
    return [
        (source[: source.index(source_eos)], target[: target.index(target_eos)])
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True)
    ]


def _joined(batch: Batch) -> Batch:
    """Return a batch in which every second sentence is appended to the one before it."""
    pairs = [*_read_pairs(batch, range(len(batch.source))), ([], [])]
    twos = list(zip(pairs[::2], pairs[1::2], strict=False))
    source = pad([first[0] + second[0] for first, second in twos], batch.source_ids)
    target = pad([first[1] + second[1] for first, second in twos], batch.target_ids)
    return dataclasses.replace(batch, source=source, target=target)


def _replace_rows(
    tokens: Ints, rows: Ints, sentences: Sequence[list[int]], ids: SpecialIds
) -> Ints:
    """Return a copy of `tokens` with `sentences` in `rows`, exactly as wide as its longest row."""
    replacements = pad(sentences, ids, tokens.shape[1])
    result = np.empty((len(tokens), replacements.shape[1]), np.int64)
    result.fill(ids.pad_id)
    result[:, : tokens.shape[1]] = tokens
    result[rows] = replacements
    while ids.eos_id not in result[:, -1].tolist():
        result = result[:, :-1]
    return result


def _is_content(word: str) -> bool:
    """Return whether a word may be a name, a number or a term, as far as its length shows."""
    word = word.strip()
    return word.isalnum() and (len(word) > 2 or word.isdecimal() or word > "\u0900")


def _may_coexist(phrase: Phrase, others: list[Phrase]) -> bool:
    """Return whether `phrase` is disjoint from each other, or they nest in a longer pair of tags.

    No link leaves a phrase, so phrases that nest in the source also nest in the target.
    """
    start, stop, target_start, target_stop, kind = phrase
    for other_start, other_stop, other_target_start, other_target_stop, other_kind in others:
        if stop <= other_start or other_stop <= start:
            is_allowed = target_stop <= other_target_start or other_target_stop <= target_start
        elif stop - start > other_stop - other_start:
            is_allowed = kind == "pair" and start <= other_start and other_stop <= stop
        else:
            is_inside = other_start <= start and stop <= other_stop
            is_allowed = (
                other_kind == "pair" and is_inside and stop - start < other_stop - other_start
            )
        if not is_allowed:
            return False
    return True


def _make_edits(
    kind: str,
    start: int,
    stop: int,
    rank: int,
    character: str,
    ids: dict[str, list[int]],
    hint: list[int],
) -> list[Edit]:
    """Return the edits that put a span at the pieces from `start` up to `stop`.

    An enclosing span has the lower `rank`. At one position, spans end from the innermost outwards,
    and then start from the outermost inwards.
    """
    if kind == "instead":
        return [(start, rank, stop, ids[character])]
    if kind == "between":
        return [(stop, -1 - rank, stop, ids[character])]
    closer = hint + ids[_CLOSER_OF[character]]
    return [(start, rank, start, ids[character]), (stop, -1 - rank, stop, closer)]


def _make_keys(found: list[Found]) -> list[tuple[str, str]]:
    """Return what identifies each span in either language. A closing tag goes by its opening."""
    opening = {span.pair: span.text for _, _, span in found if span.role == OPEN}
    return [(s.role, opening[s.pair] if s.role == CLOSE else s.text) for _, _, s in found]


def _replace_spans(text: str, found: list[Found], characters: Sequence[str]) -> str:
    for (start, stop, _), character in zip(reversed(found), reversed(characters), strict=True):
        text = text[:start] + character + text[stop:]
    return text
