"""Work in shards gives the bytes of one pass over the whole text, and goes on after a kill."""

import pickle
import random
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import toy
from hypothesis import given, settings
from hypothesis import strategies as st

from raymt.config.schema import Corpus
from raymt.data import shards, versions
from raymt.data.cache import DataCache
from raymt.data.cleaning.language import judge_of
from raymt.data.held_out import sentence_key
from raymt.data.readers.aligned import side_lines
from raymt.data.sampling import Reservoir, draws
from raymt.data.sides import Sides
from raymt.data.source import Source
from raymt.data.token_store import StoreWriter
from raymt.data.vocabulary import train_vocabulary
from raymt.records import HASHES

PIECES = ["one", "two", " ", "  ", "\r", "\u2028", "\ufeff", "\xa0", "два", "7", "<url>x</url>"]
LINES = st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), max_size=30)


class Pool:
    """Passes everything through pickle, as Ray does, and can be killed after some shards."""

    def __init__(self, survives=None):
        self.survives, self.done = survives, 0

    def takes(self, size):
        return True

    def map(self, job, pieces):
        for shard in pieces:
            if self.done == self.survives:
                raise KeyboardInterrupt
            self.done += 1
            yield pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(job))(shard)))


@pytest.fixture(scope="module")
def vocabulary():
    return train_vocabulary("en", [" ".join(toy.WORDS["en"])], 300, "bpe")


def cache_in(folder, pool=None, version=versions.NEWEST):
    return DataCache(folder, folder / "kept", version, pool)


def text_of(path, version=versions.NEWEST, format="lines", hidden=()):
    files = {"en": Source(path)}
    return Sides(Corpus(str(path)), files, version, format, hidden={"en": frozenset(hidden)}), "en"


@settings(max_examples=30)
@given(
    lines=LINES,
    ending=st.sampled_from(["", "\n", "\r\n"]),
    size=st.integers(1, 40),
    group=st.integers(1, 3),
    version=st.sampled_from([versions.FIRST, versions.NEWEST]),
    format=st.sampled_from(["lines", "tags"]),
)
def test_shards_of_any_size_give_one_passes_bytes(
    vocabulary, lines, ending, size, group, version, format
):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "text").write_bytes(("\n".join(lines) + ending).encode())
        text, judge = (
            text_of(folder / "text", version, format, {"two"}),
            judge_of("en", True, False),
        )
        whole = list(side_lines(Source(folder / "text"), "utf-8", format == "tags", version))
        held = [row for row, line in enumerate(whole) if sentence_key(line) == "two"]
        whole = ["" if row in held else line for row, line in enumerate(whole)]
        writer = StoreWriter(folder / "expected", len(vocabulary))
        writer.add(vocabulary.encode(whole))
        writer.finish(held)
        marks = toy.files_of(cache_in(folder / "one", None, version).marks(text, judge))

        cache = cache_in(folder / "many", Pool(), version)
        with (
            mock.patch.multiple(shards, SHARD=size, _GROUP=group),
            mock.patch("raymt.data.cache.train_vocabulary", return_value=vocabulary) as train,
        ):
            store = toy.files_of(cache.store(text, vocabulary))
            assert toy.files_of(cache.marks(text, judge)) == marks
            assert cache.estimated_tokens(text) == sum(len(x) + len(x.encode()) for x in whole) / 8
            cache.vocabulary("en", [text], 300, "bpe", ())
        assert train.call_args.args[1] == list(filter(None, whole))
        del store[HASHES]
        assert store == toy.files_of(folder / "expected")


@given(size=st.integers(1, 40), counts=st.lists(st.integers(0, 700), max_size=6))
def test_the_sample_is_that_of_the_plain_algorithm(size, counts):
    reservoir, chooser, expected, seen = Reservoir(size), random.Random(0), [], 0
    for count in counts:
        reservoir.add(lines := list(map(str, range(seen, seen + count))))
        for line in lines:
            if (seen := seen + 1) <= size:
                expected.append(line)
            elif (slot := chooser.randrange(seen)) < size:
                expected[slot] = line
    assert reservoir.lines == expected


@pytest.mark.parametrize("first", [500_001, 2**31 - 50, 2**32 - 50])
def test_the_draws_are_pythons_for_billions_of_lines(first):
    chooser, plain, drawn = random.Random(0), random.Random(0), []
    while len(drawn) < 5000:
        drawn += draws(chooser, first + len(drawn), 5000 - len(drawn)).tolist()
    assert drawn == [plain.randrange(first + number) for number in range(5000)]


@pytest.mark.parametrize("damage", [None, "cut short", "changed"])
def test_finished_shards_outlive_a_kill(corpus, vocabulary, tmp_path, monkeypatch, damage):
    monkeypatch.setattr(shards, "SHARD", 1000)
    text, undisturbed = text_of(corpus / "train.en"), Pool()
    expected = toy.files_of(cache_in(tmp_path / "whole", undisturbed).store(text, vocabulary))
    with pytest.raises(KeyboardInterrupt):
        cache_in(tmp_path / "killed", Pool(survives=5)).store(text, vocabulary)
    (fourth,) = tmp_path.glob("killed/*/shards/*/*-3.npz")
    content = bytearray(fourth.read_bytes())
    content[300] ^= damage == "changed"
    fourth.write_bytes(content[:-30] if damage == "cut short" else content)

    resumed = Pool()
    assert toy.files_of(cache_in(tmp_path / "killed", resumed).store(text, vocabulary)) == expected
    assert resumed.done == undisturbed.done - (3 if damage else 5) > 0
    assert not list(tmp_path.glob("*/*/shards/*"))
