"""TMX, WMT's XML, SGML and IWSLT's tags."""

from functools import partial

import pytest
import samples
from samples import DOOR, all_texts, tmx


@pytest.fixture
def read(tmp_path):
    return partial(samples.read, tmp_path)


def test_tmx_pairs_within_a_unit_and_drops_native_markup(read, tmp_path):
    (tmp_path / "local.dtd").write_text('<!ENTITY nbsp "fetched">')
    units = [
        {"en-GB": "Alone"},
        {"DE": "<hi>OK</hi>&nbsp;drücken", "fr": "x", "en-GB": "Press <ph>&lt;b&gt;</ph>OK"},
        {"de": "Allein"},
    ]
    text = tmx(*units, start=f'<!DOCTYPE tmx SYSTEM "{tmp_path}/local.dtd">')
    assert read("a.tmx", text) == [{"en": "Press OK", "de": "OK drücken"}]


def test_sgml_is_joined_by_id_and_keeps_every_reference(tmp_path, caplog):
    (tmp_path / "t-src.en.sgm").write_text(
        '<srcset><doc docid="a"><seg id="1">AT&T &amp; <unk> &copy</seg><seg id="2">Lost</seg>'
        "</doc>"
        "<DOC docid=b>\n<seg id=1>Two\nlines</seg></DOC></srcset>"
    )
    (tmp_path / "t-ref.de.sgm").write_text(
        '<tstset><doc docid="a"><seg id="1">machine</seg></doc></tstset>'
        '<refset><doc sysid="x" docid="b"><seg id="1">B1</seg></doc>'
        '<doc sysid="x" docid="a"><seg id="1">A1</seg></doc>'
        '<doc sysid="y" docid="a"><seg id="1">A2</seg></doc></refset>'
    )
    for pattern in ("t-*.{lang}.sgm", "t-src.{lang}.sgm"):
        assert all_texts(tmp_path / pattern) == [
            {"en": ["AT&T & <unk> &copy"], "de": ["A1", "A2"]},
            {"en": ["Lost"]},
            {"en": ["Two lines"], "de": ["B1"]},
        ]
    assert "segment 2 of document a" in caplog.text


def test_wmt_xml_keeps_references_and_no_systems_output(tmp_path):
    (tmp_path / "t.xml").write_text(
        '<dataset><doc id="d"><src lang="en"><seg id="1">a</seg><seg id="2">b</seg></src>'
        '<hyp lang="de"><seg id="1">machine</seg></hyp>'
        '<ref lang="de" translator="A"><seg id="2">B</seg><seg id="1">A</seg></ref>'
        '<ref lang="de" translator="B"><seg id="1">Ä</seg></ref></doc></dataset>'
    )
    assert all_texts(tmp_path / "t.xml") == [
        {"en": ["a"], "de": ["A", "Ä"]},
        {"en": ["b"], "de": ["B"]},
    ]


def test_wmts_test_suites_are_not_scored(read):
    sides = '<src lang="en"><seg id="1">{en}</seg></src><ref lang="de"><seg id="1">{de}</seg></ref>'
    news, suite = (sides.format(**row) for row in DOOR)
    text = f'<dataset><doc id="n">{news}</doc><doc id="s" testsuite="x">{suite}</doc></dataset>'
    assert read("a.xml", text) == DOOR[:1]


def test_only_iwslts_own_tags_are_dropped(read):
    english = "<url>http://x</url>\n<title>T</title>\n<3 you\n<b>Bold</b>\n<url> is a tag\n"
    german = (
        '<url>http://x</url>\n<reviewer href="y">R</reviewer>\n<transcript>a\nb\nc</transcript>\n'
    )
    rows = read("train.tags.{lang}", {"train.tags.en": english, "train.tags.de": german})
    assert [tuple(row.values()) for row in rows] == [
        ("<3 you", "a"),
        ("<b>Bold</b>", "b"),
        ("<url> is a tag", "c"),
    ]
