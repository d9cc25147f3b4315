"""Find the acronyms, identifiers, names and signs that a vocabulary lacks, which a model garbles.

Unlike protected spans, these depend on the model, so they are found anew for each leg.
"""

from functools import lru_cache

import regex

from raymt.data.spans import WORD, Found, Marked, Span
from raymt.data.vocabulary import Vocabulary

_CANDIDATE = regex.compile(
    rf"(?<!{WORD}|['’])(?:(?P<acronym>\p{{Lu}}{{2,5}})s?"
    r"|(?:\p{Lu}*+\p{Ll}++(?!Innen)\p{Lu}\p{L}*+"  # iPhone, but not the German LehrerInnen
    r"|[a-z]++(?:_[a-z]++)++|[A-Z]++(?:_[A-Z]++)++)(?:\(\))?"
    r"|(?<![^ (\x02])(?:--[a-z][a-z-]*+|-[A-Za-z]|[@#]\p{L}\w++)"
    rf")(?!{WORD})"
    r"|(?<!\p{S})(?P<symbol>\p{S}++)(?!\p{L})"
    r"|(?<![\p{L}\p{M}])(?P<foreign>(?:(?!\p{Latin})[\p{L}\p{M}])++)(?!\p{L})",
    regex.V1,
)
# Most sentences fail this test, which is far quicker than `_CANDIDATE`.
_MAY_HAVE_CANDIDATES = regex.compile(r"[^\p{Latin} ,.;:!?'\"()\x01-\x03-]|\p{L}\p{Lu}|(?<!\w)-")
_NAME = regex.compile(
    rf"(?V1)(?<!{WORD})[\p{{Lu}}&&\p{{Latin}}][\p{{Ll}}&&\p{{Latin}}]++(?!{WORD})"
)


class VerbatimWords:
    """Marks what the model of one source vocabulary should copy."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._encode = lru_cache(1 << 16)(lambda text: vocabulary.encode([text])[0])
        self._bytes = frozenset(vocabulary.byte_ids or [vocabulary.special_ids.unk_id])
        self._loses_letters = not vocabulary.byte_ids

    def mark(self, sentence: Marked) -> Marked:
        """Return a sentence with more spans, of the kinds `verbatim` and `symbol`."""
        if self._loses_letters and not sentence.text.isascii():
            sentence = sentence.marking(
                [
                    (match.start(), match.end(), Span(match[0], "verbatim", translation=match[0]))
                    for match in _NAME.finditer(sentence.text)
                    if not all(map(self._has_piece, match[0]))
                ]
            )
        if not _MAY_HAVE_CANDIDATES.search(sentence.text):
            return sentence
        # In a sentence in capitals, an acronym cannot be told from a word.
        hides_acronyms = sentence.text.isupper() and " " in sentence.text
        found: list[Found] = []
        for match in _CANDIDATE.finditer(sentence.text):
            if match["symbol"] or match["foreign"]:
                is_kept = not any(map(self._has_piece, match[0]))
            elif match["acronym"]:
                is_kept = not hides_acronyms and self._is_acronym(match["acronym"])
            else:
                is_kept = len(self._encode(match[0])) > 1
            if is_kept:
                kind = "symbol" if match["symbol"] else "verbatim"
                span = Span(match[0], kind, translation=match[0])
                found.append((match.start(), match.end(), span))
        return sentence.marking(found)

    def _has_piece(self, character: str) -> bool:
        return self._bytes.isdisjoint(self._encode(character))

    def _is_acronym(self, word: str) -> bool:
        """Return whether a word in capitals falls into pieces of a letter or two in every case."""
        pieces = min(len(self._encode(form)) for form in (word, word.lower(), word.capitalize()))
        return pieces > 1 and 2 * pieces >= len(word)
