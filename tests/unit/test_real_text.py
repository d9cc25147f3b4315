"""Protected spans, numbers, case and glossaries, from finding them to the finished translation."""

import re
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest
import toy
from hypothesis import given, settings
from hypothesis import strategies as st

import raymt
from raymt import RaymtError, Translator
from raymt.data import stand_ins
from raymt.data.casing import Casing
from raymt.data.spans import Marked, find_compound_numbers, find_numbers, find_spans, number_key
from raymt.data.text import clean
from raymt.data.vocabulary import train_vocabulary
from raymt.evaluation.kept import kept_rates
from raymt.inference.text import icu
from raymt.inference.text.glossary import Glossary
from raymt.inference.text.ordering import in_valid_order
from raymt.inference.text.pipeline import Pipeline, TextOptions
from raymt.inference.text.verbatim import VerbatimWords
from raymt.storage.model_folder import StoredModel

FIRST_RELEASE = Path(__file__).parents[1] / "stored" / "format-1"


@pytest.fixture(scope="module")
def model(trained):
    return Translator(trained)


@pytest.fixture(scope="module")
def untrained(corpus, tmp_path_factory):
    tree = toy.brief(corpus, tmp_path_factory.mktemp("untrained"), train={"steps": 3})
    return raymt.train(tree)


@pytest.fixture(scope="module")
def terms(tmp_path_factory):
    path = tmp_path_factory.mktemp("glossary") / "terms.csv"
    path.write_text("en,de,fr\nfive,Handvoll,poignée\nAcmeCloud,AcmeCloud,AcmeCloud\n")
    return path


@pytest.mark.parametrize(
    "line",
    [
        "Give ⟦%s⟧, ⟦%1$s⟧, ⟦%(ab)s⟧ or ⟦%-5.2lf⟧⟦%%⟧ to ⟦%1⟧ in ⟦%d⟧px",
        "⟦%PRODUCTNAME⟧ has ⟦%name%⟧, ⟦${a}⟧, ⟦$(ARG1)⟧, ⟦$HOME⟧, ⟦{{city}}⟧ and ⟦{}⟧.",
        "See ⟦{n, plural, one {# dog} other {# dogs}}⟧ run",
        'A ⟦<a href="/x?a>b">⟧dog⟦</a>⟧⟦<br>⟧ ⟦&amp;⟧ ⟦<x id="1"/>⟧ ⟦<code>a b</code>⟧⟦\\n⟧',
        "⟦## ⟧A ⟦**⟧big⟦**⟧ ⟦_⟧dog⟦_⟧, ⟦`a <b>`⟧ and ⟦[⟧a cat⟦](cat_(1).png)⟧",
        "At ⟦https://a.org/b_(c)?d=%20⟧, (⟦www.a.com⟧) or ⟦a.b@c.org⟧. See ⟦shop.example.net⟧.",
        "In ⟦/usr/bin/env⟧, ⟦~/a.b⟧, ⟦C:\\Temp\\a.txt⟧ or ⟦src/main.py⟧.",
        "请看⟦https://a.org/b⟧。写信给⟦a@b.cn⟧吧⟦👩‍💻⟧⟦🇩🇪⟧⟦❤️⟧⟦👍🏽⟧",
        "50% of a < b and/or c > d, 20%ige z.B. snake_case, 2*3*4, AT&T [sic] 5 * 6 cost $5.",
    ],
)
def test_spans_are_found_and_prose_is_left(line):
    found = find_spans(re.sub("[⟦⟧]", "", line))
    assert [span.text for _, _, span in found] == re.findall("⟦(.*?)⟧", line)


@pytest.mark.parametrize(
    "unit", ["<a ", '<a b="', "{", "`` `", "[", "](", "a.", "a/", "_", "1,", "<b>", "a@"]
)
def test_finding_takes_time_in_proportion_to_the_line(unit):
    pipeline, start = Pipeline(TextOptions(), ("en", "de")), time.process_time()
    line = unit * (40_000 // len(unit))
    assert pipeline.mark(line).plain() == line
    assert time.process_time() - start < 3


@pytest.mark.parametrize(
    "line",
    ["<b>" * 5000 + "</b>" * 5000 + " one", "<i>one " * 2000 + "</i>" * 2000, "five 7 " * 2000],
    ids=["empty tags", "deep tags", "terms and numbers"],
)
def test_a_sentence_with_thousands_of_spans_is_quick(model, terms, line):
    start = time.process_time()
    output = model.translate(line, "en", "de", glossary=terms, beam=1)
    assert time.process_time() - start < 10
    assert re.findall("<.+?>|7", output) == re.findall("<.+?>|7", line)
    assert output.count("Handvoll") == line.count("five")


def test_a_model_that_copies_gives_back_the_same_line(untrained):
    translator = Translator(untrained)
    engine = translator._engine
    engine.vocabularies = lambda _: (StoredModel(untrained).vocabulary("en"),) * 2
    engine.knows_stand_ins = lambda _: True
    engine.search = lambda _, sources, __: [[(0.0, list(ids))] for ids in sources]
    lines = [
        '(%s) "{a}" « %d » l\'%s',
        'one "%1 / %2" two/%s',
        "one-%s-two x=%d, %dpx",
        "one&nbsp;two<br/>six",
        "<b>one</b>.<i>two</i> H<u>2</u>",
        "- *one* [two](a.png) 🙂",
    ]
    assert translator.translate(lines, "en", "de", split="none") == lines
    assert translator.repaired_lines == 0


def test_a_number_may_change_only_its_separators():
    def keys(text):
        return [number_key(span.text) for _, _, span in find_numbers(text)]

    assert keys("$1,200.50 at 10:45, 5%") == keys("1\xa0200,50 $ um 10.45, 5 %")
    assert keys("1,200.50") != keys("1,200,50")
    assert len({*keys("4.99, 499, 4,990, €499")}) == 4
    assert keys("0.5 100, A1 200, 2024 300") == keys("0.5; 100; A1; 200; 2024; 300")


def test_a_date_a_range_or_a_signed_number_is_kept_whole(model):
    line = "⟦-5⟧, ⟦.5⟧, ⟦1/2⟧, ⟦10–15⟧, ⟦2024-03-15⟧, ⟦+49 (0)30 1234-567⟧, ⟦UTF-8⟧, ⟦3⟧ ⟦4⟧, x-⟦7⟧"
    plain, wanted = re.sub("[⟦⟧]", "", line), re.findall("⟦(.*?)⟧", line)
    assert [span.text for _, _, span in find_compound_numbers(plain)] == wanted
    output = model.translate(f"one two {plain} six", "en", "de")
    assert all(number in output for number in wanted)
    pipeline = Pipeline(TextOptions(), ("en", "de"))
    assert kept_rates(pipeline, [plain], [output])["numbers_kept"] == 100


def test_a_number_that_runs_into_a_word_is_translated_again(untrained):
    translator = Translator(untrained)
    engine = translator._engine
    source, target = engine.vocabularies(("en", "de"))
    engine.knows_stand_ins = lambda _: True

    def search(_, sources, __):
        outputs = ["eins5" if "5" in source.decode(ids) else "eins \x04" for ids in sources]
        return [[(0.0, ids)] for ids in stand_ins.encode(target, outputs)]

    engine.search = search
    assert translator.translate("one 5", "en", "de") == "eins 5"


def test_acronyms_identifiers_and_signs_that_the_vocabulary_lacks_are_kept(model):
    text = ["The UN sells a red TV for one + two", "He is not a teacher of LibreOffice"] * 9
    words = VerbatimWords(train_vocabulary("en", text, 400, "bpe"))
    line = (
        "⟦NASA⟧'s ⟦DVDs⟧, ⟦iPhone⟧ ⟦getName()⟧ ⟦max_count⟧ ⟦--all⟧ ⟦-v⟧ ⟦@ab⟧ ⟦→⟧ ⟦Привет⟧, "
        "but the UN is NOT a TEACHER + LibreOffice, LehrerInnen, Ein- und -ausgang, Pre_view"
    )
    marked = words.mark(Marked(re.sub("[⟦⟧]", "", line)))
    assert [span.text for span in marked.spans] == re.findall("⟦(.*?)⟧", line)
    assert not words.mark(Marked("NASA SELLS A DVD")).spans
    outputs = model.translate(["one two USB six nine", "♪ one two six ♪", "PDF"], "en", "de")
    assert outputs[0].split().count("USB") == 1
    assert outputs[1:] == [f"♪ {model.translate('one two six', 'en', 'de')} ♪", "PDF"]


def test_the_branches_of_an_icu_message_are_translated(model):
    frame = "{{g, select, a {{{} }} other {{{{n, plural, offset:1 =0 {{{}}} other {{#}}}}}}}}"
    branches = ["one <b>two</b> three nine", "two four six"]
    line = frame.format(*branches)
    output = model.translate(line, "en", "de")
    assert output == frame.format(*model.translate(branches, "en", "de")) != line
    pipeline = Pipeline(TextOptions(), ("en", "de"))
    assert kept_rates(pipeline, [line], [output])["spans_kept"] == 100
    assert kept_rates(pipeline, [line], [output.replace("#", "")])["spans_kept"] == 0
    inside = model.translate("one two {n, plural, other {# two four six}} nine", "en", "de")
    assert re.search(r"\{n, plural, other \{(?=[^{}]*sechs)[^{}#]*#[^{}#]*\}\}", inside)


@pytest.mark.parametrize(
    ("output", "branch"),
    [
        ("l'{number_sign_} d'eau.", "l’# d'eau"),
        ("{number_sign_} }", "# dogs"),
        ("{number_sign_} # Hunde", "# dogs"),
        ("Hunde", "# dogs"),
    ],
)
def test_a_model_cannot_change_the_syntax_of_an_icu_message(output, branch):
    message = "{n, plural, other {# dogs}}"
    translated = icu.translate_messages([message], lambda _: [output])
    assert translated == {message: message.replace("# dogs", branch)}


ITEMS = [
    *("%s", "%d", "%1$s", "{name}", "${x}", "%NAME", "&amp;", "<x1/>", "`a b`", "🐶", "SKU-77"),
    *("https://a.org/b", "me@a.org", "/usr/bin", "{n, number, ::percent}", "AcmeCloud"),
    *("1987", "4.99", "2024-03-15", "iXqz", "→", "five"),
]
words = st.sampled_from(["one", "two", "Six", "TEN", "nine.", "Four!", "(seven)", "好", *ITEMS])
trees = st.recursive(
    words,
    lambda inner: st.builds(
        lambda tag, own: f"<g{tag}>{' '.join(own)}</g{tag}>" if tag else " ".join(own),
        st.integers(0, 3),
        st.lists(inner, max_size=5),
    ),
    max_leaves=14,
)


def outline(line):
    """Parse a line's tags, which fails if they are not nested, and list each one's ancestors."""

    def paths(element, path):
        own = [(*path, element.tag)] if element.tag != "x1" else []
        return own + [found for child in element for found in paths(child, own[0] if own else path)]

    tags = "".join(re.findall(r"</?g\d>", line))
    return Counter(paths(ElementTree.fromstring(f"<line>{tags}</line>"), ()))


def assert_kept(line, output, term="Handvoll"):
    for item in ITEMS[:-1]:
        assert output.count(item) == line.count(item), item
    assert output.casefold().count(term.casefold()) >= line.count("five")
    assert re.findall("%[sd]", output) == re.findall("%[sd]", line)
    assert outline(output) == outline(line)


@pytest.mark.parametrize("taught", [False, True])
@settings(max_examples=12)
@given(lines=st.lists(trees, min_size=3, max_size=3))
def test_an_untrained_model_keeps_every_span(untrained, terms, taught, lines):
    translator = Translator(untrained)
    translator._engine.knows_stand_ins = lambda _: taught
    options = {"glossary": terms, "patterns": [r"SKU-\d+"], "beam": 2}
    for line, found in zip(lines, translator.n_best(lines, "en", "de", 2, **options), strict=True):
        for output in found:
            assert_kept(line, output["text"])


class Scribbler:
    """An engine's search that writes markup, stand-ins and digits at random."""

    def __init__(self, vocabulary, chooser):
        junk = [*ITEMS[:-1], *"<>{}%&`*[\u0338", "<g1>", "</g2>", "s", "zwei", *stand_ins.WRITTEN]
        # The guarantee does not stop a model from adding a name or a number, or a mere substring.
        unpromised = "AcmeCloud", "1987", "4.99", "2024-03-15", "iXqz", "→", "/usr/bin"
        self.junk = [item for item in junk if item not in unpromised] + ["44", " /usr/bin "]
        self.vocabulary, self.chooser = vocabulary, chooser

    def __call__(self, leg, sources, settings):
        def scribble():
            items = self.chooser.choices(self.junk, k=self.chooser.randint(1, 8))
            return "".join(item + self.chooser.choice(["", " "]) for item in items)

        outputs = stand_ins.encode(self.vocabulary, [scribble() for _ in sources])
        return [[(0.0, ids)] for ids in outputs]


@pytest.mark.parametrize("taught", [False, True])
@given(
    line=trees, chooser=st.randoms(use_true_random=True), split=st.sampled_from(["auto", "none"])
)
def test_a_model_that_writes_markup_cannot_add_or_break_a_span(
    untrained, terms, taught, line, chooser, split
):
    translator = Translator(untrained)
    engine = translator._engine
    engine.knows_stand_ins = lambda _: taught
    engine.search = Scribbler(engine.vocabularies(("en", "de"))[1], chooser)
    engine.score = lambda _, pairs: [[-9 * chooser.random() for _ in (*t, 0)] for _, t in pairs]
    options = {"glossary": terms, "patterns": [r"SKU-\d+"], "split": split}
    output = translator.translate(line, "en", "de", **options)
    assert_kept(line, output, "five" if output == clean(line) else "Handvoll")


scraps = st.sampled_from([*"<>/{}%*_`[]()&;.\\ 1aB。", "<b>", "</b>", "%s", "one", " two"])


@given(st.lists(scraps, max_size=25).map("".join))
def test_broken_markup_keeps_its_spans_too(model, line):
    def spans(text):
        return Counter(span.text for _, _, span in find_spans(text))

    output = model.translate(line, "en", "de", beam=1)
    assert not spans(output) - spans(clean(line))
    assert all(output.count(text.strip()) >= n for text, n in spans(clean(line)).items())
    assert bool(output) == bool(clean(line))


def test_tags_go_around_the_words_that_they_were_around(model):
    lines = {
        "one <b>two</b> three nine": "eins <b>zwei</b> drei neun",
        "two <g1>four <g2>six</g2></g1> ten": "zwei <g1>vier <g2>sechs</g2></g1> zehn",
        "## <i>one **three** six</i> 🙂": "## <i>eins **drei** sechs</i> 🙂",
        "<b>%s</b>: 12 {a}": "<b>%s</b>: 12 {a}",
    }
    before = model.repaired_lines
    assert model.translate(list(lines), "en", "de") == list(lines.values())
    assert model.repaired_lines - before == 3
    assert model.translate(list(lines), "en", "de", via="fr") == list(lines.values())


@pytest.mark.parametrize("taught", [False, True])
def test_no_pair_of_tags_is_left_empty(untrained, taught):
    translator = Translator(untrained)
    engine = translator._engine
    engine.knows_stand_ins = lambda _: taught
    (ids,) = engine.vocabularies(("en", "de"))[1].encode(["eins zwei drei vier sechs"])
    engine.search = lambda _, sources, __: [[(0.0, ids)] for _ in sources]
    # Only the first target word depends on the source, so every pair wants that one.
    engine.score = lambda _, pairs: [[len(s) - 99.0] + [0.0] * len(t) for s, t in pairs]
    line = "one <g1>two</g1> <g2><g3>six</g3> <g4>ten</g4></g2> <g5>nine</g5> four"
    output = translator.translate(line, "en", "de")
    assert outline(output) == outline(line)
    assert len(re.findall(r"<(g\d)>\w[\w ]*</\1>", output)) == 4


def test_a_pair_that_reordering_empties_takes_a_word():
    source, moved = (
        Marked(text).marking(find_spans(text)) for text in ("a<br>b <b>c</b>", "x <b>y</b><br>z w")
    )
    by_text = {span.text: span for span in source.spans}
    moved = moved._replace(spans=tuple(by_text[span.text] for span in moved.spans))
    assert in_valid_order(moved, source)[0].plain() == "x <br>y<b>z</b> w"


def test_tags_may_cross_sentences(model):
    sentences = "one two three.", "Four six ten."
    first, second = model.translate(sentences, "en", "de")
    line = "<p>{}<br/>{}</p>"
    assert model.translate(line.format(*sentences), "en", "de") == line.format(first, second)


@pytest.mark.parametrize("name", ["modular", "lstm", "export"])
def test_models_of_the_first_release_keep_spans(name, terms):
    translator = Translator(FIRST_RELEASE / name)
    source, target = next(d for d in translator.directions if "en" in d and "de" in d)
    line = "one <g1>%s two</g1> 1987 <g2>AcmeCloud. Six <x1/></g2> three 🐶"
    assert_kept(line, translator.translate(line, source, target, glossary=terms))


def test_without_protection_the_model_gets_the_line_as_it_is(model, monkeypatch):
    seen, search = [], model._engine.search
    monkeypatch.setattr(model._engine, "search", lambda *a: seen.extend(a[1]) or search(*a))
    lines = ["ONE <b>TWO</b>. %s 23", "102"]
    model.translate(lines, "en", "de", protect="none", split="none")
    assert list(map(model._engine.vocabularies(("en", "de"))[0].decode, seen)) == lines


def test_case_is_taken_off_and_put_back(model):
    lines = ["ONE TWO FIVE", "Two Four Six Ten", "ONE <b>TWO</b> THREE NINE"]
    ordinary = model.translate([line.capitalize() for line in lines], "en", "de")
    assert model.translate(lines, "en", "de") == [
        ordinary[0].upper(),
        ordinary[1].title(),
        ordinary[2].upper().replace("B>", "b>"),
    ]


def test_a_word_in_capitals_gives_a_word_in_capitals(model):
    assert model.translate("two FOUR six ten", "en", "de") == "zwei VIER sechs zehn"


def test_truecasing_follows_the_vocabulary():
    text = ["Ein Junge und eine junge Frau laufen auf der Straße", "Der Junge sieht ein Haus"] * 9
    german = Casing(train_vocabulary("de", text, 400, "bpe"), "de")
    assert german.normalise(text[0].upper()) == (text[0], "capitals")
    assert german.normalise(text[0].title()) == (text[0], "title")
    for ordinary in (text[0], "Ein Junge auf der Straße", "Angela Merkel", "A"):
        assert german.normalise(ordinary) == (ordinary, None)
    assert german.restyle("ein Hund auf dem iPhone", "headline") == "Ein Hund auf dem iPhone"
    assert german.restyle("一只狗", "capitals") == "一只狗"
    assert Casing(german._vocabulary, "tr").restyle("bir kız", "capitals") == "BİR KIZ"


def test_a_term_takes_the_place_of_its_translation(model, terms):
    line = "two four five nine"
    assert model.translate(line, "en", "de", glossary=terms) == "zwei vier Handvoll neun"
    assert model.translate(line, "en", "fr", glossary=terms) == "deux quatre poignée neuf"
    assert "Handvoll" in model.translate(line, "en", "de", glossary=terms, via="fr")
    assert model.translate("Five", "en", "de", glossary=terms) == "Handvoll"


def test_terms_match_whole_words_and_the_longest_wins():
    entries = {"hard hat": "Helm", "hat": "Hut", "Apple": "Apple", "US": "USA", "狗": "Hund"}
    text = "Hard hat, hats, HAT, that apple, Apple's, APPLE, us, US, 小狗跑"
    found = [(s.text, s.translation) for _, _, s in Glossary(entries.items()).find(text)]
    names = [("Apple", ""), ("APPLE", "")]
    assert found == [("Hard hat", "Helm"), ("HAT", "Hut"), *names, ("US", "USA"), ("狗", "Hund")]


def test_a_file_of_one_column_is_a_list_of_names(model, tmp_path):
    (tmp_path / "names.txt").write_text("Nike\r\n\r\nfive six\r\n")
    assert model.translate("five six", "en", "de", glossary=tmp_path / "names.txt") == "five six"


def test_a_name_may_hold_a_symbol_and_a_term_that_cannot_match_is_named(model, tmp_path, said):
    path = tmp_path / "terms.csv"
    path.write_text("Term [en],Description [en],Term [de]\nsix® ten,x,six® ten\n%s two,x,%s Paar\n")
    assert "six® ten" in model.translate("one two six® ten nine", "en", "de", glossary=path)
    assert "such as '%s two', hold a placeholder" in said.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("terms.tbx", b"<martif>\n<term>two</term>\n</martif>"),
        ("terms.yaml", b"two: Paar"),
        ("terms.txt", b"two = Paar"),
        ("terms.csv", b"en,fr\ntwo,paire"),
        ("terms.csv", "en;de\ntwo;Pärchen".encode("cp1252")),
    ],
)
def test_a_glossary_that_cannot_be_read_is_refused_with_a_cure(model, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(RaymtError, match="a column headed en and one headed de") as caught:
        model.translate("two", "en", "de", glossary=tmp_path / name)
    assert " --" not in str(caught.value)  # translate has no options for the glossary's file


def test_the_file_name_gives_the_languages_of_a_glossary_without_a_header(model, tmp_path, said):
    (path := tmp_path / "terms.en-de.tsv").write_text("two\tPaar\n")
    assert model.translate("two", "en", "de", glossary=path) == "Paar"
    assert model.translate("Paar", "de", "en", glossary=path).lower() == "two"
    assert not said.text


def test_a_changed_glossary_is_read_again(model, tmp_path, said):
    path = tmp_path / "terms.tsv"
    for term in ("Paar", "Pärchen"):
        path.write_text(f"English\tGerman\ntwo\t{term}\ntwo\tDuo\nsix\t\n")
        assert model.translate("two", "en", "de", glossary=path) == term
    assert "several translations of 1 term" in said.text
    assert "such as 'six', have no de translation" in said.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protect": "all"}, "protect cannot be 'all'"),
        ({"protect": "none", "patterns": ["a"]}, "Leave them out"),
        ({"patterns": ["(a"]}, "is not a regular expression"),
        ({"patterns": ["(a{999}){999}"]}, "over 100,000 repeats"),
        ({"patterns": [r"(\w|\w\w)+$"]}, "took over"),
        ({"glossary": "nowhere.tsv"}, "nowhere.tsv"),
    ],
)
def test_bad_options_are_refused(model, options, message, monkeypatch):
    monkeypatch.setattr("raymt.inference.text.patterns.SECONDS", 0.05)
    with pytest.raises(RaymtError, match=message):
        model.translate("a" * 80 + "!", "en", "de", **options)


def test_stand_ins_change_no_other_piece(trained):
    vocabulary = StoredModel(trained).vocabulary("en")
    marked, plain = stand_ins.encode(vocabulary, ["\x0eone\x0f \x04 (\x10two\x11)", "one (two)"])
    assert [n for n in marked if n not in stand_ins.ids_of(vocabulary, stand_ins.WRITTEN)] == plain
    assert len(marked) == len(plain) + 5


def test_evaluate_reports_what_was_kept(trained, model, terms, tmp_path):
    sources = ["one <b>two</b> five", "three %s 23 six", "one two six.", "four six ten"]
    (tmp_path / "t.en").write_text("\n".join(sources))
    (tmp_path / "t.de").write_text("eins zwei fünf\ndrei sechs\neins zwei sechs.\nvier sechs zehn")
    data, options = tmp_path / "t.{lang}", {"directions": "en-de", "beam": 2}
    result = raymt.evaluate(trained, data, glossary=terms, perturb=True, save=tmp_path, **options)
    (row,) = result.directions
    assert (row.spans_kept, row.numbers_kept, row.terms_kept, row.repaired_lines) == (100,) * 3 + (
        2,
    )
    expected = model.translate(sources, "en", "de", glossary=terms, beam=2)
    assert toy.lines(tmp_path / "en-de.translation") == expected
    assert len(row.perturbed) == 8
    assert row.perturbed["spans"]["spans_kept"] == 100
    assert row.perturbed["spans"]["repaired_lines"] == 4
    (row,) = raymt.evaluate(trained, data, protect="none", **options).directions
    assert (row.spans_kept, row.numbers_kept, row.terms_kept, row.perturbed) == (0, 0, None, None)
