"""Open a corpus in any format, and read it as rows of text keyed by language.

Training, scoring and `raymt data cat` all use this one reader, so they see the same text.
"""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raymt.config.convert import build
from raymt.config.schema import Corpus
from raymt.data import versions
from raymt.data.pair_paths import expand_pairs, is_reversed_pair, no_pair_found
from raymt.data.readers import aligned
from raymt.data.readers.base import Reading, Row, Rows
from raymt.data.readers.formats import FORMATS, detect_format
from raymt.data.readers.locating import find_sides, find_whole, full_path, matching_files
from raymt.data.source import Source
from raymt.errors import RaymtError
from raymt.languages import require_known

log = logging.getLogger(__name__)

# How a call or command names a corpus: by its path, or by the keys that it has in a config.
CorpusSource = str | os.PathLike[str] | Mapping[str, Any]


class CorpusReader:
    """The files and the format of one corpus. Each call of `rows` streams through it again."""

    def __init__(
        self,
        corpus: Corpus,
        languages: Sequence[str],
        root: str | None = None,
        least: int = 2,
        version: int = versions.NEWEST,
    ) -> None:
        """Find the corpus's files and detect their format, without reading them through.

        The corpus must have at least `least` of `languages`: 2 for parallel text, or 1 for
        monolingual. If it lists its own languages, it must have all of those.
        """
        self.corpus, self.version = corpus, version
        self.reversed_pair: CorpusReader | None = None  # a corpus whose rows this one skips
        self._least, self._needs_all = least, bool(corpus.languages)
        self.wanted = corpus.languages or tuple(languages)
        if len(self.wanted) < least:
            raise RaymtError(
                f"The corpus {corpus.path} needs two languages. List text in one under data.mono."
            )
        pattern, *references = (full_path(path, root) for path in (corpus.path, *corpus.references))
        found = self._find_files(pattern)
        self.sides = found if isinstance(found, dict) else {}  # if each language has its own file
        self.sources = list(self.sides.values() if isinstance(found, dict) else found)
        if not self.sources:
            raise RaymtError(f"The archive {pattern} holds no data. Copy or download it again.")
        one_language = bool(self.sides) or len(self.wanted) == 1
        self.format = detect_format(self.sources[0], corpus, one_language, version)
        self._kind = FORMATS[self.format]
        if self.is_aligned and not self.sides:
            if self.wanted[1:] or self.sources[1:]:
                raise RaymtError(
                    f"The path {corpus.path} has no {{lang}}. Put {{lang}} where the language's "
                    "code stands in the file names, as in train.{lang}.gz."
                )
            self.sides = {self.wanted[0]: self.sources[0]}
        self._check_settings()
        self._references = [side for path in references for side in self._more_sides(path).items()]

    @property
    def is_aligned(self) -> bool:
        """Return whether each language has a file of lines, which can be read on its own."""
        return self._kind.aligned

    def reading(self) -> Reading:
        """Return the state for a new pass, which collects the notes of `rows`."""
        return Reading(self.corpus, self.wanted, self.version)

    def rows(self, reading: Reading | None = None) -> Rows:
        """Yield every row, including those that lack some of the languages.

        The reader's notes are logged as warnings at the end, unless the caller passes a `reading`
        to collect them.
        """
        own = reading or self.reading()
        counts: Counter[str] = Counter()
        other, repeat_count = self.reversed_pair, 0
        other_rows = other.rows(other.reading()) if other else ()
        known_hashes = np.sort(np.fromiter(map(_hash_row, other_rows), np.int64))
        for row in self._read(own):
            if len(row) >= self._least:
                counts.update(row.keys())
            if other and row and _is_in_sorted(_hash_row(row), known_hashes):
                repeat_count += 1
            else:
                yield row
        if other and repeat_count:
            own.note(
                f"{repeat_count:,} row(s) of {self.corpus.path} are also in {other.corpus.path}, "
                "and are read only there."
            )
        if not self.is_aligned:
            self._check_found(counts, own)
        for note in own.notes if reading is None else ():
            log.warning("%s", note)

    def _find_files(self, pattern: str) -> dict[str, Source] | list[Source]:
        """Return each language's file, or else the files that each hold all the languages."""
        if "{pair}" in pattern:  # `expand_pairs` leaves it in only if it found nothing
            raise no_pair_found(pattern, self.wanted)
        if "{lang}" not in pattern:
            return find_whole(pattern, self.corpus, self.wanted, self.version)
        if translations := self._bilingual_files(pattern):
            return translations
        needed = len(self.wanted) if self._needs_all else self._least
        return find_sides(pattern, self.corpus, self.wanted, needed, self.version)

    def _bilingual_files(self, pattern: str) -> list[Source]:
        """Return the files of a path such as {lang}/*.po, if they are of a bilingual format."""
        if self.version < versions.LOCALISATION:
            return []
        spellings = (self.corpus.codes.get(code, code) for code in self.wanted)
        files = [f for code in spellings for f in matching_files(pattern.replace("{lang}", code))]
        if files and files[0].members() is None:
            return files if FORMATS[detect_format(files[0], self.corpus, True)].bilingual else []
        return []

    def _check_settings(self) -> None:
        """Refuse settings that contradict the format, and warn of those that have no effect."""
        corpus = self.corpus
        if self.sides and not (self.is_aligned or self._kind.read_sides):
            raise RaymtError(
                f"{self.sources[0]} is read as {self.format}, which holds all its languages in one "
                "file. Take {lang} out of the path, or set the corpus's `format` to lines."
            )
        if isinstance(corpus.encoding, dict) and not self.sides:
            raise RaymtError(
                f"{self.sources[0]} holds all its languages in one file, which has one encoding. "
                "Give `encoding` as one name."
            )
        if corpus.columns and self.sides:
            log.warning(
                "`columns` has no effect on %s, which has a file for each language. `codes` gives "
                "their spellings.",
                corpus.path,
            )
        if corpus.encoding != "utf-8" and self.format in ("parquet", "xlsx"):
            log.warning("`encoding` has no effect on %s, since its format fixes it.", corpus.path)

    def _lines(self, language: str, source: Source) -> Iterator[str]:
        encoding = self.corpus.encoding_of(language)
        return aligned.side_lines(source, encoding, self.format == "tags", self.version)

    def _read(self, reading: Reading) -> Rows:
        if self.is_aligned:
            sides = [*self.sides.items(), *self._references]
            yield from aligned.aligned_rows({side: self._lines(*side) for side in sides})
        elif self.sides:
            assert self._kind.read_sides  # or `_check_settings` has refused the corpus
            yield from self._kind.read_sides(self.sides, reading)
        else:
            assert self._kind.read
            for source in self.sources:
                usable = False
                for row in self._kind.read(source, reading):
                    usable = usable or len(row) >= self._least
                    yield row
                if not usable and self.sources[1:]:
                    reading.note(f"{source} has nothing in these languages, so it adds nothing.")

    def _check_found(self, counts: Counter[str], reading: Reading) -> None:
        """Raise an error, or add a note, if a finished pass found no text in some language.

        `counts` has the number of usable rows in each language.
        """
        missing = [code for code in self.wanted if not counts[code]]
        named = set(reading.find(tuple(reading.labels)).values())
        if not counts and len(named) >= self._least:
            raise RaymtError(
                f"{self.corpus.path} has no row with text in {self._least} of "
                f"{', '.join(self.wanted[:6])}. Look for an empty column or missing segments. "
                f"{' '.join(reading.notes)}".strip()
            )
        if missing and (self._needs_all or not counts):
            missing = [code for code in missing if code not in named] or missing
            labels = ", ".join(label[:30] for label in reading.labels)
            raise RaymtError(
                f"{self.corpus.path} has no {'pair with' if self._least > 1 else 'text in'} "
                f"{' or '.join(missing[:6])}{f'; it names {labels}' if labels else ''}. Check its "
                "languages, or give its own spellings in `codes` (or --codes), as in "
                f"{missing[0]}=NAME. {' '.join(reading.notes)}".strip()
            )
        read = reading.find(tuple(reading.labels))
        unread = [label[:30] for label in reading.labels if label and label not in read]
        if empty := [code for code in missing if code in named]:
            reading.note(f"{self.corpus.path} has no pair with text in {', '.join(empty[:6])}.")
        if self._least > 1 and unread and (absent := [c for c in missing if c not in named]):
            reading.note(
                f"Nothing in {self.corpus.path} is named as {', '.join(absent[:6])}, so the corpus "
                f"gives no such text. It also has {', '.join(unread[:6])}. If one of those is "
                f"meant, say so in `codes` (or --codes), as in {absent[0]}={unread[-1]}. If not, "
                "list the corpus's `languages`."
            )

    def _more_sides(self, pattern: str) -> dict[str, Source]:
        """Return the files of a further reference translation, by language."""
        if not self.is_aligned or "{lang}" not in pattern:
            raise RaymtError(
                f"Cannot read {pattern} as references. `references` takes line-aligned files, "
                "with {lang} in their path, and only for a line-aligned corpus. For other formats, "
                "put the further references in the corpus's own file."
            )
        corpus = Corpus(pattern, codes=self.corpus.codes)
        return find_sides(pattern, corpus, list(self.sides), 1, self.version)


def _hash_row(row: Row) -> int:
    return hash(frozenset((code, texts[0]) for code, texts in row.items()))


def _is_in_sorted(value: int, values: NDArray[np.int64]) -> bool:
    index = int(values.searchsorted(value))
    return index < len(values) and bool(values[index] == value)


def link_reversed_pairs(readers: Iterable[CorpusReader]) -> list[CorpusReader]:
    """Make a corpus such as en-de skip the rows of an earlier de-en, and return the readers."""
    linked = list(readers)
    groups: defaultdict[object, list[CorpusReader]] = defaultdict(list)
    for reader in linked:
        path = reader.corpus.path
        group = groups[frozenset(reader.wanted), "".join(sorted(path))]
        if reader.version >= versions.STRICT:
            matches = (other for other in group if is_reversed_pair(other.corpus.path, path))
            reader.reversed_pair = next(matches, None)
        group.append(reader)
    return linked


def open_corpus(corpus: CorpusSource, languages: Sequence[str]) -> list[CorpusReader]:
    """Open a corpus that a call or command was given: one reader, or one for each `{pair}`."""
    described = build(Corpus, corpus, "corpus")
    described.require_whole()
    for code in described.named_languages:
        require_known(code, languages)
    expanded = expand_pairs(described, languages)
    return link_reversed_pairs(CorpusReader(one, languages) for one in expanded)
