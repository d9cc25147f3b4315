"""`raymt data check` finds faults in corpora, and held-out sets never leak into training."""

import json
import random
from collections import Counter

import numpy as np
import pytest
import samples
import toy
from hypothesis import given
from hypothesis import strategies as st

import raymt
from raymt import RaymtError
from raymt.data.held_out import keys_of, sentence_key, split
from raymt.data.token_store import TokenStore
from raymt.data.vocabulary import Vocabulary


def prose(count, seed=0):
    """Rows of 2 to 20 words."""
    chooser = random.Random(seed)
    rows = [chooser.choices(range(12), k=chooser.randint(2, 20)) for _ in range(count)]
    return [
        {code: " ".join(words[n] for n in row) for code, words in toy.WORDS.items()} for row in rows
    ]


def write(folder, name, rows, codes=("en", "de")):
    for code in codes:
        (folder / f"{name}.{code}").write_text("".join(f"{row[code]}\n" for row in rows))
    return {"path": str(folder / f"{name}.{{lang}}"), "languages": list(codes)}


def tree_of(folder, languages=("en", "de"), **data):
    return {"languages": list(languages), "output": str(folder / "run"), "data": data}


def test_pairs_are_counted_by_their_fate(tmp_path):
    rows = [row for row in prose(60) if len(row["en"]) > 30][:30]
    rows += [*rows[:2], {"en": "alone", "de": ""}, {"en": "one " * 300, "de": "eins " * 300}]
    path = samples.write("tsv", tmp_path, rows)
    with open(path, "a") as file:
        file.write("a\tstray\ttab\n")
    config = toy.save(tree_of(tmp_path, train=[path]), tmp_path / "config.yaml")
    (report,) = json.loads(toy.cli("data", "check", config, "--json").stdout)["corpora"]
    dropped = {"blank": 1, "too_long": 1, "malformed": 1}
    assert report["pairs"] == [
        {
            "languages": ["en", "de"],
            "read": 35,
            "kept": 32,
            "dropped": dropped,
            "duplicates": 2,
            "identical": 0,
        }
    ]
    assert report["languages"]["en"]["pieces"]["most"] == 300
    assert all(sample["en"] in [row["en"] for row in rows] for sample in report["samples"])
    shown = toy.cli("data", "check", config).stdout
    assert "1 too long" in shown
    assert "line 36" in shown
    assert not (tmp_path / "run").exists()


def test_a_leak_through_another_pair_is_reported_by_language(tmp_path):
    rows = [row for row in prose(200) if len(row["en"]) > 40]
    train = [write(tmp_path, "a", rows[:50]), write(tmp_path, "b", rows[50:100], ("en", "fr"))]
    test = [rows[100], rows[101] | {"fr": rows[60]["fr"].upper() + "!"}, rows[7]]
    tree = tree_of(
        tmp_path, ("en", "de", "fr"), train=train, test=[write(tmp_path, "t", test, ("de", "fr"))]
    )
    leaks = raymt.check_data(tree)["leaks"]
    assert [(leak["language"], leak["count"], leak["found_in"][-17:]) for leak in leaks] == [
        ("de", 1, f"{train[0]['path']}, line 8"[-17:]),
        ("fr", 1, "b.{lang}, line 11"),
    ]


def warnings_on(folder, rows, **data):
    return raymt.check_data(tree_of(folder, train=[write(folder, "train", rows)], **data))[
        "warnings"
    ]


def swap(rows):
    return [{"en": row["de"], "de": row["en"]} for row in rows]


@pytest.mark.parametrize(("start", "end"), [(300, 320), (260, 500), (0, 100)])
def test_a_swap_is_placed(tmp_path, start, end):
    rows = prose(500)
    rows[start:end] = swap(rows[start:end])
    (warning,) = warnings_on(tmp_path, rows)
    assert f"swapped from line {start + 1} to {end}." in warning


def test_a_corpus_swapped_throughout_shows_beside_another(tmp_path):
    valid = [write(tmp_path, "valid", [row for row in prose(80, seed=1) if len(row["en"]) > 40])]
    found = warnings_on(tmp_path, swap(prose(300)), valid=valid)
    assert "train.{lang}: en and de look swapped" in " ".join(found)


def shift(rows, start, end):
    """The German side loses a line, and gains one further down."""
    german = [row["de"] for row in rows]
    german.insert(end, german.pop(start))
    return [row | {"de": text} for row, text in zip(rows, german, strict=True)]


def places_in(warning):
    return [int(word.strip(",")) for word in warning.partition("about line ")[2].split()[:3:2]]


@pytest.mark.parametrize(("start", "end"), [(200, 260), (100, 499)])
def test_a_shift_is_placed(tmp_path, start, end):
    assert warnings_on(tmp_path, prose(500)) == []
    (warning,) = warnings_on(tmp_path, shift(prose(500), start, end))
    assert "de comes 1 earlier" in warning
    assert places_in(warning) == pytest.approx([start, end], abs=6)


def test_real_text_warns_only_when_it_is_spoiled(multi30k, tmp_path):
    rows = list(raymt.read_corpus(multi30k / "val.{lang}.gz", ["en", "de"]))
    assert warnings_on(tmp_path, rows) == []
    spoiled = shift(rows[:800], 300, 450) + swap(rows[800:830]) + rows[830:]
    swapped, shifted = warnings_on(tmp_path, spoiled)
    assert "from line 801 to 830" in swapped
    assert places_in(shifted) == pytest.approx([300, 450], abs=10)


def test_the_bases_vocabulary_is_measured_on_new_text(trained, tmp_path):
    rows = [row | {"de": row["uk"]} for row in prose(30)]
    found = raymt.check_data(
        tree_of(tmp_path, train=[write(tmp_path, "new", rows)]) | {"base": str(trained.folder)}
    )
    english, german = found["corpora"][0]["languages"].values()
    assert (english["vocabulary"], english["byte_pieces"]) == ("base", 0)
    assert german["byte_pieces"] > 80
    assert "the base model's de vocabulary lacks characters" in found["warnings"][-1]
    assert "encoding" not in found["warnings"][-1]


few = st.sampled_from(
    [f"{word}{end}" for word in "abcdefghijklmnopqrstuvwxyz" for end in ("", "!")]
)


@given(st.lists(st.lists(st.tuples(few, few), min_size=20, max_size=80), min_size=1, max_size=3))
def test_held_out_sets_share_no_sentence(corpora):
    pairs = [("en", "de"), ("en", "fr"), ("de", "fr")]
    rows = [[{a: [x], b: [y]} for x, y in own] for own, (a, b) in zip(corpora, pairs, strict=False)]
    counts = Counter(code for own in rows for code in own[0])
    sets = split(rows, ["valid", "test"], 5, language_counts=counts)
    valid, test = map(keys_of, sets.values())
    assert all(valid[code].isdisjoint(test.get(code, ())) for code in valid)
    assert 0 < len(sets["valid"]) <= 5 * len(corpora)
    assert split([own[::-1] for own in rows], ["valid", "test"], 5, language_counts=counts) == sets


def test_no_held_out_sentence_is_trained_on_through_any_pair(corpus, tmp_path):
    rows = list(raymt.read_corpus(corpus / "train.{lang}", ["en", "de", "fr"]))[:400]
    train = [samples.write("tmx", tmp_path, [{c: row[c] for c in ("en", "de")} for row in rows])]
    train.append(
        write(
            tmp_path, "other", [row | {"en": row["en"].title() + "."} for row in rows], ("en", "fr")
        )
    )
    tree = toy.brief(
        corpus, tmp_path / "run", data={"train": train, "hold_out": 10}, decode={"beam": 1}
    )
    run = raymt.train(tree)
    held = [
        json.loads(line)
        for name in ("valid", "test")
        for line in toy.lines(run.folder / f"held-out/{name}.jsonl")
    ]
    assert len(held) == 40

    plan = toy.plan_of(tree)
    for task in plan.tasks:
        vocabulary = Vocabulary.load(plan.vocabularies[task.source])
        store = TokenStore(plan.corpora[task.corpora[0][0]].source)
        tokens, lengths = store.padded(np.arange(store.rows))
        read = {
            sentence_key(vocabulary.decode(ids[:n].tolist()))
            for ids, n in zip(tokens, lengths, strict=True)
        }
        assert len(read) > 300
        assert read.isdisjoint(sentence_key(row[task.source]) for row in held if task.source in row)
    checked = raymt.check_data(tree)
    assert checked["leaks"] == []
    (pair,) = checked["corpora"][0]["pairs"]
    assert (pair["read"], list(pair["dropped"])) == (400, ["held_out"])
    assert raymt.evaluate(run)["directions"] == run.scores
    assert {row["lines"] for row in run.scores} == {10}


def test_too_little_to_hold_out_is_refused(tmp_path):
    with pytest.raises(RaymtError, match="too few different pairs"):
        raymt.plan(tree_of(tmp_path, train=[write(tmp_path, "a", prose(5))], hold_out=100))


def text_warnings(folder, rows, codes=("en", "de")):
    tree = tree_of(folder, codes, train=[write(folder, "train", rows, codes)])
    return [line for line in raymt.check_data(tree)["warnings"] if " text " in line]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda n, row: row["uk"], "is in Cyrillic script, and de is usually in Latn"),
        (lambda n, row: row["fr"], "looks like 'fr' and not de"),
        (lambda n, row: row["de" if n % 3 else "uk"], "is in two scripts: Latin, and Cyrillic"),
        (lambda n, row: f"{row['de']} .", "is tokenised"),
        (lambda n, row: row["de"].replace("eins", "ein &apos;s"), "has escapes"),
        (lambda n, row: row["de"].replace("sieben", "sie@@ ben"), "is split into BPE pieces"),
        (lambda n, row: row["de"].encode().decode("cp1252"), "is garbled in"),
    ],
)
def test_text_that_is_not_raw_or_not_its_language_is_named(tmp_path, spoil, message):
    rows = [row | {"de": spoil(number, row)} for number, row in enumerate(prose(100))]
    (warning,) = text_warnings(tmp_path, rows)
    assert f"the de text {message}" in warning


def test_a_corpus_with_its_scripts_swapped_shows_by_itself(tmp_path):
    rows = [{"zh": row["en"], "en": "你好吗"[: 1 + len(row["en"]) % 3]} for row in prose(30)]
    chinese, english = text_warnings(tmp_path, rows, ("zh", "en"))
    assert "the zh text is in Latin script" in chinese
    assert "en is usually in Latn" in english


def test_training_refuses_an_encoding_that_garbles_the_text(corpus, tmp_path):
    data = {"train": [{"path": "valid.{lang}", "encoding": "cp1252"}]}
    with pytest.raises(RaymtError, match=r"valid\.de is UTF-8, so reading it as cp1252"):
        raymt.train(toy.brief(corpus, tmp_path, languages=["en", "de"], data=data))
