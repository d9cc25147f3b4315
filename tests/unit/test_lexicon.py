"""The lexicon start: word alignment, the spanning tree, and the embeddings that result."""

import pytest
import torch
import toy
from hypothesis import given
from hypothesis import strategies as st

from raymt.data import cache, lexicon
from raymt.model.parameters import load_tensors
from raymt.planning.islands import connected
from raymt.planning.lexicon_start import spanning_tree, write_lexicon_starts
from raymt.planning.prepare import prepare
from raymt.planning.run_config import read_run_config


def started(tree):
    """Return the prepared run, and its embeddings' first weights by module."""
    prepared = prepare(read_run_config(None, tree, ()))
    files = write_lexicon_starts(prepared)
    return prepared, {name: load_tensors(path)["table"] for name, path in files.items()}


def word_vectors(prepared, code, table):
    vocabulary = prepared.corpora.vocabulary(prepared.plan.architecture.vocabulary(code))
    return torch.stack([table[ids].mean(0) for ids in vocabulary.encode(toy.WORDS[code])])


def assert_aligned(a, b):
    similarities = torch.cosine_similarity(a[:, None], b[None], dim=2)
    assert similarities.argmax(1).tolist() == list(range(12))
    assert similarities.diagonal().min() > 0.6


def test_the_ends_of_a_chain_start_alike_across_scripts_from_200_pairs(corpus, tmp_path):
    chain = ["de", "en", "fr", "uk"]
    corpora = [
        {"path": "train.{lang}", "languages": chain[i : i + 2], "fraction": 200 / 1500}
        for i in range(3)
    ]
    prepared, tables = started(
        toy.brief(corpus, tmp_path, languages=chain, data={"train": corpora})
    )
    assert_aligned(*(word_vectors(prepared, c, tables[f"embedding/{c}"]) for c in ("de", "uk")))
    for table in tables.values():
        torch.testing.assert_close(table.norm(dim=1), torch.ones(len(table)))


@pytest.mark.parametrize("architecture", ["shared", "pairwise", "cpg"])
def test_every_architecture_starts_so(corpus, tmp_path, architecture):
    prepared, tables = started(toy.brief(corpus, tmp_path, model={"architecture": architecture}))
    halves = prepared.plan.architecture.halves(("de", "fr"))
    both = zip(("de", "fr"), halves, strict=True)
    assert_aligned(*(word_vectors(prepared, code, tables[half.embedding]) for code, half in both))


def test_a_language_without_pairs_leaves_a_joint_vocabulary_its_start(corpus, tmp_path):
    data = {
        "train": [{"path": "train.{lang}", "languages": ["en", "de"]}],
        "mono": [{"path": "train.{lang}", "languages": ["fr"]}],
    }
    changes = {"model": {"architecture": "shared"}, "train": {"autoencode": True}, "data": data}
    prepared, tables = started(toy.brief(corpus, tmp_path, **changes))
    (table,) = tables.values()
    assert_aligned(*(word_vectors(prepared, code, table) for code in ("en", "de")))


def test_a_new_language_starts_at_its_partners_trained_embedding(trained, corpus, tmp_path):
    tree = toy.brief(corpus, tmp_path, base=str(trained.folder), languages=["de", "uk"])
    prepared, tables = started(tree)
    assert list(tables) == ["embedding/uk"]
    old = prepared.run.base.tensors("embedding/de")["table"]
    new = tables["embedding/uk"]
    assert_aligned(word_vectors(prepared, "uk", new), word_vectors(prepared, "de", old))


def test_the_sample_is_bounded_and_its_lexicon_is_cached(corpus, tmp_path, monkeypatch):
    tree = toy.brief(corpus, tmp_path / "run", data={"cache": str(tmp_path / "cache")})
    corpora, cells, original = prepare(read_run_config(None, tree, ())).corpora, [], lexicon._cells
    monkeypatch.setattr(lexicon, "_cells", lambda a, b: cells.append(a @ b) or original(a, b))
    first = corpora.lexicon(("de", "en"), 3000)
    assert cells == [pytest.approx(3000, rel=0.1)]
    monkeypatch.setattr(cache, "learn_lexicon", None)
    assert corpora.lexicon(("de", "en"), 3000).counts.tolist() == first.counts.tolist()


CODES = st.sampled_from("abcdefgh")
SIZES = st.dictionaries(
    st.tuples(CODES, CODES).filter(lambda pair: pair[0] != pair[1]), st.integers(1, 10**7)
)


@given(SIZES, st.sets(CODES))
def test_the_tree_spans_the_pairs_from_as_few_roots_as_it_can(sizes, known):
    parents = spanning_tree(sizes, known)
    order = list(parents)
    for code, parent in parents.items():
        if parent:
            assert (code, parent) in sizes or (parent, code) in sizes
            assert order.index(parent) < order.index(code)
    for group in connected(sizes):
        roots = {code for code in group if parents[code] is None}
        assert roots == known & set(group) if known & set(group) else len(roots) == 1


def test_two_large_corpora_make_a_better_path_than_a_small_one():
    sizes = {("en", "de"): 10**6, ("en", "fr"): 10**6, ("de", "hsb"): 10**5, ("en", "hsb"): 100}
    assert spanning_tree(sizes, ()) == {"en": None, "de": "en", "fr": "en", "hsb": "de"}
