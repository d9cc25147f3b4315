"""Lines as people write them: several sentences, invisible marks, and nothing to translate."""

import json
import unicodedata

import pytest
import sentencex
import toy
from hypothesis import given
from hypothesis import strategies as st

import raymt
from raymt import RaymtError, Translator
from raymt.data.text import clean
from raymt.data.vocabulary import Vocabulary
from raymt.evaluation.faults import LanguageGuesser, fault_rates
from raymt.inference import engines
from raymt.inference.text import pipeline
from raymt.inference.text.sentences import has_words, split_sentences


@pytest.fixture(scope="module")
def model(trained):
    return Translator(trained)


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("en", "A dog runs. |A woman sings."),
        ("en", "Help me. |I said no. |See No. 5 and fig. 2… |I saw it. |iPhones are… bad."),
        ("de", "Er grüßte mich. |Ein Hund rennt. |2 Frauen kommen um 8. |Sie zahlen inkl. 5 Euro."),
        ("es", "Un niño nada en el mar. |¿Dijo que no. |Ella canta?"),
        ("ja", "「行く。」と彼は言った。|猫が寝る。"),
        ("km", "ឆ្កែ ឆ្មា ។ល។ រត់។|ឆ្មាដេក។"),
        ("en", "a dog runs. |a woman sings"),
        ("en", "He talks to Mrs. Smith and Prof. Jones, who is approx. fifty."),
        ("en", '"A dog runs. |It is fast." |(It rains. |Really!) |"Stop!" he said.'),
        ("en", "It's the boys' ball. |'Go,' she said. |See ASP.NET at https://a.org/b.C?D=1."),
        ("de", "Mit ca. 20 Kindern bzw. Jugendlichen steht der 2. Hund da. |„Geh!“ |Sie ging."),
        ("de-AT", "Mit ca. 20 Kindern bzw. Jugendlichen. |»Geh.« |»Nein.«"),
        ("deu_Latn", "Er trägt die Nummer 23. |Sie lacht bzw. Singt."),
        ("fr", "Il dit : « Viens. » |Elle part avec M. Dupont. |« Non ! »"),
        ("ur", "کتا دوڑتا ہے۔ |بلی سوتی ہے۔"),
        ("am", "ውሻው ይሮጣል። |ድመቷ ትተኛለች።"),
        ("my", "ခွေးပြေးသည်။ |ကြောင်အိပ်သည်။"),
        ("km", "ឆ្កែរត់។ |ឆ្មាដេក។|ឆ្កែរត់។"),
        ("bo", "ཁྱི་རྒྱུག། ། |ཞི་མི་ཉལ།"),
        ("hy", "Շունը վազում է։ |Կատուն քնում է։"),
        ("hi", "कुत्ता दौड़ता है। |बिल्ली सोती है।"),
        ("zh", "他说：“好。”|她走了。|“是吗？”"),
        ("ja", "犬が走る。|「猫が寝る。」|鳥が飛ぶ！"),
        ("made-up", "One two. |Three?"),
    ],
)
def test_sentences_end_where_a_reader_ends_them(language, text):
    expected = [sentence.strip() for sentence in text.split("|")]
    assert split_sentences(text.replace("|", ""), language) == expected


@pytest.mark.parametrize(
    ("language", "sentence"), [("zh", "一只狗在草地上奔跑。"), ("en", "Mrs. Smith runs home. ")]
)
def test_a_long_line_is_split_a_little_at_a_time(language, sentence, monkeypatch):
    sizes, segment = [], sentencex.segment
    monkeypatch.setattr(sentencex, "segment", lambda *a: sizes.append(len(a[1])) or segment(*a))
    assert split_sentences((sentence * 5000).strip(), language) == [sentence.strip()] * 5000
    assert max(sizes) < 5000


def test_a_sentence_without_spaces_is_no_address():
    assert has_words("ご質問はinfo@example.jpまでご連絡ください。")
    assert has_words("support@example.com与我们联系。")


marks = st.text(st.sampled_from("Ab .?!\"'«»()。។།,1好\u200d🙂") | st.characters(codec="utf-8"))


@given(marks, st.sampled_from(["en", "de", "fr", "zh", "km"]))
def test_splitting_loses_nothing(text, language):
    sentences = split_sentences(line := clean(text), language)
    assert all(sentences)
    assert "".join("".join(sentences).split()) == "".join(line.split())


@given(marks | st.text(st.sampled_from("a\u0308\xa0\xad\u200b\u200c\u200d\u200fب ")))
def test_cleaning_twice_changes_nothing(text):
    assert clean(once := clean(text)) == once
    assert unicodedata.is_normalized("NFC", once)


def test_each_sentence_is_translated_as_it_would_be_alone(model, trained):
    sentences = ["one two three.", "four five six!", "seven nine ten."]
    for via in (None, "fr"):
        alone = model.translate(sentences, "en", "de", via=via)
        assert model.translate(" ".join(sentences), "en", "de", via=via) == " ".join(alone)
    whole = model.translate(" ".join(sentences), "en", "de", split="none")
    assert whole != " ".join(alone)
    options = "--from=en", "--to=de", "--split=none"
    assert toy.cli("translate", trained.folder, *options, stdin=" ".join(sentences)).stdout == (
        f"{whole}\n"
    )
    with pytest.raises(RaymtError, match="split cannot be 'never'"):
        model.translate("one", "en", "de", split="never")


def test_a_line_that_cannot_be_kept_whole_is_cut_with_a_warning(model, caplog):
    assert len(model.translate("one two " * 200, "en", "de", split="none", beam=1).split()) > 4
    assert "1 line(s) of over 300 pieces" in caplog.text


def test_invisible_marks_change_no_word(model):
    marked = ["one\xa0two\u202fthree", "\u200fone t\xadwo th\u200bree\u2069", "one tw\u200co three"]
    expected = ["eins\xa0zwei\u202fdrei", "\u200feins zwei drei\u2069", "eins zwei drei"]
    assert model.translate(marked, "en", "de") == expected
    blank = ["\u200b", "\u200f \xad", "\u200d", "\ufe0f"]
    assert model.translate(blank, "en", "de") == blank


@pytest.mark.parametrize(
    "text", ["می\u200cخواهم", "ශ්\u200dරී", "അവന്\u200d", "👩\u200d💻 ❤️", "ᠠ\u202fᠶ"]
)
def test_joiners_that_a_script_or_an_emoji_needs_are_kept(text):
    assert clean(f"\u200e{text}") == text


def test_an_output_may_have_a_no_break_space(model, monkeypatch):
    monkeypatch.setattr(Vocabulary, "decode", lambda *_: "Oui\xa0!")
    assert model.translate("one. two.", "en", "fr") == "Oui\xa0! Oui\xa0!"


def test_lines_with_nothing_to_translate_are_copied(model):
    lines = ["-", "***", "102", "€7.45", "🙂", "https://example.org/help", "ann@example.org"]
    assert model.translate(lines, "en", "de") == lines
    assert model.translate(lines, "en", "de", via="fr", split="none") == lines
    assert model.translate("1. one two three", "en", "de") == "1. eins zwei drei"


def test_codes_are_matched_as_in_corpora(model, trained, tmp_path):
    assert model.translate("one two three", "en-US", "deu_Latn", via="French") == "eins zwei drei"
    with pytest.raises(RaymtError, match="Unknown language 'es-MX'"):
        model.translate("one", "es-MX", "de")
    export = Translator(raymt.export(trained, "en-GB", "DE", tmp_path / "export"))
    assert export.translate("one two three", "en-US", "de", beam=1) == "eins zwei drei"


@pytest.mark.parametrize("count", [1, 3])
def test_the_work_on_a_long_line_grows_with_its_length(model, monkeypatch, count):
    """It is counted in the characters that are put together, and in the sentences searched."""
    joined, searched, search = [], [], engines.ModelEngine.search
    monkeypatch.setattr(pipeline, "one_line", lambda text: joined.append(len(text)) or text)
    monkeypatch.setattr(
        engines.ModelEngine, "search", lambda *a: searched.extend(a[2]) or search(*a)
    )
    ((best, *_),) = model.n_best(" ".join(["one two three."] * 5000), "en", "de", count)
    assert best["text"] == " ".join([model.translate("one two three.", "en", "de")] * 5000)
    assert len(searched) == 2
    assert sum(joined) < 10 * count * len(best["text"])


def test_evaluate_scores_what_translate_gives_and_says_what_it_split(
    model, trained, corpus, tmp_path
):
    for code, stop in (("en", ". "), ("de", " ")):
        lines = toy.lines(corpus / f"test.{code}")
        pairs = [stop.join(pair) for pair in zip(lines[:6], lines[6:12], strict=True)]
        (tmp_path / f"t.{code}").write_text("\n".join([*pairs, lines[12]]))
    data, options = tmp_path / "t.{lang}", {"directions": "en-de", "via": "fr", "save": tmp_path}
    for split, count in (("auto", 6), ("none", 0)):
        result = raymt.evaluate(trained, data, split=split, **options)
        assert (result["split"], result["directions"][0]["split_lines"]) == (split, count)
        for name, via in (("translation", None), ("via-fr.translation", "fr")):
            expected = model.translate(
                toy.lines(tmp_path / "t.en"), "en", "de", via=via, split=split
            )
            assert toy.lines(tmp_path / f"en-de.{name}") == expected
    shown = toy.cli("evaluate", trained.folder, "--data", data, "--directions=en-de").stdout
    assert "6 of the 7 lines were split" in shown


def test_evaluate_warns_of_tokenised_references(trained, tmp_path, said):
    (tmp_path / "t.json").write_text(json.dumps([{"en": "one two.", "de": "eins , zwei ."}]))
    raymt.evaluate(trained, tmp_path / "t.json", directions="de-en")
    assert not said.text.count("tokenised")
    raymt.evaluate(trained, tmp_path / "t.json", directions="en-de")
    assert "The de reference is tokenised" in said.text


def test_evaluate_warns_of_garbled_text(trained, tmp_path, said):
    (tmp_path / "t.json").write_text(json.dumps([{"en": "one two", "de": "fÃ¼nf zwei"}]))
    raymt.evaluate(trained, tmp_path / "t.json", directions="en-de")
    assert "The de text is garbled" in said.text
    assert "The en text" not in said.text


def test_one_fluent_sentence_for_every_line_has_a_rate():
    pairs = [("A dog runs.", "Ein Hund rennt."), ("A cat sleeps.", "Eine Katze schläft.")]
    guesser = LanguageGuesser({"de": [reference for _, reference in pairs]})
    assert fault_rates(pairs, ["Ein Mann steht."] * 2, "de", guesser)["repeated"] == 100
    assert fault_rates(pairs[:1] * 2, ["Ein Mann steht."] * 2, "de", guesser)["repeated"] == 0
