"""Checkpoints and unfinished runs are used as models, and any run can be ended early."""

import dataclasses
import errno
import gc
import itertools
import json
import os
import re
import shutil
from pathlib import Path
from unittest import mock

import live_server
import pytest
import toy

import raymt
from raymt.errors import RaymtError
from raymt.records import content_hash
from raymt.storage import snapshot
from raymt.storage.model_folder import StoredModel
from raymt.training.validation import Validator

FORMAT_1 = Path(__file__).parents[1] / "stored/format-1"
SAVING = {"steps": 12, "checkpoint_every": 2}
CENTRED = SAVING | {"directions": toy.ENGLISH_CENTRED}


@pytest.fixture
def unfinished(trained, tmp_path):
    """The toy run as it was just after its last checkpoint, of step 250."""
    return shutil.copytree(trained.folder, tmp_path / "run", ignore=shutil.ignore_patterns("model"))


def refuse_link(*_):
    raise OSError(errno.EXDEV, "Invalid cross-device link")


def kinds(model):
    return {task.kind for task in StoredModel(model).manifest.trained}


def test_every_call_takes_an_unfinished_run_or_a_checkpoint(unfinished, trained, tmp_path, said):
    checkpoint, before = unfinished / "checkpoints/step-000250", toy.files_of(unfinished)
    assert raymt.Translator(unfinished).translate("one two six", "en", "fr") == "un deux six"
    assert "Using its checkpoint of step 250" in said.text
    info = raymt.info(unfinished)
    assert info == raymt.info(checkpoint)
    assert (info.folder, info.checkpoint) == (str(checkpoint), 250)
    assert info.lineage == [{"action": "train", "model": info.id}]
    assert info.directions == raymt.info(trained).directions
    assert raymt.info(unfinished / "checkpoints/step-000200").id != info.id
    result = raymt.evaluate(checkpoint, directions="de-fr", beam=1)  # on the run's own test data
    assert (result.model, result.directions[0].lines) == (info.id, 40)
    assert result.directions[0].bleu > 90
    exported = raymt.export(unfinished, "en", "de", tmp_path / "export")
    assert raymt.Translator(exported).translate("one two six", "en", "de") == "eins zwei sechs"
    assert not raymt.diff(checkpoint, unfinished).affected
    assert toy.files_of(unfinished) == before


@pytest.mark.parametrize("links", [True, False])
def test_an_open_checkpoint_outlasts_its_pruning(unfinished, links, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    if not links:
        monkeypatch.setattr(os, "link", refuse_link)
    translator = raymt.Translator(unfinished)
    shutil.rmtree(unfinished / "checkpoints")
    assert translator.translate("eins zwei sechs", "de", "en") == "one two six"
    assert any(scratch.iterdir())
    del translator
    gc.collect()
    assert not any(scratch.iterdir())


def test_a_checkpoint_that_is_pruned_while_it_is_opened_gives_way_to_the_next(corpus, tmp_path):
    tree = toy.brief(corpus, tmp_path, train=SAVING)
    toy.interrupt(tree, after=3)
    take = snapshot.Snapshot._take

    def train_on(self, source, name):
        if self.step == 2 and self.checkpoint.exists():
            toy.interrupt(tree, after=7)
        return take(self, source, name)

    with mock.patch.object(snapshot.Snapshot, "_take", train_on):
        assert raymt.info(tmp_path).checkpoint == 6
    with pytest.raises(RaymtError, match=r"does not exist.*the saved steps are: 4, 6"):
        raymt.info(tmp_path / "checkpoints/step-000002")


def test_what_keeps_a_checkpoint_from_being_used_is_explained(unfinished, tmp_path, said):
    newest = unfinished / "checkpoints/step-000250"
    with pytest.raises(RaymtError, match="copy the whole run folder"):
        raymt.info(shutil.copytree(newest, tmp_path / "kept"))
    with pytest.raises(RaymtError, match=r"a checkpoint such as .*step-000250"):
        raymt.info(newest.parent)
    (newest / "modules/encoder/de.safetensors").write_bytes(b"")
    with pytest.raises(RaymtError, match=r"modules/encoder/de\.safetensors is missing or damaged"):
        raymt.info(newest)
    assert raymt.info(unfinished).checkpoint == 200
    assert "The checkpoint of step 250 is skipped" in said.text
    (unfinished / "outline.json").write_text("{")
    with pytest.raises(RaymtError, match=r"outline\.json is damaged.*Repeat the run's command"):
        raymt.info(unfinished)
    for record in unfinished.glob("checkpoints/*/checkpoint.json"):
        record.write_text("{")
    with pytest.raises(RaymtError, match="every checkpoint is damaged"):
        raymt.info(unfinished)
    shutil.rmtree(unfinished / "checkpoints")
    with pytest.raises(RaymtError, match="has no model yet, and no checkpoint"):
        raymt.info(unfinished)


def test_a_first_release_checkpoint_is_used_once_its_data_is_found(tmp_path):
    run = shutil.copytree(FORMAT_1 / "interrupted", tmp_path / "run")
    with pytest.raises(RaymtError, match="If the data or the base has moved"):
        raymt.Translator(run)
    record = json.loads((run / "run.json").read_text().replace("/stored", str(FORMAT_1)))
    record["settings"]["data"]["cache"] = str(tmp_path / "cache")
    toy.save(record | {"sha256": content_hash(record)}, run / "run.json")
    before = toy.files_of(run)
    assert raymt.Translator(run).translate("un deux six", "fr", "en") == "one two six"
    assert toy.files_of(run) == before | {"outline.json": mock.ANY}
    assert kinds(run) == {"supervised", "denoise", "pivot"}
    (run / "outline.json").unlink()
    with live_server.in_a_thread(run) as client:
        assert client.translate("un deux six", "fr", "en") == "one two six"


def test_an_added_languages_checkpoint_has_the_bases_modules(trained, corpus, tmp_path):
    base = shutil.copytree(trained.folder / "model", tmp_path / "base")
    tree = toy.brief(corpus, tmp_path / "run", base=str(base), languages=["en", "cs"], train=SAVING)
    toy.interrupt(tree, after=3, job=raymt.add_language)
    changes = raymt.diff(base, tmp_path / "run")
    assert (changes.unchanged, len(changes.added)) == (6, 6)
    assert [step["action"] for step in raymt.info(tmp_path / "run").lineage] == [
        "train",
        "add-language",
    ]
    base.rename(tmp_path / "moved")
    with pytest.raises(RaymtError, match="from the run's base"):
        raymt.info(tmp_path / "run")
    raymt.add_language(tree, [f"base={tmp_path / 'moved'}"])
    shutil.rmtree(tmp_path / "moved")
    assert not raymt.diff(tmp_path / "run", tmp_path / "run/checkpoints/step-000012").affected


def test_a_run_keeps_the_checkpoint_that_is_its_base(unfinished, corpus, tmp_path):
    first = raymt.info(unfinished).id
    changes = {"base": str(unfinished), "languages": ["en", "de"], "train": SAVING}
    tree = toy.brief(corpus, tmp_path / "tuned", **changes)
    with pytest.raises(RaymtError, match="overlaps the base"):
        raymt.finetune(tree, [f"output={unfinished / 'tuned'}"])
    toy.interrupt(tree, after=3, job=raymt.finetune)
    shutil.rmtree(unfinished / "checkpoints/step-000250")
    assert raymt.info(raymt.finetune(tree)).lineage[0]["model"] == first


@pytest.mark.parametrize(
    ("train", "end", "tasks"),
    [
        ({}, 4, {"denoise"}),
        ({"bridge": "pivot"}, 4, {"denoise"}),
        ({"bridge": "pivot"}, 7, {"denoise"}),  # where the pivot phase starts
        ({"bridge": "pivot"}, 10, {"denoise", "pivot"}),
        ({"back_translate_every": 4}, 2, set()),  # before denoising has had a turn
        ({"back_translate_every": 4}, 6, {"denoise", "back-translation"}),
    ],
)
def test_a_run_ends_early_with_its_checkpoints_model(corpus, tmp_path, train, end, tasks):
    data = {"mono": ["valid.{lang}"]}
    tree = toy.brief(corpus, tmp_path, train=CENTRED | train, data=data)
    toy.interrupt(tree, after=end)
    checkpoint = raymt.info(tmp_path)
    assert kinds(tmp_path) == {"supervised", *tasks}
    run = raymt.train(tree, [f"train.steps={end}"])
    assert toy.events(run, "finished")[-1]["step"] == end
    assert raymt.info(run) | {"folder": checkpoint.folder, "checkpoint": end} == checkpoint
    assert kinds(run) == {"supervised", *tasks}
    raymt.train(run.folder / "config.yaml")
    assert len(toy.events(run, "finished")) == 1


def test_a_pivot_run_that_was_ended_can_go_on_to_its_planned_length(corpus, tmp_path, said):
    train = CENTRED | {"bridge": "pivot", "validate_every": 2, "valid_lines": 4}
    changes = {"train": train, "data": {"valid": ["valid.{lang}"]}, "decode": {"beam": 1}}
    tree = toy.brief(corpus, tmp_path / "run", **changes)
    toy.interrupt(tree, after=5)
    assert raymt.train(tree, ["train.steps=4"]).scores
    assert re.search("ends before it has trained .*de-fr.pivot", said.text)
    assert "after 4 of 12 planned steps" in (tmp_path / "run/model/README.md").read_text()
    validate, calls = Validator.run, itertools.count(1)

    def ever_better(*args, **options):  # the earlier model would be validated last, and win
        return dataclasses.replace(validate(*args, **options), loss=1 / next(calls))

    with mock.patch.object(Validator, "run", ever_better):
        assert min(toy.events(raymt.train(tree), "chosen")[-1]["steps"]) > 7
    assert "from before the pivot phase, and moves to previous-models/" in said.text
    (previous,) = (tmp_path / "run/previous-models").iterdir()
    assert "after 4 of 12 planned steps" in (previous / "README.md").read_text()
    assert "ended early" not in (tmp_path / "run/model/README.md").read_text()
    raymt.train(tree, [f"output={tmp_path / 'whole'}"])
    last = "checkpoints/step-000012/modules"
    assert toy.files_of(tmp_path / "run" / last) == toy.files_of(tmp_path / "whole" / last)
