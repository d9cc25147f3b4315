"""Matching a corpus's own names for languages to the config's codes."""

from functools import partial

import pytest
import samples
from samples import tmx, zipped

from raymt import RaymtError
from raymt.data.readers.language_codes import match


@pytest.fixture
def read(tmp_path):
    return partial(samples.read, tmp_path)


@pytest.mark.parametrize(
    ("label", "code"),
    [
        *[("Bengali", "bn"), ("Farsi", "fa"), ("isiZulu", "zu"), ("banjarese", "bjn")],
        *[("nob", "no"), ("no", "nb"), ("pes_Arab", "fa"), ("বাংলা", "bn"), ("Mandarin", "zh")],
    ],
)
def test_a_languages_common_names_and_codes_match(read, label, code):
    assert read("a.tsv", f"English\t{label}\nWater\tx\n", ["en", code]) == [
        {"en": "Water", code: "x"}
    ]


def test_other_columns_and_other_languages_do_not_match():
    labels = ["English comment", "Germany", "nno", "Danish", "hrv", "Malay"]
    assert match(labels, ["en", "de", "nb", "bs", "id"], {}) == {}


def test_a_language_that_a_file_does_not_name_is_warned_of(read, caplog):
    assert len(read("a.csv", "english,indonesian,col3\nWater,Air,Banyu\n", "en,id,bjn")) == 1
    assert "is named as bjn" in caplog.text
    assert "bjn=col3" in caplog.text


def test_files_named_as_flores_names_them(read):
    files = {
        "eng_Latn.dev": "Hi",
        "zho_Hans.dev": "简",
        "zho_Hant.dev": "繁",
        "nob_Latn.dev": "Hei",
    }
    assert read("{lang}.dev", files, "en,zh,no") == [{"en": "Hi", "zh": "简", "no": "Hei"}]
    assert read(
        "x.zip/d/{lang}.dev",
        {"x.zip": zipped({f"d/{n}": t for n, t in files.items()})},
        "en,zh-Hant",
    ) == [{"en": "Hi", "zh-Hant": "繁"}]
    with pytest.raises(RaymtError, match=r"could be .*en-GB.* or .*en-US.*`codes`"):
        read("a.{lang}", {"a.en-GB": "x", "a.en-US": "y", "a.de": "z"})


def test_one_variant_of_a_language_is_read_throughout(read, caplog):
    text = tmx(
        {"en-US": "color", "en-GB": "colour", "de": "a"},
        {"en-GB": "lift", "en-US": "elevator", "de": "b"},
    )
    assert [row["en"] for row in read("a.tmx", text)] == ["color", "elevator"]
    assert "en=en-GB" in caplog.text
    assert [row["en"] for row in read("a.tmx", codes="en=en-GB")] == ["colour", "lift"]


def test_labels_resolve_against_the_declared_languages():
    labels = ["PT_br", "pt-PT", "zho_Hant", "eng_Latn", "en_comment", "Norwegian"]
    found = match(labels, ["pt", "pt-BR", "zh_Hant", "zh_Hans", "en", "no"], {})
    assert found == {
        "pt": ["pt-PT"],
        "pt-BR": ["PT_br"],
        "zh_Hant": ["zho_Hant"],
        "en": ["eng_Latn"],
        "no": ["Norwegian"],
    }
