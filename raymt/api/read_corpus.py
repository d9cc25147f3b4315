"""`raymt.read_corpus`: read a corpus as training and scoring do."""

from collections.abc import Iterator, Sequence

from raymt.config.convert import convert
from raymt.data.corpus import CorpusSource, open_corpus
from raymt.languages import check_codes


def read_corpus(corpus: CorpusSource, languages: Sequence[str]) -> Iterator[dict[str, str]]:
    """Read a corpus in any supported format, one row at a time.

    Args:
        corpus: A path, which may have `{lang}` or `{pair}`, or a mapping of a corpus's keys.
        languages: The languages to read.

    Returns:
        The cleaned text, by language, of each row that has two or more of the languages.
    """
    codes = convert(tuple[str, ...], languages, "languages")
    check_codes(codes)
    readers = open_corpus(corpus, codes)
    return (
        {code: row[code][0] for code in codes if code in row}
        for reader in readers
        for row in reader.rows()
        if len(row) > 1
    )
