"""Documents keep everything but their text, whatever the model writes."""

import io
import json
import random
import re
import shutil
import subprocess
from xml.etree import ElementTree

import lxml.html
import pytest
import srt
from babel.messages.pofile import read_po
from documents import (
    HTML,
    MARKDOWN,
    PO,
    SAMPLES,
    SRT,
    TAG,
    XLIFF_1,
    XLIFF_2,
    copy,
    shout,
    translated,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from mdit_py_plugins.footnote import footnote_plugin

from raymt import RaymtError
from raymt.inference.documents import formats

PARSER = MarkdownIt().enable(["table", "strikethrough"]).use(footnote_plugin, inline=False)
WORDS = ["dog", "The red dog.", "Tür", "犬", " ", "  ", "2", ", ", "\xa0", "<g1>", "{x1}"]
FRAGMENTS = {
    "html": "<p>|</p>|<b>|</b>|<a href='x'>|</a>|<br>|<img src=x>|<code>a</code>|<!-- c -->|&amp;|"
    "&copy;|&lt;|\n|\r\n|<li>|<i translate=no>|</i>|<pre>a</pre>|<script>a<b</script>",
    "markdown": "*|**|_|~~|`a`|[|]|](u)|[ref]|![a](u)|<b>|</b>|<http://a.b>|&amp;|\\*|\n|\n\n|  \n|"
    "\n> |\n- |\n# |\n1. |\n```\n|\r\n|\n\n[ref]: u\n\n",
    "xliff": '<g id="1">a b</g>|<x id="2"/>|<ph id="3">%s</ph>|<bx id="4"/>|<ex id="4"/>|&amp;|'
    '&#233;|<![CDATA[<b>]]>|\n|<mrk mtype="term">a</mrk>',
    "po": '%s|%d|%%|\n|\t|"|\\|_|<b>|   ',
    "srt": "<i>|</i>|{\\an8}|\na|\n- a|>",
}
HOSTILE = [
    *'<script> </p> </target> ]]> <!-- &amp; & &lt " \\ \\n % %s %d { } {0} {\\an1} -->'.split(),
    *"* ** _ ` ``` [a](b) ![ ] [ref] ( | ~~ # > - 1. === <http://a.b> ! <g1> </g1> <x9/>".split(),
    *["\n", "\n\n", "\r", "\0", "\x1b", "\uffff", "\u2028", " ", "    ", "word"],
    *['\nmsgid "a"', "\n\n2\n00:00:01,000 --> 00:00:02,000\n"],
]


def wrapped(format, texts):
    """Return a document of the format that holds the texts."""
    if format == "xliff":
        texts = (text.replace("<g1>", "&lt;g1>") for text in texts)
        units = "".join(f"<trans-unit><source>a{text}</source></trans-unit>\n" for text in texts)
        return f'<xliff><file target-language="de"><body>{units}</body></file></xliff>'
    if format == "po":
        entries = (
            f'\n#, c-format\nmsgid {json.dumps(f"{n} {text}", ensure_ascii=False)}\nmsgstr ""\n'
            for n, text in enumerate(texts)
        )
        return PO.partition("\n\n")[0] + "\n" + "".join(entries)
    if format == "srt":
        return "".join(f"1\n00:00:01,000 --> 00:00:02,000\na{text}\n\n" for text in texts)
    return "\n\n".join(texts)


@st.composite
def documents(draw, format):
    fragment = st.sampled_from(WORDS) | st.sampled_from(FRAGMENTS[format].split("|"))
    text = st.lists(fragment, max_size=12).map("".join)
    return wrapped(format, draw(st.lists(text, min_size=1, max_size=3)))


def hostile(seed):
    """Return a translator that writes markup, and that sometimes moves or loses its tags."""
    chance = random.Random(seed)

    def translate(line):
        tags = TAG.findall(line)
        if chance.random() < 0.3:
            tags = chance.sample(tags, chance.randint(len(tags) - bool(tags), len(tags)))
        noise = ("".join(chance.choices(HOSTILE, k=chance.randint(0, 3))) for _ in [*tags, ""])
        return "".join(text + tag for text, tag in zip(noise, [*tags, ""], strict=True))

    return translate


def elements(root):
    """Return each element's name and attributes, and the text of code."""
    return sorted(
        (str(one.tag), sorted(one.items()), one.text if one.tag in ("code", "script") else "")
        for one in root.iter()
    )


def catalogue(text):
    return [m for m in read_po(io.StringIO(text), abort_invalid=True) if m.id]


def markup(format, document):
    """Return what has to stay of a document, as an independent parser sees it."""
    if format == "markdown":
        tokens = PARSER.parse(document)
        inline = [child for token in tokens for child in token.children or ()]
        return [(t.type, t.content if t.type == "fence" else "") for t in tokens], sorted(
            (t.type, t.content, str(t.attrs)) for t in inline if t.type not in ("text", "softbreak")
        )
    if format == "html":
        return sorted(re.findall("<[^<>]*>", document)), document.count("<")
    if format == "xliff":
        return elements(ElementTree.fromstring(document))
    if format == "srt":
        cues = srt.parse(document)
        return [(c.index, c.start, c.end, sorted(re.findall(r"[<>{}\\]", c.content))) for c in cues]
    return [
        (m.id, m.context, m.flags, re.findall("%.?", str(m.string).replace("%%", "")))
        if "c-format" in m.flags
        else (m.id, m.context, m.flags)
        for m in catalogue(document)
    ]


@pytest.mark.parametrize("format", ["html", "markdown", "srt"])
@given(st.data())
def test_a_translator_that_copies_changes_nothing(format, data):
    document = data.draw(documents(format))
    assert translated(format, document, copy) == document


@given(documents("xliff"))
def test_a_translator_that_copies_only_adds_targets(document):
    done = translated("xliff", document, copy)
    assert re.sub("(?s)<target .*?</target>", "", done) == document
    sides = (re.findall(f"(?s)<{tag}[^>]*>(.*?)</{tag}>", done) for tag in ("source", "target"))
    assert next(sides) == next(sides)
    assert translated("xliff", done) == done


@given(documents("po"))
def test_a_translator_that_copies_only_fills_entries(document):
    done = translated("po", document, copy)
    assert [(m.id, m.string, m.fuzzy) for m in catalogue(done)] == [
        (m.id, m.id, True) for m in catalogue(document)
    ]
    assert translated("po", done) == done


@pytest.mark.parametrize("format", FRAGMENTS)
@settings(max_examples=100)
@given(st.data(), st.integers())
def test_nothing_that_the_model_writes_becomes_markup(format, data, seed):
    document = data.draw(documents(format))
    plain = translated(format, document, copy)
    assert markup(format, translated(format, document, hostile(seed))) == markup(format, plain)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_whole_sample_keeps_its_markup(name):
    format, document = SAMPLES[name]
    expected = markup(format, translated(format, document, copy))
    for seed in range(20):
        assert markup(format, translated(format, document, hostile(seed))) == expected


@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_from_windows_keeps_its_line_ends(name):
    format, document = SAMPLES[name]
    done = translated(format, "\ufeff" + document.replace("\n", "\r\n"))
    mark = "" if format == "po" else "\ufeff"  # gettext refuses it
    assert done == mark + translated(format, document).replace("\n", "\r\n")


@pytest.mark.parametrize("name", SAMPLES)
@settings(max_examples=40)
@given(st.floats(0, 1), st.integers(0, 9), st.sampled_from(["", *HOSTILE]))
def test_any_damage_is_translated_or_refused(name, place, lost, inserted):
    format, document = SAMPLES[name]
    at = int(place * len(document))
    try:
        done = translated(format, document[:at] + inserted + document[at + lost :])
    except RaymtError as error:
        assert str(error).startswith("the file")
    else:
        assert translated(format, done, copy) == done


def test_html_changes_only_its_text():
    lines = []
    done = translated("html", HTML, lambda line: lines.append(line) or shout(line))
    assert lines[:5] == [
        *("A dog & a cat", "The red dog", "home", "help"),
        "The <g1>big</g1> dog runs {x3} {x4} today.",
    ]
    assert (
        "<em>BIG</em></a> DOG RUNS <code>ls &lt;dir&gt;</code> &copy; TODAY.<br>CAFÉ <img" in done
    )
    assert all(kept in done for kept in ("<pre>a dog\n  <b>sleeps", ">end<", "Acme<li>ONE"))
    assert elements(lxml.html.fromstring(done)) == elements(lxml.html.fromstring(HTML))


def test_markdown_changes_only_its_text():
    done = translated("markdown", MARKDOWN)
    assert done.lower() == MARKDOWN.lower().replace("\n> runs", " runs").replace(
        "[home] ", "[home][home] "
    )
    small = (
        "title a dog ls http a b c d a dog home http a b x kbd trl kbd https a b c d a dog a png"
    )
    assert re.findall("[a-z]+", done.replace("&copy;", "").partition("$")[0]) == small.split()
    assert '```sh\na dog\n```\n\n<p align="center">A <b>DOG</b></p>\n\nLAST DOG\n---' in done


def test_a_line_of_one_no_break_space_is_not_a_blank_one():
    done = translated("markdown", "\xa0\na dog\n\xa0\n- a cat\n")
    assert done == "\xa0\nA DOG &nbsp;\n- A CAT\n"


def test_a_comment_cannot_move_to_where_it_starts_a_block():
    done = translated("markdown", "a <!-- --> b\n===", lambda line: "<x1/>c" if line[1:] else "d")
    assert done == "d <!-- --> d\n==="


def test_tags_move_with_the_words():
    output = "Ein <g2>rotes </g2>Haus von {x1}"
    done = translated("markdown", "`Tom`'s [red](u) house", lambda _: output.replace("g2", "g1"))
    assert done == "Ein [rotes](u) Haus von `Tom`"


def test_no_words_move_into_a_hidden_element():
    done = translated("html", "Press <span hidden>Ctrl</span> now", lambda line: f"({line})")
    assert done == "(Press) <span hidden>(Ctrl)</span> (now)"


def test_a_segment_whose_tags_are_lost_is_translated_in_parts(caplog):
    done = translated("html", "<p>a <b>red</b> dog</p>", lambda line: TAG.sub("", line).upper())
    assert done == "<p>A <b>RED</b> DOG</p>"
    assert "the file, output line 1, column 4: repaired" in caplog.text


def test_an_untranslated_block_is_reported_with_its_line_in_the_output(caplog):
    output = translated("markdown", "a\ndog\n\n> <div>\n> a cat\n> </div>\n")
    assert output.split("\n")[2:4] == ["> <div>", "> a cat"]
    assert "output line 3, column 1: untranslated" in caplog.text


def test_po_fills_only_what_is_empty():
    done = translated("po", PO)
    assert [(m.string, m.fuzzy) for m in catalogue(done)] == [
        ("Fertig", False),
        ("Geraten", True),
        ('THE "DOG" %s HAS %d%% LEFT\n', True),
        ("_OPEN DOG", True),
        (("A DOG", "{n} DOGS"), True),
        ("\tA LONG\nLINE.\n\\033[1mANOTHER\n", True),  # Babel leaves octal escapes
    ]
    assert [line for line in done.split("\n") if re.match("#[^,]", line)] == re.findall(
        "(?m)^#[^,].*", PO
    )


@pytest.mark.parametrize(
    ("flag", "source", "output", "expected"),
    [
        ("c", "%s has %d", "{x2} hat {x1}, 5 %", "%s hat %d, 5 %%"),
        ("c", "%PRODUCTNAME has %s", "{x1} hat {x2}", "%PRODUCTNAME hat %s"),
        ("python", "%(a)s has %(b)d", "{x2} hat {x1}", "%(b)d hat %(a)s"),
        ("python-brace", "{} has {!r}", "{x2} {hat} {x1}", "{} (hat) {!r}"),
        ("java", "{0} has {1}", "{x2} l'a {x1}", "{1} l''a {0}"),
        ("qt", "%1 has", "{x1} hat %2", "%1 hat % 2"),
        ("no-c", "50% of it", "50 % davon", "50 % davon"),
        ("no-c", "_Save as", "Jetzt speichern", "Jetzt _speichern"),
        ("no-c", "~Open $(ARG1)", "$(ARG1) laden", "$(ARG1) ~laden"),
    ],
)
def test_directives_and_accelerators(flag, source, output, expected):
    done = translated("po", f'#, {flag}-format\nmsgid "{source}"\nmsgstr ""\n', lambda _: output)
    assert catalogue(done)[0].string == expected


TEMPLATE = r"""#, fuzzy
msgid ""
msgstr ""
"Language: \n"
"Content-Type: text/plain; charset=CHARSET\n"
"Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;\n"

#, c-format
msgid "One file"
msgid_plural "%d files"
msgstr[0] ""
msgstr[1] ""
"""


@pytest.mark.parametrize(
    ("target", "forms"),
    [("fr", ("ONE FILE", "%d FILES")), ("ru", ("%d FILES",) * 3), ("ja", ("%d FILES",))],
)
def test_a_template_gets_the_targets_header_and_plural_forms(target, forms):
    done = translated("po", TEMPLATE, target=target)
    assert catalogue(done)[0].string == forms
    assert f'"Language: {target}\\n"\n"Content-Type: text/plain; charset=UTF-8\\n"' in done


@pytest.mark.skipif(not shutil.which("msgfmt"), reason="needs gettext")
@pytest.mark.parametrize(("document", "target"), [(PO, "de"), (TEMPLATE, "ru")], ids=["po", "pot"])
def test_msgfmt_accepts_what_a_hostile_model_wrote(document, target):
    for seed in range(15):
        done = translated("po", document, hostile(seed), target)
        command = ["msgfmt", "--check-format", "--use-fuzzy", "-o", "-", "-"]
        checked = subprocess.run(command, input=done.encode(), capture_output=True)
        assert checked.returncode == 0, (checked.stderr, done)


def test_xliff_marks_new_targets_for_review():
    first, second = translated("xliff", XLIFF_1), translated("xliff", XLIFF_2)
    review = '<target state="needs-review-translation" state-qualifier="mt-suggestion">'
    assert f'{review}THE <g id="1">BIG</g> DOG &amp; <ph id="2">&lt;br&gt;</ph> &lt;CAT' in first
    assert first.count(review) == 2
    assert 'target-language="de"' in first
    assert second == XLIFF_2.replace(
        '"initial"', '"translated" subState="raymt:needs-review"'
    ).replace("/></source>", '/></source><target>THE <pc id="1">BIG</pc> DOG <ph id="2"/></target>')


def test_xliff_follows_its_own_segments_and_line_breaks():
    segments = '<mrk mtype="seg" mid="1">a\n\nb.</mrk> <mrk mtype="seg" mid="2">c\n  d</mrk>'
    unit = f'<seg-source>{segments}</seg-source><target><mrk mtype="seg" mid="1"/></target>'
    document = wrapped("xliff", ["\n\nb"]).replace(
        "</body>", f"<trans-unit><source>a</source>{unit}</trans-unit></body>"
    )
    assert re.findall("(?s)<target [^>]*>(.*?)</target>", translated("xliff", document)) == [
        "A\n\nB",
        '<mrk mtype="seg" mid="1">A B.</mrk> <mrk mtype="seg" mid="2">C D</mrk>',
    ]


def test_subtitles_keep_their_times_speakers_and_number_of_lines():
    done = translated("srt", SRT)
    assert done.lower() == SRT.lower().replace(" to\n", "\nto ")
    assert "- <i>A DOG?</i>\n- A CAT > A DOG.\n" in done


@pytest.mark.parametrize(
    ("format", "document"),
    [
        ("html", '<meta charset="ISO-8859-1"><p>Tür'),
        ("xliff", XLIFF_1.replace("UTF-8", "ISO-8859-1")),
        ("po", PO.replace("UTF-8", "ISO-8859-1").replace("Fertig", "Tür")),
    ],
    ids=["html", "xliff", "po"],
)
def test_a_declared_encoding_is_read_and_becomes_utf8(format, document):
    assert formats.decode_document([document.encode("latin-1")], "a", format, "utf-8") == document
    assert re.search("(?i)=.?utf-8", translated(format, document, copy))


@pytest.mark.parametrize(
    ("format", "document", "message"),
    [
        ("html", "<p>a</p>\n<a href='x", "line 2 has no end"),
        ("html", "<p>a<!-- b", "has no end"),
        ("markdown", ">" * 200 + " a", "nested over 100 deep"),
        ("markdown", "a\0b", "not a text file"),
        ("po", 'msgid "a"\nmsgstr "b', "line 2 is not valid PO"),
        ("po", PO.replace("Language: de", "Language: fr"), "has translations into fr"),
        ("xliff", XLIFF_2.replace('"de"', '"fr"'), "has translations into fr"),
        ("xliff", XLIFF_1[:-20], "not valid XML"),
        ("xliff", "<tmx/>", "starts with <tmx>"),
        ("xliff", '<!DOCTYPE x [<!ENTITY a SYSTEM "a.txt">]><xliff>&a;</xliff>', "never expands"),
        ("xliff", "<xliff>" + "<group>" * 200, "nested over 100 deep"),
        ("srt", "A dog runs.\n", "line 1 is not valid SRT"),
        ("srt", SRT.replace("00:00:05.000 -->", "00:05 -->"), "line 10 is not valid SRT"),
        ("docx", "", "Unknown document format"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_document_is_refused_by_name(format, document, message):
    with pytest.raises(RaymtError, match=message):
        translated(format, document)
