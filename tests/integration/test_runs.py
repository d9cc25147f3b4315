"""Whole runs in one process learn, choose their best weights, stop early and resume."""

import json
import shutil

import pytest
import toy
from safetensors.numpy import load_file

import raymt
from raymt import RaymtError
from raymt.planning.resumption import Resumption
from raymt.planning.run_config import read_run_config
from raymt.records import content_hash
from raymt.storage.run_folder import RunFolder


def test_the_toy_task_is_learned(trained):
    assert len(trained.scores) == 6
    assert min(row["bleu"] for row in trained.scores) > 90
    last = toy.events(trained, "validated")[-1]
    assert len(last["losses"]) == len(last["bleu"]) == 6
    assert toy.events(trained, "chosen")[0]["loss"] <= last["loss"]
    assert RunFolder(trained.folder).saved_steps()[-2:] == [200, 250]


def test_the_plan_predicts_the_tokens(trained):
    planned = raymt.plan(trained.folder / "config.yaml")["target_tokens"]
    assert toy.events(trained, "chosen")[0]["target_tokens"] == pytest.approx(planned, rel=0.02)


@pytest.mark.parametrize("damaged", [False, True])
@pytest.mark.parametrize("bridge", ["none", "pivot"])
def test_a_resumed_run_ends_on_the_same_bytes(corpus, tmp_path, bridge, damaged):
    train = {
        "steps": 12,
        "checkpoint_every": 3,
        "bridge": bridge,
        "directions": toy.ENGLISH_CENTRED,
    }
    whole = raymt.train(toy.brief(corpus, tmp_path / "whole", train=train))
    tree = toy.brief(corpus, tmp_path / "broken", train=train)
    toy.interrupt(tree, after=10)
    if damaged:
        (tmp_path / "broken/checkpoints/step-000009/optimisers/encoder/de.safetensors").write_text(
            ""
        )
    resumed = raymt.train(tree)
    earlier = 7 if bridge == "pivot" else 6
    assert [e["step"] for e in toy.events(resumed, "resumed")] == [earlier if damaged else 9]
    assert len(toy.events(resumed, "warning")) == damaged
    assert toy.files_of(resumed.folder / "model") == toy.files_of(whole.folder / "model")


def test_a_finished_run_is_left_alone_or_trained_on(corpus, tmp_path):
    tree = toy.brief(corpus, tmp_path)
    before = toy.modules_of(raymt.train(tree))
    assert toy.modules_of(raymt.train(tree, ["cluster.threads=2"])) == before
    assert len(toy.events(tmp_path, "started")) == 1
    assert toy.modules_of(raymt.train(tree, ["train.steps=9"])) != before
    assert toy.events(tmp_path, "resumed")[0]["step"] == 6


def test_harmful_changes_are_refused_by_name(corpus, tmp_path):
    data = shutil.copytree(corpus, tmp_path / "data", ignore=shutil.ignore_patterns("cache"))
    tree = toy.brief(data, tmp_path / "run")
    before = toy.files_of(raymt.train(tree).folder)
    for override in ("model.width=64", "train.seed=2", "train.steps=3"):
        with pytest.raises(RaymtError, match=override.partition("=")[0] + " was"):
            raymt.train(tree, [override])
    (data / "train.de").write_text((data / "train.de").read_text().replace("eins", "sein"))
    with pytest.raises(RaymtError, match="training data has changed"):
        raymt.train(tree)
    assert toy.files_of(tmp_path / "run") == before


def test_the_output_must_be_free(corpus, tmp_path):
    tree = toy.brief(corpus, tmp_path / "run")
    with (
        Resumption(read_run_config("train", tree, ())).claimed({}),
        pytest.raises(RaymtError, match="Another run"),
    ):
        raymt.train(tree)
    with pytest.raises(RaymtError, match="not a run folder"):
        raymt.train(toy.brief(corpus, tmp_path))


def test_early_stopping_keeps_the_best_checkpoint(corpus, tmp_path):
    """The references are in the wrong language, so learning makes their loss worse."""
    shutil.copy(corpus / "valid.en", tmp_path / "wrong.en")
    shutil.copy(corpus / "valid.fr", tmp_path / "wrong.de")
    train = {"validate_every": 5, "patience": 2, "average": 1, "directions": ["en-de"]}
    data = {"valid": [str(tmp_path / "wrong.{lang}")]}
    run = raymt.train(
        toy.config(corpus, tmp_path / "run", languages=["en", "de"], data=data, train=train)
    )
    best = min(toy.events(run, "validated"), key=lambda event: event["loss"])["step"]
    assert toy.events(run, "early_stop")[0]["step"] == best + 10 < 250
    assert toy.modules_of(run) == toy.files_of(run.folder / f"checkpoints/step-{best:06}/modules")


def test_an_average_is_taken_when_it_validates_better(corpus, tmp_path):
    train = {
        "steps": 150,
        "validate_every": 10,
        "decay": "none",
        "learning_rate": 0.03,
        "batch_tokens": 40,
    }
    run = raymt.train(toy.config(corpus, tmp_path, languages=["en", "de"], train=train))
    (chosen,) = toy.events(run, "chosen")
    assert len(chosen["steps"]) == 3
    assert chosen["loss"] < min(event["loss"] for event in toy.events(run, "validated"))
    file = "modules/embedding/de.safetensors"
    tables = [
        load_file(tmp_path / f"checkpoints/step-{s:06}" / file)["table"] for s in chosen["steps"]
    ]
    assert load_file(tmp_path / "model" / file)["table"] == pytest.approx(sum(tables) / 3)
    raymt.train(tmp_path / "config.yaml", ["train.average=1"])
    assert len(toy.events(run, "chosen")[-1]["steps"]) == 1


def test_a_model_stands_alone_and_damage_is_named(trained, tmp_path):
    model = shutil.copytree(trained.folder / "model", tmp_path / "copy")
    assert raymt.Translator(model).translate("one two three", "en", "de") == "eins zwei drei"
    (model / "modules/decoder/de.safetensors").write_bytes(b"")
    with pytest.raises(RaymtError, match=r"decoder/de\.safetensors is damaged"):
        raymt.Translator(model).translate("one", "en", "de")
    manifest = json.loads((model / "manifest.json").read_text())
    for change, message in [
        ({"format": 1000}, "Upgrade raymt"),
        ({"decode": {"bem": 1}}, r"manifest\.json: Unknown setting 'decode\.bem'"),
        ({"model": manifest["model"] | {"heads": 4}}, "not what its hash says"),
    ]:
        toy.save(manifest | change, model / "manifest.json")
        with pytest.raises(RaymtError, match=message):
            raymt.info(model)
    unsafe = manifest | {"modules": {"../x": ""}}
    toy.save(unsafe | {"sha256": content_hash(unsafe)}, model / "manifest.json")
    with pytest.raises(RaymtError, match="unsafe"):
        raymt.info(model)


def test_the_plan_says_what_would_fill_idle_workers(corpus, tmp_path):
    tree = toy.config(corpus, tmp_path / "run", languages=["en", "de"], cluster={"workers": 4})
    assert raymt.plan(tree)["balance"] == 0.5
    assert "train.accumulate=2" in raymt.plan(tree)["notes"][-1]
    assert raymt.plan(tree, ["train.accumulate=2"])["balance"] == 1
    assert not (tmp_path / "run").exists()


def test_a_run_outlives_its_cache_and_its_model(corpus, tmp_path, capsys):
    tree = toy.brief(corpus, tmp_path / "run", data={"cache": str(tmp_path / "cache")})
    before = toy.modules_of(raymt.train(tree))
    shutil.rmtree(tmp_path / "cache")
    shutil.rmtree(tmp_path / "run/model")
    capsys.readouterr()
    assert toy.modules_of(raymt.train(tree)) == before
    assert "Building the vocabulary" not in capsys.readouterr().err


def test_new_settings_after_a_failed_start_begin_a_new_record(corpus, tmp_path):
    toy.interrupt(toy.brief(corpus, tmp_path), after=3)
    raymt.train(toy.brief(corpus, tmp_path), ["train.seed=2"])
    assert [event["step"] for event in toy.events(tmp_path, "step")] == [1, 2, 3, 4, 5, 6]


def test_what_a_short_run_never_reached_is_not_offered(corpus, tmp_path):
    run = raymt.train(toy.brief(corpus, tmp_path, train={"steps": 1, "schedule": "sequential"}))
    assert raymt.Translator(run).directions == [("en", "de")]


def test_a_model_that_cannot_fit_is_refused(corpus, tmp_path):
    with pytest.raises(RaymtError, match="smaller model"):
        raymt.train(toy.brief(corpus, tmp_path, model={"width": 1_000_000}))
