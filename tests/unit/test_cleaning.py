"""The rules of data.clean, what they leave for training, and how they are reported."""

import dataclasses
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import toy

import raymt
from raymt import RaymtError
from raymt.cli.views.planning import show_data_report
from raymt.data.cleaning import duplicates, verdicts
from raymt.data.cleaning.language import judge_of
from raymt.data.cleaning.numbers import disagree, number_bits
from raymt.data.pairs import PairIndex
from raymt.data.vocabulary import Vocabulary
from raymt.planning.corpora import Corpora
from raymt.planning.prepare import prepare
from raymt.planning.run_config import read_run_config

VALID = ("A girl is reading a book in the garden.", "Ein Mädchen liest ein Buch im Garten.")
# Each pair, after the rule that drops it.
PAIRS = [
    (None, "Two dogs are running across the meadow.", "2 Hunde rennen über die Wiese."),
    (None, "The house costs 250,000 euros.", "Das Haus kostet 250.000 Euro."),
    ("duplicates", "two dogs are running across the meadow", "2 Hunde rennen über die Wiese!"),
    (None, "Two dogs are running across the meadow.", "Zwei Hunde laufen über die Wiese."),
    ("overlap", "A girl is reading a book, in the garden", "Das Mädchen liest im Garten."),
    ("copies", "The man is riding his red bicycle.", "The man is riding his red bicycle."),
    ("script", "The children play in the street.", "Дети играют на улице."),
    ("blank", "", "Niemand hat diesen Satz übersetzt."),
    ("numbers", "There are 14 people on the bus.", "Im Bus sitzen 37 Leute."),
    (None, "The woman is cooking soup.", "Die Frau kocht eine Suppe."),
    ("language", "An old man sits on a bench.", "Un vieil homme est assis sur un banc du parc."),
]
KEPT = [row for row, (rule, _, _) in enumerate(PAIRS) if not rule]


def write(folder, name, pairs, codes=("en", "de")):
    for code, lines in zip(codes, zip(*pairs, strict=True), strict=True):
        (folder / f"{name}.{code}").write_text("\n".join(lines) + "\n", encoding="utf-8")


@pytest.fixture
def noisy(tmp_path):
    write(tmp_path, "train", [pair[1:] for pair in PAIRS])
    write(tmp_path, "valid", [VALID])
    return toy.config(tmp_path, tmp_path / "run", languages=["en", "de"], data={"clean": "all"})


def corpora_of(tree, *overrides):
    return Corpora(read_run_config("train", tree, overrides))


def rows_of(parts):
    return [sorted(PairIndex(part.pairs).rows[:].tolist()) for part in parts]


@pytest.mark.parametrize(
    ("first", "second", "conflict"),
    [
        ("two dogs", "2 Hunde", False),
        ("two dogs and 3 cats", "2 Hunde und 3 Katzen", False),
        ("1,234 or 1,234,567.89", "1.234 oder 1 234 567,89", False),
        ("1234567", "12,34,567", False),
        ("in 1987", "في ١٩٨٧", False),
        ("3.25", "३.२५", False),
        ("27", "２７", False),
        ("at 5:30 pm", "um 17.30 Uhr", False),
        ("the 1990s", "die 90er", False),
        ("12 March 2021", "12.03.2021", False),
        ("1.5 million", "150万", False),
        ("14 people", "37 Leute", True),
        ("in 1987", "في ١٩٨٨", True),
        ("3 of 1,234", "3 von 1.243", True),
    ],
)
def test_numbers_disagree_only_if_no_spelling_explains_it(first, second, conflict):
    a, b = (np.array(number_bits(line), np.uint64) for line in (first, second))
    assert disagree(*a, *b) == disagree(*b, *a) == conflict


@pytest.mark.parametrize(
    ("language", "line", "fault"),
    [
        ("de", "The children are playing football in the street.", "language"),
        ("deu_Latn", "The children are playing football in the street.", "language"),
        ("de", "Hallo!", None),
        ("en", "Hug me.", None),
        ("es", "Abrázame.", None),
        ("de", "12:30 – 14:00", None),
        ("de", "Siehe https://example.org/the-children-are-playing-in-the-street", None),
        ("ru", "The children are playing.", "script"),
        ("ru", "Установите Microsoft Visual Studio Code for Windows with the installer", None),
        ("ru", "Діти грають у футбол на вулиці біля своєї школи щодня.", "language"),
        ("ru-Latn", "Deti igrayut v futbol na ulitse.", None),
        ("hi", "The children are playing.", "script"),
        ("zh", "兩個孩子在街上踢足球。", None),
        ("ja", "子供たちがサッカーをしている。", None),
        ("en", "两个孩子在街上踢足球。", "script"),
        ("sr", "Deca igraju fudbal na ulici ispred škole.", None),
        ("sr-Cyrl", "Deca igraju fudbal na ulici ispred škole.", "script"),
        ("bs", "Tisuće navijača putovale su vlakom tijekom siječnja u Zagreb.", None),
        ("hsb", "Dźěći hrajkaja na dróze před šulu kopańcu.", None),
        ("hsb", "Дети играют на улице.", "script"),
        ("l001", "Дети играют на улице.", None),
    ],
)
def test_a_lines_script_and_language(language, line, fault):
    assert judge_of(language, True, True).fault(line) == fault


def test_an_html_escape_is_read_as_its_character(noisy, tmp_path):
    rows = [
        ("It&#39;s my iPhone.", "Это мой iPhone."),
        ("It&#39;s raining.", "Идёт дождь."),
        ("Это мой дом.", "Это наш дом."),
        ("&#" + "1" * 5000 + ";", "Число."),
    ]
    escaped = [[side.encode("ascii", "xmlcharrefreplace").decode() for side in row] for row in rows]
    write(tmp_path, "train", escaped, ("en", "ru"))
    cleaning = corpora_of(noisy, "languages=[en,ru]", "data.valid=null").cleaning
    cleaning.verdicts(0, ("en", "ru"))
    assert [(x["rule"], x["row"]) for x in cleaning.report()[0]["samples"]] == [("script", 3)]


def test_each_rule_drops_its_pairs_in_both_directions(noisy):
    corpora = corpora_of(noisy)
    for direction in (("en", "de"), ("de", "en")):
        (part,) = corpora.parallel(direction)
        assert rows_of([part]) == [KEPT]
        assert part.dropped == {rule: 1 for rule, _, _ in PAIRS if rule}
    # Neither the vocabulary nor a monolingual task sees a line that is dropped on its own.
    assert "и" not in "".join(Vocabulary.load(corpora.vocabulary_files["de"]).pieces)
    assert rows_of(corpora.text("de")) == [[0, 1, 2, 3, 4, 7, 8, 9]]


@pytest.mark.parametrize("rule", ["overlap", "copies", "script", "numbers", "duplicates"])
def test_a_list_applies_only_its_rules(noisy, rule):
    (part,) = corpora_of(noisy, f"data.clean={rule}").parallel(("en", "de"))
    assert part.dropped == {rule: 1, "blank": 1} | ({} if rule == "overlap" else {"held_out": 1})


@pytest.mark.parametrize(("version", "expected_count"), [(3, 8), (4, 14)])
def test_pairs_that_differ_in_meaning_are_no_duplicates(noisy, version, expected_count):
    path = Path(__file__).with_name("near-duplicates.tsv")
    run = read_run_config("train", noisy, [f"data.train={path}", "data.clean=duplicates,copies"])
    (part,) = Corpora(dataclasses.replace(run, data_version=version)).parallel(("en", "de"))
    assert part.size == expected_count


def test_duplicates_are_found_across_corpora_and_chunks(noisy, tmp_path, monkeypatch):
    for module, name in ((verdicts, "CHUNK"), (verdicts, "_WINDOW"), (duplicates, "PARTITION")):
        monkeypatch.setattr(module, name, 16)
    monkeypatch.setattr("raymt.data.pairs.CHUNK", 32)
    numbers = np.random.default_rng(0).integers(12, size=(2, 100, 2)).tolist()
    seen, expected = set(), []
    for name, rows in zip("ab", numbers, strict=True):
        write(tmp_path, name, [(toy.WORDS["en"][a], toy.WORDS["de"][b]) for a, b in rows])
        expected.append([])
        for row, pair in enumerate(map(tuple, rows)):
            expected[-1] += [] if pair in seen else [row]
            seen.add(pair)
    noisy["data"] |= {"train": ["a.{lang}", "b.{lang}"], "clean": ["duplicates"]}
    assert rows_of(corpora_of(noisy).parallel(("de", "en"))) == expected


@pytest.mark.parametrize("distinct", [1, 1 << 60])
def test_the_memory_for_duplicates_does_not_grow_with_the_rows(tmp_path, monkeypatch, distinct):
    monkeypatch.setattr(duplicates, "PARTITION", 5000)

    def peak(rows):
        (scratch := tmp_path / str(rows)).mkdir()
        finder, random = duplicates.DuplicateFinder(scratch, rows), np.random.default_rng(0)
        tracemalloc.start()
        for start in range(0, rows, 5000):
            finder.add(random.integers(distinct, size=5000, dtype="u8"), start + np.arange(5000))
        assert sum(map(len, finder.repeats())) == (rows - 1 if distinct == 1 else 0)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(200_000) < 1.5 * peak(20_000)


def test_a_multi_way_corpus_keeps_a_row_for_its_good_languages(noisy, tmp_path):
    rows = [("one", "eins", "un"), ("two", "два", "deux"), ("Taxi", "Ein Taxi", "Taxi")]
    write(tmp_path, "train", rows, ("en", "de", "fr"))
    corpora = corpora_of(noisy, "languages=[en,de,fr]")
    found = [rows_of(corpora.parallel(pair)) for pair in (("en", "de"), ("en", "fr"), ("de", "fr"))]
    assert found == [[[0, 2]], [[0, 1]], [[0, 2]]]


def test_copies_between_variants_of_a_language_stay(noisy, tmp_path):
    write(tmp_path, "train", [("Bom dia.", "Bom dia.")], ("pt-BR", "pt-PT"))
    corpora = corpora_of(noisy, "languages=[pt-BR,pt-PT]", "data.valid=null")
    assert rows_of(corpora.parallel(("pt-BR", "pt-PT"))) == [[0]]


def test_files_are_aligned_as_they_were_before_their_last_lines_were_dropped(noisy, tmp_path):
    with (tmp_path / "train.en").open("a") as file:
        file.write("\n\n")
        file.flush()
        assert rows_of(corpora_of(noisy).parallel(("en", "de"))) == [KEPT]
        file.write("One more line.\n")
    with pytest.raises(RaymtError, match="must match line for line"):
        corpora_of(noisy).parallel(("en", "de"))


def test_the_fingerprint_follows_what_is_dropped(noisy, tmp_path):
    def fingerprint(*overrides):
        return prepare(read_run_config("train", noisy, overrides)).fingerprints()["training_data"]

    write(tmp_path, "fresh", [("It is raining.", "Es regnet.")])
    write(tmp_path, "leaking", [PAIRS[1][1:]])
    assert fingerprint() == fingerprint("data.test=fresh.{lang}")
    assert fingerprint() != fingerprint("data.test=leaking.{lang}")
    assert fingerprint() != fingerprint("data.clean=none") == fingerprint("data.clean=[]")


def test_a_second_command_reads_no_text(noisy, monkeypatch):
    first = raymt.plan(noisy)
    monkeypatch.setattr("raymt.data.sides.Sides.raw_lines", None)
    monkeypatch.setattr(verdicts, "_first_broken", None)
    assert raymt.plan(noisy) == first


def test_the_reports_have_counts_and_samples(noisy, tmp_path, capsys):
    (tmp_path / "mono.de").write_text(f"Es regnet.\n{VALID[1]}\n", encoding="utf-8")
    noisy["data"]["mono"] = ["mono.{lang}"]
    report = raymt.check_data(noisy)
    pairs, mono = json.loads(json.dumps(report.cleaning))
    assert {(one["rule"], one["row"], *one["text"].values()) for one in pairs["samples"]} == {
        (rule, row, de, en) for row, (rule, en, de) in enumerate(PAIRS, 1) if rule and en
    }
    assert (mono["languages"], mono["rows"], mono["dropped"]) == (["de"], 2, {"overlap": 1})
    counts = report.corpora[0].pairs[0]
    assert (counts["read"], counts["kept"], report.leaks) == (len(PAIRS), len(KEPT), [])
    show_data_report(report)
    assert "numbers, row 9:\n    de  Im Bus sitzen 37 Leute." in capsys.readouterr().out
    notes = "\n".join(raymt.plan(noisy).notes)
    assert "drops 2 row(s) by the rule overlap" in notes and "Дети играют" in notes


def test_what_cannot_be_judged_or_seems_mislabelled_is_named(noisy, tmp_path):
    rows = [("one", "jedyn"), ("two", "два"), ("three", "три")]
    write(tmp_path, "train", rows, ("en", "hsb"))
    notes = "\n".join(raymt.plan(noisy, ["languages=[en,hsb]", "data.valid=null"]).notes)
    assert "language of data.clean does not know hsb" in notes
    assert "drops most of train.{lang} in en-hsb (2 script)" in notes


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.clean=duplicate", "Did you mean 'duplicates'"),
        ("data.clean=true", "must be all, none or a list of rules"),
        ("data.valid=train.{lang}", "All 10 training lines in en are also in data.valid"),
    ],
)
def test_mistakes_are_explained(noisy, override, message):
    with pytest.raises(RaymtError, match=message):
        raymt.plan(noisy, [override])


def test_under_one_percent_of_good_captions_are_dropped(multi30k, tmp_path):
    data = {"train": ["val.{lang}.gz"], "valid": [], "clean": "all", "cache": str(tmp_path)}
    corpora = corpora_of(toy.config(multi30k, tmp_path / "run", languages=["de", "cs"], data=data))
    assert np.fromfile(corpora.cleaning.verdicts(0, ("de", "cs")), bool).mean() < 0.01
