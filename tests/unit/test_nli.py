"""The reader of natural language inference data."""

import csv
import gzip
import io
import json
import zipfile

import pyarrow
import pytest
import toy
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from raymt import RaymtError
from raymt.data.readers.nli import LABELS, read_nli
from raymt.data.text import clean

EXAMPLES = [('"No," he said.', "He spoke.", 0), ('A 5" nail', "It's rusty", 1), ("Ça va", "Non", 2)]


def tsv(*rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def flat(examples):
    return [{"premise": a, "hypothesis": b, "label": n} for a, b, n in [*examples, ("a", "b", -1)]]


def as_csv(examples):
    csv.writer(text := io.StringIO()).writerows([("Premise", "Hypothesis", "Label"), *examples])
    return text.getvalue()


def as_parquet(records):
    parquet.write_table(pyarrow.Table.from_pylist(records), content := io.BytesIO())
    return content.getvalue()


LAYOUTS = {
    "multinli.jsonl": lambda examples: jsonl(
        {"annotator_labels": ["x"], "gold_label": [*LABELS, "-"][n], "sentence1": a, "sentence2": b}
        for a, b, n in [("a", "b", 3), *examples]
    ),
    "snli.txt": lambda examples: tsv(
        ("gold_label", "sentence1_parse", "sentence1", "sentence2", "label1", "label2"),
        *((LABELS[n], "( a )", a, b, "neutral", "") for a, b, n in examples),
    ),
    "sick.txt": lambda examples: tsv(
        ("pair_ID", "sentence_A", "sentence_B", "entailment_label", "SemEval_set"),
        (0, "a", "b", "NEUTRAL", "TRIAL"),
        *((1, a, b, LABELS[n].upper(), "TEST") for a, b, n in examples),
    ),
    "hub.jsonl": lambda examples: jsonl(flat(examples)),
    "hub.parquet": lambda examples: as_parquet(flat(examples)),
    "hub.csv": as_csv,
}


def read(tmp_path, name, content, role="test", languages=("en", "de")):
    (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_nli(str(path), role, "en", languages)


sentences = st.text(st.characters(categories=["L", "N", "P", "Zs"], exclude_characters='"'))
examples = st.tuples(*[sentences.map(clean).filter(bool)] * 2, st.integers(0, 2))


@pytest.mark.parametrize("name", LAYOUTS)
@given(more=st.lists(examples, max_size=4))
def test_every_layout_gives_the_same_examples(tmp_path_factory, name, more):
    content = LAYOUTS[name](EXAMPLES + more)
    assert read(tmp_path_factory.getbasetemp(), name, content) == {"en": EXAMPLES + more}


def test_a_file_as_a_spreadsheet_saves_it(tmp_path):
    content = "My data\n\n" + LAYOUTS["snli.txt"](EXAMPLES) + "\t\t\t\n"
    packed = gzip.compress(content.replace("\n", "\r\n").encode("utf-16"))
    assert read(tmp_path, "saved.tsv.gz", packed) == {"en": EXAMPLES}


def test_the_layouts_with_several_languages(tmp_path):
    wanted = {"en": [("a", "b", 2)], "de": [("c", "d", 2)]}
    rows = {"de": [("c", "d", "contradictory")], "en": [("a", "b", "2")], "zh": [("e", "f", "2")]}
    path = toy.write_xnli(tmp_path / "xnli.tsv", rows)
    assert read_nli(str(path), "test", "en", ["en", "de"]) == wanted
    hypotheses = {"language": ["de", "en"], "translation": ["d", "b"]}
    record = {"premise": {"en": "a", "de": "c"}, "hypothesis": hypotheses, "label": 2}
    assert read(tmp_path, "all.parquet", as_parquet([record])) == wanted
    wide = tsv(
        ("split", "label", "en_A", "en_B", "de_A", "de_B"),
        ("TRAIN", 2, *"abcd"),
        ("TEST", 0, *"wxyz"),
    )
    assert read(tmp_path, "sick.tsv", wide, "train") == wanted
    for code, own in wanted.items():
        (tmp_path / f"one.{code}.jsonl").write_text(jsonl(flat(own)))
    assert read_nli(f"{tmp_path}/one.{{lang}}.jsonl", "test", "en", ["en", "de", "fr"]) == wanted
    assert read_nli(f"{tmp_path}/one.*.jsonl", "test", "en", ["en", "de", "fr"]) == wanted


def test_a_files_name_gives_its_language(tmp_path):
    languages = "en", "pt", "pt-BR"
    found = read(tmp_path, "test.pt-BR.jsonl", jsonl(flat(EXAMPLES)), languages=languages)
    assert list(found) == ["pt-BR"]


def test_rows_with_an_empty_cell_are_counted(tmp_path, caplog):
    header, whole = ("split", "lang", "premise", "hypothesis", "label"), ("test", "de", "a", "b", 0)
    holed = [(*whole[:n], "", *whole[n + 1 :]) for n in range(5)]
    assert read(tmp_path, "a.tsv", tsv(header, whole, *holed)) == {"de": [("a", "b", 0)]}
    assert "5 pair(s) with an empty cell" in caplog.text
    assert len(read(tmp_path, "a.tsv", tsv(header, whole, ("test", "de.", "c", "d", 0)))["de"]) == 1
    assert "unknown language 'de.'" in caplog.text


def test_an_archive_of_several_splits_is_not_joined(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "snli.zip", "w") as archive:
        for name in ("dev", "test"):
            archive.writestr(f"snli/{name}.txt", LAYOUTS["snli.txt"](EXAMPLES))
    with pytest.raises(RaymtError, match=r"Name one, as in .*snli\.zip/snli/dev"):
        read_nli(str(path), "test", "en", ["en"])
    assert read_nli(f"{path}/snli/test.txt", "test", "en", ["en"]) == {"en": EXAMPLES}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "", "empty"),
        ("a.tsv", "a\tb\tneutral\n", "no header"),
        ("a.tsv", "one\ttwo\tlabel\na\tb\t0\n", "line 2 has no pair"),
        ("a.tsv", "premise\thypothesis\tlabel\na\tb\t3\n", "line 2 has the label '3'"),
        ("a.tsv", "premise\thypothesis\tlabel\na\tb\t-\n", "no labelled pair"),
        ("a.tsv", "lang\tpremise\thypothesis\tlabel\nzh\ta\tb\t0\n", "is in zh"),
        ("a.jsonl", '{"premise": "a", "hypothesis": "b"}', "no label"),
        ("a.jsonl", '{"premise": ["a"], "hypothesis": "b", "label": 0}', "not text"),
        ("a.jsonl", "3", "not a JSON object"),
    ],
)
def test_bad_files_are_refused(tmp_path, name, content, message):
    with pytest.raises(RaymtError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    ("name", "role", "counts"),
    [
        ("mnli.dev_matched.jsonl.gz", "train", {"en": 9815}),
        ("snli.test.tsv.gz", "test", {"en": 9824}),
        ("xnli.test.tsv.gz", "test", {"en": 5010, "fr": 5010}),
        ("sick.en-fr-nl.tsv.gz", "train", {"en": 4439, "fr": 4439}),
    ],
)
def test_the_real_files(multi30k, name, role, counts):
    found = read_nli(str(multi30k.parent / "nli" / name), role, "en", ["en", "fr"])
    assert {code: len(own) for code, own in found.items()} == counts
