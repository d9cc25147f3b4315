"""The demo's generated corpus is grammatical, and its test sentences are not trained on."""

import toy

from raymt.demo import lexicon
from raymt.demo.grammar import Meaning, Phrase, say
from raymt.demo.tour import write_corpus


def word(table, english):
    return next(row for row in table if row["en"][0] == english)


def phrase(text, nouns, adjectives, plural=False):
    determiner, *adjective, noun = text.split()
    chosen = word(adjectives, adjective[0]) if adjective else None
    return Phrase(word(lexicon.DETERMINERS, determiner), chosen, word(nouns, noun), plural)


def test_agreement_and_word_order():
    statement = Meaning(
        phrase("this tired child", lexicon.BEINGS, lexicon.MOODS),
        word(lexicon.VERBS, "buys"),
        phrase("my white chair", lexicon.THINGS, lexicon.COLOURS),
        word(lexicon.TIMES, "today"),
        negated=True,
        asked=False,
    )
    assert [say(statement, code) for code in lexicon.LANGUAGES] == [
        "Today this tired child does not buy my white chair.",
        "Heute kauft dieses müde Kind meinen weißen Stuhl nicht.",
        "Aujourd'hui, cet enfant fatigué n'achète pas ma chaise blanche.",
        "Hoy este niño cansado no compra mi silla blanca.",
        "Сегодня этот усталый ребёнок не покупает мой белый стул.",
    ]
    question = Meaning(
        phrase("the happy sister", lexicon.BEINGS, lexicon.MOODS, plural=True),
        word(lexicon.VERBS, "sees"),
        phrase("my red car", lexicon.THINGS, lexicon.COLOURS),
        None,
        negated=False,
        asked=True,
    )
    assert [say(question, code) for code in lexicon.LANGUAGES] == [
        "Do the happy sisters see my red car?",
        "Sehen die glücklichen Schwestern mein rotes Auto?",
        "Est-ce que les sœurs heureuses voient ma voiture rouge ?",
        "¿Las hermanas felices ven mi coche rojo?",
        "Счастливые сёстры видят мою красную машину?",
    ]


def test_the_test_sentences_are_unseen(tmp_path):
    write_corpus(tmp_path)
    for code in lexicon.LANGUAGES:
        test = set(toy.lines(tmp_path / f"test.{code}"))
        assert len(test) == 100
        assert test.isdisjoint(
            toy.lines(tmp_path / f"train.{code}") + toy.lines(tmp_path / f"valid.{code}")
        )
