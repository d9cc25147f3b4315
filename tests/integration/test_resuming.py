"""A run resumes after harmless changes to its config or its place, and refuses the others."""

import json
import shutil

import pytest
import toy

import raymt
from raymt import RaymtError
from raymt.records import content_hash
from raymt.storage.events import EventLog

VALIDATED = {"data": {"valid": ["valid.{lang}"]}, "languages": ["en", "de"], "decode": {"beam": 1}}


def test_the_runs_own_config_can_be_edited(corpus, tmp_path):
    raymt.train(toy.brief(corpus, tmp_path))
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("steps: 6", "steps: 8"))
    assert toy.events(raymt.train(config), "chosen")[-1]["step"] == 8
    config.write_text(config.read_text().replace("heads: 2", "heads: 4"))
    with pytest.raises(RaymtError, match="heads was 2 and is now 4"):
        raymt.train(config)
    assert "heads was 2" in raymt.plan(config)["notes"][-1]
    less = ["model.heads=2", "data.train.0.fraction=0.5"]
    assert "training data has changed" in raymt.plan(config, less)["notes"][-1]


def test_only_a_warmup_that_follows_the_length_may_change_with_it(corpus, tmp_path):
    tree = toy.brief(corpus, tmp_path)
    del tree["train"]["warmup"]
    raymt.train(tree)
    with pytest.raises(RaymtError, match="warmup was 1 and is now 5"):
        raymt.train(tree, ["train.steps=10", "train.warmup=5"])
    with pytest.raises(RaymtError, match="Give 6 to end it there"):
        raymt.train(tree, ["train.steps=5"])
    assert toy.events(raymt.train(tree, ["train.steps=10"]), "chosen")[-1]["step"] == 10


def test_a_run_can_be_ended_at_a_checkpoint_that_was_not_validated(corpus, tmp_path, caplog):
    tree = toy.brief(corpus, tmp_path, train={"checkpoint_every": 5}, **VALIDATED)
    first = raymt.info(raymt.train(tree))["id"]
    tree["train"]["steps"] = 100
    toy.interrupt(tree, after=22)
    assert raymt.info(tmp_path)["id"] == first
    assert "is unfinished" in caplog.text
    raymt.train(tree, ["train.steps=20"])
    assert [event["step"] for event in toy.events(tmp_path, "validated")] == [6, 20]
    assert toy.events(tmp_path, "chosen")[-1]["steps"] == [20]


def test_a_moved_run_stays_finished_and_new_test_text_is_scored(corpus, tmp_path):
    def train(project):
        data = {"root": None, "cache": None, "train": ["train.{lang}"], "test": ["test.{lang}"]}
        tree = toy.brief(corpus, "run", languages=["en", "de"], data=data, decode={"beam": 1})
        return raymt.train(toy.save(tree, project / "config.json"))

    old = shutil.copytree(corpus, tmp_path / "old", ignore=shutil.ignore_patterns("cache"))
    train(old)
    new = old.rename(tmp_path / "new")
    with pytest.raises(RaymtError, match="Give it with --data"):
        raymt.evaluate(new / "run")
    assert len(toy.events(train(new), "started")) == 1
    for code in ("en", "de"):
        (new / f"test.{code}").write_text("\n".join(toy.lines(new / f"test.{code}")[:3]))
    assert [row["lines"] for row in train(new).scores] == [3, 3]


def test_the_cache_may_lie_in_the_run(corpus, tmp_path):
    raymt.train(toy.brief(corpus, tmp_path, data={"cache": str(tmp_path / "cache")}))
    assert raymt.info(tmp_path)["languages"] == ["en", "de", "fr"]


def test_a_damaged_record_is_named(corpus, tmp_path):
    raymt.train(tree := toy.brief(corpus, tmp_path))
    toy.save({"format": 1}, tmp_path / "run.json")
    with pytest.raises(RaymtError, match=r"run\.json is damaged"):
        raymt.train(tree)
    assert raymt.Translator(tmp_path).translate("one", "en", "de", beam=1)


def test_a_later_versions_setting_stops_training_and_not_translating(corpus, tmp_path):
    raymt.train(tree := toy.brief(corpus, tmp_path))
    record = json.loads((tmp_path / "run.json").read_text()) | {"raymt": "9.0"}
    record["settings"]["cluster"]["novel"] = 1
    toy.save(record | {"sha256": content_hash(record)}, tmp_path / "run.json")
    with pytest.raises(RaymtError, match=r"from raymt 9\.0.*Upgrade raymt.*cluster\.novel"):
        raymt.train(tree)
    assert raymt.Translator(tmp_path).translate("one", "en", "de", beam=1)


def test_events_are_strict_json(tmp_path):
    EventLog(tmp_path).write("validated", loss=float("nan"), losses={"en-de": float("inf")})
    event = json.loads((tmp_path / "events.jsonl").read_text(), parse_constant=pytest.fail)
    assert (event["loss"], event["losses"]) == (None, {"en-de": None})


def rates(run):
    return [event["learning_rate"] for event in toy.events(run, "step")]


def test_a_finished_run_that_is_made_longer_warms_up_again_and_says_so(corpus, tmp_path, said):
    tree = toy.brief(corpus, tmp_path / "run", languages=["en", "de"], train={"steps": 25})
    del tree["train"]["warmup"]
    raymt.train(tree)
    tree["train"] |= {"steps": 60, "checkpoint_every": 27}
    course = "rate is 0.0004, and rises to 0.005 by step 30, and then falls to 0.00017 at the end"
    assert course in " ".join(raymt.plan(tree)["notes"])
    unbroken = shutil.copytree(tmp_path / "run", tmp_path / "unbroken")
    raymt.train(tree | {"output": str(unbroken)})
    assert course in said.text
    assert rates(unbroken)[24:28] == pytest.approx([0.0004, 0.0014, 0.0024, 0.0034])
    assert "warmup: 5\n" in (unbroken / "config.yaml").read_text()
    toy.interrupt(tree, after=28)
    assert toy.modules_of(raymt.train(tree)) == toy.modules_of(unbroken)


def test_with_a_constant_rate_a_longer_run_equals_an_unbroken_one(corpus, tmp_path):
    train = {"decay": "none", "validate_every": 3}
    tree = toy.brief(corpus, tmp_path / "run", train=train, **VALIDATED)
    raymt.train(tree)
    unbroken = raymt.train(tree, ["train.steps=12", f"output={tmp_path / 'unbroken'}"])
    assert toy.modules_of(raymt.train(tree, ["train.steps=12"])) == toy.modules_of(unbroken)


def test_a_longer_run_ends_no_worse_than_it_was(corpus, tmp_path):
    """At this rate the weights swing, so the mean of three beats the best one that follows."""
    train = {"steps": 30, "learning_rate": 0.1, "decay": "none", "validate_every": 2}
    tree = toy.brief(corpus, tmp_path, train=train | {"patience": 0}, **VALIDATED)
    before = toy.modules_of(raymt.train(tree))
    for changes in (["train.steps=31"], ["train.steps=31", "decode.beam=2"]):
        assert toy.modules_of(raymt.train(tree, [*changes, "train.average=1"])) == before
        first, *_, last = toy.events(tmp_path, "chosen")
        assert last["earlier_model"]
        assert (last["loss"], last["steps"]) == (first["loss"], first["steps"])
    assert not (tmp_path / "previous-models").exists()


def test_a_longer_run_keeps_the_model_that_it_replaces(corpus, tmp_path):
    tree = toy.brief(corpus, tmp_path, languages=["en", "de"])
    expected = {}
    for steps in (6, 7):
        run = raymt.train(tree, [f"train.steps={steps}"])
        expected[raymt.info(run).id] = toy.files_of(tmp_path / "model")
    raymt.train(tree, ["train.steps=8"])
    previous = list((tmp_path / "previous-models").iterdir())
    assert {raymt.info(model).id: toy.files_of(model) for model in previous} == expected
