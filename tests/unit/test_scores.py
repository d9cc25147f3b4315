"""BLEU, chrF, fault rates and significance, checked against sacreBLEU's own command."""

import json
import subprocess
import sys

import numpy as np
import pytest
import toy

import raymt
from raymt.evaluation.faults import LanguageGuesser, fault_rates
from raymt.evaluation.scores import score


def test_scores_agree_with_sacrebleus_own_command(trained, corpus, tmp_path):
    # Spoilt references keep the scores away from 100, where any formula would agree.
    sources, references = toy.lines(corpus / "test.en"), toy.lines(corpus / "test.de")
    (tmp_path / "t.en").write_text("\n".join(sources) + "\n")
    (tmp_path / "t.de").write_text("\n".join(references).replace("drei", "Drei,") + "\n")
    files = "-i", tmp_path / "t.en", "-o", tmp_path / "out"
    toy.cli("translate", trained.folder, "--from=en", "--to=de", *files)
    command = [sys.executable, *"-m sacrebleu t.de -i out -m bleu chrf -w 2".split()]
    bleu, chrf = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True).stdout)
    printed = toy.cli("evaluate", trained.folder, "--data", tmp_path / "t.{lang}", "--json").stdout
    row = json.loads(printed)["directions"][0]
    assert (row["source"], row["target"], row["kind"]) == ("en", "de", "supervised")
    assert 10 < row["bleu"] < 90
    assert (row["bleu"], row["signature"]) == (bleu["score"], bleu["signature"])
    assert (row["chrf"], row["chrf_signature"]) == (chrf["score"], chrf["signature"])


@pytest.mark.parametrize(
    ("codes", "tokeniser"),
    [
        ("zh zh-CN zh_Hant zho_Hans cmn ZH yue_Hant", "zh"),
        ("ja jpn_Jpan ja-JP ko kor_Hang th tha_Thai", "char"),
        ("en kok zu tha_Latn de-TH", "13a"),
    ],
)
def test_the_tokeniser_fits_the_script(codes, tokeniser):
    for code in codes.split():
        result = score(["今天天气很好我们走吧"], [["今天天气很好他们走吧"]], code)
        assert f"tok:{tokeniser}|" in result["signature"]
        assert (result["bleu"] > 40) == (tokeniser != "13a")


def test_faults_are_counted():
    guesser = LanguageGuesser({code: [" ".join(words)] for code, words in toy.WORDS.items()})
    outputs = ["eins zwei", "", "One two", "eins eins eins", "un deux"]
    rates = fault_rates([("one two", "eins zwei")] * 5, outputs, "de", guesser)
    assert rates == {"empty": 20, "copy": 20, "looping": 20, "wrong_language": 40, "repeated": 0}


def test_via_adds_pivot_rows(trained):
    rows = raymt.evaluate(trained, via="en", beam=1).directions
    assert len(rows) == 8
    pivots = [(row.source, row.target, row.via) for row in rows if row.kind == "pivot"]
    assert pivots == [("de", "fr", "en"), ("fr", "de", "en")]


def test_directions_and_decoding_can_be_chosen(trained):
    def chosen(result):
        return [f"{row['source']}-{row['target']}" for row in result["directions"]]

    options = "--directions", "*-en", "--directions", "en-fr", "--beam", "2", "--no-repeat", "1"
    printed = toy.cli("evaluate", trained.folder, *options, "--against", trained.folder, "--json")
    result = json.loads(printed.stdout)
    assert chosen(result) == ["de-en", "fr-en", "en-fr"]
    assert (result["beam"], result["no_repeat"], result["against"]["no_repeat"]) == (2, 1, 1)
    forms = [("de", "fr"), result["directions"][0], "f*>de"]
    found = raymt.evaluate(trained, directions=forms, beam=np.int64(1))
    assert chosen(found) == ["de-fr", "de-en", "fr-de"]
    for mistake, message in [
        ({"directions": []}, "is empty"),
        ({"directions": ["*-xx"]}, "matches no direction"),
        ({"beam": "wide"}, "beam must be a whole number"),
        ({"data": {"path": "t.{lang}", "fraction": 0.5}}, "Only training corpora"),
    ]:
        with pytest.raises(raymt.RaymtError, match=message):
            raymt.evaluate(trained, **mistake)


def test_a_pivot_row_has_exactly_two_legs(corpus, tmp_path):
    changes = {"model": {"architecture": "pairwise"}, "train": {"directions": toy.ENGLISH_CENTRED}}
    run = raymt.train(toy.brief(corpus, tmp_path, **changes))
    result = raymt.evaluate(run, corpus / "test.{lang}", via="fr", directions="de-en", beam=1)
    assert [(row["kind"], row["via"]) for row in result["directions"]] == [("supervised", None)]


def test_references_saving_and_significance_agree_with_sacrebleu(trained, corpus, tmp_path):
    train = {"steps": 70, "directions": ["en-de"]}
    weak = raymt.train(toy.brief(corpus, tmp_path / "weak", train=train))
    german = (corpus / "test.de").read_text()
    (tmp_path / "t.en").write_text((corpus / "test.en").read_text())
    (tmp_path / "t.de").write_text(german.replace("drei", "3").replace("elf", "11"))
    (tmp_path / "more.de").write_text(german.replace("drei", "3").replace("eins", "1"))
    data = {"path": tmp_path / "t.{lang}", "references": [tmp_path / "more.{lang}"]}
    raymt.evaluate(weak, data, save=tmp_path / "other")
    options = ["--data", data["path"], "--reference", *data["references"], "--directions=en-de"]
    options += ["--against", weak.folder, "--save", tmp_path / "saved"]
    printed = toy.cli("evaluate", trained.folder, *options, "--json").stdout
    (row,) = json.loads(printed)["directions"]

    files = (
        "saved/en-de.reference saved/en-de.reference2 -i other/en-de.translation "
        "saved/en-de.translation"
    )
    command = [sys.executable, "-m", "sacrebleu", *files.split(), "--paired-bs"]
    other, this = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True).stdout)
    assert "nrefs:2" in row["signature"]
    (single,) = raymt.evaluate(trained, data["path"], directions=["en-de"]).directions
    assert row["bleu"] > single.bleu
    ours = [row["bleu"], row["against"]["bleu"], row["against"]["bleu_p"]]
    theirs = [this["BLEU"]["score"], other["BLEU"]["score"], this["BLEU"]["p_value"]]
    assert ours == pytest.approx(theirs, rel=0.05)
    assert toy.lines(tmp_path / "saved/en-de.source") == toy.lines(corpus / "test.en")
    (same,) = raymt.evaluate(weak, data, against=weak, beam=1)["directions"]
    assert same["against"]["bleu_p"] == 1
