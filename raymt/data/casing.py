"""Turn capitals and Title Case into ordinary text (truecasing), and put the style back."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import product
from typing import Literal

import regex

from raymt.data.vocabulary import Vocabulary

# In a `headline`, short words such as "of" stay in lower case. In a `title`, none does.
Style = Literal["capitals", "title", "headline"]

_WORD = regex.compile(r"[\p{L}\p{M}\d]++(?:['’][\p{L}\p{M}]++)*+")
_AT_WORDS = regex.compile(f"({_WORD.pattern})")
_CAPITALS = regex.compile(r"(?<![\w'’])\p{Lu}{2,}+(?: \p{Lu}{2,}+)*(?![\w'’])")
_LOWER_CASE_WORD = re.compile(r" [a-z]{5}")  # which no style has
# The languages with rules of their own. Training uses this, and must work without Babel's tables.
_OWN_RULES = {
    **dict.fromkeys(("de", "deu", "ger", "german"), "de"),
    **dict.fromkeys(("en", "eng", "english"), "en"),
    **dict.fromkeys(("tr", "tur", "turkish", "az", "aze", "azj"), "tr"),
}
# A vocabulary sees these with a capital so often that it cannot tell.
_GERMAN_FUNCTION_WORDS = frozenset(
    "ein eine einer einem einen eines der die das dem den des er sie es ich wir ob zwei drei vier "
    "fünf viele einige mehrere in im an am auf mit vor hinter unter über und wenn".split()
)
_GERMAN_ENDINGS = ("e", "en", "er", "em", "es", "ein", "im", "am")  # of articles and adjectives
_MINOR = 3  # letters; a headline leaves words this short in lower case
_SURELY_A_TITLE = 4  # words, if each starts with a capital
_LONGEST_WORD = 60


class Casing:
    """The case rules of one language. Its vocabulary shows how each word is usually written.

    Of a word's possible spellings, the usual one has the fewest and the commonest pieces. This
    needs no table, so it works with any model.
    """

    def __init__(self, vocabulary: Vocabulary, language: str) -> None:
        self._vocabulary = vocabulary
        self._code = _OWN_RULES.get(re.split("[-_]", language.lower())[0])
        self._usual = lru_cache(1 << 16)(self._usual_spelling)
        self._pieces = lru_cache(1 << 16)(self._count_pieces)

    def normalise(self, sentence: str) -> tuple[str, Style | None]:
        """Return a sentence in ordinary case, and the style that it had, if any."""
        if _LOWER_CASE_WORD.search(sentence):
            return sentence, None
        cased = [m for m in _WORD.finditer(sentence) if m[0][0].lower() != m[0][0].upper()]
        words = [match[0] for match in cased]
        if sum(map(len, words)) > 1 and all(word.replace("ß", "").isupper() for word in words):
            return self.normalise_capitals(sentence), "capitals"
        words = [m[0] for m in cased if sentence[m.start() - 1 : m.start()] != "-"]
        lower = [word for word in words if word.islower()]
        long = sum(max(0, len(word) - _MINOR) for word in lower)  # one "with" or "from" may stay
        if len(words) < 2 or words[0].islower() or long > 1 or 2 * len(lower) > len(words):
            return sentence, None
        # Names and German nouns have capitals too, so only words that are unusual with one count.
        unusual = [w for w in words[1:] if _is_capitalised(w) and self._usual(w) != w]
        costly = sum(self._pieces(word) > self._pieces(self._usual(word)) for word in unusual)
        if lower:
            is_title = 2 * costly > max(2, len(words) - len(lower) - 1)
        elif len(words) < _SURELY_A_TITLE:
            is_title = 2 * costly >= len(words) - 1
        else:
            is_title = bool(unusual)
        if not is_title:
            return sentence, None
        return self._respelled(sentence, _is_capitalised), "headline" if lower else "title"

    def normalise_capitals(self, sentence: str) -> str:
        """Return a sentence that is known to be in capitals in ordinary case."""
        has_case = sentence != sentence.lower()
        return self._respelled(sentence, bool) if has_case else sentence

    def emphasised(self, text: str) -> Iterator[tuple[int, int, str]]:
        """Yield the start, the end and the ordinary spelling of each run of words in capitals.

        A run that has no common word, or that the vocabulary knows in capitals, is an acronym.
        """
        for run in _CAPITALS.finditer(text):
            usual = {word: self._usual(word) for word in _WORD.findall(run[0])}
            if any(len(w) > 2 and self._pieces(u) == 1 < self._pieces(w) for w, u in usual.items()):
                yield run.start(), run.end(), _WORD.sub(lambda m: self._usual(m[0]), run[0])

    def restyle(self, sentence: str, style: Style | None) -> str:
        """Return an ordinary sentence in a style. A script without case is left as it is."""
        if style is None:
            return sentence
        if style == "capitals":
            return self.upper(sentence)
        least = _MINOR + 1 if style == "headline" else 1
        styled = _WORD.sub(lambda m: self._capital(m[0]) if len(m[0]) >= least else m[0], sentence)
        return self.capitalise_first(styled)

    def upper(self, text: str) -> str:
        return (text.replace("i", "İ") if self._code == "tr" else text).upper()

    def capitalise_first(self, sentence: str) -> str:
        """Give the first word a capital, unless a stand-in or a span comes before it."""
        word = _WORD.search(sentence)
        if not word or re.search("[\x01\x04-\x07]", sentence[: word.start()]):
            return sentence
        return sentence[: word.start()] + self._capital(word[0]) + sentence[word.end() :]

    def _capital(self, word: str) -> str:
        if not word[1:].islower() and word[1:].lower() != word[1:]:
            return word  # as iPhone
        dotted = word[0] == "i" and self._code == "tr"
        return ("İ" if dotted else word[0].title()) + word[1:]

    def _respelled(self, sentence: str, is_styled: Callable[[str], bool]) -> str:
        """Return a sentence with its styled words in their usual case, and a capital first."""
        parts = _AT_WORDS.split(sentence)  # the words have the odd places
        for place in reversed(range(1, len(parts), 2)):
            word, gap, following = parts[place], parts[place + 1], parts[place + 2 : place + 3]
            if is_styled(word) and not (len(word) == 1 and gap == "-"):  # as in T-shirt
                parts[place] = self._usual(word)
                if self._code == "de":
                    earlier = parts[place - 2] if place > 1 and parts[place - 1] == " " else ""
                    later = "".join(following) if gap == " " else ""
                    parts[place] = self._in_german_context(earlier, parts[place], later)
        return self.capitalise_first("".join(parts))

    def _in_german_context(self, earlier: str, word: str, later: str) -> str:
        """Decide whether a word is a noun, by its neighbours, where the vocabulary leaves doubt."""
        lower, capital = word.lower(), word.capitalize()
        if lower in _GERMAN_FUNCTION_WORDS:
            return lower
        pieces = self._pieces(lower), self._pieces(capital)
        if word not in (lower, capital) or (min(pieces) == 1 and pieces[0] != pieces[1]):
            return word
        if later.istitle() and lower.endswith(_GERMAN_ENDINGS):
            return lower  # an adjective: junge Frau
        follows_article = earlier.lower().endswith(_GERMAN_ENDINGS)
        return capital if follows_article and 1 < pieces[1] <= pieces[0] else word

    def _usual_spelling(self, word: str) -> str:
        if len(word) > _LONGEST_WORD or any(map(str.isdecimal, word)):
            return word
        if self._code == "en" and word.upper().split("'")[0].split("’")[0] == "I":
            return word.capitalize()
        turkish = self._code == "tr"
        lower = (word.replace("I", "ı").replace("İ", "i") if turkish else word).lower()
        forms = [lower]
        if self._code == "de" and word.isupper() and 0 < lower.count("ss") < 4:
            stems = lower.split("ss")
            joints = product(("ss", "ß"), repeat=len(stems) - 1)
            forms = ["".join(map(str.__add__, stems, (*own, ""))) for own in joints]
        forms += [*map(self._capital, forms), word]
        costs = [(len(ids), ids[0]) for ids in self._vocabulary.encode(forms)]  # low ids are common
        return forms[costs.index(min(costs))]

    def _count_pieces(self, word: str) -> int:
        return len(self._vocabulary.encode([word])[0])


def _is_capitalised(word: str) -> bool:
    """Return whether a word has a capital at its start, and no other but after an apostrophe."""
    return word[0].isupper() and (word[1:] == word[1:].lower() or word.istitle())
