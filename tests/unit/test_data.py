"""Vocabularies, corpora and batches."""

import math
import random
import shutil

import numpy as np
import pytest
import toy
from hypothesis import given
from hypothesis import strategies as st

import raymt
from raymt import RaymtError
from raymt.data.batching import BatchStream, corrupt
from raymt.data.pairs import PairIndex, Pairs, RowFilter, write_index
from raymt.data.token_store import StoreWriter, TokenStore
from raymt.data.vocabulary import DEFAULT_IDS, FIRST_TAG, train_vocabulary
from raymt.planning.corpora import Corpora
from raymt.planning.run_config import read_run_config


@pytest.mark.parametrize("kind", ["bpe", "unigram", "word"])
def test_the_size_is_a_ceiling_and_no_character_is_lost(kind):
    vocabulary = train_vocabulary("en", [f"line number {i}" for i in range(20)], 32_000, kind)
    assert len(vocabulary) < 1000
    for text in ("Ŋa 鹅 🙂", "5 m²", "好，走吗？", "a\u200db\u200cc", "<unk> <s> a\u00a0b"):
        assert vocabulary.decode(vocabulary.encode([text])[0]) == text


@pytest.mark.parametrize("size", [5, 300])
def test_a_size_that_is_too_small_names_one_that_works(size):
    text = [
        "".join(chr(0x4E00 + i) for i in range(start, start + 20)) for start in range(0, 600, 20)
    ]
    with pytest.raises(RaymtError, match="too small for zh") as caught:
        train_vocabulary("zh", text, size, "bpe")
    least = int(str(caught.value).split()[-1].rstrip("."))
    assert len(train_vocabulary("zh", text, least, "bpe")) == least
    with pytest.raises(RaymtError):
        train_vocabulary("zh", text, least - 1, "bpe")


def test_tags_have_fixed_ids_that_text_cannot_produce():
    vocabulary = train_vocabulary("en", ["a b c"], 500, "bpe", tags=["en", "de"])
    assert vocabulary.pieces[FIRST_TAG + 1] == "<2de>"
    assert FIRST_TAG + 1 not in vocabulary.encode(["<2de>"])[0]


def plan_of(folder, texts, **data):
    for code, text in texts.items():
        (folder / f"train.{code}").write_text(text)
    tree = toy.brief(folder, folder / "run", languages=list(texts), data=data)
    return {(row["source"], row["target"]): row for row in raymt.plan(tree)["directions"]}


def test_sides_of_different_length_are_refused(tmp_path):
    with pytest.raises(RaymtError, match=r"train.en has 3 lines, but .*train.de has 2"):
        plan_of(tmp_path, {"en": "a\nb\nc\n", "de": "x\ny\n"})


def test_a_trailing_blank_line_does_not_hide_a_lost_one(tmp_path):
    with pytest.raises(RaymtError, match="must match"):
        plan_of(tmp_path, {"en": "a\nb\nc\n\n", "de": "x\nz\n\n"})


def test_trailing_blank_lines_are_no_mismatch(tmp_path):
    assert plan_of(tmp_path, {"en": "a\nb", "de": "x\ny\n\n \n"})["en", "de"]["pairs"] == 2


def test_a_bad_line_costs_only_its_own_pairs(tmp_path):
    texts = {"en": "a\nb\nc\nd\n", "de": f"a\n\n{'c ' * 400}\n{'d ' * 40}\n", "fr": "a\nb\nc\nd\n"}
    rows = plan_of(tmp_path, texts)
    assert rows["en", "de"]["pairs"] == 1
    assert rows["de", "fr"]["dropped"] == {"blank": 1, "too_long": 1, "length_ratio": 1}
    assert rows["en", "fr"]["pairs"] == 4


def test_a_direction_left_empty_is_an_error(tmp_path):
    with pytest.raises(RaymtError, match=r"en-de has no usable pair \(2 blank\)"):
        plan_of(tmp_path, {"en": "a\n\n", "de": "\nb\n"})


def test_a_language_without_data_is_an_error(corpus, tmp_path):
    with pytest.raises(RaymtError, match="No corpus has text in 'xx'"):
        raymt.plan(toy.brief(corpus, tmp_path, languages=["en", "de", "xx"]))


def test_the_cache_goes_by_content(corpus, tmp_path):
    def stores(root):
        tree = toy.brief(root, tmp_path / "run", data={"cache": str(tmp_path / "cache")})
        toy.plan_of(tree)
        return {p: p.stat().st_mtime_ns for p in tmp_path.glob("cache/*/tokens/*/tokens")}

    first = stores(corpus)
    assert len(first) == 3  # once for each language, not for each direction
    moved = shutil.copytree(corpus, tmp_path / "moved", ignore=shutil.ignore_patterns("cache"))
    assert stores(moved) == first
    (moved / "train.de").write_text((moved / "train.de").read_text().replace("eins", "sein"))
    assert len(stores(moved)) == 4


def test_a_fraction_is_seeded_and_the_rest_is_monolingual(corpus, tmp_path):
    def rows(seed):
        data = {"train": [{"path": "train.{lang}", "fraction": 0.1}]}
        tree = toy.brief(corpus, tmp_path, data=data, train={"seed": seed})
        corpora = Corpora(read_run_config("train", tree, ()))
        parts = [*map(corpora.parallel, [("en", "de"), ("fr", "de")]), corpora.text("de", True)]
        return [set(PairIndex(part.pairs).rows[:].tolist()) for (part,) in parts]

    kept, other_pair, rest = rows(1)
    assert 110 < len(kept) < 190
    assert kept == other_pair == set(range(1500)) - rest
    assert rows(1)[0] == kept != rows(2)[0]


def stream_of(folder, lengths, budget, max_padding=0.05):
    """Row i holds the token 10 + i on both sides."""
    pairs = Pairs(folder / "a", folder / "b", folder / "index")
    for side, path in enumerate((pairs.source, pairs.target)):
        writer = StoreWriter(path)
        writer.add([[10 + i] * pair[side] for i, pair in enumerate(lengths)])
        writer.finish()
    write_index(
        pairs.index, TokenStore(pairs.source), TokenStore(pairs.target), RowFilter(budget, 99)
    )
    return BatchStream(pairs, budget, 1, max_padding)


def padding(batches):
    sides = [side for batch in batches for side in (batch.source, batch.target)]
    return 1 - sum(map(np.count_nonzero, sides)) / sum(side.size for side in sides)


@given(st.integers(1, 400), st.integers(1, 40), st.integers(41, 600), st.integers(0, 3))
def test_an_epoch_has_every_pair_once_within_budget(
    tmp_path_factory, count, longest, budget, epoch
):
    chooser = random.Random(count)
    lengths = [(chooser.randint(1, longest), chooser.randint(1, longest)) for _ in range(count)]
    stream = stream_of(tmp_path_factory.mktemp("pairs"), lengths, budget)
    batches = [stream.batch(epoch * len(stream) + i) for i in range(len(stream))]
    assert padding(batches) <= 0.05 + 1e-9
    seen = []
    for batch in batches:
        assert max(batch.source.size, batch.target.size) <= budget
        for source, target in zip(batch.source.tolist(), batch.target.tolist(), strict=True):
            seen.append(row := source[0] - 10)
            assert target[0] == source[0]
            assert (source.index(DEFAULT_IDS.eos_id), target.index(DEFAULT_IDS.eos_id)) == lengths[
                row
            ]
    assert sorted(seen) == list(range(count))


def test_a_small_corpus_fills_its_batches_if_it_may_pad_more(tmp_path):
    chooser = random.Random(1)
    sources = [1 + int(chooser.expovariate(1 / 8)) for _ in range(600)]
    lengths = [(n, max(1, n + chooser.randint(-3, 3))) for n in sources]
    epochs = {}
    for limit in (0.05, 0.15):
        (folder := tmp_path / str(limit)).mkdir()
        stream = stream_of(folder, lengths, 300, limit)
        epochs[limit] = [stream.batch(i) for i in range(len(stream))]
        assert padding(epochs[limit]) <= limit
    assert len(epochs[0.15]) < 0.6 * len(epochs[0.05])


def test_epochs_group_rows_differently(tmp_path):
    stream = stream_of(tmp_path, [(4, 4)] * 200, 50)
    epochs = [
        {frozenset(stream.rows(e * len(stream) + i)) for i in range(len(stream))} for e in (0, 1)
    ]
    assert epochs[0] != epochs[1]


def test_rows_follow_the_permutation_that_stored_runs_resume_on(tmp_path):
    chooser = random.Random(0)
    lengths = [(chooser.randint(1, 9), chooser.randint(1, 9)) for _ in range(300)]
    stream = stream_of(tmp_path, lengths, 60)
    index = PairIndex(Pairs(tmp_path / "a", tmp_path / "b", tmp_path / "index"))
    for epoch in (2, 0):
        slots = []
        for length_class, size in enumerate(index.classes[:, 2].tolist()):
            generator = np.random.default_rng([1, epoch, length_class + 1])
            stride, shift = generator.integers(size, size=2).tolist()
            while math.gcd(stride, size) != 1:
                stride += 1
            slots += (len(slots) + (np.arange(size) * stride + shift) % size).tolist()
        order = np.random.default_rng([1, epoch]).permutation(len(stream)).argsort()
        actual = np.concatenate([stream.rows(epoch * len(stream) + n) for n in order.tolist()])
        assert actual.tolist() == index.rows[np.array(slots)].tolist()


@pytest.mark.parametrize("rows", [[[5, 6, 7], [], [8]], [[], []]])
def test_padded_reads_blank_rows_and_the_last_row(tmp_path, rows):
    writer = StoreWriter(tmp_path)
    writer.add(rows)
    writer.finish()
    tokens, lengths = TokenStore(tmp_path).padded(np.arange(len(rows)), pad_id=1)
    width = max(map(len, rows)) + 1
    assert tokens.tolist() == [row + [1] * (width - len(row)) for row in rows]
    assert lengths.tolist() == list(map(len, rows))


def test_real_batches_are_full_and_tight(multi30k, tmp_path):
    data = {"root": str(multi30k), "train": ["train.{lang}.gz"]}
    tree = {"languages": ["en", "cs"], "output": str(tmp_path / "run"), "data": data}
    stream = BatchStream(next(iter(toy.plan_of(tree).corpora.values())), 1000, seed=1)
    batches = [stream.batch(i) for i in range(len(stream))]
    assert padding(batches) <= 0.05
    assert np.mean([max(batch.source.size, batch.target.size) for batch in batches]) > 950


def test_noise_moves_and_masks_pieces_but_not_the_end():
    tokens = np.array([[*range(10, 50), DEFAULT_IDS.eos_id, 0, 0]] * 20)
    noisy = corrupt(tokens, seed=1)
    assert (noisy[:, 40:] == tokens[:, 40:]).all()
    assert 0.1 < (noisy[:, :40] == 1).mean() < 0.3
    moves = np.abs(noisy - tokens)[noisy > 9]
    assert 0 < moves.max() <= 3
