"""Generate synthetic parallel sentences in five languages, with real agreement and word order."""

import random
import re
from dataclasses import dataclass

from raymt.demo import lexicon
from raymt.demo.lexicon import LANGUAGES, Word

_RUSSIAN_ENDINGS = ("ый", "ая", "ое", "ые", "ую")  # of adjectives, by `form` in `_phrase`


@dataclass(frozen=True)
class Phrase:
    """A noun phrase, in no particular language."""

    determiner: Word
    adjective: Word | None
    noun: Word
    plural: bool


@dataclass(frozen=True)
class Meaning:
    """A sentence of subject, verb and object, in no particular language."""

    subject: Phrase
    verb: Word
    thing: Phrase
    time: Word | None
    negated: bool
    asked: bool


def sentences(count: int, seed: int) -> list[dict[str, str]]:
    """Return rows of parallel sentences. No sentence occurs twice in any language."""
    chooser = random.Random(seed)
    seen: set[str] = set()
    rows: list[dict[str, str]] = []
    while len(rows) < count:
        meaning = _random_meaning(chooser)
        row = {code: say(meaning, code) for code in LANGUAGES}
        if seen.isdisjoint(row.values()):
            seen.update(row.values())
            rows.append(row)
    return rows


def say(meaning: Meaning, language: str) -> str:
    """Return the sentence that expresses a meaning in one language."""
    subject = _phrase(meaning.subject, language, accusative=False)
    thing = _phrase(meaning.thing, language, accusative=True)
    verb = meaning.verb[language][meaning.subject.plural]
    time = " ".join(meaning.time[language]) if meaning.time else ""
    negated, asked = meaning.negated, meaning.asked
    if language == "en":
        do, bare = "do" if meaning.subject.plural else "does", meaning.verb["en"][1]
        statement = [time, subject, f"{do} not {bare}" if negated else verb, thing]
        words = [do, subject, bare, thing] if asked else statement
    elif language == "de":  # the verb comes second, or first in a question
        opening = [time, verb, subject] if time or asked else [subject, verb]
        words = [*opening, thing, "nicht" * negated]
    elif language == "fr":
        words = ["est-ce que" * asked, time, subject, f"ne {verb} pas" if negated else verb, thing]
    else:
        words = [time, subject, ("no" if language == "es" else "не") * negated, verb, thing]
    text = " ".join(filter(None, words))
    if language == "fr":  # before a vowel, ce becomes cet, and le, la and ne are elided
        text = re.sub(r"\bce (?=[aeh])", "cet ", text)
        text = re.sub(r"\b([ln])[ea] (?=[aeh])", r"\1'", text)
    text = text[0].upper() + text[1:]
    if not asked:
        return f"{text}."
    return {"fr": f"{text} ?", "es": f"¿{text}?"}.get(language, f"{text}?")


def _phrase(phrase: Phrase, language: str, accusative: bool) -> str:
    """Inflect a noun phrase. `form` is a position among a word's forms in the lexicon."""
    forms, determiners = phrase.noun[language], phrase.determiner[language]
    noun, gender = forms[phrase.plural], forms[-1]
    adjectives = phrase.adjective[language] if phrase.adjective else []
    if language == "en":
        return " ".join([determiners[phrase.plural], *adjectives, noun])
    if language in ("fr", "es"):
        form = 2 * phrase.plural + (gender == "f")
        return " ".join([determiners[form], noun, *adjectives[form : form + 1]])
    form = 3 if phrase.plural else "mfn".index(gender)
    if accusative and form == (0 if language == "de" else 1):
        form = 4
    if language == "ru":
        ending = _RUSSIAN_ENDINGS[form]
    elif determiners[form] == "mein":  # it shows no gender, so the adjective does
        ending = "er" if gender == "m" else "es"
    else:
        ending = "en" if form >= 3 else "e"
    return " ".join([*determiners[form : form + 1], *(stem + ending for stem in adjectives), noun])


def _random_meaning(chooser: random.Random) -> Meaning:
    def phrase(nouns: list[Word], adjectives: list[Word]) -> Phrase:
        adjective = chooser.choice(adjectives) if chooser.random() < 0.6 else None
        determiner, noun = chooser.choice(lexicon.DETERMINERS), chooser.choice(nouns)
        return Phrase(determiner, adjective, noun, plural=chooser.random() < 0.4)

    asked = chooser.random() < 0.15
    return Meaning(
        subject=phrase(lexicon.BEINGS, lexicon.MOODS),
        verb=chooser.choice(lexicon.VERBS),
        thing=phrase(lexicon.THINGS, lexicon.COLOURS),
        time=chooser.choice(lexicon.TIMES) if not asked and chooser.random() < 0.4 else None,
        negated=not asked and chooser.random() < 0.3,
        asked=asked,
    )
