"""The augmenter on batches in which each target is a copy of its source."""

import random
from collections import Counter

import numpy as np
import pytest

from raymt.data import stand_ins
from raymt.data.augmentation import Alignment, Augmenter
from raymt.data.batching import Batch, pad
from raymt.data.casing import Casing
from raymt.data.lexicon import Lexicon
from raymt.data.stand_ins import CLOSERS, HINT, OPENERS
from raymt.data.vocabulary import DEFAULT_IDS, SpecialIds, Vocabulary, train_vocabulary
from raymt.data.words import WordLinker, Words

WORDS = "apple bridge candle dragon engine forest garden harbour island jacket".split()
LINES = [" ".join(random.Random(n).sample(WORDS, 3 + n % 6)) + "." for n in range(50)]
PROMPTED_IDS = SpecialIds(pad_id=2, unk_id=1, bos_id=0, eos_id=3, prompt=(4, 5))


@pytest.fixture(scope="module")
def vocabulary() -> Vocabulary:
    return train_vocabulary("text", LINES, 500, "bpe")


def create_augmenter(vocabulary: Vocabulary, share: float) -> Augmenter:
    words, pieces = (Words(vocabulary),) * 2, np.unique(np.concatenate(vocabulary.encode(LINES)))
    linker = WordLinker(Lexicon(pieces, pieces, np.full(len(pieces), 0.9)), words)
    return Augmenter(words, Casing(vocabulary, "en"), linker, share, 100)


def create_batch(vocabulary: Vocabulary, ids: SpecialIds = DEFAULT_IDS) -> Batch:
    sentences = vocabulary.encode(LINES)
    return Batch(pad(sentences, ids), pad(sentences, ids), ids, ids)


def read_sentences(tokens: np.ndarray, ids: SpecialIds = DEFAULT_IDS) -> list[list[int]]:
    return [row[len(ids.prompt) : row.index(ids.eos_id)] for row in tokens.tolist()]


def test_the_result_depends_only_on_the_batch_and_the_seed(vocabulary: Vocabulary) -> None:
    batch, augmenter = create_batch(vocabulary), create_augmenter(vocabulary, 0.5)
    results = {seed: augmenter.augment(batch, seed) for seed in range(10)}
    for seed in reversed(results):
        expected = create_augmenter(vocabulary, 0.5).augment(create_batch(vocabulary), seed)
        assert np.array_equal(results[seed].source, expected.source)
        assert np.array_equal(results[seed].target, expected.target)


@pytest.mark.parametrize("ids", [DEFAULT_IDS, PROMPTED_IDS])
@pytest.mark.parametrize("share", [0.02, 1.0])
def test_the_result_is_exactly_as_wide_as_its_longest_row(
    vocabulary: Vocabulary, ids: SpecialIds, share: float
) -> None:
    augmenter, tokens = create_augmenter(vocabulary, share), pad(vocabulary.encode(LINES[:3]), ids)
    for seed in range(60):
        result = augmenter.augment(Batch(tokens, tokens, ids, ids), seed)
        for side in (result.source, result.target):
            assert side.dtype == np.int64
            assert np.array_equal(side, pad(read_sentences(side, ids), ids))


def test_spans_match_and_nest_and_kinds_have_their_shares(vocabulary: Vocabulary) -> None:
    batch, augmenter = create_batch(vocabulary), create_augmenter(vocabulary, 0.5)
    counts: Counter[str] = Counter()
    for seed in range(100):
        result = augmenter.augment(batch, seed)
        if len(result.source) < len(LINES):
            continue
        sources, targets = (
            map(vocabulary.decode, read_sentences(side)) for side in (result.source, result.target)
        )
        for line, source, target in zip(LINES, sources, targets, strict=True):
            characters, stack = stand_ins.STAND_IN.findall(source), []
            counts["rows"] += 1
            counts["spans"] += bool(characters)
            counts["no_stop"] += target == line[:-1]
            counts["typo"] += target == line and not characters and source.lower() != line
            assert source == target or not characters or HINT in characters
            for character in characters:
                counts["nested"] += bool(stack) and character in OPENERS
                if character in OPENERS:
                    stack.append(character)
                elif character in CLOSERS:
                    assert stack.pop() == OPENERS[CLOSERS.index(character)]
            assert not stack
    assert counts["nested"]
    assert 0.2 < counts["spans"] / counts["rows"] < 0.32  # not every sentence has an anchor
    for kind in ("no_stop", "typo"):
        assert counts[kind] / counts["rows"] == pytest.approx(0.5 * 0.13, abs=0.012)


def test_a_phrase_is_found_only_if_no_link_leaves_it() -> None:
    alignment = Alignment([0, 1, 2, 4, 6], [0, 2, 1, 9, 12])
    assert alignment.find_phrase(1, 3, 0, 4, "pair") == (1, 3, 1, 3, "pair")
    assert alignment.find_phrase(0, 1, 0, 4, "pair") is None  # encloses the target of word 2
    assert alignment.find_phrase(1, 4, 0, 4, "pair") is None  # the target is too long
    assert alignment.find_phrase(3, 6, 4, 5, "pair") == (6, 7, 12, 13, "pair")  # the next sentence
