"""Count outright failures: empty, copied, looping, repeated and off-target translations."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

FAULTS = ("empty", "copy", "looping", "repeated", "wrong_language")

_LOOP = re.compile(r"(.{3,80}?)\1{2,}")  # the same text three times in a row
_SMOOTHING = 0.1  # added to each trigram's count, so that an unseen one has a probability
_PROFILE_LINES = 2000  # of each language, that its trigrams are counted in


class LanguageGuesser:
    """Identifies a line's language by naive Bayes on character trigrams.

    It learns from the test set itself, so it works for languages that no pretrained identifier has.
    """

    def __init__(self, samples: Mapping[str, Sequence[str]]) -> None:
        counts = {
            code: Counter(gram for line in lines[:_PROFILE_LINES] for gram in _trigrams(line))
            for code, lines in samples.items()
            if lines
        }
        self._known = set().union(*counts.values())
        self._profiles = {}
        for code, seen in counts.items():
            total = seen.total() + _SMOOTHING * len(self._known)
            profile = {gram: math.log((n + _SMOOTHING) / total) for gram, n in seen.items()}
            self._profiles[code] = profile, math.log(_SMOOTHING / total)

    def is_other(self, line: str, language: str) -> bool:
        """Return whether the line is more probable in some other language than in `language`."""
        grams = [gram for gram in _trigrams(line) if gram in self._known]
        fit = {
            code: sum(profile.get(gram, unseen) for gram in grams)
            for code, (profile, unseen) in self._profiles.items()
        }
        return max(fit.values()) > fit[language]


def fault_rates(
    pairs: Sequence[tuple[str, str]],
    translations: Sequence[str],
    language: str,
    guesser: LanguageGuesser,
) -> dict[str, float]:
    """Return the percentage of the translations that have each of the `FAULTS`.

    `pairs` are (source, reference). A copy or a loop that the reference also has is not a fault.
    An output is repeated if it is also given for a line with another source and reference.
    """
    counts: Counter[str] = Counter()
    sources_of: defaultdict[str, set[str]] = defaultdict(set)
    references_of: defaultdict[str, set[str]] = defaultdict(set)
    for (source, reference), output in zip(pairs, translations, strict=True):
        sources_of[output].add(source)
        references_of[output].add(reference)
    for (source, reference), output in zip(pairs, translations, strict=True):
        counts["empty"] += not output
        counts["copy"] += output.casefold() == source.casefold() != reference.casefold()
        counts["looping"] += _loops(output) and not _loops(reference)
        several = len(sources_of[output]) > 1 and len(references_of[output]) > 1
        counts["repeated"] += several and output not in ("", reference)
        counts["wrong_language"] += output != reference and guesser.is_other(output, language)
    return {fault: round(100 * counts[fault] / len(pairs), 1) for fault in FAULTS}


def _loops(line: str) -> bool:
    return _LOOP.search(f"{line} ") is not None


def _trigrams(line: str) -> list[str]:
    padded = f" {line.casefold()} "
    return [padded[i : i + 3] for i in range(len(padded) - 2)]
