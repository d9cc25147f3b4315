"""Studies that are checked, trained and reported. tests/unit has their configs and markup."""

import json
import re
import signal
import subprocess
import time
from pathlib import Path
from statistics import mean, stdev
from types import SimpleNamespace

import pytest
import toy
from mlflow import MlflowClient
from typer.testing import CliRunner

import raymt
from raymt import RaymtError
from raymt.cli.main import app
from raymt.config.load_study import load_study
from raymt.config.schema import Corpus
from raymt.data.corpus import CorpusReader
from raymt.data.held_out import HeldOut
from raymt.evaluation.evaluator import Evaluator
from raymt.storage.model_folder import StoredModel
from raymt.studies import budget, processes, runner
from raymt.studies.budget import fitted
from raymt.studies.checks import warn_of_mixed_recipes
from raymt.studies.runner import finish_runs


def study_of(corpus, output, **changes):
    tree = toy.config(corpus, output, data={"test": ["test.{lang}"]})
    del tree["train"]["steps"]
    return tree | {"tokens": 3000, "parallel": 2} | changes


@pytest.mark.parametrize(
    ("last", "report", "message"),
    [
        ({"base": "a", "train": {"sed": 1}}, {}, "In the run b: Unknown setting 'train.sed'"),
        ({"base": "a", "data": {"train": ["none.{lang}"]}}, {}, "In the run b: Cannot find"),
        ({}, {"tables": [{"runs": ["a"], "directions": ["uk-*"]}]}, "matches no direction"),
        ({"base": "a", "languages": ["en", "xx"]}, {}, "In the run b: Cannot find .*xx"),
        ({}, {"tables": [{"runs": ["a via uk"]}]}, "Unknown language"),
        ({}, {"probes": [{"runs": ["a"], "train": "no", "test": "no"}]}, "Cannot find"),
        ({}, {"maps": [{"runs": ["a"], "data": "no.{lang}"}]}, "Cannot find"),
        ({"data": {"test": [], "valid": []}}, {}, "b has no test"),
        ({"data": {"test": [], "valid": []}}, {"maps": [{"runs": ["b"]}]}, "b has no test"),
        ({"base": "a", "train": {"directions": ["en-xx"]}}, {}, "b: 'en-xx' is not a direction"),
        ({"data": {"test": ["valid.{lang}"]}}, {}, "a and b have different test text"),
        ({"base": "a", "data": {"test": []}}, {}, "a and b have different test text"),
        ({"base": "a", "model": {"dropuot": 0}}, {}, "Did you mean 'dropout'"),
        (
            {"base": "a", "languages": ["en", "de"], "data": {"hold_out": 5, "test": []}},
            {},
            "was trained on",
        ),
    ],
)
def test_mistakes_show_before_any_training(corpus, tmp_path, last, report, message):
    with pytest.raises(RaymtError, match=message):
        raymt.study(study_of(corpus, tmp_path / "out", runs={"a": {}, "b": last}, report=report))
    assert not (tmp_path / "out").exists()


def test_the_files_of_a_run_with_a_base_are_read_before_any_training(corpus, tmp_path):
    (tmp_path / "short.en").write_text("one\ntwo\n")
    (tmp_path / "short.de").write_text("eins\n")
    runs = {"a": {}, "b": {"base": "a", "data": {"train": [f"{tmp_path}/short.{{lang}}"]}}}
    with pytest.raises(RaymtError, match=r"In the run b: .*short\.de"):
        raymt.study(study_of(corpus, tmp_path / "out", runs=runs))
    assert not (tmp_path / "out").exists()


def test_a_budget_gives_a_bridged_run_fewer_steps(corpus, tmp_path):
    runs = {
        name: {"train": {"directions": toy.ENGLISH_CENTRED, "bridge": name}}
        for name in ("none", "pivot")
    }
    study = load_study(study_of(corpus, tmp_path, runs=runs, tokens=50_000))
    trees = [fitted(run)[0] for run in study.runs.values()]
    assert trees[0]["train"]["steps"] > 1.4 * trees[1]["train"]["steps"]
    for tree in trees:
        assert raymt.plan(tree)["target_tokens"] == pytest.approx(50_000, rel=0.02)


def test_a_study_does_not_replace_its_own_config(corpus, tmp_path):
    path = toy.save(study_of(corpus, tmp_path, runs={"one": {}}), tmp_path / "mine.json")
    with pytest.raises(RaymtError, match="would replace"):
        raymt.study(path)


def test_kept_translations_are_only_those_of_the_same_modules(trained, corpus, tmp_path):
    changes = {"steps": 5, "warmup": 0, "learning_rate": 0.1, "modules": ["decoder/de"]}
    tuned = raymt.finetune(
        toy.config(corpus, tmp_path / "tuned", base=trained, train=changes, data={"valid": []})
    )
    text = HeldOut(CorpusReader(Corpus(f"{corpus}/test.{{lang}}"), ["en", "de"]).rows())
    for model in map(StoredModel, (trained, tuned)):
        kept, fresh = Evaluator(model, text, cache=tmp_path), Evaluator(model, text)
        for direction in (("en", "de"), ("de", "en")):
            assert kept.translations(direction) == fresh.translations(direction)
    assert len(list((tmp_path / "translations").iterdir())) == 3


def test_a_run_is_heard_out_when_messages_cannot_be_written(monkeypatch):
    monkeypatch.setattr(processes.log, "log", lambda *_: 1 / 0)
    with processes.supervised() as running:
        running.start("a", "no-such-command", {})
        assert running.wait()[1]


@pytest.fixture(scope="module")
def finished(corpus, tmp_path_factory):
    """A tracked study whose command was stopped during its first run, and then repeated."""
    out = tmp_path_factory.mktemp("study") / "out"
    runs = {
        "long": {"tokens": 60_000},
        "short": {"model": {"architecture": "pairwise"}},
        "added": {"base": "long", "languages": ["en", "uk"]},
    }
    table = {"runs": ["short", "long", "added", "added via en"]}
    report = {"tables": [table], "probes": [{"runs": ["long"]}]}
    tree = study_of(corpus, out, runs=runs, report=report)
    tree |= {"tracking": {"enabled": True}, "decode": {"beam": 1}}
    tree["train"] |= {"validate_every": 1000, "valid_lines": 4}
    config = toy.save(tree, out.parent / "toy.yaml")

    command = toy.command("study", config, "parallel=1", "tracking.enabled=false")
    first = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    while first.poll() is None and not toy.events(out / "long", "step"):
        time.sleep(0.05)
    first.send_signal(signal.SIGTERM)
    stopped = SimpleNamespace(said=first.communicate()[1], code=first.returncode)
    stopped.runs = [name for name in runs if (out / name).exists()]

    with pytest.MonkeyPatch.context() as patch:
        toy.train_studies_in_this_process(patch)
        result = raymt.study(config)
    summary = {run["name"]: run for run in result["runs"]}
    return SimpleNamespace(config=config, out=out, stopped=stopped, result=result, runs=summary)


def tracked(out, experiment):
    """Return MLflow's client, a study's parent run, and the runs nested under it."""
    client = MlflowClient(f"sqlite:///{out / 'mlflow.db'}")
    runs = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    [parent] = [run.info for run in runs if run.data.tags["kind"] == "study"]
    return (
        client,
        parent,
        [r for r in runs if r.data.tags.get("mlflow.parentRunId") == parent.run_id],
    )


def test_a_stopped_study_saves_and_resumes(finished):
    stopped, long = finished.stopped, finished.runs["long"]
    assert "[long] It was stopped" in stopped.said and (stopped.code, stopped.runs) == (
        130,
        ["long"],
    )
    assert "add train.steps" not in stopped.said  # which would change every run
    [resumed] = toy.events(finished.out / "long", "resumed")
    assert 0 < resumed["step"] < long["steps"]
    assert long["target_tokens"] == pytest.approx(60_000, rel=0.02)


def test_the_results_are_those_of_the_models(finished):
    result, out, added = finished.result, finished.out, finished.runs["added"]
    assert added["trained_parameters"] == added["parameters"] - finished.runs["long"]["parameters"]
    old, new, zero_shot = result["tables"][0]["groups"]
    assert [len(group["directions"]) for group in (old, new, zero_shot)] == [6, 2, 4]
    assert old["mean"]["long"] == old["mean"]["added"] and old["mean"]["long"]["p"] < 0.01
    expected = raymt.evaluate(out / "added", directions=["de-uk"], via="en")["directions"]
    cells = zero_shot["directions"][0]["scores"]
    assert [(c["kind"], c["bleu"]) for c in cells.values()] == [
        (r["kind"], r["bleu"]) for r in expected
    ]
    example = result["examples"][1]["sources"][0]
    assert example["translations"]["long"] == raymt.Translator(out / "long").translate(
        example["text"], example["language"], "en"
    )
    assert not re.search(r'"(seeds?|sweep|system|\w+_std)"', json.dumps(result))


def test_the_report_shows_the_results_and_needs_no_other_file(finished):
    result = finished.result
    page, markdown = (Path(result[key]).read_text() for key in ("report", "markdown"))
    assert page.count('src="data:image/png') == 5
    assert not re.search(r'https?:|(src|href)="[^d#]', page)
    for text in (
        f"↑ {result['tables'][0]['groups'][0]['mean']['long']['bleu']:.1f}",
        result["examples"][1]["sources"][0]["text"],
        f"{finished.runs['added']['parameters']:,}",
    ):
        assert text in page and text in markdown


def test_finished_runs_are_skipped_even_if_the_estimate_of_steps_changes(finished, monkeypatch):
    estimate = budget.target_tokens
    monkeypatch.setattr(budget, "target_tokens", lambda prepared: 2 * estimate(prepared))
    events = {name: toy.events(finished.out / name) for name in finished.runs}
    again = CliRunner().invoke(app, ["study", str(finished.config), "--json"])
    assert again.exit_code == 0 and again.stderr.count("Finished earlier") == 3
    assert json.loads(again.stdout) == json.loads(json.dumps(finished.result))
    assert events == {name: toy.events(finished.out / name) for name in finished.runs}
    assert len(tracked(finished.out, "raymt")[2]) == 3  # still under one parent run


def test_the_runs_are_nested_under_one_mlflow_run(finished):
    client, parent, children = tracked(finished.out, "raymt")
    assert sorted(run.info.run_name for run in children) == sorted(finished.runs)
    assert parent.status == "FINISHED"
    attached = {artifact.path for artifact in client.list_artifacts(parent.run_id)}
    assert attached == {"toy.html", "toy.md", "toy.json"}


def test_a_changed_run_is_refused(finished):
    with pytest.raises(RaymtError, match=r"In the run short: .*train.seed was 1 and is now 2"):
        raymt.study(finished.config, ["runs.short.train.seed=2"])
    with pytest.raises(RaymtError, match=r"In the run long: .*or `tokens`.*delete its folder"):
        raymt.study(finished.config, ["tokens=100000"])


def test_a_sweep_is_checked_before_any_training(corpus, tmp_path, finished):
    with pytest.raises(RaymtError, match=r"In the run run\.clip-x: train\.clip must be a number"):
        raymt.study(study_of(corpus, tmp_path / "out", sweep={"train.clip": [1, "x"]}))
    with pytest.raises(RaymtError, match="is a run's folder"):
        raymt.study(study_of(corpus, finished.out / "long", seeds=[1, 2]))
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def swept(corpus, finished, tmp_path_factory):
    """A sweep that was trained with one seed and then given a second, set from the environment."""
    out = tmp_path_factory.mktemp("sweep") / 'hidden"place'
    tree = study_of(corpus, "${oc.env:PLACE}", languages=["en", "de"], decode={"beam": 1})
    tree["train"]["warmup"] = 10
    tree |= {"tokens": 12_000, "sweep": {"train.learning_rate": [0.005, 0.02]}}
    tree["data"]["valid"] = []
    tree["report"] = {"title": "${oc.env:TITLE}", "note": "By ${oc.env:WHO}"}
    tracking = ["tracking.uri=${oc.env:STORE}", "tracking.experiment=sweep"]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"PLACE": str(out), "TITLE": "A <hidden> title", "WHO": "Zoë"}.items():
            patch.setenv(name, value)
        patch.setenv("STORE", f"sqlite:///{finished.out / 'mlflow.db'}")
        started = toy.train_studies_in_this_process(patch)
        finish_runs(load_study(tree))
        started.clear()
        config = toy.save(tree, out.parent / "rates.yaml")
        arguments = ["study", str(config), "seeds=1,2", "tracking.enabled=true", *tracking]
        command = CliRunner().invoke(app, arguments, catch_exceptions=False)
    result = json.loads((out / "rates.json").read_text())
    return SimpleNamespace(out=out, started=started, command=command, result=result)


def test_more_seeds_train_only_what_is_new_and_give_the_mean_and_spread(swept):
    systems = swept.result["tables"][0]["systems"]
    assert systems == ["run.learning_rate-0.005", "run.learning_rate-0.02"]
    assert swept.started == [f"{system}.seed-2" for system in systems]
    last = swept.result["runs"][-1]
    assert (last["system"], last["seed"]) == (systems[1], 2)
    assert last["sweep"] == {"train.learning_rate": 0.02}

    [group] = swept.result["tables"][0]["groups"]
    cells = [row["scores"][systems[1]] for row in group["directions"]]
    overall = group["mean"][systems[1]]
    second = raymt.evaluate(swept.out / last["name"])["directions"]
    assert [cell["seeds"][1]["bleu"] for cell in cells] == [row["bleu"] for row in second]
    assert overall["seeds"][1]["bleu"] == round(mean(row["bleu"] for row in second), 2)
    for cell in (*cells, overall):
        for metric in ("bleu", "chrf"):
            values = [own[metric] for own in cell["seeds"]]
            assert cell[metric] == round(mean(values), 2)
            assert cell[f"{metric}_std"] == round(stdev(values), 2) > 0
    baseline = group["mean"][systems[0]]["bleu"]
    assert overall["difference"] == pytest.approx(overall["bleu"] - baseline, abs=0.03)
    for text in (swept.command.stdout, (swept.out / "rates.html").read_text()):
        assert f"{overall['bleu']:.1f} ± {overall['bleu_std']:.1f}" in text


def test_the_environment_stays_out_of_the_log_and_of_mlflow(swept, finished, tmp_path):
    assert (swept.result["title"], swept.result["note"]) == ("A <hidden> title", "By Zoë")
    said = swept.command.stderr
    assert "${oc.env:STORE}" in said and "mlflow.db" not in said and "hidden" not in said
    client, parent, children = tracked(finished.out, "sweep")
    assert parent.run_name == "${oc.env:TITLE}" and len(children) == 4
    assert "hidden" not in str([run.to_dictionary() for run in children])
    attached = toy.files_of(Path(client.download_artifacts(parent.run_id, "", str(tmp_path))))
    assert set(attached) == {"rates.html", "rates.md", "rates.json"}
    for content in attached.values():
        text = re.sub(r'src="data:[^"]+"', "", content.decode())
        assert "By ${oc.env:WHO}" in text and not re.search("hidden|Zoë", text)


def test_a_study_outlives_a_failed_run_and_its_jobs_working_directory(
    corpus, tmp_path, monkeypatch
):
    (copy := tmp_path / "runtime_resources/working_dir_files/job").mkdir(parents=True)
    monkeypatch.chdir(copy)
    start = processes.Processes.start

    def start_and_unpack_anew(self, *run):
        start(self, *run)
        copy.rmdir()
        copy.mkdir()

    monkeypatch.setattr(processes.Processes, "start", start_and_unpack_anew)
    good = {"good": {"base": None, "data": {"mono": None}}}
    runs = {"bad": {"train": {"learning_rate": 1e30}}, "after": {"base": "bad"}} | good
    tree = study_of(corpus, tmp_path / "out", languages=["en", "de"], decode={"beam": 1})
    with pytest.raises(
        RaymtError, match=r"(?s)run bad did not finish: .*not finite.*So after could not"
    ):
        raymt.study(tree | {"runs": runs})
    assert raymt.info(tmp_path / "out/good")["languages"] == ["en", "de"]
    assert Path.cwd() == copy
    assert raymt.study(tree | {"runs": good})["runs"][0]["steps"] > 0


@pytest.mark.parametrize(("cores", "warns"), [(1, True), (2, False)])
def test_runs_that_outnumber_the_cores_get_a_warning(
    corpus, tmp_path, monkeypatch, caplog, cores, warns
):
    monkeypatch.setattr(runner, "cores", lambda: cores)
    study = load_study(study_of(corpus, tmp_path / "out", runs={"a": {}, "b": {}}))
    beside_a = SimpleNamespace(active={"a": None}, start=lambda *_: None)
    assert runner._start(study, "b", beside_a)
    assert ("outnumber" in caplog.text) == warns


@pytest.mark.parametrize(("given", "warns"), [({}, True), ({"recipe": "papers"}, False)])
def test_runs_that_differ_in_a_recipe_that_nobody_chose_get_a_warning(tmp_path, said, given, warns):
    tree = {"languages": ["en", "de"], "output": str(tmp_path), "data": {"train": ["a.{lang}"]}}
    study = load_study(tree | {"runs": {"old": {"model": given}, "new": {}}})
    configs = {"old": toy.load_config(tree, ["model.recipe=papers"]), "new": toy.load_config(tree)}
    warn_of_mixed_recipes(study, configs)
    assert ("The run old has the papers recipe and new has fast" in said.text) == warns
