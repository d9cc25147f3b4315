"""Show a marked sentence to the model with stand-ins, and put its spans into the translation."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import regex

from raymt.data import stand_ins
from raymt.data.casing import Casing, Style
from raymt.data.spans import (
    ALONE,
    CLOSE,
    OPEN,
    WORD,
    Found,
    Marked,
    Part,
    Span,
    find_numbers,
    number_key,
)
from raymt.data.stand_ins import HINT
from raymt.inference.text.glossary import TermUses
from raymt.inference.text.ordering import in_valid_order, with_both_ends

_DECORATION = {"emoji", "symbol", "prefix", "joint"}  # at its edge, no part of a sentence
_MARKUP = {"tag", "entity", "escape", "joint"}  # these keep the source's spaces around them
_EMPHASIS = "capitals"  # the kind of the pair around words in capitals
_SURFACE = "\0"  # marks a surface's position in a source, until the stand-ins are chosen
_ENDS = tuple(".!?:…。！？：")
# A number, or a placeholder that is likely to be filled with one.
_COUNT = re.compile(r"^\W?(?<![%{])\d|^%[^a-z]*l*[diuf]$|^\W+(?:n|count|num\w*|total)\W", re.I)
# Tokens that a model without stand-ins tends to copy, for spans that it cannot copy literally.
_NUMBER_SURROGATES = ("12", "23", "34", "45", "56", "67", "78", "89")
_NOUN_SURROGATES = ("X", "Y", "Z", "Q", "W", "K", "J", "H")
_SURFACE_OR_STAND_IN = re.compile(f"([{ALONE}{stand_ins.WRITTEN}{HINT}])")
_CODE = re.compile(r"[A-Z/+−–-]|^\.")  # in a number, these keep all of it as it is
_IN_A_WORD = regex.compile(WORD, regex.V1)
# No space follows an opening bracket or quote, an elision, a joining hyphen or an unspaced script.
_TAKES_NO_SPACE = regex.compile(
    rf"(?:^|[\s(\[{{„‚¿¡，。、：「（]|(?:^|[\s(])[\"“‘'«»]|\S[-/'’]|[\w--{WORD}])$", regex.V1
)
_IN_FRENCH_QUOTES = re.compile(rf"«{ALONE}(\s)»")
_SPACE_INSIDE_OPENING = re.compile(f"(?<!{OPEN})({OPEN}++) +")
_SPACE_INSIDE_CLOSING = re.compile(f"(?<! ) ++({CLOSE}+)")


@dataclass(eq=False)
class _Unit:
    """What one stand-in stands for: a span, or a run of spans with no word in it."""

    parts: list[Part]
    role: str
    before: str = " "  # the source's characters on each side
    after: str = " "

    @property
    def span(self) -> Span:
        assert isinstance(self.parts[0], Span)
        return self.parts[0]

    @property
    def text(self) -> str:
        return "".join(part if isinstance(part, str) else part.text for part in self.parts)

    @property
    def kinds(self) -> set[str]:
        return {part.kind for part in self.parts if isinstance(part, Span)}

    @property
    def is_soft(self) -> bool:
        """Whether the model first gets it as text. It never gets a code like A4, or a date."""
        span = self.span
        is_number = span.kind == "number" and not _CODE.search(span.text)
        return len(self.parts) == 1 and (is_number or span.kind in ("term", "verbatim"))


class Restored(NamedTuple):
    """One output of the model, with the source's spans put in."""

    translation: Marked
    lost: list[_Unit]  # the spans that the model read as text and did not keep
    invents: bool  # whether it has a number that the source lacks
    repaired: bool


class MaskedSentence:
    """One sentence on its way through the model.

    Markup around the whole sentence is set aside, and other spans become stand-ins. Numbers and
    terms stay as text at first, since a model writes better around words that it can read. Those
    that its translation loses are `masked` for another try.

    A model that was not taught stand-ins reads each single span as a *surface* string, which its
    output must copy exactly: first the span's own text, and then a surrogate. If both fail, the
    span is omitted from the source and inserted by alignment.
    """

    def __init__(
        self,
        sentence: Marked,
        casings: tuple[Casing, Casing],
        taught: bool,
        can_spell: Callable[[str], bool],
    ) -> None:
        """`casings` are the source's and the target's. A `taught` model knows stand-ins.

        `can_spell` returns whether the model's vocabularies can represent a string.
        """
        self._sentence, self._casings, self._taught = sentence, casings, taught
        self._before, self._core, self._after = _peeled(_units(with_both_ends(sentence)))
        self._core = _with_emphasis(self._core, casings[0])
        self._soft = [item for item in self._core if isinstance(item, _Unit) and item.is_soft]
        self._masked: set[_Unit] = set()
        self._shown: list[tuple[str, _Unit]] = []
        self._style: Style | None = None
        self._starts_with_capital = False
        self._surfaces: dict[_Unit, str] = {}
        self._surrogates: list[str] = []  # those that are still unused
        if sentence.spans and not taught:
            self._choose_surfaces(can_spell)

    @property
    def has_words(self) -> bool:
        """Whether there is anything for the model to translate."""
        return any(isinstance(item, str) and _has_letters(item) for item in self._core)

    @property
    def has_spans(self) -> bool:
        return bool(self._sentence.spans)

    def mask(self, units: Collection[_Unit] | None = None) -> None:
        """Use a surrogate or a stand-in for each of `units`, or by default stand-ins for all."""
        if units is None:
            self._masked.update(self._soft)
            self._surfaces.clear()
        for unit in units or ():
            was_literal = self._surfaces.pop(unit, unit.text) == unit.text
            self._masked.add(unit)
            if was_literal and unit.span.kind != "term":
                self._assign_surrogate(unit)

    def _choose_surfaces(self, can_spell: Callable[[str], bool]) -> None:
        """Give each single span its own text as its surface, or else a surrogate."""
        words = set(re.findall(r"[^\W_]+", self._sentence.plain().upper()))
        self._surrogates = [s for s in (*_NOUN_SURROGATES, *_NUMBER_SURROGATES) if s not in words]
        for unit in self._core:
            if isinstance(unit, str) or unit.role != ALONE or unit.is_soft:
                continue
            if not unit.kinds <= _MARKUP | _DECORATION:
                if can_spell(unit.text):
                    self._surfaces[unit] = unit.text
                else:
                    self._assign_surrogate(unit)
            elif not (unit.before.isalnum() or unit.after.isalnum()):  # a noun, as in `add <path>`
                self._assign_surrogate(unit)

    def _assign_surrogate(self, unit: _Unit) -> None:
        """Give `unit` an unused surrogate, if one remains: a number if it is a count."""
        is_count = bool(_COUNT.search(unit.span.text))
        if surrogate := next((s for s in self._surrogates if s.isdigit() == is_count), None):
            self._surrogates.remove(surrogate)
            self._surfaces[unit] = surrogate

    def source(self) -> str:
        """Return the text for the model, in ordinary case."""
        texts, shown, hints, surfaces = [], [], [], []
        for place, item in enumerate(self._core):
            if isinstance(item, str):
                texts.append(item)
            elif surface := self._surfaces.get(item):
                if surface != item.text:
                    surface = " " * item.before.isalnum() + surface + " " * item.after.isalnum()
                texts.append(_SURFACE)
                surfaces.append(surface)
            elif item.is_soft and item not in self._masked:
                texts.append(item.span.text)
            elif item.is_soft and item.span.kind == "term":
                texts.append(f"{ALONE}{item.span.text}{HINT * self._taught}{ALONE}")
                shown += [(OPEN, -1 - place, item), (CLOSE, -1 - place, item)]
                hints.append(f"{HINT} {item.span.translation}")
            else:
                is_glued = item.role == ALONE and item.kinds <= _MARKUP and item.after.isalnum()
                texts.append(ALONE + " " * is_glued)
                shown.append((item.role, item.span.pair, item))
        chosen = stand_ins.choose((role, pair) for role, pair, _ in shown)
        self._shown = [(c, unit) for c, (_, _, unit) in zip(chosen, shown, strict=True)]
        characters, remaining, remaining_surfaces = iter(chosen), iter(hints), iter(surfaces)
        text = re.sub(ALONE, lambda _: next(characters), "".join(texts)).replace(_SURFACE, ALONE)
        self._starts_with_capital = next(filter(str.isalpha, text), "").isupper()
        text, self._style = self._casings[0].normalise(text)
        text = re.sub(ALONE, lambda _: next(remaining_surfaces), text)
        return re.sub(HINT, lambda _: next(remaining), text)

    def copied(self) -> Marked:
        """Return the translation of a sentence that has no words but for its terms."""
        return Marked.of(map(_translated, self._sentence.parts()))

    def restore(self, output: str, inflects: bool) -> Restored:
        """Put the spans into an output that has each stand-in of the last `source` once.

        If `inflects`, a term may keep an ending that the model gave it.
        """
        output, copied_units, lost_units = self._match_surfaces(output)
        if lost_units:
            return Restored(Marked(output), lost_units, False, False)
        items, repaired = self._with_units(output, copied_units, inflects)
        translation = Marked.of(_flattened(_spaced(_emphasised(items, self._casings[1]))))
        translation, lost_terms = self._with_words(translation, "term", inflects)
        translation, lost_words = self._with_words(translation, "verbatim", inflects=False)
        translation, lost_numbers, invents = self._with_numbers(translation)
        translation = self._restyled(translation)
        whole = [*_flattened(self._before), *translation.parts(), *_flattened(self._after)]
        ordered, moved = in_valid_order(Marked.of(map(_translated, whole)), self._sentence)
        lost = lost_terms + lost_words + lost_numbers
        return Restored(ordered, lost, invents, repaired or moved)

    def _match_surfaces(self, output: str) -> tuple[str, list[_Unit], list[_Unit]]:
        """Replace each surface in `output` by `ALONE`.

        Also return their units in the output's order, and the units whose surface does not occur
        exactly as often as in the source.
        """
        if not self._surfaces:
            return output, [], []
        queues: defaultdict[str, deque[_Unit]] = defaultdict(deque)
        for unit, surface in self._surfaces.items():
            queues[surface].append(unit)
        patterns = map(_build_pattern, sorted(queues, key=len, reverse=True))
        parts = re.split(f"({'|'.join(patterns)})", output)
        counts = Counter(parts[1::2])
        if lost := [unit for unit, s in self._surfaces.items() if counts[s] != len(queues[s])]:
            return output, [], lost
        units, texts = [queues[surface].popleft() for surface in parts[1::2]], parts[::2]
        for index, unit in enumerate(units, 1):
            if unit.after.isalnum() and texts[index][1:2].isalnum():  # as in {icon}Settings
                texts[index] = texts[index].removeprefix(" ")
        return ALONE.join(texts), units, []

    def _unmasked(self, kind: str) -> list[_Unit]:
        return [unit for unit in self._soft if unit.span.kind == kind and unit not in self._masked]

    def _with_words(
        self, translation: Marked, kind: str, inflects: bool
    ) -> tuple[Marked, list[_Unit]]:
        """Mark the terms or verbatim words that the model wrote, and list those that it lost."""
        if not (terms := self._unmasked(kind)):
            return translation, []
        uses = cache(TermUses(translation.text, inflects).of)  # each goes on where it stopped
        other_words = set(re.findall(r"[\w-]+", self._sentence.plain() * (kind == "verbatim")))
        kept, lost, taken = [], [], bytearray(len(translation.text))
        for unit in sorted(terms, key=lambda unit: -len(unit.span.translation)):
            for start, end, ending in uses(unit.span.translation):
                written = translation.text[start:end]
                # `npm` is no copy of `NPM` if the source has both.
                is_other_word = written != unit.span.translation and written in other_words
                if not is_other_word and not any(taken[start:end]):
                    taken[start:end] = b"\1" * (end - start)
                    kept.append((start, end, _inflected(unit.span, ending)))
                    break
            else:
                lost.append(unit)
        return translation.marking(kept), lost

    def _with_numbers(self, translation: Marked) -> tuple[Marked, list[_Unit], bool]:
        """Mark the numbers that the model kept, list those it lost, and say if it added any."""
        written: defaultdict[str, deque[Found]] = defaultdict(deque)
        for found in find_numbers(translation.text) if self._soft else ():
            written[_number_key(found[2])].append(found)
        kept, lost = [], []
        for unit in self._unmasked("number"):
            if same := written[_number_key(unit.span)]:
                kept.append(same.popleft())
            else:
                lost.append(unit)
        return translation.marking(kept), lost, any(written.values())

    def _with_units(
        self, output: str, copied_units: Sequence[_Unit], inflects: bool
    ) -> tuple[list[str | _Unit], bool]:
        """Replace the stand-ins, and say whether a term had to replace the model's own words."""
        queues: defaultdict[str, deque[_Unit]] = defaultdict(deque)
        for character, unit in self._shown:
            queues[character].append(unit)
        queues[ALONE].extend(copied_units)
        first, *rest = _SURFACE_OR_STAND_IN.split(output)
        items: list[str | _Unit] = [first]
        repaired = False
        for character, text in zip(rest[::2], rest[1::2], strict=True):
            unit = queues[character].popleft()
            if not unit.is_soft or unit.span.kind != "term":
                items += [unit, text]
            elif character in stand_ins.OPENERS:
                uses = TermUses(text, inflects).of(unit.span.translation)
                endings = [ending for _, end, ending in uses if end == len(text)]
                repaired |= not endings
                term = _Unit([_inflected(unit.span, "".join(endings[:1]))], ALONE)
                items += [" " * text.startswith(" "), term, " " * text.endswith(" ")]
            else:
                items.append(text)
        return items, repaired

    def _restyled(self, translation: Marked) -> Marked:
        """Give the model's words and the terms the source's case, and move spaces out of tags."""
        casing, spans = self._casings[1], list(translation.spans)
        text = _SPACE_INSIDE_OPENING.sub(r" \1", translation.text)
        text = _SPACE_INSIDE_CLOSING.sub(r"\1 ", text).strip(" ")
        text = _IN_FRENCH_QUOTES.sub(rf"«\1{ALONE}\1»", text)
        opening = len(text) - len(text.lstrip(OPEN))
        for place, span in enumerate(spans):
            if span.kind == "term":
                styled = casing.restyle(span.translation, self._style)
                if self._starts_with_capital and place == opening and text[place] == ALONE:
                    styled = casing.capitalise_first(styled)
                spans[place] = span._replace(translation=styled)
        return Marked(casing.restyle(text, self._style), tuple(spans))


def _build_pattern(surface: str) -> str:
    """Return a regular expression for `surface` that does not match part of a word or number."""
    if surface[0].isalnum():
        return rf"(?<![^\W_]){re.escape(surface)}" + r"(?![^\W_])" * surface[-1].isalnum()
    return re.escape(surface) + r"(?!\d)" * surface[-1].isdigit()


def _number_key(number: Span) -> str:
    """Return what an output has to keep of a number, which may not run into the word before it."""
    return "x" * number.text[0].isalpha() + number_key(number.text)


def _inflected(term: Span, ending: str) -> Span:
    return term._replace(translation=term.translation + ending)


def _translated(part: Part) -> Part:
    """Replace a term by its translation, which a second leg then keeps as a name."""
    is_term = isinstance(part, Span) and part.kind == "term"
    return Span(part.translation, "name") if isinstance(part, Span) and is_term else part


def _has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def _flattened(items: Sequence[str | _Unit]) -> list[Part]:
    return [part for item in items for part in ([item] if isinstance(item, str) else item.parts)]


def _units(parts: Sequence[Part]) -> list[str | _Unit]:
    """Group spans into units. Spans that touch are one, and so is a pair with no word inside."""
    starts: list[int] = []  # the place at which each text or group starts
    opened: list[int] = []  # the groups that are open tags, since the last word
    for place, part in enumerate(parts):
        if isinstance(part, Span) and part.role == CLOSE and opened:
            del starts[opened.pop() + 1 :]
            continue
        if _has_letters(part) if isinstance(part, str) else part.kind == "term":
            opened.clear()
        elif isinstance(part, Span) and part.role == OPEN:
            opened.append(len(starts))
        starts.append(place)
    items: list[str | _Unit] = []
    before = " "
    for start, stop in pairwise([*starts, len(parts)]):
        first, last = parts[start], items[-1] if items else ""
        if isinstance(first, str):
            if isinstance(last, _Unit):
                last.after = first[0]
            items.append(first)
            before = first[-1]
            continue
        unit = _Unit(list(parts[start:stop]), first.role if stop == start + 1 else ALONE, before)
        if (
            isinstance(last, _Unit)
            and last.role == unit.role == ALONE
            and "term" not in (last.span.kind, first.kind)
        ):
            last.parts += unit.parts
        else:
            items.append(unit)
    return items


def _with_emphasis(items: list[str | _Unit], casing: Casing) -> list[str | _Unit]:
    """Put an ordinary sentence's words in capitals into ordinary case, inside an empty pair."""
    if not any(isinstance(item, str) and item != item.upper() for item in items):
        return items
    result: list[str | _Unit] = []
    for item in items:
        if not isinstance(item, str):
            result.append(item)
            continue
        done = 0
        for start, end, usual in casing.emphasised(item):
            pair = -len(items) - 1 - len(result)  # a number that no tag and no term has
            first, last = (_Unit([Span("", _EMPHASIS, role, pair)], role) for role in (OPEN, CLOSE))
            is_first = not result and not start
            result += [
                item[done:start],
                first,
                casing.capitalise_first(usual) if is_first else usual,
                last,
            ]
            done = end
        result.append(item[done:])
    return result


def _emphasised(items: Sequence[str | _Unit], casing: Casing) -> list[str | _Unit]:
    """Replace each pair that `_with_emphasis` added by capitals."""
    result: list[str | _Unit] = []
    inside: set[int] = set()
    for item in items:
        if isinstance(item, str):
            result.append(casing.upper(item) if inside else item)
        elif item.span.kind == _EMPHASIS:
            inside ^= {item.span.pair}
        else:
            result.append(item)
    return result


def _peeled(
    items: list[str | _Unit],
) -> tuple[list[str | _Unit], list[str | _Unit], list[str | _Unit]]:
    """Return what comes before the sentence proper, the sentence, and what comes after it."""

    def word_from(start: int, step: int) -> str:
        """Return the nearest text in one direction, if only spaces and tags come before it."""
        for place in range(start, start + 8 * step, step):
            item = items[place] if low <= place < high else _Unit([], ALONE)
            if isinstance(item, str):
                if item.strip():
                    return item.strip()
            elif item.role == ALONE:
                break
        return ""

    def is_outside(item: str | _Unit, leads: bool) -> bool:
        if isinstance(item, str):
            return item.isspace()
        if item.role != ALONE or item.is_soft:
            return False
        if item.kinds <= _DECORATION or "prefix" in item.kinds:
            return True
        is_markup = item.kinds <= _MARKUP | _DECORATION
        if leads:
            return is_markup and (item.after != " " or word_from(low + 1, 1)[:1].isupper())
        return (is_markup and item.before != " ") or word_from(high - 2, -1).endswith(_ENDS)

    low, high = 0, len(items)
    while low < high:
        first, last = items[low], items[high - 1]
        if is_outside(first, leads=True):
            low += 1
        elif is_outside(last, leads=False):
            high -= 1
        elif (
            isinstance(first, _Unit)
            and isinstance(last, _Unit)
            and (first.role, last.role, first.span.pair) == (OPEN, CLOSE, last.span.pair)
        ):
            low, high = low + 1, high - 1
        else:
            break
    before, core, after = items[:low], items[low:high], items[high:]
    if core and isinstance(core[0], str) and core[0][0] == " ":
        before, core[0] = [*before, " "], core[0].lstrip(" ")
    if core and isinstance(core[-1], str) and core[-1][-1] == " ":
        after, core[-1] = [" ", *after], core[-1].rstrip(" ")
    return before, core, after


def _spaced(items: Sequence[str | _Unit]) -> list[str | _Unit]:
    """Put spaces around the single spans, since a stand-in has none before it."""
    spaced: list[str | _Unit] = []
    written, single = "", None  # the last characters, and the single span that they end in, if any
    for item in filter(None, items):
        if isinstance(item, str):
            if single and single.after.isalnum() and single.kinds <= _MARKUP:
                item = item.lstrip(" ") if item.strip(" ")[:1].isalnum() else item
            elif single and _IN_A_WORD.match(item) and not single.after.isalnum():
                item = f" {item}"
            written, single = written[-2:] + item[-3:], None
        elif item.role == ALONE:
            if item.before != " " and (item.kinds <= _MARKUP or item.before == written[-1:]):
                pass  # it touches what it touched in the source
            elif not _TAKES_NO_SPACE.search(written):
                spaced.append(" ")
            written, single = "xx", item
        spaced.append(item)
    return spaced
