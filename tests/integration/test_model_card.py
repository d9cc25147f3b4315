"""The card in each model folder says what the model is, and gives nothing away."""

import re
import shutil
from pathlib import Path

import pytest
import toy
from markdown_it import MarkdownIt

import raymt

STORED = Path(__file__).parents[1] / "stored"
SCORED = {"data": {"test": ["test.{lang}"]}, "decode": {"beam": 1}}


def card(run):
    return (Path(run) / "model/README.md").read_text(encoding="utf-8")


def bleu_in(text):
    found = re.findall(r"^\| `(\w+-\w+)` \| ([\w-]+) \| 40 \| ([\d.]+) \|", text, re.MULTILINE)
    assert len(found) == len({name for name, _, _ in found})
    return {name: (kind, float(bleu)) for name, kind, bleu in found}


def bleu_of(run):
    return {f"{row.source}-{row.target}": (row.kind, row.bleu) for row in run.scores}


@pytest.fixture(scope="module")
def added(trained, corpus, tmp_path_factory):
    changes = {"base": str(trained.folder), "languages": ["en", "cs"], **SCORED}
    return raymt.add_language(toy.brief(corpus, tmp_path_factory.mktemp("added"), **changes))


def test_a_card_has_the_languages_data_settings_and_scores(trained, corpus):
    text, info = card(trained), raymt.info(trained)
    assert text.startswith(f"# Translation model {info.id}\n")
    assert bleu_in(text) == bleu_of(trained)
    for fact in (
        "Languages: `en`, `de`, `fr`.",
        f"Parameters: {info.parameters:,}",
        "none is zero-shot",
        f"Training data: `{corpus.name}/train.{{lang}}`.",
        "`en-de` 1,500",
        "Training: 250 steps",
        "train.learning_rate=0.005",
        trained.scores[0].signature,
        trained.scores[0].chrf_signature,
    ):
        assert fact in text


def test_a_later_card_keeps_the_scores_that_still_hold(trained, added, corpus, tmp_path):
    text = card(added)
    assert bleu_in(text) == bleu_of(trained) | bleu_of(added)
    assert "no parallel data for 4 of its 12 directions" in text
    assert "| `cs` | `en` | `de`, `fr` |" in text
    assert re.findall(r"### \d. `raymt (\S+)` made `(\w+)`", text) == [
        (step["action"], step["model"]) for step in raymt.info(added).lineage
    ]
    changes = {"languages": ["en", "de"], "train": {"modules": ["decoder/de"]}}
    tuned = raymt.finetune(toy.brief(corpus, tmp_path, base=str(added.folder), **changes))
    assert bleu_in(card(tuned)) == {k: v for k, v in bleu_in(text).items() if k[-2:] != "de"}
    assert "no score on record for `en-de`, `fr-de`, `cs-de`." in card(tuned)
    assert "Trained modules: `decoder/de`." in card(tuned)


def test_a_merged_model_has_the_history_of_both(trained, added, corpus, tmp_path):
    changes = {"base": str(trained.folder), "languages": ["en", "uk"], "decode": {"beam": 1}}
    other = raymt.add_language(toy.brief(corpus, tmp_path / "uk", **changes))
    raymt.merge([added, other], tmp_path / "model")
    text = card(tmp_path)
    assert bleu_in(text) == bleu_in(card(added))
    assert all(fact in text for fact in ("`en-cs` 1,500", "`en-uk` 1,500", "### 4. `raymt merge`"))


def test_names_stay_text_and_secrets_stay_out(corpus, tmp_path, monkeypatch):
    name = "`<img src=x>``\n# [a](b) *c* | "
    (root := tmp_path / "zebra-vault").mkdir()
    for code in ("en", "de", "fr"):
        shutil.copy(corpus / f"train.{code}", root / f"{name}.{code}")
        shutil.copy(corpus / f"valid.{code}", root / f"okapi.{code}")
    monkeypatch.setenv("CORPORA", str(root))
    monkeypatch.setenv("NAME", "okapi")
    data = {"root": "${oc.env:CORPORA}", "train": [f"{name}.{{lang}}", "${oc.env:NAME}.{lang}"]}
    tracking = {"uri": "http://me:hunter2@127.0.0.1:1"}
    run = raymt.train(toy.brief(corpus, tmp_path / "run", data=data, tracking=tracking))
    page = MarkdownIt("commonmark").enable("table").render(card(run))
    assert "`&lt;img src=x&gt;`` # [a](b) *c* | .{lang}</code>" in page
    assert "${oc.env:NAME}" in page
    assert not re.search("<(img|a|em)\\b", page) and page.count("<h1>") == 1
    for content in toy.files_of(run.folder / "model").values():
        assert not re.search(b"zebra|okapi|hunter2|127.0.0.1|" + bytes(tmp_path.parent), content)


def test_a_card_is_renewed_unless_it_was_edited(corpus, tmp_path):
    tree = toy.brief(corpus, tmp_path)
    raymt.train(tree)
    raymt.train(tree, ["train.steps=7"])
    assert "Training: 7 steps" in card(tmp_path)
    (tmp_path / "model/README.md").write_text(edited := card(tmp_path) + "Licence: ours.\n")
    for steps in (8, 9):
        raymt.train(tree, [f"train.steps={steps}"])
    assert card(tmp_path) == edited
    (new,) = (tmp_path / "model").glob("README.*.md")
    assert "Training: 9 steps" in new.read_text()


def test_repeating_a_first_release_run_gives_it_a_card_and_usable_checkpoints(tmp_path):
    copy = shutil.copytree(STORED / "format-1/modular", tmp_path / "run")
    places = [f"output={copy}", f"data.root={STORED / 'format-1/data'}"]
    raymt.train(copy / "config.yaml", [*places, f"data.cache={tmp_path / 'cache'}"])
    assert "Training: 500 steps" in card(copy)
    assert not raymt.diff(copy, copy / "checkpoints/step-000500").affected
