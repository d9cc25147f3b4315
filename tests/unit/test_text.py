"""Decompressing, decoding and splitting files into lines."""

import codecs
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import PACKERS, tmx
from samples import read as read_corpus

from raymt import RaymtError
from raymt.data import source, text
from raymt.data.text import clean, read_lines


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")

    def read(content, name="corpus.txt", encoding="utf-8"):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_lines(source.Source(folder / name), encoding))

    return read


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Red\rdoor\nBlue cup\n", ["Red door", "Blue cup"]),
        ("Rote Tür\nBlaue\rTasse\n", ["Rote Tür", "Blaue Tasse"]),
        ("a\r\nb\r\n", ["a", "b"]),
        ("a\rb\r", ["a", "b"]),
        ("a\nb\rc", ["a", "b c"]),
        ("a\u2028b\x00c\x0bd\x85e\x1cf\tg\n", ["a b c d e f g"]),
        ("a\0b\n", ["a b"]),
        ("a\0b\0c\n", ["a b c"]),
        ("Hello there.\0\nGood night\0\n", ["Hello there.", "Good night"]),
        ("\ufeffa\n\ufeffb\n", ["a", "b"]),
        ("Hi\n\n \nBye", ["Hi", "", "", "Bye"]),
        ("Tu\u0308r\n", ["Tür"]),
        ("BZh1 is no archive\n", ["BZh1 is no archive"]),
        ("", []),
        ("\ufeff", []),
    ],
)
def test_only_newlines_end_lines(read, content, expected):
    assert read(content) == expected


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-8-sig"])
@pytest.mark.parametrize("lines", [["Tür", "door"], ["дверь", "окно"], ["门", "窗户"]])
def test_unicode_encodings_need_no_setting(read, encoding, lines):
    assert read("".join(f"{line}\r\n" for line in lines).encode(encoding)) == lines


def test_two_utf16_files_joined(read):
    assert read((codecs.BOM_UTF16_LE + "a\n".encode("utf-16-le")) * 2) == ["a", "a"]


@pytest.mark.parametrize("before", [1, 50_000])
def test_bad_bytes_are_refused_by_line(read, before):
    content = b"ok\n" * before + b"caf\xe9\n"
    with pytest.raises(RaymtError, match=rf"corpus.txt, line {before + 1} .*`encoding`"):
        read(content)
    assert read(content, encoding="cp1252")[-1] == "café"


CUE = "1\n00:00:01,000 --> 00:00:02,000\n"


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("a.{lang}", {"a.en": "ok\n" * 50_000 + "door", "a.de": "ok\n" * 50_000 + "Tür"}),
        ("a.csv", "en,de\ndoor,Tür\n"),
        ("a.jsonl", '{"en": "door", "de": "Tür"}'),
        ("a.tmx", tmx({"en": "door", "de": "Tür"})),
        ("de.po", 'msgid "door"\nmsgstr "Tür"\n'),
        ("{lang}.srt", {"en.srt": f"{CUE}door\n", "de.srt": f"{CUE}Tür\n"}),
    ],
    ids=["lines", "csv", "jsonl", "tmx", "po", "srt"],
)
@pytest.mark.parametrize("encoding", ["cp1252", "gbk"])
def test_a_legacy_encoding_on_a_utf8_file_is_an_error(tmp_path, path, content, encoding):
    with pytest.raises(RaymtError, match=f"is UTF-8, so reading it as {encoding}"):
        read_corpus(tmp_path, path, content, encoding=encoding)


def test_mixed_encodings_are_an_error_and_a_chance_match_is_not(read):
    with pytest.raises(RaymtError, match="line 2 is UTF-8, and line 3 is not"):
        read("ok\nTür\n".encode() + b"caf\xe9\n", encoding="cp1252")
    lines = ["Ні", *["Так, дякую"] * 20]  # the first is valid UTF-8 too
    assert read("\n".join(lines).encode("cp1251"), encoding="cp1251") == lines
    assert read("Tür".encode("utf-8-sig"), encoding="cp1252") == ["Tür"]


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_unknown_encoding(read, encoding):
    with pytest.raises(RaymtError, match="is unknown"):
        read("a\n", encoding=encoding)


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_files_are_whole_or_refused(read, suffix):
    lines = [f"line {i * i}" for i in range(20_000)]
    packed = PACKERS[suffix]("\n".join(lines).encode() + b"\n")
    assert read(packed, f"a.{suffix}") == lines
    assert read(packed + packed, "misnamed.txt") == lines + lines
    for length in (0, 3, len(packed) // 2, len(packed) - 1):
        with pytest.raises(RaymtError, match="cut short"):
            read(packed[:length], f"a.{suffix}")


def test_line_limit(read, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE", 100_000)
    with pytest.raises(RaymtError, match="line 2 is over 100,000"):
        read("a\n" + "b" * 300_000)


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\n\0"), max_size=12)),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-16"]),
    st.integers(4, 40),
)
def test_any_lines_come_back_one_for_one(read, lines, ending, encoding, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "_BLOCK", block)
        found = read("".join(line + ending for line in lines).encode(encoding))
    assert found == [clean(line) for line in lines]
    for line in found:
        assert len(line.splitlines()) <= 1
        assert unicodedata.is_normalized("NFC", line)


@given(st.binary(max_size=60))
def test_any_bytes_are_read_or_refused(read, content):
    try:
        assert all("\n" not in line for line in read(content))
    except RaymtError as error:
        assert "corpus.txt" in str(error)
