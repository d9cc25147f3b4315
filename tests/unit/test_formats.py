"""What holds for every corpus format: clean, damaged, and as people save it."""

import json
import tracemalloc
from functools import partial
from pathlib import Path
from typing import get_args

import pytest
import samples
import toy
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import DOOR, tmx, zipped

import raymt
from raymt import RaymtError
from raymt.config.schema import Corpus, Format
from raymt.data import source
from raymt.data.readers.formats import FORMATS, detect_format
from raymt.data.text import clean

REAL = toy.CORPORA / "formats"

# A cell that is wholly in quotes is the one thing that TSV cannot carry.
sentences = st.text(
    st.characters(codec="utf-8", exclude_characters="\ufffe\uffff") | st.sampled_from('"&<>;,\\ '),
    max_size=20,
).map(lambda text: clean(f"x{text}"))


@pytest.fixture
def read(tmp_path):
    return partial(samples.read, tmp_path)


def test_the_table_of_formats_has_every_name_that_a_config_accepts():
    assert set(FORMATS) == set(get_args(Format)) - {"auto"}
    assert all(kind.aligned or kind.read for kind in FORMATS.values())


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_has_a_sample_in_which_it_is_detected(tmp_path, name):
    pattern = samples.write(name, tmp_path, samples.ROWS)
    file = source.Source(Path(pattern.replace("{lang}", "de")))
    assert detect_format(file, Corpus(pattern), one_language="{lang}" in pattern) == name


@pytest.mark.parametrize("name", samples.FORMATS)
@settings(max_examples=25)
@given(
    st.lists(st.fixed_dictionaries({"en": sentences, "de": sentences}), min_size=1, max_size=5),
    st.sampled_from([None, *samples.PACKERS]),
    st.sampled_from([70, 97, 1 << 16]),
)
def test_any_rows_come_back(tmp_path_factory, name, rows, packer, block):
    path = samples.write(
        name, tmp_path_factory.mktemp(name), rows, None if name == "zip" else packer
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "_BLOCK", block)
        assert list(raymt.read_corpus(path, ["en", "de"])) == rows


@pytest.mark.parametrize("name", samples.FORMATS)
@given(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4))
def test_any_damage_is_read_or_refused(tmp_path_factory, name, place, lost, inserted):
    pattern = samples.write(name, tmp_path_factory.mktemp(name), samples.ROWS)
    content = (path := Path(pattern.replace("{lang}", "de"))).read_bytes()
    at = int(place * len(content))
    path.write_bytes(content[:at] + inserted + content[at + lost :])
    try:
        rows = list(raymt.read_corpus(pattern, ["en", "de"]))
    except RaymtError as error:
        assert str(path.parent) in str(error)
    else:
        assert all(text == clean(text) for row in rows for text in row.values())


@pytest.mark.parametrize("name", ["sgml", "jsonl", "parquet", "tmx", "wmt", "zip", "mo", "xliff"])
def test_a_file_that_is_cut_short_is_never_a_shorter_corpus(tmp_path, name):
    pattern = samples.write(name, tmp_path, samples.ROWS)
    path = Path(pattern.replace("{lang}", "de"))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(RaymtError, match=r"cut short|not valid JSON"):
        list(raymt.read_corpus(pattern, ["en", "de"]))


@pytest.mark.parametrize("name", ["tsv", "csv", "jsonl", "tmx", "sgml", "zip", "xliff"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    pattern = samples.write(name, tmp_path, [{"en": "word " * 100, "de": "Wort " * 100}] * 6000)
    rows = raymt.read_corpus(pattern, ["en", "de"])
    next(rows)
    tracemalloc.start()
    count, peak = sum(1 for _ in rows), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 5999
    assert peak < 2_000_000  # of 6 MB


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.csv",
            'Report 2024;;\n;;\nID;EN;DE\n1;"Red\ndoor";Rote Tür\n;;\n2;Yes, sir;"Ja; gern"\n',
        ),
        ("a.csv", 'sep=;\r\nRed door;Rote Tür\r\nYes, sir;"Ja; gern"\r\n'),
        ("a.csv", 'Deutsch,English (en-GB)\rRote Tür,Red door\rJa; gern, "Yes, sir"\r'),
        ("a.csv", ',en,de,\n,Red door,Rote Tür,\n,en,de,\n,"Yes, sir",Ja; gern,\n'),
        ("a.csv", "en\tde\nRed door\tRote Tür\nYes, sir\tJa; gern\n".encode("utf-16")),
        ("a.tsv", '"en"\t"de"\n"Red door"\t"Rote Tür"\n"Yes, sir"\t"Ja; gern"\n'),
        ("a.tsv", 'en\tde\n"Red\ndoor"\t"Rote\tTür"\nYes, sir\t"Ja;\ngern"\n'),
        ("a.csv", 'German sentence,English sentence\nRote Tür,Red door\nJa; gern,"Yes, sir"\n'),
        (
            "a.tsv",
            "en_id\tde_id\tde_text\ten_text\n1\t2\tRote Tür\tRed door\n3\t4\tJa; gern\tYes, sir\n",
        ),
        ("a.csv", 'English, German\nen;de\nRed door;Rote Tür\nYes, sir;"Ja; gern"\n'),
        (
            "a.tsv",
            "List\tEnglish\tGerman\nID\tde\ten\n1\tRote Tür\tRed door\n2\tJa; gern\tYes, sir\n",
        ),
        ("deu-eng.tsv", "Rote Tür\tRed door\nJa; gern\tYes, sir\n"),
        ("a.tmx", tmx(*DOOR).replace("Red ", "Red<ph>&lt;br/&gt;</ph>")),
        ("a.tsv", "id\tTarget\tSource\n1\tRote Tür\tRed door\n2\tJa; gern\tYes, sir\n"),
        ("a.tsv", "deu\teng\tnote\nRote Tür\tRed door\nJa; gern\tYes, sir\tfine\n"),
        ("en-de.txt", "\ufeffRed\rdoor\tRote\u2028Tür\t\n\t\t\nYes, sir\tJa;\0gern\t\n"),
        ("a.json", json.dumps(DOOR, indent=2)),
        ("a", "\n".join(json.dumps({"id": 1, "translation": row}) for row in DOOR)),
        ("a.xml", tmx(*DOOR, start='\n<?xml version="1.0" encoding="utf-16"?>')),
        ("a.tmx", tmx(*DOOR, start='<?xml version="1.0" encoding="cp1252"?>').encode("cp1252")),
        ("a.tmx", tmx(*DOOR).replace("Red ", "Red&#x1F;").replace("Rote ", "Rote\x0b")),
        ("a.zip", zipped({"README": "", "__MACOSX/._a.tmx": "", "in/a.tmx": tmx(*DOOR)})),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 8 else "",
)
def test_files_as_people_save_them(read, name, content):
    assert read(name, content) == DOOR


def test_a_named_encoding_is_obeyed(read):
    """These bytes happen to be valid UTF-8 too."""
    content = "en\tde\nHave fun\tViel Spaß…\n".encode("cp1252")
    assert read("a.tsv", content, encoding="cp1252")[0]["de"] == "Viel Spaß…"


@pytest.mark.parametrize("encoding", [{"en": "cp1252"}, "en=cp1252,de=utf-8"])
def test_each_language_may_have_its_encoding(read, encoding):
    files = {"a.en": "café\n".encode("cp1252"), "a.de": "Tür\n"}
    assert read("a.{lang}", files, encoding=encoding) == [{"en": "café", "de": "Tür"}]
    with pytest.raises(RaymtError, match="one encoding"):
        read("a.tsv", "en\tde\na\tb\n", encoding=encoding)


@pytest.mark.parametrize("name", samples.FORMATS)
def test_invisible_marks_are_no_text(tmp_path, name):
    rows = [{"en": "Red\xa0door", "de": "\u200fRo\xadte Tür"}, {"en": "\u200b", "de": "x"}, DOOR[1]]
    assert list(raymt.read_corpus(samples.write(name, tmp_path, rows), "en,de")) == DOOR


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "1\tRed\tRot\n", "which of the 3 column.*--columns"),
        ("a.tsv", "en\tfr\nRed\tRouge\n", "first row is 'en | fr'"),
        ("a.tsv", "English\tFrench\nRed\tRouge\n", "first row is 'English"),
        ("a.tsv", "it\tfr\nRosso\tRouge\n", "first row is 'it | fr'"),
        ("a.tsv", "en\tde\tde\na\tb\tc\n", "two columns named de"),
        ("a.tsv", "", "is empty"),
        ("a.tsv", "deu\teng\tHallo\tHi\ndeu\teng\tJa\tYes\n", "which of the 4 column"),
        ("a.csv", "en,de\na,b\nde,en\nb,a\n", "line 3 is the header in another order"),
        ("a.csv", "source_lang,source,target\nfr,a,b\n", "row by row"),
        ("a.csv", "en,de\na,\n", "empty column"),
        ("a.json", '{"en": ["a", "b"], "de": ["c", "d"]}', "a list for every language"),
        ("a.txt", "Red door\n", r"no tabs.*\{lang\}"),
        ("a.csv", "Yes, sir;Ja\n", "could be separated by"),
        ("a.csv", 'en,de\nok,gut\n"Go on,Weiter\nYes,Ja\n', "line 3 is not valid CSV"),
        ("a.csv", b"en,de\ncaf\xe9,x\n", "line 2 is not valid utf-8.*`encoding`"),
        ("a.ods", zipped({"content.xml": ""}), "Save it as CSV"),
        ("a.jsonl", '{"en": "a", "de": "b"}\n{"en": oops}\n', "line 2 is not valid JSON"),
        ("a.jsonl", '{"en": "a", "de": {"x": 1}}', "line 1: de is not text"),
        ("a.jsonl", '{"en": "a", "de": "\\ud800"}', "unpaired Unicode surrogate"),
        ("a.jsonl", '{"en": ' + "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"a": "a", "b": "b"}', "no pair with en or de; it names a, b"),
        ("a.jsonl", '{"src_lang": "fr", "src": "a", "tgt": "b"}', "row by row"),
        ("a.tmx", tmx({"en": "a", "fr": "b"}), "it names en, fr"),
        ("a.tmx", tmx({"en": "a & b"}), "not valid XML.*line 1"),
        ("a.tmx", tmx({"en": "<hi>" * 200}), "nested over 100 deep"),
        ("a.tmx", tmx({"en": "&a;"}, start='<!DOCTYPE tmx [<!ENTITY a "x">]>'), "never expands"),
        ("a.tmx", tmx({"en": "&a;"}, start='<!DOCTYPE tmx [<!ENTITY a SYSTEM "a.tmx">]>'), "never"),
        ("a.xml", "<tbx/>", "starts with <tbx>"),
        ("a.zip", zipped({"a.en": "a", "b.en": "a", "a.de": "b"}), "could be .*a.en or .*b.en"),
        ("a.zip", zipped({"a.en": "a", "a.fr": "b"}), "it holds a.en, a.fr"),
        ("a.zip", zipped({"a.en": "a\nb\n", "a.de": "b\n"}), "a.zip/a.en has 2 lines"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_what_is_ambiguous_or_broken_is_refused_by_name(read, name, content, message):
    with pytest.raises(RaymtError, match=message):
        read(name, content)


@pytest.mark.parametrize("name", ["a.tmx", "a.sgm", "a.jsonl", "a.csv"])
def test_an_entry_with_no_end_is_refused(read, name):
    starts = {"tmx": "<tmx><tu><tuv><seg>", "sgm": "<seg>", "jsonl": '{"en": "', "csv": 'en,de\n"'}
    with pytest.raises(RaymtError, match=r"over 10,000,000 characters|larger than field limit"):
        read(name, starts[name[2:]] + ("x" * 9999 + "\n") * 4500)


@pytest.mark.parametrize(
    ("pattern", "languages", "count", "first"),
    [
        ("IWSLT17.TED.dev2010.en-de.{lang}.xml", "en,de", 888, "Last year I showed these two"),
        ("newstest2019-ende-*.{lang}.sgm", "en,de", 1997, "Welsh AMs worried about"),
        ("sample-src-ref.xml", "en,ha", 1000, "Jeetendra, Shobha"),
        ("pontoon.en-mdf.tmx", "en,mdf", 26, "Contribute"),
        ("wmt16.en-ro.sample.json", "en,ro", 10, "Membership of Parliament"),
        ("ImportTest1A.tmx", "en,fr", 2, "First segment with [ ]"),
        ("ImportTest1B.tmx", "en,fr", 1, "Text of the segment"),
        ("ImportTest1C.tmx", "en-GB,ja", 3, "First entry in UK English"),
        ("ImportTest2A.tmx", "en,fr", 7, "The big black cat sleeps."),
    ],
)
def test_published_files(multi30k, pattern, languages, count, first):
    rows = list(raymt.read_corpus(REAL / pattern, languages))
    assert len(rows) == count
    assert next(iter(rows[0].values())).startswith(first)
