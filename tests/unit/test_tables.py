"""TSV and CSV: quotes, stray separators, headers and columns."""

import json
from functools import partial

import pytest
import samples
from samples import DOOR, all_texts

from raymt import RaymtError
from raymt.config.schema import Corpus
from raymt.data.corpus import CorpusReader


@pytest.fixture
def read(tmp_path):
    return partial(samples.read, tmp_path)


def test_a_lone_quote_in_tsv_swallows_nothing(read):
    rows = read("a.tsv", '"Go on\tWeiter\nYes\tJa\n"Hi"\t"Sag ""Hallo"""\n')
    assert [tuple(row.values()) for row in rows] == [
        ('"Go on', "Weiter"),
        ("Yes", "Ja"),
        ('"Hi"', 'Sag "Hallo"'),
    ]


def test_quoted_line_breaks_in_csv_are_kept(read):
    assert read("a.csv", 'en,de\n"Red\ndoor",Rote Tür\n') == DOOR[:1]
    assert read("a.csv", 'en,de\n"A, b\nc, d","E, f\ng, h"\n') == [
        {"en": "A, b c, d", "de": "E, f g, h"}
    ]


@pytest.mark.parametrize(
    "rows",
    [
        '"Go on,Weiter\nYes,Ja\nA nail of 5",Ein Nagel\n',
        'Go on,"Weiter\nYes,Ja\nA nail,Ein Nagel von 5"\n',
        '"Go on,Weiter\nYes,Ja\n\nA nail of 5",Ein Nagel\n',
    ],
)
def test_rows_that_stray_quotes_merge_give_no_pair(read, tmp_path, caplog, rows):
    assert read("a.csv", f"en,de\n{rows}Red door,Rote Tür\n") == DOOR[:1]
    assert "a.csv, line 2, line 3, line " in caplog.text and "3 row(s)" in caplog.text
    old_reader = CorpusReader(Corpus(str(tmp_path / "a.csv")), ["en", "de"], version=3)
    assert len(list(old_reader.rows())) == 2


def test_a_stray_tab_is_reported_by_line(read, caplog):
    assert read("a.tsv", "Red door\tRote Tür\nA\tstray\ttab\nYes, sir\tJa; gern\nalone\n") == DOOR
    assert "a.tsv, line 2, line 4: 2 row(s)" in caplog.text


def test_a_stray_separator_shows_beside_an_empty_last_column(read, caplog):
    assert read("a.csv", "en,de,note\nRed door,Rote Tür,\nYes, sir,Ja,\n") == DOOR[:1]
    assert "line 3: 1 row" in caplog.text


def test_numbers_are_not_taken_for_a_language(read):
    expected = [{"en": "Hi", "id": "Halo"}]
    assert read("a.csv", "id,English,Indonesian\n1,Hi,Halo\n", "en,id") == expected
    assert read("a.jsonl", json.dumps({"id": "1", "translation": expected[0]}), "en,id") == expected
    assert len(read("a.tsv", "deu\teng\ta\tb\ndeu\teng\tc\td\n", columns="de=3,en=4")) == 2


@pytest.mark.parametrize("columns", ["en=src,de=tgt", "en=3,de=4", "en=src,de=4"])
def test_columns_win_over_rows_that_name_their_languages(read, columns):
    table = 'src_lang,tgt_lang,src,tgt\nen,de,Red door,Rote Tür\nen,de,"Yes, sir",Ja; gern\n'
    assert read("a.csv", table, columns=columns) == DOOR


def test_the_first_version_of_the_data_reads_headers_as_it_did(tmp_path):
    (path := tmp_path / "a.tsv").write_text("English\tGerman\u200e\tFrench\nHi\tHallo\tSalut\n")
    for version, read in ((1, {"en", "fr"}), (2, {"en", "de", "fr"})):
        (row,) = CorpusReader(Corpus(str(path)), ["en", "de", "fr"], version=version).rows()
        assert row.keys() == read


def test_a_corpus_names_its_columns_codes_and_encoding(read):
    table = "no,Theirs,Ours\n1,Rote Tür,Red door\n"
    assert read("a.csv", table, columns="en=ours,de=Theirs") == DOOR[:1]
    assert read("a.csv", table, columns="en=ours,de=2") == DOOR[:1]
    assert (
        read("a.csv", table.encode("cp1252"), codes="en=Ours,de=Theirs", encoding="cp1252")
        == DOOR[:1]
    )
    assert read("a.tsv", "Rote Tür\tRed door\tCC-BY\n", columns={"en": 2, "de": 1}) == DOOR[:1]
    assert read("a.tsv", "en\tde\nRed door\tRote Tür\n", columns={"en": 1, "de": 2}) == DOOR[:1]
    assert read("a.jsonl", '{"s": "Red door", "t": "Rote Tür"}', columns="en=s,de=t") == DOOR[:1]
    assert (
        read("{lang}.txt", {"s.txt": "Red door", "t.txt": "Rote Tür"}, codes="en=s,de=t")
        == DOOR[:1]
    )


def test_unnamed_columns_follow_the_files_name(tmp_path):
    (tmp_path / "a.de-en.tsv").write_text("Rote Tür\tRed door\n")
    assert all_texts(tmp_path / "a.de-en.tsv") == [{"en": ["Red door"], "de": ["Rote Tür"]}]


ENGLISH = "The children are playing football in the street."
GERMAN = "Die Kinder spielen auf der Straße Fußball."


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", f"{GERMAN}\t{ENGLISH}\n"),
        ("a.csv", f"source,target\n{GERMAN},{ENGLISH}\n"),
        ("a.jsonl", json.dumps({"source": GERMAN, "target": ENGLISH})),
        ("a.jsonl", json.dumps({"translation": {"source": GERMAN, "target": ENGLISH}})),
    ],
)
def test_unnamed_columns_are_identified(read, name, content):
    for languages in ("en,de", "de,en"):
        assert read(name, content, languages) == [{"en": ENGLISH, "de": GERMAN}]


def test_a_language_unknown_to_the_identifier_gets_the_other_column(read):
    sorbian = "Dźěći hrajkaja na dróze před šulu kopańcu."
    rows = read("a.tsv", f"{sorbian}\t{GERMAN}\n" * 10, "de,hsb")
    assert rows[0] == {"de": GERMAN, "hsb": sorbian}


@pytest.mark.parametrize("content", ["1\t2\n", "Taxi\tTaxi\n", f"{ENGLISH}\tIl pleut beaucoup.\n"])
def test_an_unknown_column_order_is_an_error(read, tmp_path, content):
    with pytest.raises(RaymtError, match=r"nothing names them.*as in en=1,de=2"):
        read("a.tsv", content)
    assert list(CorpusReader(Corpus(str(tmp_path / "a.tsv")), ["en", "de"], version=3).rows())


def test_a_file_name_that_contradicts_languages_is_an_error(tmp_path):
    (path := tmp_path / "a.de-en.tsv").write_text("Taxi\tTaxi\n")
    with pytest.raises(RaymtError, match="give different orders"):
        list(CorpusReader(Corpus(str(path), languages=("en", "de")), ["en", "de"]).rows())
