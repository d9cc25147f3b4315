"""Runs that earlier versions stored still open. storing.py made them; never change them."""

import json
import shutil
from pathlib import Path

import pytest
import storing
import toy

import raymt
from raymt.storage import export_folder, model_folder, run_folder
from raymt.storage.history import read_history
from raymt.training import checkpoints

STORED = Path(__file__).parents[1] / "stored"

every_run = pytest.mark.parametrize(
    "run",
    sorted(path.parent for path in STORED.glob("*/*/model")),
    ids=lambda run: f"{run.parent.name}/{run.name}",
)


every_format = pytest.mark.parametrize("folder", sorted(STORED.iterdir()), ids=lambda p: p.name)


def places(copy, folder):
    return [f"output={copy}", f"data.root={folder / 'data'}", f"data.cache={copy.parent / 'cache'}"]


def expected(folder):
    return json.loads((folder / "expected.json").read_text(encoding="utf-8"))


def test_todays_format_is_stored_for_every_architecture():
    newest = max(part.FORMAT for part in (checkpoints, export_folder, run_folder, model_folder))
    runs = (STORED / f"format-{newest}").glob("*/model")
    kinds = {raymt.info(run)["model"]["architecture"] for run in runs}
    assert kinds == {"modular", "shared", "pairwise", "cpg"}


@every_run
def test_a_stored_model_translates_as_it_did(run):
    then = expected(run.parent)
    sources = then["sources"]
    assert raymt.Translator(run).translate(sources, "en", "de") == then["translations"][run.name]
    assert storing.scores(run, sources) == pytest.approx(then["scores"][run.name], abs=3e-4)


@pytest.mark.parametrize(
    "run",
    sorted(path.parent.parent for path in STORED.glob("*/*/model/model_card.json")),
    ids=lambda run: f"{run.parent.name}/{run.name}",
)
def test_a_stored_checkpoint_is_a_model_and_a_stored_card_is_read(run):
    assert not raymt.diff(run, run / "checkpoints/step-000500").affected
    assert [stage.model for stage in read_history(run / "model")] == [raymt.info(run).id]


@every_run
def test_a_stored_run_trains_on_from_its_checkpoint(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    last = toy.events(copy, "step")[-1]
    raymt.train(
        copy / "config.yaml", [*places(copy, run.parent), f"train.steps={last['step'] + 2}"]
    )
    assert [event["step"] for event in toy.events(copy, "resumed")] == [last["step"]]
    # A run keeps the path that it had, and format 1 had only the plain one.
    started = toy.events(copy, "started")
    assert started[-1]["path"] == started[0].get("path", "plain")
    assert toy.events(copy, "step")[-1]["loss"] < last["loss"] + 0.1 < 0.6


@pytest.mark.parametrize("folder", sorted(STORED.glob("*/derived")), ids=lambda p: p.parent.name)
def test_imported_models_and_runs_on_a_base_translate_as_they_did_and_train_on(folder, tmp_path):
    then = expected(home := folder.parent)
    for name, scores in storing.other_scores(home, then["sources"]).items():
        assert scores == pytest.approx(then["other_scores"][name], abs=3e-4), name
    for name, (command, base, *_) in storing.DERIVED.items():
        copy = shutil.copytree(folder / name, tmp_path / name)
        overrides = [*places(copy, home), f"base={home / base}", "train.steps=7"]
        getattr(raymt, command)(copy / "config.yaml", overrides)
        assert [event["step"] for event in toy.events(copy, "resumed")] == [5]


@every_format
def test_a_stored_interrupted_run_ends_as_an_unbroken_one_did(folder, tmp_path, capsys):
    copy = shutil.copytree(folder / "interrupted", tmp_path / "run")
    overrides = [*places(copy, folder), f"base={folder / 'modular'}"]
    run = raymt.add_language(copy / "config.yaml", overrides)
    assert [event["step"] for event in toy.events(run, "resumed")] == [160]
    assert len(toy.events(run, "made")) == 1
    assert "Building the vocabulary" not in capsys.readouterr().err
    assert toy.files_of(copy / "held-out") == toy.files_of(folder / "interrupted/held-out")
    loss = expected(folder)["final_loss"]
    assert toy.events(run, "chosen")[-1]["loss"] == pytest.approx(loss, rel=0.05)


def test_a_pivot_run_of_format_1_cannot_be_made_longer(tmp_path):
    folder = STORED / "format-1"
    copy = shutil.copytree(folder / "interrupted", tmp_path / "run")
    overrides = [*places(copy, folder), f"base={folder / 'modular'}", "train.steps=300"]
    with pytest.raises(raymt.RaymtError, match="can be ended early and not made longer"):
        raymt.add_language(copy / "config.yaml", overrides)


def test_a_run_of_format_1_keeps_its_reading_of_untidy_data(tmp_path):
    """The first release made it, from text that a new run reads and chooses from in other ways."""
    folder = STORED / "format-1"
    copy = shutil.copytree(folder / "untidy", tmp_path / "run")
    overrides = [*places(copy, folder), f"data.root={folder / 'untidy-data'}"]
    toy.interrupt(copy / "config.yaml", after=5, job=lambda config: raymt.train(config, overrides))
    run = raymt.train(copy / "config.yaml", overrides)
    assert [event["step"] for event in toy.events(run, "resumed")] == [4, 4]
    then = json.loads((folder / "untidy-data/losses.json").read_text())
    assert toy.events(run, "validated")[-1]["losses"] == pytest.approx(then, rel=1e-3)

    overrides += ["data.train.0.encoding=utf-8", f"output={tmp_path / 'new'}"]
    new = raymt.train(copy / "config.yaml", overrides)
    assert toy.events(new, "validated")[-1]["losses"].keys() != then.keys()
    ours, theirs = (run_folder.read_run(one.folder).fingerprints for one in (run, new))
    assert ours["training_data"] != theirs["training_data"]
    scored = (raymt.evaluate(one, directions="en-de")["directions"][0] for one in (run, new))
    assert [row["lines"] for row in scored] == [2, 1]  # only the old run scores the test suite


@every_format
def test_a_stored_export_translates_as_its_model_did(folder):
    then = expected(folder)
    found = raymt.Translator(folder / "export").translate(then["sources"], "en", "de", beam=1)
    assert found == then["translations"]["modular"]
    assert raymt.info(folder / "export").id == raymt.info(folder / "modular").id


@pytest.mark.parametrize(
    "record", ["run.json", "model/manifest.json", "checkpoints/step-000500/checkpoint.json"]
)
def test_a_later_format_is_refused_by_name(record, tmp_path):
    folder = max(STORED.iterdir())
    copy = shutil.copytree(folder / "modular", tmp_path / "run")
    toy.save({"format": 1000}, copy / record)
    with pytest.raises(raymt.RaymtError, match=f"{record} has format 1000.*Upgrade raymt"):
        raymt.info(copy)  # which reads only the manifest
        raymt.train(copy / "config.yaml", [*places(copy, folder), "train.steps=501"])
