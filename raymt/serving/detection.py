"""Tell which of a model's languages a text is in.

py3langid decides among the languages that it knows. It lacks many that a model may have, such as
Upper Sorbian, so the model's vocabularies have a say too: a text takes the fewest pieces in the
vocabulary of its own language.
"""

import math
from collections.abc import Collection
from functools import cache
from typing import Any

from raymt.data.readers.language_codes import match, primary_code
from raymt.data.spans import find_spans
from raymt.data.text import clean
from raymt.data.vocabulary import Vocabulary
from raymt.inference.engines import Engine
from raymt.serving.protocol import Detection

SAMPLE = 2000  # characters that are looked at
_UNSEEN = 1e-9  # the share of a language that py3langid lacks
# A text is in an unsupported language if that is this many times as probable as any supported one.
_UNSUPPORTED_RATIO = 100
_MIN_UNSUPPORTED_BYTES = 16  # a shorter text, such as a name, can look like any language
_NON_LINGUISTIC = "zxx"  # py3langid's label for code, identifiers and the like


class Detector:
    """Detects the languages of one version of a model."""

    def __init__(self, engine: Engine) -> None:
        self._vocabularies: dict[str, Vocabulary] = {}
        for direction in engine.directions:
            if not self._vocabularies.keys() >= set(direction):
                for leg in engine.legs(direction, None):
                    self._vocabularies.update(zip(leg, engine.vocabularies(leg), strict=True))
        self.languages = [code for code in engine.languages if code in self._vocabularies]
        known = _identifier().labels
        self._labels = {
            code: match(known, [primary_code(code)], {}).get(primary_code(code), [])
            for code in self.languages
        }

    def rank(self, text: str, among: Collection[str] | None = None) -> list[Detection]:
        """Return the languages, or those `among` them, with the likeliest first."""
        codes = [code for code in self.languages if among is None or code in among]
        sample = _words_of(text)
        if not any(map(str.isalpha, sample)):
            return [Detection(language=code, confidence=0) for code in codes]
        ranked = dict(_identifier().rank(sample))
        shares = {code: sum(ranked[label] for label in self._labels[code]) for code in codes}
        if not all(self._labels[code] for code in codes):
            shares = self._by_vocabulary(sample, shares)
        return [
            Detection(language=code, confidence=round(100 * shares[code]))
            for code in sorted(codes, key=lambda code: -shares[code])
        ]

    def find_unsupported_language(self, text: str, best_code: str) -> str | None:
        """Return the language of `text` if it is clearly not `best_code`, the first of `rank`."""
        sample, labels = _words_of(text), self._labels[best_code]
        if not labels or len(sample.encode()) < _MIN_UNSUPPORTED_BYTES:
            return None
        if not any(map(str.isalpha, sample)):
            return None
        probabilities = dict(_identifier().rank(sample))
        top_label: str = next(iter(probabilities))
        threshold = _UNSUPPORTED_RATIO * sum(probabilities[label] for label in labels)
        is_unsupported = probabilities[top_label] > threshold and top_label != _NON_LINGUISTIC
        return top_label if is_unsupported else None

    def _by_vocabulary(self, sample: str, shares: dict[str, float]) -> dict[str, float]:
        """Weigh each vocabulary by its pieces. py3langid's `shares` decide among its languages."""
        users: dict[Vocabulary, list[str]] = {}
        for code in shares:
            users.setdefault(self._vocabularies[code], []).append(code)
        pieces = {vocabulary: len(vocabulary.encode([sample])[0]) for vocabulary in users}
        weights = {own: math.exp(min(pieces.values()) - count) for own, count in pieces.items()}
        found: dict[str, float] = {}
        for vocabulary, codes in users.items():
            total = sum(shares[code] + _UNSEEN for code in codes) * sum(weights.values())
            found |= {
                code: weights[vocabulary] * (shares[code] + _UNSEEN) / total for code in codes
            }
        return found


def _words_of(text: str) -> str:
    """Return the start of a text, without the placeholders, tags and addresses in it."""
    line, parts, done = clean(text[:SAMPLE]), [], 0
    for start, end, _ in find_spans(line):
        parts.append(line[done:start])
        done = end
    return " ".join(" ".join([*parts, line[done:]]).split())


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
