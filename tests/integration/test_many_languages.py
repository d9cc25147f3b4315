"""Runs with many languages or phases need few open files and stay cheap to plan."""

import random
import resource
import shutil
from collections import Counter
from itertools import combinations, permutations

import pytest
import toy
from hypothesis import given
from hypothesis import strategies as st

import raymt
from raymt.data import cache
from raymt.planning import report
from raymt.planning.coverage import cover_evenly
from raymt.storage.run_folder import RunFolder

SMALL = {"width": 8, "heads": 1, "feed_forward": 8}


def multiway(folder, languages, lines=30):
    """A config for generated languages, each with its own spelling of the same rows."""
    codes, chooser = [f"l{number}" for number in range(languages)], random.Random(0)
    rows = [chooser.choices(range(12), k=chooser.randint(2, 6)) for _ in range(lines)]
    for code in codes:
        text = "".join(" ".join(toy.WORDS["en"][n] + code for n in row) + "\n" for row in rows)
        (folder / f"train.{code}").write_text(text)
        (folder / f"valid.{code}").write_text(text.replace("\n", f" end{code}\n"))
    changes = {"model": SMALL, "decode": {"beam": 1}, "data": {"vocab_size": 330}}
    return toy.brief(folder, folder / "run", languages=codes, **changes)


@pytest.fixture(scope="module")
def thirty_two(tmp_path_factory):
    return multiway(tmp_path_factory.mktemp("many"), 32)


def train_with_few_files(tree, folder, limit, *overrides):
    config = toy.save(tree, folder / "config.yaml")
    limited = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))}
    return toy.cli("train", config, f"output={folder / 'run'}", *overrides, **limited)


def test_all_pairs_of_32_languages_need_few_open_files(thirty_two, tmp_path):
    done = train_with_few_files(thirty_two, tmp_path, 256, "train.steps=8")
    assert len(done.stderr.splitlines()) < 120


@pytest.mark.slow
def test_pivoting_among_many_languages_needs_few_open_files(thirty_two, tmp_path):
    codes = thirty_two["languages"][:20]
    star = [name for code in codes[1:] for name in (f"l0-{code}", f"{code}-l0")]
    train = {"directions": star, "bridge": "pivot", "steps": 4, "batch_tokens": 40}
    tree = toy.overlay(thirty_two, {"languages": codes, "train": train})
    train_with_few_files(tree, tmp_path, 256)
    assert toy.events(tmp_path / "run", "made")[0]["pairs"] > 19 * 18


@pytest.mark.slow
def test_200_languages_train_under_the_usual_limit(tmp_path):
    train_with_few_files(multiway(tmp_path, 200), tmp_path, 1024, "train.steps=2")
    assert len(toy.modules_of(tmp_path / "run")) == 600


def test_stored_and_unstored_indexes_give_the_same_run(corpus, tmp_path, monkeypatch):
    data = {"cache": str(tmp_path / "cache"), "train": [{"path": "train.{lang}", "fraction": 0.7}]}
    unstored = raymt.train(toy.brief(corpus, tmp_path / "a", data=data))
    assert not list(tmp_path.glob("cache/*/pairs"))
    monkeypatch.setattr(cache, "STORED_FROM", 0)
    stored = raymt.train(toy.brief(corpus, tmp_path / "b", data=data))
    assert len(list(tmp_path.glob("cache/*/pairs/*"))) == 6  # three pairs, and three languages
    assert toy.modules_of(stored) == toy.modules_of(unstored)


def test_validation_and_final_scores_cover_every_encoder_and_decoder(thirty_two, tmp_path):
    codes = thirty_two["languages"][:8]
    changes = {"data": {"valid": ["valid.{lang}"]}, "train": {"valid_directions": 8, "steps": 7}}
    run = raymt.train(toy.overlay(thirty_two, changes | {"languages": codes, "output": tmp_path}))
    for rows in (toy.events(run, "configured")[0]["valid"], run.scores):
        assert sorted(row["source"] for row in rows) == codes
        assert sorted(row["target"] for row in rows) == codes


def test_the_final_scores_take_supervised_directions_first(thirty_two, tmp_path):
    hub, *others = codes = thirty_two["languages"][:4]
    train = {"directions": [f"{hub}-*", f"*-{hub}"], "bridge": "none", "valid_directions": 7}
    changes = {"data": {"valid": ["valid.{lang}"]}, "train": train | {"steps": 3}}
    run = raymt.train(toy.overlay(thirty_two, changes | {"languages": codes, "output": tmp_path}))
    assert Counter(row["kind"] for row in run.scores) == {
        "supervised": 2 * len(others),
        "zero-shot": 1,
    }


def unevenness(directions):
    uses = Counter(half for pair in directions for half in enumerate(pair))
    return -len(uses), sum(count**2 for count in uses.values())


@given(
    st.lists(st.sampled_from(list(permutations("abcde", 2))), unique=True, max_size=11),
    st.integers(0, 8),
)
def test_no_choice_of_directions_is_more_even(directions, most):
    chosen, count = cover_evenly(directions, most), min(most, len(directions))
    assert len(set(chosen) & set(directions)) == len(chosen) == count
    assert unevenness(chosen) == min(map(unevenness, combinations(directions, count)))


def test_a_large_plan_fits_a_screen_and_its_estimates_hold(thirty_two, tmp_path, monkeypatch):
    config = toy.save(thirty_two, tmp_path / "config.yaml")
    overrides = ["cluster.workers=16", "train.steps=100"]
    assert len(toy.cli("plan", config, *overrides).stdout.splitlines()) <= 30
    estimated = raymt.plan(config, overrides)
    assert len(estimated["directions"]) == 992
    monkeypatch.setattr(report, "_SAMPLE_SIZE", 1000)
    exact = raymt.plan(config, overrides)["target_tokens"]
    assert estimated["target_tokens"] == pytest.approx(exact, rel=0.05)


def test_data_check_works_for_each_language_and_not_each_pair(thirty_two):
    (report,) = raymt.check_data(thirty_two)["corpora"]
    assert len(report["pairs"]) == len(report["languages"]) == 32


def back_translating(corpus, output, **train):
    data = {"train": [{"path": "valid.{lang}", "fraction": 0.5}]}
    return toy.brief(corpus, output, languages=["en", "de"], data=data, model=SMALL, train=train)


def test_a_schedule_of_many_phases_holds_little_for_each(corpus, tmp_path):
    plan = toy.plan_of(back_translating(corpus, tmp_path, steps=300, back_translate_every=1))
    assert max(map(len, plan.schedule._used_before)) == 4
    assert plan.schedule.batches().total() == 2 + 4 * 299


def test_only_the_synthetic_data_that_a_kept_checkpoint_needs_stays(corpus, tmp_path):
    tree = back_translating(corpus, tmp_path / "run", steps=11, back_translate_every=2)
    run = raymt.train(tree)
    before = toy.modules_of(run)
    assert RunFolder(run.folder).saved_steps() == [10, 11]
    assert [path.name for path in (run.folder / "made").iterdir()] == ["step-000010"]

    broken = tmp_path / "broken"
    toy.interrupt(tree | {"output": str(broken)}, after=7)
    shutil.rmtree(broken / "checkpoints/step-000006")
    assert toy.modules_of(raymt.train(tree | {"output": str(broken)})) == before
