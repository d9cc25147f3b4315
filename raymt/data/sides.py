"""A training corpus of any format as `Sides`: one stream of lines for each language."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import batched, chain, zip_longest
from pathlib import Path
from typing import TextIO

import numpy as np

from raymt.config.schema import Corpus, Format
from raymt.data import versions
from raymt.data.corpus import CorpusReader
from raymt.data.held_out import sentence_key
from raymt.data.readers.aligned import side_lines
from raymt.data.readers.base import Rows
from raymt.data.readers.formats import FORMATS
from raymt.data.source import Source
from raymt.data.text import cleaner, raw_lines
from raymt.files import read_json, write_json
from raymt.messages import with_progress

log = logging.getLogger(__name__)

_GROUP = 1000  # lines whose verdicts are read at a time


@dataclass(frozen=True)
class LineReader:
    """Turns a side's raw lines into those that are trained on. It opens no file."""

    version: int | None  # of the rules for normalising text, or None if that is already done
    hidden: frozenset[str] = frozenset()  # held-out sentences' keys

    def __call__(
        self, raw: Iterable[str], on_hiding: Callable[[int], None] | None = None
    ) -> Iterator[str]:
        """Yield the normalised lines, with a blank line for each held-out sentence.

        Blanking keeps the sides aligned, so the other languages can still use that row. `on_hiding`
        is called with the index of each blanked line.
        """
        lines = iter(raw) if self.version is None else map(cleaner(self.version), raw)
        if not self.hidden:
            yield from lines
            return
        for number, line in enumerate(lines):
            held = sentence_key(line) in self.hidden
            if held and on_hiding:
                on_hiding(number)
            yield "" if held else line


@dataclass(frozen=True)
class Sides:
    """A corpus as a line-aligned file for each language: the user's own, or unpacked copies."""

    corpus: Corpus
    files: Mapping[str, Source]  # by language
    version: int
    format: Format  # of the user's files, which are unpacked into the cache unless line-aligned
    malformed: int = 0  # rows that the reader left out
    notes: Sequence[str] = ()
    hidden: Mapping[str, frozenset[str]] = field(default_factory=dict)  # held-out sentences' keys
    # For each language from which data.clean drops lines, the file of verdicts that names them.
    verdicts: Mapping[str, Path] = field(default_factory=dict)

    @property
    def tagged(self) -> bool:
        return self.format == "tags"

    def encoding(self, language: str) -> str:
        return self.corpus.encoding_of(language) if FORMATS[self.format].aligned else "utf-8"

    def name(self, language: str) -> str:
        """Return how messages name one language's side."""
        own = FORMATS[self.format].aligned
        return str(self.files[language]) if own else f"{self.corpus.path} ({language})"

    def lines(self, language: str) -> Iterator[str]:
        """Yield one language's lines for training. Held-out and dropped ones are blank."""
        return self.reader(language)(self.raw_lines(language))

    def raw_lines(self, language: str) -> Iterator[str]:
        """Yield a line for each row, with as little work as possible. `reader` does the rest."""
        source, encoding = self.files[language], self.encoding(language)
        if self.tagged:  # whose lines of metadata, which are no rows, show only once normalised
            lines = side_lines(source, encoding, True, self.version)
        else:
            lines = raw_lines(source, versions.encoding_used(source, encoding, self.version))
        if language in self.verdicts:
            return chain.from_iterable(_blanked(lines, self.verdicts[language]))
        return lines

    def reader(self, language: str) -> LineReader:
        hidden = self.hidden.get(language, frozenset())
        return LineReader(None if self.tagged else self.version, hidden)

    def rows(self) -> Rows:
        for texts in zip_longest(*map(self.lines, self.files)):
            yield {code: [text] for code, text in zip(self.files, texts, strict=True) if text}


Text = tuple[Sides, str]  # one language's side of a corpus


def _blanked(lines: Iterator[str], verdicts: Path) -> Iterator[list[str]]:
    """Yield the lines in groups, with a blank for each whose byte in the file is not 0."""
    with verdicts.open("rb") as file:
        for group in map(list, batched(lines, _GROUP)):
            for place in np.frombuffer(file.read(len(group)), np.uint8).nonzero()[0].tolist():
                group[place] = ""
            yield group


def aligned_sides(reader: CorpusReader) -> Sides:
    """Return the sides of a line-aligned corpus, which are read from the user's own files."""
    return Sides(reader.corpus, reader.sides, reader.version, reader.format)


def unpacked_sides(reader: CorpusReader, folder: Path) -> Sides:
    """Return the sides that `unpack` left in a folder, and repeat the reader's warnings."""
    facts = read_json(folder / "facts.json")
    for note in facts["notes"]:
        log.warning("%s", note)
    files = {code: Source(folder / f"{code}.txt") for code in facts["languages"]}
    return Sides(
        reader.corpus, files, reader.version, reader.format, facts["malformed"], facts["notes"]
    )


def unpack(reader: CorpusReader, folder: Path) -> None:
    """Write each language of a corpus that is not line-aligned as a plain file in `folder`."""
    log.info("Reading %s", reader.corpus.path)
    reading, count = reader.reading(), 0
    with ExitStack() as stack:
        files: dict[str, TextIO] = {}
        for row in with_progress(reader.rows(reading), f"Read %s rows of {reader.corpus.path}"):
            for code in row.keys() - files.keys():
                # With a byte-order mark, no first line can look like a compressed file's start.
                path = folder / f"{code}.txt"
                files[code] = stack.enter_context(path.open("w", encoding="utf-8-sig"))
                files[code].write("\n" * count)
            for code, file in files.items():
                file.write(f"{row[code][0]}\n" if code in row else "\n")
            count += 1
    languages = [code for code in reader.wanted if code in files]
    facts = {"languages": languages, "malformed": reading.malformed.total(), "notes": reading.notes}
    write_json(folder / "facts.json", facts)
