"""Identify which language each unnamed column of a table holds."""

from collections.abc import Sequence

from raymt.data.checks.text import language_identifier
from raymt.data.readers.language_codes import match, primary_code

_MAX_CHARACTERS = 10_000  # of each column's sample
_MIN_CHARACTERS_FOR_ELIMINATION = 200


def identify_order(columns: Sequence[Sequence[str]], languages: Sequence[str]) -> list[str] | None:
    """Return the language of each column of texts, or None if identification is inconclusive.

    Each language must be py3langid's best guess, among all that it knows, for exactly one column.
    One language that py3langid lacks gets the remaining column, if the samples are long enough.
    """
    identifier = language_identifier()
    samples = [" ".join(texts)[:_MAX_CHARACTERS] for texts in columns]
    if not all(any(map(str.isalpha, sample)) for sample in samples):
        return None
    guesses = [identifier.classify(sample)[0] for sample in samples]
    assigned: dict[int, str] = {}
    unknown = []
    for language in languages:
        code = primary_code(language)
        if not (labels := match(identifier.labels, [code], {}).get(code)):
            unknown.append(language)
            continue
        indices = [index for index, guess in enumerate(guesses) if guess in labels]
        if len(indices) != 1 or indices[0] in assigned:
            return None
        assigned[indices[0]] = language
    if unknown and (unknown[1:] or min(map(len, samples)) < _MIN_CHARACTERS_FOR_ELIMINATION):
        return None
    return [assigned.get(index) or unknown[0] for index in range(len(columns))]
