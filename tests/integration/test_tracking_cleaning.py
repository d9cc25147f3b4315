"""What data.clean drops goes to MLflow."""

import threading

import toy
from mlflow.artifacts import load_dict

import raymt
from raymt.storage.events import EventLog
from raymt.tracking.recorder import MlflowRecorder, MlflowStore


def test_the_counts_become_metrics_and_the_samples_an_artifact(corpus, trained, tmp_path):
    data = {"train": ["train.{lang}", "test.{lang}"], "test": ["test.{lang}"], "clean": ["overlap"]}
    data["mono"] = ["valid.{lang}"]
    tree = toy.config(corpus, tmp_path / "unused", languages=["en", "de"], data=data)
    cleaning = raymt.check_data(tree).cleaning
    configured = toy.events(trained, "configured")[0]
    fields = {key: configured[key] for key in ("action", "base", "settings")}
    (run := tmp_path / "run").mkdir()
    EventLog(run).write("configured", **fields, cleaning=cleaning)

    store = MlflowStore(f"sqlite:///{tmp_path}/mlflow.db", "raymt", tmp_path / "artifacts")
    MlflowRecorder(store, run).catch_up(threading.Event())
    (logged,) = store.client.search_runs([store.experiment])
    assert logged.data.metrics == {"cleaning/rows": 1620, "cleaning/dropped/overlap": 120}
    assert load_dict(f"{logged.info.artifact_uri}/cleaning.json") == {"cleaning": cleaning}


def test_a_run_records_what_it_dropped(corpus, tmp_path):
    data = {"train": ["train.{lang}", "train.{lang}"], "clean": ["duplicates"]}
    run = raymt.train(toy.brief(corpus, tmp_path / "run", languages=["en", "de"], data=data))
    (configured,) = toy.events(run, "configured")
    assert [entry["dropped"] for entry in configured["cleaning"]] == [{}, {"duplicates": 1500}]
