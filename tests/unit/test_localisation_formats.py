"""PO, MO, XLIFF, SRT and xlsx as corpora, and the placeholders of TMX."""

import gzip
import io
import zipfile
from functools import partial

import pytest
import samples
from samples import DOOR, mo, srt, tmx, xlsx

from raymt import RaymtError
from raymt.config.schema import Corpus
from raymt.data.corpus import CorpusReader

PO = r"""# A comment
#, fuzzy
msgid ""
msgstr ""
"PO-Revision-Date: last Tuesday\n"
"Language: de_DE\n"
"Content-Type: text/plain; charset=UTF-8\n"

#: a.c:1
msgctxt "colour"
msgid ""
"Red\n"
"door"
msgstr	"Rote\011Tür"

#, fuzzy, c-format
#| msgid "Old"
msgid "Guessed"
msgstr "Geraten"

msgid "Empty"
msgstr ""

#, fuzzy
#~| msgid "Older"
#~ msgid "Gone"
#~ msgstr "Weg"
#~ msgstr[x] "broken"

#unspaced comment
msgid "Yes, sir"
msgstr "Ja; gern"
"""
BARE_PO = 'msgid "Red door"\nmsgstr "Rote Tür"\n\nmsgid "Yes, sir"\nmsgstr "Ja; gern"\n'


@pytest.fixture
def read(tmp_path):
    return partial(samples.read, tmp_path)


def pairs(rows):
    return [tuple(row.values()) for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        PO,
        "\ufeff" + PO.replace("\n", "\r\n"),
        PO.replace("UTF-8", "ISO-8859-1").encode("latin-1"),
        PO.encode("utf-16"),
        BARE_PO,
    ],
    ids=["plain", "windows", "latin-1", "utf-16", "no header"],
)
def test_po_without_fuzzy_obsolete_and_empty_entries(read, content):
    assert read("a.po", content) == read("a.txt", content, "de,en") == DOOR


def test_a_plural_message_gives_its_forms_for_one_and_for_several(read):
    rule = "nplurals=3; plural=n==1 ? 0 : n>=2 && n<=4 ? 1 : 2;"
    header = f"Language: cs\nPlural-Forms: {rule}\n"
    po = f'msgid ""\nmsgstr "{header}"'.replace("\n", r"\n").replace(r"\n", "\n", 1)
    po += '\nmsgid "day"\nmsgid_plural "days"\nmsgstr[0] "den"\nmsgstr[1] "dny"\nmsgstr[2] "dní"'
    compiled = mo([(b"", header.encode()), (b"c\4day\0days", "den\0dny\0dní".encode())], ">")
    expected = [("day", "den"), ("days", "dní")]
    assert pairs(read("a.po", po, "en,cs")) == pairs(read("a.mo", compiled, "en,cs")) == expected


def test_catalogues_in_a_folder_for_each_language(read):
    files = {"de/a.po": BARE_PO, "de/b.po": BARE_PO, "fr/a.po": 'msgid "Yes"\nmsgstr "Oui"'}
    expected = [*DOOR, *DOOR, {"en": "Yes", "fr": "Oui"}]
    assert read("{lang}/*.po", files, "en,de,fr") == read("*/*.po", None, "en,de,fr") == expected


def test_msgid_is_english_unless_the_corpus_says_otherwise(read):
    with pytest.raises(RaymtError, match="no pair with fr; it names en, de_DE"):
        read("a.po", PO, "fr,de")
    assert pairs(read("a.po", PO, "fr,de", columns="fr=msgid,de=msgstr")) == pairs(DOOR)


def test_a_file_of_moldovan_lines_is_no_catalogue(read):
    assert pairs(read("a.{lang}", {"a.mo": "da\n", "a.en": "yes\n"}, "mo,en")) == [("da", "yes")]


def test_xliff_1_keeps_placeholders_and_finished_units(read):
    text = """<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">
    <file source-language="en-US" target-language="de"><body><group>
      <trans-unit id="1"><source>Delete <g id="1"><ph id="2">%s</ph></g>?</source>
        <target state="final"><x id="2" equiv-text="%s"/><x id="3" ctype="lb"/>löschen?</target>
        <alt-trans><source>Other</source><target>Anders</target></alt-trans></trans-unit>
      <trans-unit id="2"><source>a</source><target state="needs-review-l10n">b</target></trans-unit>
      <trans-unit id="3"><source>Empty</source><target/></trans-unit>
      <trans-unit id="4" translate="no"><source>a</source><target>a</target></trans-unit>
    </group></body></file>
    <file source-language="en" target-language="fr"><body>
      <trans-unit id="1"><source>Yes</source><target>Oui</target></trans-unit>
    </body></file></xliff>"""
    assert read("a.xml", text, "en,de,fr") == [
        {"en": "Delete %s?", "de": "%s löschen?"},
        {"en": "Yes", "fr": "Oui"},
    ]


def test_xliff_2_gives_a_row_for_each_segment(read):
    text = """<xliff version="2.0" srcLang="de" trgLang="en"><file id="f"><unit id="u">
      <originalData><data id="d">{name}</data></originalData>
      <segment><source>Hallo <ph id="1" dataRef="d"/></source>
        <target><pc id="2">Hello</pc> <ph id="1" dataRef="d"/></target></segment>
      <ignorable><source> </source></ignorable>
      <segment state="initial"><source>Neu</source><target>New</target></segment>
      <segment state="reviewed"><source>Ja</source><target>Yes</target></segment>
    </unit></file></xliff>"""
    assert pairs(read("a.xlf", text)) == [("Hello {name}", "Hallo {name}"), ("Yes", "Ja")]


@pytest.mark.parametrize("code", ["%s", "%1$d", "{0}", "{{ name }}", "${user}", "%PRODUCTNAME"])
def test_tmx_keeps_a_placeholder(read, code):
    text = tmx({"en": f"Delete <ph>{code}</ph>?", "de": f"<ph>{{\\b}}</ph><ph>{code}</ph> weg?"})
    assert pairs(read("a.tmx", text)) == [(f"Delete {code}?", f"{code} weg?")]


def test_an_older_run_reads_what_it_read_before(read, tmp_path):
    def old_rows(name):
        return list(CorpusReader(Corpus(str(tmp_path / name)), ["en", "de"], version=2).rows())

    read("a.tmx", tmx({"en": "Delete <ph>%s</ph>?", "de": "Weg"}))
    assert old_rows("a.tmx") == [{"en": ["Delete ?"], "de": ["Weg"]}]
    assert len(read("{lang}.srt", {f"{c}.srt": srt((0, 1, c)) for c in ("en", "de")})) == 1
    assert len(old_rows("{lang}.srt")) == 3  # the number, the times and the text


def test_subtitles_are_paired_by_time(read, caplog):
    english = srt((0, 2, "<i>Red\ndoor</i>"), (3, 4, "Alone"), (5, 7, "Yes,"), (7, 9, "sir"))
    german = srt((0.2, 2.3, "{\\an8}Rote Tür"), (5.1, 9, "Ja; gern"))
    files = {"a.en.srt": "\ufeff" + english.replace("\n", "\r\n"), "a.de.srt": german}
    assert read("a.{lang}.srt", files) == DOOR
    assert "1 of the 4 cues in en" in caplog.text


def test_delayed_subtitles_are_paired_in_order_and_unrelated_ones_refused(read):
    english = srt((0, 2, "Red door"), (3, 5, "Yes, sir"))
    delayed = srt((3, 5, "Rote Tür"), (6, 8, "Ja; gern"))
    assert read("{lang}.srt", {"en.srt": english, "de.srt": delayed}) == DOOR
    with pytest.raises(RaymtError, match="timed for the same video"):
        read("{lang}.srt", {"de.srt": srt((20, 21, "a"), (40, 42, "b"))})


def test_every_sheet_with_a_header_is_read(read, caplog):
    content = xlsx(
        notes=[["Read me"]],
        first=[["Report"], [], ["No", "German", "English"], [1, "Rote\nTür", "Red door", "note"]],
        second=[["en", "de"], ["Yes, sir", "Ja;_x000D_gern"], ["Broken", "#N/A"], [12, 12.5]],
    )
    assert read("a.xlsx", content) == [*DOOR, {"en": "12", "de": "12.5"}]
    assert "the sheet notes names no languages" in caplog.text


def with_sheet(change):
    """Return a workbook in which `change` has been applied to the XML of the sheet with text."""
    book = zipfile.ZipFile(io.BytesIO(xlsx(a=[["en", "de"], ["a", "b"]])))
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in book.namelist():
            part = book.read(name)
            archive.writestr(name, change(part) if name.endswith("sheet2.xml") else part)
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("a.po", lambda: 'msgid "a"\nmsgstr "b', "line 2 is not valid PO"),
        ("a.po", lambda: 'msgid "a"\nmsgstr "b"\nmsgstr "c"', "line 3.*expected msgctxt or msgid"),
        ("a.po", lambda: 'msgid "a"\n', "cut short before msgstr"),
        ("a.po", lambda: 'msgid "a"\nmsgstr ""\n', "no row with text"),
        ("a.po.gz", lambda: gzip.compress(bytes(10**6), 1) * 101, "over 100,000,000 bytes"),
        ("a.mo", lambda: "text", "not a compiled gettext catalogue"),
        ("a.mo", lambda: mo([(b"a", b"\xff")]), "not valid utf-8"),
        ("a.xlf", lambda: '<!DOCTYPE x [<!ENTITY a "b">]><xliff/>', "never expands"),
        ("a.srt", lambda: srt((0, 1, "a")), r"one language.*\{lang\}"),
        ("a.xlsx", lambda: "en,de\n", "not a workbook"),
        ("a.xlsx", lambda: with_sheet(lambda xml: xml + b" " * 10**7), "unpacks to"),
        (
            "a.xlsx",
            lambda: with_sheet(lambda xml: b'<!DOCTYPE x [<!ENTITY a "b">]>' + xml),
            "not a workbook",
        ),
    ],
)
def test_a_broken_file_is_refused_by_name(read, name, make, message):
    with pytest.raises(RaymtError, match=message):
        read(name, make())
