"""What all readers share: the type of a row, and the state of one pass over a corpus."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

from raymt.config.schema import Corpus
from raymt.data import versions
from raymt.data.readers.language_codes import match
from raymt.data.source import Source
from raymt.data.text import MAX_LINE, cleaner
from raymt.errors import RaymtError

# One entry of a corpus. Each language has its cleaned text, followed by any further references.
# A language whose text is blank is left out.
Row = dict[str, list[str]]
Rows = Iterator[Row]

_MOST_LABELS = 40  # the most labels that a message lists
_MOST_LINES = 10  # the most notes that are kept, and the most line numbers in one


class Reading:
    """One pass over a corpus: the languages that are wanted, and the warnings so far.

    A *label* is a file's own name for a language, such as a column header or an `xml:lang`. `find`
    maps a tuple of labels to the config's languages.
    """

    def __init__(
        self, corpus: Corpus, languages: Sequence[str], version: int = versions.NEWEST
    ) -> None:
        self.corpus, self.version, self.clean = corpus, version, cleaner(version)
        self.languages = corpus.languages or tuple(languages)
        self.labels: dict[str, None] = {}  # some of the file's own names for languages
        self.malformed: Counter[str] = Counter()  # rows that were left out, by file
        self.headed: set[bool] = set()  # whether each of its tables has a header
        self._first: dict[str, str] = {}  # each language's first label
        self._lines: dict[str, list[int]] = {}
        self._notes: dict[str, None] = {}
        self.find = lru_cache(256)(self._find)

    def encoding(self, source: Source) -> str:
        """Return the encoding of a file that holds all the languages."""
        return versions.encoding_used(source, self.corpus.encoding_of(None), self.version)

    def row(self, texts: Iterable[tuple[str, str]], where: object) -> Row:
        """Build a row from (label, text) pairs, with cleaned text for each wanted language.

        `where` is how a message names the entry's place.
        """
        labelled = list(texts)
        owners = self.find(tuple(label for label, _ in labelled))
        row: Row = {}
        for label, text in labelled:
            if label in owners:
                if len(text) > MAX_LINE:
                    raise too_long(where)
                if cleaned := self.clean(text):
                    row.setdefault(owners[label], []).append(cleaned)
        return row

    def note(self, message: str) -> None:
        """Record a warning for the end of the pass. Repeats are dropped."""
        if len(self._notes) < _MOST_LINES:
            self._notes[message] = None

    def leave_out(self, source: Source, line: int) -> None:
        """Record that the row at this line is skipped, since it has the wrong number of cells."""
        self.malformed[str(source)] += 1
        if self.malformed[str(source)] <= _MOST_LINES:
            self._lines.setdefault(str(source), []).append(line)

    @property
    def notes(self) -> list[str]:
        """Return the pass's warnings, including a summary of each file's skipped rows."""
        left_out = [
            f"{name}, line {', line '.join(map(str, self._lines[name]))}"
            f"{' and more' if count > _MOST_LINES else ''}: {count:,} row(s) with too many or too "
            "few columns are left out. Look for a stray tab, separator or quote."
            for name, count in self.malformed.items()
        ]
        return [*self._notes, *left_out]

    def _find(self, labels: tuple[str, ...]) -> Mapping[str, str]:
        """Return the language of each label that is to be read, and note rival variants."""
        self.labels |= dict.fromkeys(labels[: max(0, _MOST_LABELS - len(self.labels))])
        found = match(labels, self.languages, self.corpus.codes | self.corpus.columns, self.version)
        owners = {}
        for language, fitting in found.items():
            # The variant that the file showed first, whatever this row's order.
            first = next((label for label in self.labels if label in fitting), fitting[0])
            owners[first] = language
            usual = self._first.setdefault(language, first)
            if others := [label for label in fitting if label.lower() != usual.lower()]:
                self.note(
                    f"{self.corpus.path} has both {usual} and {others[0]}. {usual} is read as "
                    f"{language}, and the other where that is missing. To keep to one, set "
                    "the corpus's `codes` (or --codes) to "
                    f"{language}={others[0]}."
                )
        return owners


def too_long(where: object) -> RaymtError:
    """Build the error for an entry that is too large, which usually means that it never ends."""
    return RaymtError(
        f"{where} has a text or a tag of over {MAX_LINE:,} characters. Look for a missing end, "
        "and keep one sentence in each entry."
    )
