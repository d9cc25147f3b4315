"""Growing a vocabulary of each kind."""

from functools import cache

import pytest
import toy
from hypothesis import given
from hypothesis import strategies as st

from raymt.data.vocabulary import train_vocabulary
from raymt.data.vocabulary_growth import grow_vocabulary, old_spellings

KINDS = ["bpe", "unigram", "word"]
words = st.text("einsöжщ字😀.1", min_size=1, max_size=20)


@cache
def old_of(kind):
    return train_vocabulary("de", [" ".join(toy.WORDS["de"])] * 20, 400, kind)


@given(
    st.sampled_from(KINDS), st.lists(st.lists(words, min_size=1).map(" ".join)), st.integers(1, 40)
)
def test_old_ids_stay_and_any_text_is_spelled_back(kind, lines, most):
    old = old_of(kind)
    grown = grow_vocabulary(old, lines * 2, most)
    assert grown.pieces[: len(old)] == old.pieces
    assert len(set(grown.pieces)) == len(grown) <= len(old) + most
    assert list(map(grown.decode, grown.encode(lines))) == lines
    for piece, ids in zip(grown.pieces[len(old) :], old_spellings(old, grown), strict=True):
        assert old.decode(ids) == piece.lstrip("\u2581")


@pytest.mark.parametrize("kind", KINDS)
def test_a_common_new_word_becomes_one_piece_and_old_words_stay_as_they_were(kind):
    old = old_of(kind)
    grown = grow_vocabulary(old, ["eins щука Quark"] * 9, 100)
    assert list(map(len, grown.encode(["щука", "Quark"]))) == [1, 1]
    assert grown.encode(["sieben zwölf"]) == old.encode(["sieben zwölf"])
