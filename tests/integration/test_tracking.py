"""MLflow, on real SQLite files and a real server."""

import json
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest
import toy
import yaml
from clusters import FILES, PATH, kill_tree, until
from mlflow import MlflowClient

import raymt
from raymt.config.schema import TrackingSettings
from raymt.errors import withhold
from raymt.messages import showing_messages
from raymt.storage.events import EventLog
from raymt.tracking import recorder
from raymt.tracking.parent_run import parent_run
from raymt.tracking.session import tracking
from raymt.tracking.ui import find_pages, find_store

ON = {"enabled": True}
STORED = Path(__file__).parents[1] / "stored"


def runs_in(folder):
    client = MlflowClient(f"sqlite:///{folder / 'mlflow.db'}")
    found = client.search_runs([client.get_experiment_by_name("raymt").experiment_id])
    return client, {run.info.run_name: run for run in found}


@pytest.fixture
def store(trained, tmp_path):
    """A folder whose tracking file already has the `joint` run."""
    shutil.copy(trained.folder.parent / "mlflow.db", tmp_path)
    return tmp_path


def test_a_run_has_parameters_curves_and_pictures(trained):
    client, runs = runs_in(trained.folder.parent)
    run = runs["joint"]
    assert (run.info.status, run.data.tags["kind"]) == ("FINISHED", "joint")
    assert run.data.params["model.width"] == "32"
    assert run.data.metrics["test/bleu/en-de"] == trained.scores[0]["bleu"]
    assert {"train/loss/fr-de", "system/memory/worker_0_mb"} <= set(run.data.metrics)
    assert sorted(run.data.metrics.items())[:3] == [
        (f"average/{key.replace('/', '_')}", run.data.metrics[key])
        for key in ("train/loss", "valid/bleu", "valid/loss")
    ]
    curve = client.get_metric_history(run.info.run_id, "valid/bleu/de-en")
    assert [point.step for point in curve] == [50, 100, 150, 200, 250]
    artifacts = {item.path for item in client.list_artifacts(run.info.run_id)}
    assert {"bleu_test.png", "bleu_valid.png", "samples", "config.yaml"} <= artifacts
    assert {"curves.png", "speed.png", "memory.png"} <= artifacts
    metrics, kinds = run.data.metrics, ("weights", "gradients", "optimiser", "activations")
    assert 0 < metrics["system/speed/share_of_matrix_rate"] < 1
    assert metrics["system/speed/waiting_share/worker_0"] == 0
    for name in ("en-de", "fr-en"):
        parts = [metrics[f"system/memory/{kind}_mb/{name}"] for kind in kinds]
        assert min(parts) > 0
        assert metrics[f"system/memory/peak_mb/{name}"] == pytest.approx(sum(parts))
        assert metrics[f"system/speed/target_tokens_per_second/{name}"] > 0


def test_the_model_card_is_an_artifact(trained, tmp_path):
    client, runs = runs_in(trained.folder.parent)
    artifacts = artifacts_of(client, runs["joint"], tmp_path / "artifacts")
    assert artifacts["model_card.md"] == (trained.folder / "model/README.md").read_bytes()


def test_the_speed_picture_covers_every_checkpoint_interval(trained, store):
    (run_directory := store / "run").mkdir()
    events = EventLog(run_directory)
    events.append(json.dumps(toy.events(trained, "configured")[0]))
    for step, speed in ((90, 5.0), (90, 900.0), (100, 100.0)):  # step 90 is replayed on resuming
        row = {"source": "en", "target": "de", "tokens_per_second": speed, "memory": {"weights": 1}}
        events.write("measured", step=step, directions=[row])
    events.write("stopped", step=100)
    with (
        mock.patch.object(recorder, "heat_map", wraps=recorder.heat_map) as heat_map,
        tracking(TrackingSettings(), run_directory),
    ):
        pass
    assert heat_map.call_args_list[0].args[0] == {("en", "de"): pytest.approx(500)}


def test_ui_finds_the_store_of_a_moved_or_half_tracked_run(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/run.json").touch()
    (tmp_path / "mlflow.db").touch()
    for state in ({"key": "a"}, {"uri": "sqlite:////gone/mlflow.db"}):
        toy.save(state, tmp_path / "run/tracking.json")
        assert find_store(tmp_path / "run") == f"sqlite:///{tmp_path}/mlflow.db"


def test_artifacts_and_registered_models_move_with_their_directory(corpus, store, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(store / "cache"))
    (before := store / "before").mkdir()
    tree = toy.brief(corpus, before / "run", tracking=ON | {"register": "news"})
    model_id = raymt.info(raymt.train(tree))["id"]
    moved = before.rename(store / "moved 100")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{moved}/mlflow.db")
    assert raymt.info("models:/news/1")["id"] == model_id

    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    copied = shutil.copytree(moved, store / "copied")
    with tracking(TrackingSettings(), copied / "run"):
        pass
    client, runs = runs_in(copied)
    assert runs["run"].info.artifact_uri.startswith(copied.as_uri())
    assert "config.yaml" in {item.path for item in client.list_artifacts(runs["run"].info.run_id)}
    assert not before.exists()


def test_ui_opens_the_given_run_and_no_deleted_experiment(trained, store):
    client, runs = runs_in(store)
    uri, info = f"sqlite:///{store}/mlflow.db", runs["joint"].info
    newer_id = client.create_experiment("newer", (store / "newer").as_uri())
    client.create_run(newer_id)
    run_page, table_page = find_pages(uri, trained.folder)
    assert run_page.startswith(f"/#/experiments/{info.experiment_id}/runs/{info.run_id}?")
    assert table_page.startswith(f"/#/experiments/{info.experiment_id}/runs?")
    assert find_pages(uri, store)[0].startswith(f"/#/experiments/{newer_id}/runs?")
    client.delete_experiment(newer_id)
    assert find_pages(uri, store) == [table_page]
    client.delete_run(info.run_id)
    assert find_pages(uri, trained.folder) == [""]


def test_the_link_to_the_table_selects_columns_that_the_run_has(store):
    (page,) = find_pages(f"sqlite:///{store}/mlflow.db", store)
    client, runs = runs_in(store)
    tags = client.get_experiment(runs["joint"].info.experiment_id).tags
    view = json.loads(tags[f"mlflow.sharedViewState.{page.partition('viewStateShareKey=')[2]}"])
    data = runs["joint"].data.to_dictionary()
    available = {f"{kind}.`{key}`" for kind, values in data.items() for key in values}
    expected = {"tags.`architecture`", "params.`languages`", "metrics.`test/bleu/mean_supervised`"}
    assert expected <= available & set(view["selectedColumns"])


def test_a_resumed_run_is_one_run_with_each_step_once(corpus, store):
    tree = toy.brief(
        corpus,
        store / "cpg",
        tracking=ON,
        train={"checkpoint_every": 2},
        model={"architecture": "cpg"},
    )
    toy.interrupt(tree, after=5)
    assert runs_in(store)[1]["cpg"].info.status == "FAILED"
    raymt.train(tree, ["train.checkpoint_every=3"])
    client, runs = runs_in(store)
    run = runs["cpg"]
    assert len(client.search_runs([run.info.experiment_id])) == 2
    assert (run.info.status, run.data.tags["changed.train.checkpoint_every"]) == ("FINISHED", "3")
    assert run.data.tags["architecture"] == "cpg"
    assert [p.step for p in client.get_metric_history(run.info.run_id, "train/loss")] == [
        1,
        2,
        3,
        4,
        5,
        6,
    ]
    assert "language_distances.png" in {
        item.path for item in client.list_artifacts(run.info.run_id)
    }


def artifacts_of(client, run, folder):
    folder.mkdir()
    client.download_artifacts(run.info.run_id, "", str(folder))
    return toy.files_of(folder)


def test_values_from_the_environment_stay_in_the_run_folder(corpus, store, monkeypatch, capsys):
    """NAME is too short for `masked`, so the run names must come from the unresolved settings."""
    root = shutil.copytree(corpus, store / "zebra-vault", ignore=shutil.ignore_patterns("cache"))
    monkeypatch.setenv("CORPORA", str(root))
    monkeypatch.setenv("NAME", "okapi")
    data = {"root": "${oc.env:CORPORA}", "cache": "${data.root}/cache", "test": ["test.{lang}"]}
    tree = toy.brief(
        corpus,
        f"{store}/${{oc.env:NAME,a/b}}",
        data=data,
        tracking=ON,
        train={"checkpoint_every": 2, "directions": toy.ENGLISH_CENTRED, "bridge": "none"},
        decode={"beam": 1},
    )
    toy.interrupt(tree, after=5)
    (store / "okapi/checkpoints/step-000004/checkpoint.json").unlink()  # which causes a warning
    root = root.rename(store / "zebra-cellar")
    monkeypatch.setenv("CORPORA", str(root))
    folder = raymt.train(tree, ["train.checkpoint_every=3"]).folder

    log, (client, runs) = "".join(capsys.readouterr()), runs_in(store)
    assert runs.keys() == {"joint", "${oc.env:NAME,a/b}", "${oc.env:NAME,a/b} zero-shot"}
    run = runs["${oc.env:NAME,a/b}"]
    artifacts = artifacts_of(client, run, store / "artifacts")
    assert "Changed: data.root" in log
    assert "checkpoints/step-000004" in toy.events(folder, "warning")[0]["message"]
    assert run.data.tags["changed.train.checkpoint_every"] == "3"
    assert run.data.params["data.root"] == "${oc.env:CORPORA}"
    assert yaml.safe_load(artifacts["config.yaml"])["data"]["root"] == "${oc.env:CORPORA}"

    shared = artifacts | artifacts_of(client, runs["${oc.env:NAME,a/b} zero-shot"], store / "child")
    shared |= {p.name: p.read_bytes() for p in [*store.glob("mlflow.db*"), folder / "events.jsonl"]}
    shared["log"] = log.encode()
    for value in (b"zebra", b"okapi"):
        assert [name for name, content in shared.items() if value in content] == []
    for name in ("config.yaml", "run.json"):
        assert str(root) in (folder / name).read_text()


def test_a_studys_title_and_reports_are_logged_without_the_environment(store):
    (store / "report.md").write_text("Trained on zebra-vault.")
    with showing_messages():
        withhold("zebra-vault", "${oc.env:CORPORA}")
        folders = {"a": store / "a"}
        with parent_run(TrackingSettings(), store / ".key", "On zebra-vault", folders) as study:
            study.files.append(store / "report.md")
    client, runs = runs_in(store)
    logged = artifacts_of(client, runs["On ${oc.env:CORPORA}"], store / "artifacts")
    assert logged == {"report.md": b"Trained on ${oc.env:CORPORA}."}


def test_the_events_of_a_first_release_run_are_copied(store):
    folder = shutil.copytree(STORED / "format-1/cpg", store / "old")
    with tracking(TrackingSettings(), folder):
        pass
    client, runs = runs_in(store)
    run = runs["old"]
    assert (run.info.status, run.data.params["model.architecture"]) == ("FINISHED", "cpg")
    assert run.data.metrics["train/loss"] == toy.events(folder, "step")[-1]["loss"]
    assert run.info.start_time == int(toy.events(folder, "configured")[0]["time"] * 1000)
    assert run.info.end_time == int(toy.events(folder, "finished")[-1]["time"] * 1000)
    config = yaml.safe_load(artifacts_of(client, run, store / "artifacts")["config.yaml"])
    assert config["model"]["architecture"] == "cpg"


def test_a_study_that_began_in_an_outage_has_its_true_start_time(store):
    arguments = store / ".key", "Late", {"a": store / "a"}
    with parent_run(TrackingSettings(uri=f"sqlite:///{os.devnull}/mlflow.db"), *arguments):
        outage_time = time.time()
    with parent_run(TrackingSettings(), *arguments):
        pass
    assert runs_in(store)[1]["Late"].info.start_time <= outage_time * 1000


def test_later_runs_link_to_their_base(trained, corpus, store):
    common = {
        "base": str(trained.folder),
        "tracking": ON,
        "train": {"steps": 30},
        "decode": {"beam": 1},
    }
    raymt.add_language(toy.config(corpus, store / "added", languages=["en", "cs"], **common))
    raymt.finetune(toy.config(corpus, store / "tuned", languages=["en", "de"], **common))
    runs = runs_in(store)[1]
    for name, kind, base in [
        ("added", "incremental", "joint"),
        ("tuned", "fine-tuning", "joint"),
        ("added zero-shot", "zero-shot", "added"),
    ]:
        tags = runs[name].data.tags
        assert (tags["kind"], tags["base_run"]) == (kind, runs[base].info.run_id)
    assert "final_valid/pivot_bleu/cs-de" in runs["added zero-shot"].data.metrics
    parent, child = runs["added"].info, runs["added zero-shot"].info
    assert parent.start_time < child.start_time <= child.end_time <= parent.end_time


def test_training_outlives_a_dead_server_and_is_filled_in_later(corpus, store, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        run = raymt.train(toy.brief(corpus, store / "late", tracking=ON | {"uri": uri}))
    messages = capsys.readouterr().err
    assert "is not up to date" in messages
    assert "hunter2" not in messages
    assert not any(b"hunter2" in content for content in toy.files_of(run.folder).values())
    raymt.train(toy.brief(corpus, store / "late", tracking=ON))
    assert "train/loss" in runs_in(store)[1]["late"].data.metrics


@contextmanager
def ui(folder):
    with subprocess.Popen(
        toy.command("ui", folder, "--no-browser", "--port", 15000),
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


@pytest.mark.slow
def test_a_server_is_tracked_and_its_page_shows_the_runs(corpus, store):
    with ui(store) as url:
        assert "workflowType=machine_learning" in url
        raymt.train(
            toy.brief(corpus, store / "remote", tracking=ON | {"uri": url.partition("/#")[0]})
        )
        assert runs_in(store)[1]["remote"].info.status == "FINISHED"
        page = toy.in_a_browser(url, store / "profile")
    assert ">joint<" in page
    assert ">modular<" in page
    assert "mlflow.workflowType_v1" in page
    assert ">remote<" in page


@contextmanager
def losing_answers(server_port):
    """A proxy that passes every request on. While `lose` is set, writes get no answer."""
    lose, done = threading.Event(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with closing(HTTPConnection("127.0.0.1", server_port)) as server:
                server.request(self.command, self.path, body, dict(self.headers))
                answer = server.getresponse()
                content = answer.read()
            if lose.is_set() and self.path.endswith(("runs/create", "log-batch")):
                done.wait()
                return
            self.send_response(answer.status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy.server_port, lose
        finally:
            done.set()
            proxy.shutdown()


@pytest.mark.slow
def test_a_hanging_server_holds_no_step_up_and_gets_no_duplicates(corpus, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = [FILES / "mlflow-server.sh", tmp_path / "server", "--port", str(port)]
    server = subprocess.Popen(script, env=os.environ | {"PATH": PATH})

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        until(listening, process=server)
        with losing_answers(port) as (proxy, lose):
            uri = f"http://me:hunter2@127.0.0.1:{proxy}"
            tree = toy.brief(corpus, tmp_path / "run", tracking=ON | {"uri": uri})
            path = toy.save(tree, tmp_path / "config.yaml")
            lose.set()
            messages = toy.cli("train", path).stderr
            assert "is not up to date" in messages
            assert toy.events(tmp_path / "run", "finished")
            lose.clear()
            messages += toy.cli("train", path).stderr
            # As if every later answer had been lost too.
            state = json.loads((tmp_path / "run/tracking.json").read_text())
            toy.save(state | {"events": 0, "steps": {}}, tmp_path / "run/tracking.json")
            messages += toy.cli("train", path).stderr
    finally:
        kill_tree(server)
    client, runs = runs_in(tmp_path / "server")
    run = runs["run"].info
    assert (len(client.search_runs([run.experiment_id])), run.status) == (1, "FINISHED")
    assert [p.step for p in client.get_metric_history(run.run_id, "train/loss")] == [*range(1, 7)]
    stored = toy.files_of(tmp_path / "server") | toy.files_of(tmp_path / "run")
    assert not any(b"hunter2" in content for content in [*stored.values(), messages.encode()])
