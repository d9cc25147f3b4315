"""A run's validation and test sentences are disjoint from its own and its base's training data."""

import shutil

import pytest
import toy

import raymt
from raymt import RaymtError
from raymt.data.held_out import read_rows

LANGUAGES = ["en", "de"]


def create_config(corpus, output, base=None, **data):
    changes = {"base": str(base)} if base else {}
    return toy.brief(corpus, output, languages=LANGUAGES, decode={"beam": 1}, data=data, **changes)


def write_corpus(directory, name, rows):
    for code in rows[0]:
        (directory / f"{name}.{code}").write_text("".join(f"{row[code]}\n" for row in rows))
    return str(directory / f"{name}.{{lang}}")


def read_split(corpus, name, languages=LANGUAGES):
    return list(raymt.read_corpus(corpus / f"{name}.{{lang}}", languages))


@pytest.mark.parametrize("role", ["valid", "test"])
def test_scored_sentences_are_dropped_from_training(corpus, tmp_path, role):
    variants = [row | {"en": row["en"].title() + "!"} for row in read_split(corpus, "test")]
    train = ["train.{lang}", write_corpus(tmp_path, "leak", variants)]
    config = create_config(corpus, tmp_path / "run", train=train, **{role: ["test.{lang}"]})
    plan = raymt.plan(config)
    assert [(row.pairs, row.dropped) for row in plan.directions] == [(1500, {"held_out": 40})] * 2
    assert "are dropped: 40 in en, 40 in de" in " ".join(plan.notes)
    assert [leak["count"] for leak in raymt.check_data(config).leaks] == [40, 40]


def test_training_only_on_the_test_set_is_an_error(corpus, tmp_path):
    config = create_config(corpus, tmp_path, train=["test.{lang}"], test=["test.{lang}"])
    with pytest.raises(RaymtError, match="All 40 training lines in en are also in"):
        raymt.plan(config)


def test_a_hidden_last_line_is_no_length_mismatch(corpus, tmp_path):
    last_row = {"en": read_split(corpus, "test")[0]["en"], "de": "anders"}
    train = write_corpus(tmp_path, "train", [*read_split(corpus, "valid"), last_row])
    with (tmp_path / "train.de").open("a") as file:
        file.write("\n")
    config = create_config(corpus, tmp_path / "run", train=[train], test=["test.{lang}"])
    assert raymt.plan(config).directions[0].pairs == 40


@pytest.mark.parametrize("clean", ["none", "overlap"])
def test_held_out_validation_rows_are_not_test_rows(corpus, tmp_path, clean):
    data = {"train": ["valid.{lang}", "test.{lang}"], "test": ["test.{lang}"], "clean": clean}
    valid_sets = toy.plan_of(create_config(corpus, tmp_path, hold_out=4, **data)).valid
    sources = {source for source, _ in valid_sets[0].pairs}
    assert len(sources) == 4
    assert sources <= set(toy.lines(corpus / "valid.en"))


def test_a_fine_tune_holds_out_no_training_pair_of_its_base(corpus, tmp_path):
    rows = read_split(corpus, "train")
    (base_data := tmp_path / "base-data").mkdir()
    base_corpus = write_corpus(base_data, "train", rows[:300])
    base = raymt.train(create_config(corpus, tmp_path / "base", train=[base_corpus]))
    train = [write_corpus(tmp_path, "more", rows[:400])]
    config = create_config(corpus, tmp_path / "run", base.folder, train=train, hold_out=10)
    run = raymt.finetune(config)
    held_out = [read_rows(run.folder / f"held-out/{name}.jsonl") for name in ("valid", "test")]
    sentences = {row["en"][0] for held_rows in held_out for row in held_rows}
    assert len(sentences) == 20
    assert sentences <= {row["en"] for row in rows[300:400]}
    with pytest.raises(RaymtError, match="too few pairs that the base model was not trained on"):
        raymt.plan(config, [f"data.train={base_corpus}", f"output={tmp_path / 'other'}"])

    shutil.rmtree(base_data)
    raymt.finetune(config, ["train.steps=7", f"data.cache={tmp_path / 'empty-cache'}"])
    assert [event["step"] for event in toy.events(run, "resumed")] == [6]


def test_a_fine_tune_scores_no_training_pair_of_its_base(corpus, trained, tmp_path):
    seen, unseen = read_split(corpus, "train")[:5], read_split(corpus, "test")[:3]
    test = write_corpus(tmp_path, "test", seen + unseen)
    config = create_config(corpus, tmp_path / "run", trained.folder, test=[test])
    assert "5 row(s) of data.test are not scored" in " ".join(raymt.plan(config).notes)
    run = raymt.finetune(config)
    rows = [*run.scores, *run.scores_before, *raymt.evaluate(run).directions]
    assert {row.lines for row in rows} == {3}
    write_corpus(tmp_path, "test", seen)
    with pytest.raises(RaymtError, match=r"trained on every pair of data\.test"):
        raymt.plan(config, [f"output={tmp_path / 'other'}"])


@pytest.mark.parametrize(
    "pairs", [["en-de", "en-fr", "cs-en", "en-uk"], ["en-de", "de-fr", "fr-cs", "cs-en"]]
)
def test_corpora_that_share_sentences_hold_out_the_same_ones(corpus, tmp_path, pairs):
    for pair in pairs:
        write_corpus(tmp_path, pair, read_split(corpus, "train", pair.split("-")))
    languages = sorted({code for pair in pairs for code in pair.split("-")})
    data = {"train": ["{pair}.{lang}"], "hold_out": 50}
    plan = raymt.plan(toy.brief(tmp_path, tmp_path / "run", languages=languages, data=data))
    assert [row.dropped for row in plan.directions if row.pairs] == [{"held_out": 100}] * 8
