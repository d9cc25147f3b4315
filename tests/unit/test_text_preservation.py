"""What a translation keeps of its source, with a scripted search in place of a trained model."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raymt import Translator
from raymt.data.spans import find_spans
from raymt.data.text import clean
from raymt.inference.text.spacing import restore_spacing

MODEL = Path(__file__).parents[1] / "stored" / "format-2" / "modular"


def create_translator(search_text):
    """Return a translator without stand-ins, whose beam for a source is `search_text(source)`."""
    translator = Translator(MODEL)
    engine = translator._engine
    source, target = engine.vocabularies(("en", "de"))
    engine.knows_stand_ins = lambda _: False
    engine.search = lambda _, sources, __: [
        [(-rank, ids) for rank, ids in enumerate(target.encode(search_text(source.decode(own))))]
        for own in sources
    ]
    return translator


def test_a_model_without_stand_ins_reads_the_placeholder_itself():
    beams = {"could not fetch %s": ["konnte nichts holen", "%s %s holen", "konnte %s nicht holen"]}
    translator = create_translator(beams.__getitem__)
    assert translator.translate("could not fetch %s", "en", "de") == "konnte %s nicht holen"
    assert translator.repaired_lines == 0


def test_surrogates_replace_only_placeholders_that_were_not_copied():
    beams = {
        "copy {a} to {b} as %s": ["nach (b) kopiere (a) als %s"],
        "copy X to Y as %s": ["nach Y kopiere X als %s"],
    }
    translator = create_translator(beams.__getitem__)
    output = translator.translate("copy {a} to {b} as %s", "en", "de")
    assert output == "nach {b} kopiere {a} als %s"


@pytest.mark.parametrize("line", ["one two %s six", "{a}one {b} {c}", "one %(limit)d two"])
def test_an_inserted_placeholder_deletes_no_word_and_leaks_no_surrogate(line):
    def drop_placeholders(source):
        return [
            "eins zwei sechs" if source.replace(" ", "").isalpha() and source.islower() else "X X"
        ]

    translator = create_translator(drop_placeholders)
    output = translator.translate(line, "en", "de")
    for placeholder in ("%s", "{a}", "{b}", "{c}", "%(limit)d"):
        assert output.count(placeholder) == line.count(placeholder)
        output = output.replace(placeholder, " ")
    assert output.split() == ["eins", "zwei", "sechs"]
    assert translator.repaired_lines == 1


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("it costs 10\xa0000 now", "10 000 kostet es", "10\xa0000 kostet es"),
        ("it costs 10\xa0000", "es kostet 10.000", "es kostet 10.000"),
        ("walk 5\u202fkm", "geh doch 5 Kilometer", "geh doch 5\u202fKilometer"),
        ("\u200fwalk on\u200e", "geh", "\u200fgeh\u200e"),
        (
            "\u2068{a}\u2069 likes \u2067{b}\u2069",
            "nun gefällt {b} {a} sehr",
            "nun gefällt \u2067{b}\u2069 \u2068{a}\u2069 sehr",
        ),
        ("see \u2067the 5\u2069 now", "sieh 5", "sieh 5"),
        ("run `a  b` in cafe\u0301.txt", "`a b` in café.txt", "`a  b` in cafe\u0301.txt"),
        ("  walk\non\r\n", "geh", "  geh"),
    ],
)
def test_spacing_is_restored_beside_the_tokens_that_are_kept(source, output, expected):
    assert restore_spacing(source, output, find_spans) == expected


SPACING_PARTS = st.sampled_from([*" \t\r\xa0\u200e\u2068\u2069\u200d\xad\x01.", "a", "5", "{b}"])


@given(st.lists(SPACING_PARTS, max_size=9).map("".join), st.sampled_from(["x", "5 a {b} ."]))
def test_restoring_spacing_changes_no_visible_text(source, output):
    output = output if clean(source) else ""
    assert clean(restore_spacing(source, output, find_spans)) == output


@pytest.mark.parametrize(
    ("file_format", "template"),
    [
        ("html", "<p>{} 10&nbsp;000\u200e</p>"),
        ("markdown", "{} 10&nbsp;000\n"),
        ("srt", "1\n00:00:01,000 --> 00:00:02,000\n{} 10\xa0000\n"),
    ],
)
def test_a_document_keeps_its_no_break_spaces(file_format, template):
    translator = create_translator({"one two 10 000": ["zwölf 10 000"]}.__getitem__)
    output = translator.translate_document(template.format("one two"), "en", "de", file_format)
    assert output == template.format("zwölf")


def test_an_acronym_does_not_replace_the_same_word_in_lower_case():
    translator = create_translator(lambda source: [source.replace(" or ", " oder ")])
    assert translator.translate('"npm" or "NPM"', "en", "de") == '"npm" oder "NPM"'


@pytest.mark.parametrize(
    ("branch", "model_input", "model_output", "expected"),
    [
        ("it''s one", "it's one", "c'est un", "c'est un"),
        ("use '{' now", "use X now", "nimm X nun", "nimm '{' nun"),
        ("use ''{a}'' now", "use 'X' now", "nimm 'X' nun", "nimm ''{a}'' nun"),
        ("the # one", "the 12 one", "l'12 un", "l''# un"),
    ],
)
def test_icu_quoting_is_resolved_and_restored(branch, model_input, model_output, expected):
    translator = create_translator(lambda s: [model_output if s == model_input else "falsch"])
    output = translator.translate(f"{{n, plural, other {{{branch}}}}}", "en", "de")
    assert output == f"{{n, plural, other {{{expected}}}}}"
    assert translator.problems == {}


def test_each_untranslated_line_is_reported():
    translator = create_translator(lambda source: [source.replace("six", "sechs")])
    lines = [
        "six",
        "one two",
        "{n, plural, one {six} other}",
        "{n, plural, one {six} other {one two}}",
        "OK",
    ]
    translator.translate(lines, "en", "de")
    assert translator.problems == dict.fromkeys([1, 2, 3], "untranslated")
