"""Bridges between islands, and the tasks that use monolingual text, are planned and help."""

import pytest
import toy

import raymt
from raymt import RaymtError
from raymt.data.token_store import TokenStore
from raymt.planning import curriculum, schedule
from raymt.planning.prepare import prepare
from raymt.planning.run_config import read_run_config


def centred(corpus, output, **train):
    return toy.config(corpus, output, train={"directions": toy.ENGLISH_CENTRED, **train})


def kinds(plan):
    return {row["kind"] for row in plan["directions"]}


def test_auto_denoises_only_where_there_are_islands(corpus, tmp_path):
    plan = raymt.plan(centred(corpus, tmp_path))
    assert (plan["bridge"], kinds(plan)) == ("denoise", {"supervised", "denoise"})
    assert ["decoder/de", "decoder/fr", "encoder/en"] in plan["islands"]
    assert "(de-fr, fr-de) suffers" in plan["notes"][0]
    for tree in (
        toy.config(corpus, tmp_path),
        toy.config(corpus, tmp_path, languages=["en", "de"]),
    ):
        assert kinds(raymt.plan(tree)) == {"supervised"}
    assert raymt.plan(centred(corpus, tmp_path), ["model.architecture=shared"])["bridge"] == "none"


@pytest.mark.parametrize(
    ("overrides", "bridge"),
    [
        ([], "pivot"),
        (["train.steps=499"], "denoise"),
        (["model.recipe=papers"], "denoise"),
        (["train.back_translate_every=100", "data.mono=['test.{lang}']"], "denoise"),
        (["model.architecture=pairwise"], "none"),
    ],
)
def test_auto_pivots_in_a_long_run_of_the_fast_recipe(corpus, tmp_path, overrides, bridge):
    plan = raymt.plan(centred(corpus, tmp_path, steps=500), overrides)
    assert plan["bridge"] == bridge
    assert ("pivot" in kinds(plan)) == (bridge == "pivot")


def test_auto_does_not_pivot_for_very_many_directions(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(curriculum, "_MOST_DIRECTIONS_TO_PIVOT", 1)
    assert raymt.plan(centred(corpus, tmp_path, steps=500))["bridge"] == "denoise"


@pytest.mark.parametrize(
    ("overrides", "denoises"),
    [
        ([], False),
        (["data.mono=['valid.{lang}']"], True),
        (["data.train=[{path: 'train.{lang}', fraction: 0.5}]"], True),
        (["train.lexicon_start=false"], True),
    ],
)
def test_autos_pivot_phase_mostly_needs_no_denoising(corpus, tmp_path, overrides, denoises):
    plan = raymt.plan(centred(corpus, tmp_path, steps=500), overrides)
    assert (plan["bridge"], "denoise" in kinds(plan)) == ("pivot", denoises)


@pytest.mark.parametrize(
    ("bridge", "lengths", "starts"),
    [
        # At 14 steps a new phase would start before the saved step, so the old one goes on.
        ("pivot", [12, 14, 14, 30], [7, 18]),
        ("auto", [12, 20], [10, 17]),
        ("auto", [5, 20], []),  # it began as too short to pivot, and keeps its bridge
    ],
)
def test_a_longer_run_moves_its_pivot_phase(corpus, tmp_path, monkeypatch, bridge, lengths, starts):
    monkeypatch.setattr(schedule, "_FEWEST_STEPS_TO_PIVOT", 6)
    tree = toy.brief(corpus, tmp_path, train={"directions": toy.ENGLISH_CENTRED, "bridge": bridge})
    for steps in lengths:
        run = raymt.train(tree, [f"train.steps={steps}"])
        assert toy.events(run, "finished")[-1]["step"] == steps
    assert [event["step"] for event in toy.events(run, "made")] == starts
    bridges = {row.bridge for row in raymt.info(run).directions if row.kind == "zero-shot"}
    assert bridges == {"pivot" if starts else "denoise"}


def test_a_default_run_that_is_made_shorter_keeps_its_pivot_phase(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "_FEWEST_STEPS_TO_PIVOT", 6)
    train = {"directions": toy.ENGLISH_CENTRED, "steps": 40, "checkpoint_every": 2}
    tree = toy.brief(corpus, tmp_path, train=train)
    toy.interrupt(tree, after=5)
    run = raymt.train(tree, ["train.steps=12"])
    assert [event["step"] for event in toy.events(run, "made")] == [10]


def test_back_translation_cannot_be_made_longer(corpus, tmp_path):
    tree = toy.brief(
        corpus, tmp_path, train={"back_translate_every": 4}, data={"mono": ["valid.{lang}"]}
    )
    toy.interrupt(tree, after=5)
    with pytest.raises(RaymtError, match="can be ended early and not made longer"):
        raymt.train(tree, ["train.steps=7"])


@pytest.mark.parametrize(("recipe", "share"), [("papers", 1), ("fast", 0.2)])
def test_the_recipe_decides_how_much_is_denoised(corpus, tmp_path, recipe, share):
    plan = raymt.plan(centred(corpus, tmp_path), [f"model.recipe={recipe}"])
    shares = {row["kind"]: row["share"] for row in plan["directions"]}
    assert shares["denoise"] / shares["supervised"] == pytest.approx(share, rel=0.05)


def test_the_pivot_bridge_repairs_the_collapse(corpus, tmp_path):
    scores = {}
    for bridge in ("none", "pivot"):
        tree = centred(corpus, tmp_path / bridge, bridge=bridge, steps=350)
        run = raymt.train(tree, ["model.recipe=papers"])
        rows = [row for row in run.scores if row["kind"] == "zero-shot"]
        assert [row["bridge"] for row in rows] == [bridge] * 2
        assert min(row["pivot_bleu"] for row in rows) > 85
        scores[bridge] = [row["bleu"] for row in rows]
    assert max(scores["none"]) < 30
    assert min(scores["pivot"]) > 85
    assert toy.modules_of(tmp_path / "none").keys() == toy.modules_of(tmp_path / "pivot").keys()


def test_early_stopping_moves_on_to_the_pivot_phase(corpus, tmp_path):
    train = {
        "learning_rate": 1e-30,
        "validate_every": 1,
        "patience": 1,
        "valid_lines": 2,
        "steps": 20,
    }
    run = raymt.train(centred(corpus, tmp_path, bridge="pivot", **train), ["decode.beam=1"])
    assert [event["step"] for event in toy.events(run, "early_stop")] == [2, 14]
    assert toy.events(run, "chosen")[0]["steps"] == [13]


def test_monolingual_corpora_join_the_denoising(corpus, tmp_path):
    tree = centred(corpus, tmp_path)
    tree["data"]["mono"] = [{"path": "test.de", "languages": ["de"]}]
    plan = toy.plan_of(tree)
    (task,) = [task for task in plan.tasks if task.name == "de-de.denoise"]
    assert [TokenStore(plan.corpora[key].target).rows for key, _ in task.corpora] == [1500, 40]


def test_a_copy_task_weighs_as_one_more_pair(corpus, tmp_path):
    plan = raymt.plan(toy.config(corpus, tmp_path, train={"autoencode": True, "steps": 240}))
    assert [row["kind"] for row in plan["directions"]] == ["supervised"] * 6 + ["copy"] * 3
    assert len({row["share"] for row in plan["directions"]}) == 1


def test_back_translation_learns_from_the_unpaired_rest(corpus, tmp_path):
    data = {"train": [{"path": "train.{lang}", "fraction": 0.2}]}
    train = {"back_translate_every": 100, "autoencode": True}
    run = raymt.train(
        toy.config(
            corpus,
            tmp_path,
            languages=["en", "de"],
            data=data,
            train=train,
            model={"architecture": "cpg"},
        )
    )
    assert [event["step"] for event in toy.events(run, "made")] == [100, 200]
    assert toy.events(run, "step")[-1]["losses"]["en-de.back-translation"] < 0.5
    assert min(row["bleu"] for row in run.scores) > 80


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.bridge=pivot"], "no zero-shot direction"),
        (["train.bridge=denoise", "model.architecture=pairwise"], "cannot be used here"),
        (["train.back_translate_every=10"], "needs unpaired text"),
    ],
)
def test_a_setting_that_could_do_nothing_is_refused(corpus, tmp_path, overrides, message):
    with pytest.raises(RaymtError, match=message):
        raymt.plan(toy.config(corpus, tmp_path), overrides)


def test_islands_that_no_bridge_can_join_are_named(corpus, tmp_path):
    train = {"directions": ["en-de", "de-en", "fr-cs", "cs-fr"]}
    plan = raymt.plan(toy.config(corpus, tmp_path, languages=["en", "de", "fr", "cs"], train=train))
    assert "only parallel data can join" in plan["notes"][0]


def test_a_monolingual_corpuss_weight_is_among_a_runs_inputs(corpus, tmp_path):
    def fingerprints(weight):
        mono = [{"path": "valid.{lang}", "weight": weight}, "train.{lang}"]
        tree = toy.brief(corpus, tmp_path, train={"back_translate_every": 3}, data={"mono": mono})
        return prepare(read_run_config(None, tree, ())).fingerprints()

    assert fingerprints(1) == fingerprints(1) != fingerprints(9)
