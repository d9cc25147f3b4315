"""The recipes: who gets which, what follows the data, and what old runs and models keep."""

import shutil
from pathlib import Path

import pytest
import toy

import raymt
from raymt.planning.prepare import prepare
from raymt.planning.run_config import read_run_config
from raymt.storage.run_folder import read_run

RELEASED = Path(__file__).parents[1] / "stored" / "format-1"
MINIMAL = {"languages": ["en", "de"], "output": "out", "data": {"train": ["train.{lang}"]}}
FAST, PAPERS = ("muon", True, True, True), ("adamw", False, False, False)


def ingredients(config):
    model, train = config.model, config.train
    return train.optimiser, train.lexicon_start, model.rotary, model.identity_init


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", FAST),
        ("model.preset=small model.architecture=cpg", FAST),
        ("model.preset=base", PAPERS),
        ("model.preset=base model.recipe=fast", FAST),
        ("model.preset=big", PAPERS),
        ("model.preset=big model.recipe=fast", FAST),
        ("model.recipe=papers", PAPERS),
        ("model.backbone=lstm", PAPERS),
        ("model.backbone=lstm model.recipe=fast", ("muon", True, False, False)),
        ("model.width=30 model.heads=2", ("muon", True, False, True)),  # heads of an odd width
        ("train.optimiser=adamw", ("adamw", True, True, True)),
    ],
)
def test_who_gets_which_ingredients(overrides, expected):
    assert ingredients(toy.load_config(MINIMAL, overrides.split())) == expected


def test_the_length_and_the_dropout_follow_the_data_unless_they_are_given(corpus, tmp_path):
    def scaled(*overrides):
        data = {"root": str(corpus), "cache": str(corpus / "cache")}
        tree = toy.overlay(MINIMAL, {"output": str(tmp_path), "data": data})
        plan = prepare(read_run_config("train", tree, overrides)).plan
        return plan.settings.steps, plan.architecture.settings.dropout

    assert scaled() == (500, 0.3)
    assert scaled("train.steps=10") == (10, 0)
    assert scaled("model.dropout=0.15") == (500, 0.15)
    assert scaled("model.recipe=papers") == (3000, 0.1)
    assert scaled("train.back_translate_every=1000", "data.train.0.fraction=0.5")[0] == 3000
    whole, dropout = scaled("train.batch_tokens=20")
    assert whole > 3000 and dropout == 0.1
    half, _ = scaled("train.batch_tokens=20", "data.train.0.fraction=0.5")
    assert half == pytest.approx(whole / 2, abs=100)


def test_a_run_keeps_what_was_fitted_when_it_is_resumed_and_made_longer(corpus, tmp_path):
    tree = toy.brief(corpus, tmp_path, train={"checkpoint_every": 3})
    del tree["model"]["dropout"]
    toy.interrupt(tree, after=4)
    run = raymt.train(
        tree, ["train.steps=200", "train.checkpoint_every=500"]
    )  # which would have dropout, if it were new
    assert [event["step"] for event in toy.events(run, "resumed")] == [3]
    assert read_run(run.folder).config.model.dropout == 0
    new = read_run_config("train", tree, ["train.steps=200", f"output={tmp_path / 'new'}"])
    assert prepare(new).run.config.model.dropout > 0


def test_a_released_run_resumes_from_a_config_that_left_the_defaults_alone(tmp_path):
    copy = shutil.copytree(RELEASED / "modular", tmp_path / "run")
    tree = toy.config(
        RELEASED / "data",
        copy,
        languages=["en", "de"],
        data={"valid": [], "cache": str(tmp_path / "cache")},
        model={"width": 24, "feed_forward": 24},
        train={"steps": 502, "learning_rate": 0.01},
    )
    run = raymt.train(tree)
    assert [event["step"] for event in toy.events(run, "resumed")] == [500]
    assert ingredients(read_run(copy).config) == PAPERS


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [([], PAPERS), (["model.recipe=fast"], ("muon", True, False, False))],
)
def test_a_language_added_to_a_released_model_fits_it(tmp_path, overrides, expected):
    data = {"cache": str(tmp_path / "cache")}
    base = str(RELEASED / "modular")
    tree = toy.brief(RELEASED / "data", tmp_path / "run", base=base, data=data)
    run = raymt.add_language(tree, overrides)
    assert ingredients(read_run(run.folder).config) == expected
    assert not raymt.diff(base, run)["affected"]


def test_the_fast_recipe_joins_islands_that_the_papers_leave_apart(corpus, tmp_path):
    """test_bridge.py has the collapse on the same data."""
    train = {"directions": toy.ENGLISH_CENTRED, "bridge": "none"}
    run = raymt.train(toy.config(corpus, tmp_path, train=train), ["decode.beam=1"])
    assert min(row["bleu"] for row in run.scores if row["kind"] == "zero-shot") > 80
    assert not list(tmp_path.glob(".start/**/*.safetensors"))
