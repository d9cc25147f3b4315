"""Word boundaries, word-level encoding and word links."""

import random

import numpy as np
import pytest

from raymt.data.batching import pad
from raymt.data.lexicon import Lexicon
from raymt.data.typos import with_typo
from raymt.data.vocabulary import DEFAULT_IDS, Vocabulary, train_vocabulary
from raymt.data.words import WordLinker, Words

LINES = ["the red dog runs.", "der rote Hund läuft, schnell.", "two young dogs play ball"]
UNSEEN_LINES = ["the Ærø dog, žlutý", "ž", "a 猫 runs", "red-dog's ball!"]


def train_words(kind: str) -> Words:
    return Words(train_vocabulary("text", LINES * 20, 400, kind))


def encode_words(vocabulary: Vocabulary, text: str) -> list[int]:
    return [vocabulary.pieces.index("\u2581" + word) for word in text.split()]


@pytest.mark.parametrize("kind", ["bpe", "unigram", "char", "word"])
def test_word_level_coding_matches_the_vocabulary(kind: str) -> None:
    words, chooser = train_words(kind), random.Random(0)
    for line in LINES + UNSEEN_LINES:
        ids = words.vocabulary.encode([line])[0]
        assert words.decode(ids) == line
        for text in (line, line.upper(), with_typo(line, chooser), line + " dog"):
            expected = words.vocabulary.encode([text])[0]
            assert words.encode(text) == expected
            assert words.reencode(ids, line, text) == expected


def test_bounds_keep_multibyte_letters_in_their_word() -> None:
    words = train_words("bpe")
    ids = words.vocabulary.encode(["the Ærø dog, žlutý"])[0]
    texts = [words.decode(word) for word in words.split(ids)]
    assert texts == ["the", "Ærø", "dog", ",", "žlutý"]
    assert words.bounds([]) == [0]


def test_segment_matches_the_bounds_of_each_row() -> None:
    words, chooser = train_words("bpe"), random.Random(0)
    sentences = words.vocabulary.encode(LINES + UNSEEN_LINES)
    sentences += [chooser.choices(range(4, len(words.vocabulary)), k=n) for n in range(1, 12)]
    segmentation = words.segment(pad(sentences), DEFAULT_IDS.eos_id)
    for first, ids in zip(segmentation.word_indices[:, 0].tolist(), sentences, strict=True):
        expected = words.bounds(ids)
        assert segmentation.columns[first : first + len(expected)] == expected


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("red dog", "Hund rote", [(0, 1), (1, 0)]),
        ("dog the dog", "Hund der der Hund", [(0, 0), (2, 3)]),  # nearest to the diagonal
        ("young dog", "Hund", [(0, 0), (1, 0)]),  # a compound
        ("young the dog", "Hund", [(2, 0)]),  # not adjacent
        ("ball dog", "Hund", [(1, 0)]),  # too weak for a second link
        ("the", "der", []),
    ],
)
def test_links_are_competitive_and_stay_in_their_row(
    source: str, target: str, expected: list[tuple[int, int]]
) -> None:
    words = train_words("bpe")
    vocabulary = words.vocabulary
    lexicon = Lexicon(
        np.array(encode_words(vocabulary, "red dog young ball")),
        np.array(encode_words(vocabulary, "rote Hund Hund Hund")),
        np.array([0.9, 0.9, 0.21, 0.1]),
    )
    sources, targets = (
        words.segment(pad(vocabulary.encode(lines)), DEFAULT_IDS.eos_id)
        for lines in (["red dog", source], ["der", target])
    )
    links = WordLinker(lexicon, (words, words)).link(sources, targets)
    actual = zip(
        (links.sources - sources.word_indices[1, 0]).tolist(),
        (links.targets - targets.word_indices[1, 0]).tolist(),
        strict=True,
    )
    assert list(actual) == expected
