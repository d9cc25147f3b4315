"""Read a glossary, and find its terms and names in a line."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import islice

import regex

from raymt.config.convert import build
from raymt.config.schema import Corpus
from raymt.data.corpus import CorpusReader, CorpusSource
from raymt.data.readers.base import Reading, Row
from raymt.data.readers.language_codes import match
from raymt.data.spans import WORD, Found, Span, find_spans
from raymt.data.text import clean, raw_lines
from raymt.errors import RaymtError
from raymt.files import value_hash
from raymt.languages import Direction

log = logging.getLogger(__name__)

MOST_ENTRIES = 1_000_000
LONGEST_TERM = 200  # characters

IN_NAMES = ("emoji", "address", "path")  # the kinds of span that may be part of a name

_TOKEN = regex.compile(rf"{WORD}++|\S", regex.V1)
# A line of a table, of XML or of `term = translation`. A name may have a comma, as in Acme, Inc.
_NOT_A_NAME = regex.compile(r"[\t;|]|,(?! (?:Inc|Ltd|LLC|Co)\b)|^<| [=-]?> |=")
# Separators that a name may contain, as in Star Wars: Episode I, but not most names of a list.
_WEAK_SEPARATOR = regex.compile(r"\S(?: ?: ?| +[-–—/]+ +| ?[→⇒↔–—] ?|-+>|\s{2,})\S")
_CURE = regex.compile(r"(?<=\.) (?=Set |Convert |Check |For )")
_UNREAD = ("tbx", "yaml", "yml")  # glossaries that would pass for lists of names
_LONGEST_ENDING = 3  # letters that a model may add to a term


class Glossary:
    """The terms of one direction, each with its translation. A name translates as itself."""

    def __init__(self, entries: Iterable[tuple[str, str]]) -> None:
        self._entries: defaultdict[str, dict[str, str]] = defaultdict(dict)  # by folded spelling
        self._beginnings: set[str] = set()
        clashes = []
        for term, translation in entries:
            key = ""
            for token in _TOKEN.findall(term):
                self._beginnings.add(key := f"{key} {_folded(token)}")
            if self._entries[key].setdefault(term, translation) != translation:
                clashes.append(term)
        if clashes:
            log.warning(
                "The glossary has several translations of %d term(s), such as '%s'. The first of "
                "each is used. Delete the others.",
                len(set(clashes)),
                clashes[0],
            )

    def digest(self) -> str:
        """Return a hash of the entries."""
        return value_hash(self._entries)

    def find(self, text: str) -> list[Found]:
        """Return the terms and names in a text, as whole words. The longest at a place wins."""
        tokens = list(_TOKEN.finditer(text))
        folded = [_folded(token[0]) for token in tokens]
        found: list[Found] = []
        first = 0
        while first < len(tokens):
            key, best, following = "", None, first + 1
            for last in range(first, len(tokens)):
                if (key := f"{key} {folded[last]}") not in self._beginnings:
                    break
                start, end = tokens[first].start(), tokens[last].end()
                if span := self._span(key, text[start:end]):
                    best, following = (start, end, span), last + 1
            found += [best] if best else []
            first = following
        return found

    def _span(self, key: str, text: str) -> Span | None:
        """Return the entry that fits the text's case. A term's own capitals have to be there."""
        entries = self._entries.get(key, {})
        for term in sorted(entries, key=lambda term: (term != text, term.islower())):
            if text.isupper() or all(
                b.isupper() for a, b in zip(term, text, strict=False) if a.isupper()
            ):
                if entries[term] == term:
                    return Span(text, "name")
                return Span(text, "term", translation=entries[term])
        return None


class TermUses:
    """Finds given terms in a translation, in any case. If `inflected`, one may have an ending."""

    def __init__(self, text: str, inflected: bool) -> None:
        self._tokens = list(_TOKEN.finditer(text))
        self._folded = [_folded(token[0]) for token in self._tokens]
        self._by_stem: defaultdict[str, list[int]] = defaultdict(list)
        for place, word in enumerate(self._folded):
            self._by_stem[word].append(place)
            for length in range(1, min(_LONGEST_ENDING + 1, len(word)) if inflected else 0):
                if word[-length:].isalpha():
                    self._by_stem[word[:-length]].append(place)

    def of(self, term: str) -> Iterator[tuple[int, int, str]]:
        """Yield the start, the end and the added ending of each use of a term."""
        *first, last = map(_folded, _TOKEN.findall(term))
        for place in self._by_stem.get(last, ()):
            if place >= len(first) and self._folded[place - len(first) : place] == first:
                start, end = self._tokens[place - len(first)].start(), self._tokens[place].end()
                yield start, end, self._folded[place][len(last) :]


def read_glossary(source: CorpusSource | Glossary, direction: Direction) -> Glossary:
    """Read one direction's entries from a corpus, unless they have been read already.

    The result is remembered for as long as the files stay the same.
    """
    if isinstance(source, Glossary):
        return source
    corpus = build(Corpus, source, "glossary")
    corpus.require_whole()
    # Columns that nothing names are the source and the target, whatever else the model has.
    wanted = tuple(dict.fromkeys((*direction, *corpus.named_languages)))
    try:
        return _read(_Files(CorpusReader(corpus, wanted)), direction)
    except _TooLarge:
        raise
    except RaymtError as error:
        if isinstance(source, Mapping):
            raise
        # A corpus's error says what is wrong, and then gives settings that a path does not take.
        cause = _CURE.split(str(error), maxsplit=1)[0]
        raise RaymtError(
            f"Cannot read the glossary: {cause} Save it as a table, such as CSV in UTF-8, with a "
            f"column headed {direction[0]} and one headed {direction[1]}."
        ) from None


class _TooLarge(RaymtError):
    """A glossary that was read well, but is past a limit."""


class _Files:
    """A reader that equals another if both would read the same text."""

    def __init__(self, reader: CorpusReader) -> None:
        self.reader = reader
        facts = [(file.path, file.path.stat()) for file in reader.sources]
        stamps = [(str(path), s.st_ino, s.st_size, s.st_mtime_ns) for path, s in facts]
        self._key = value_hash(repr(reader.corpus), stamps)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Files) and self._key == other._key


@lru_cache(8)
def _read(files: _Files, direction: Direction) -> Glossary:
    path, (source, target) = files.reader.corpus.path, direction
    entries, untranslated = [], []
    reading = files.reader.reading()
    for row in _names(files.reader, direction) or _read_rows(files.reader, reading, direction):
        if source in row and target in row:
            entries.append((row[source][0], row[target][0]))
            if len(longer := max(entries[-1], key=len)) > LONGEST_TERM:
                raise _TooLarge(
                    f"The glossary {path} has an entry of over {LONGEST_TERM} characters: "
                    f"'{longer[:40]}...'. Keep one term in each cell."
                )
            if len(entries) > MOST_ENTRIES:
                raise _TooLarge(
                    f"The glossary {path} has over {MOST_ENTRIES:,} entries. Keep only the terms "
                    "that the text may have."
                )
        elif source in row:
            untranslated.append(row[source][0])
    for note in reading.notes:
        log.warning("%s", note)
    if untranslated:
        log.warning(
            "%d term(s) of %s, such as '%s', have no %s translation and are left out. To keep a "
            "name as it is, write it in both columns.",
            len(untranslated),
            path,
            untranslated[0][:40],
            target,
        )
    if unmatched := [term for term, translation in entries if _has_span(term, translation)]:
        log.warning(
            "%d term(s) of %s, such as '%s', hold a placeholder, a tag, an address or a symbol, "
            "and so never match. Leave that part out of the term.",
            len(unmatched),
            path,
            unmatched[0][:40],
        )
    return Glossary(entries)


def _read_rows(reader: CorpusReader, reading: Reading, direction: Direction) -> Iterator[Row]:
    """Yield a table's rows, and refuse it if the languages of its columns would be a guess."""
    yield from reader.rows(reading)
    corpus = reader.corpus
    if reader.sides or reading.labels or corpus.columns or corpus.languages:
        return
    for file in reader.sources:
        codes = [word for word in regex.split(r"[._-]", file.name) if len(word) < 4]
        if len(match(codes, direction, {})) < len(set(direction)):
            raise RaymtError(
                f"Neither the header nor the name of {file} gives the languages "
                f"{' and '.join(direction)}. Set `columns` or `languages`."
            )


def _has_span(term: str, translation: str) -> bool:
    """Return whether a term has a span, which a line's own span would hide from the glossary."""
    return any(term != translation or s.kind not in IN_NAMES for _, _, s in find_spans(term))


def _names(reader: CorpusReader, direction: Direction) -> list[Row]:
    """Return the rows of a file that is only a list of names, one a line, or else none."""
    if reader.format not in ("tsv", "csv") or reader.sources[1:]:
        return []
    if (file := reader.sources[0]).suffix in _UNREAD:
        raise RaymtError(f"{file} is {file.suffix.upper()}, which raymt does not read.")
    names, entries = [], []
    for line in islice(
        raw_lines(reader.sources[0], reader.corpus.encoding_of(None)), MOST_ENTRIES + 1
    ):
        if _NOT_A_NAME.search(line.strip()):
            return []
        if name := clean(line):
            names.append(name)
            entries += [name] if _WEAK_SEPARATOR.search(line.strip()) else []
    if entries and 2 * len(entries) >= len(names):
        raise RaymtError(
            f"{file} has one column, but lines such as '{entries[0][:60]}' look like a term and "
            "its translation."
        )
    return [{code: [name] for code in direction} for name in names]


def _folded(token: str) -> str:
    return token.casefold().replace("’", "'").replace("i\u0307", "i")
