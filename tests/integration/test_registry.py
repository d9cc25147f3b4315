"""Models in MLflow's registry, on real SQLite files and a real server."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import httpx
import mlflow
import pandas
import pytest
import toy
from clusters import FILES, PATH, kill_tree, until
from mlflow import MlflowClient
from mlflow.entities.model_registry.model_version_search import ModelVersionSearch
from mlflow.store.entities import PagedList
from werkzeug import Request, Response
from werkzeug.serving import make_server

import raymt
from raymt.errors import RaymtError
from raymt.tracking import registry, session
from raymt.tracking.registry import locate


@pytest.fixture
def client(trained, tmp_path, monkeypatch):
    """A client of a new store in the working directory, which has the `joint` run."""
    shutil.copy(trained.folder.parent / "mlflow.db", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")


def register(client, *folders):
    """Register folders as versions of `toy`, as a user of MLflow's own calls would."""
    client.create_registered_model("toy")
    for folder in folders:
        client.create_model_version("toy", str(folder))
    client.set_registered_model_alias("toy", "live", "1")


def test_a_path_is_located_without_mlflow():
    program = (
        "import sys; from raymt.tracking.registry import locate; "
        "print(locate('runs/a'), 'mlflow' in sys.modules, 'ray' in sys.modules)"
    )
    said = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert said == "runs/a False False\n"


def test_an_alias_is_followed_and_each_version_is_downloaded_once(client, trained, tmp_path):
    first = shutil.copytree(trained.folder / "model", tmp_path / "first")
    register(client, first, raymt.export(trained, "en", "de", tmp_path / "export"))
    folder = locate("models:/toy@live")
    assert toy.files_of(folder) == toy.files_of(first)
    shutil.rmtree(first)
    assert locate("models:/toy/1") == folder
    client.set_registered_model_alias("toy", "live", "2")
    assert locate("models:/toy@live") == locate("models:/toy/latest") != folder
    assert (locate("models:/toy@live") / "model.bin").is_file()


def test_a_damaged_download_is_replaced_and_a_damaged_version_refused(client, trained, tmp_path):
    bad = shutil.copytree(trained.folder / "model", tmp_path / "bad")
    (bad / "modules/encoder/de.safetensors").write_bytes(b"")
    register(client, trained.folder / "model", bad)
    folder = locate("models:/toy@live")
    (folder / "vocabularies/en.model").write_bytes(b"")
    registry._verified.clear()  # as in a new process
    assert toy.files_of(locate("models:/toy@live")) == toy.files_of(trained.folder / "model")
    with pytest.raises(RaymtError, match=r"toy/2 cannot be used. modules/encoder/de\S+ is damaged"):
        locate("models:/toy/2")
    assert len(list((tmp_path / "cache").rglob("manifest.json"))) == 1


def test_a_bad_address_or_store_is_explained(client, trained, corpus, tmp_path, monkeypatch):
    register(client, trained.folder / "model", corpus / "test.en")
    for address, message in [
        ("models:/toy", "names no version"),
        ("models:/toy/Production", "names no version"),
        ("models:/toy@other", "has no models:/toy@other"),
        ("models:/toy/7", "has no models:/toy/7"),
        ("models:/other@live", "has no models:/other@live"),
        ("models:/toy/2", "not a model of raymt's"),
    ]:
        with pytest.raises(RaymtError, match=message):
            locate(address)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///elsewhere.db")
    with pytest.raises(RaymtError, match=r"there is no file .*elsewhere\.db"):
        locate("models:/toy@live")
    assert not (tmp_path / "elsewhere.db").exists()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        with pytest.raises(RaymtError, match="Cannot get models:/toy@live") as error:
            locate("models:/toy@live")
    assert "hunter2" not in str(error.value)


def tracked(corpus, output, register=None, **changes):
    """Return a short run's config, which logs its model into the store beside it."""
    tracking = {"enabled": True, "log_model": True, "register": register}
    return toy.brief(corpus, output, tracking=tracking, **changes)


@pytest.fixture
def registered(client, trained, tmp_path):
    """A copy of the toy run, whose repeated command has made it `models:/toy@live`."""
    copy = shutil.copytree(trained.folder, tmp_path / "joint")
    state = json.loads((copy / "tracking.json").read_text())
    toy.save(state | {"uri": client.tracking_uri}, copy / "tracking.json")
    (copy / "model/README.md").write_text("An edited card.")
    (copy / "model/notes.txt").write_text("Not for the registry.")
    return raymt.train(copy / "config.yaml", [f"output={copy}", "tracking.register=toy@live"])


def test_mlflow_loads_a_registered_model_and_translates_with_it(client, registered, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow prepends the model's source
    model = mlflow.pyfunc.load_model("models:/toy@live")
    # Models that are already logged name this module.
    assert model.metadata.flavors["python_function"]["loader_module"] == "raymt.tracking.pyfunc"
    rows = [("one two six", "en", "de"), ("un deux six", "fr", "en")]
    rows += [("one two ten\n\ntwo six ten", "en-US", "de"), ("", "en", "de")]
    table = pandas.DataFrame(rows, columns=model.metadata.get_input_schema().input_names())
    wanted = ["eins zwei sechs", "one two six", "eins zwei zehn\n\nzwei sechs zehn", ""]
    assert model.predict(table) == model.predict(table, {"beam": 1, "via": "fr"}) == wanted
    assert len(model.predict(model.input_example)) == 1
    with pytest.raises(mlflow.MlflowException, match="Unknown language 'xx'"):
        model.predict(table, {"via": "xx"})
    with pytest.raises(mlflow.MlflowException, match="Row 1 lacks a value"):
        model.predict(table.assign(text=[None, "a", "b", "c"]))

    files = toy.files_of(Path(mlflow.artifacts.download_artifacts("models:/toy/1")))
    own = {name[len("data/model/") :]: x for name, x in files.items() if name.startswith("data/")}
    assert own | {"notes.txt": b"Not for the registry."} == toy.files_of(
        registered.folder / "model"
    )
    assert "notes.txt" not in own
    other_names = {name for name in files if not name.startswith(("data/", "code/raymt/"))}
    assert other_names - {"registered_model_meta"} == {
        *("MLmodel", "conda.yaml", "python_env.yaml", "requirements.txt"),
        *("input_example.json", "serving_input_example.json"),
    }


def test_a_logged_model_runs_its_own_source(client, registered, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    directory = mlflow.artifacts.download_artifacts("models:/toy/1", dst_path=tmp_path / "logged")
    requirements = Path(directory, "requirements.txt").read_text().split()
    names = {requirement.partition("==")[0] for requirement in requirements}
    assert {"mlflow", "sentencepiece", "torch"} <= names
    assert not {"raymt", "ray", "deepspeed"} & names
    program = """
import sys, mlflow
sys.modules.update(ray=None, deepspeed=None)  # importing them now fails
model = mlflow.pyfunc.load_model(sys.argv[1])
print(*model.predict([{"text": "one two six", "source": "en", "target": "de"}]))
print(sys.modules["raymt"].__file__)
"""
    output = subprocess.check_output([sys.executable, "-P", "-c", program, directory], text=True)
    translation, source_file = output.splitlines()
    assert translation == "eins zwei sechs"
    assert Path(source_file) == Path(directory, "code/raymt/__init__.py")


@contextmanager
def serve_artifacts(directory, slow_file, delay_seconds):
    """Yield the URL of an artifact store that delays its responses for one file."""
    route = "/api/2.0/mlflow-artifacts/artifacts"

    @Request.application
    def respond(request):
        path = directory / request.args.get("path", request.path.removeprefix(route)).lstrip("/")
        if request.path == route:
            children = path.iterdir() if path.is_dir() else ()
            listing = [{"path": child.name, "is_dir": child.is_dir()} for child in children]
            return Response(json.dumps({"files": listing}))
        if not request.path.startswith(route):
            return Response(status=404)
        time.sleep(delay_seconds * request.path.endswith(slow_file))
        if request.method == "PUT":
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(request.get_data())
            return Response("{}")
        return Response(path.read_bytes())

    server = make_server("127.0.0.1", 0, respond, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}{route}/experiment"
    finally:
        server.shutdown()


def test_a_models_transfer_outlasts_the_request_timeout(client, corpus, tmp_path, monkeypatch):
    monkeypatch.setitem(session._DEFAULTS, "MLFLOW_HTTP_REQUEST_TIMEOUT", "2")
    with serve_artifacts(tmp_path / "artifacts", "encoder/de.safetensors", 3) as url:
        client.create_experiment("remote", url)
        run = raymt.train(tracked(corpus, tmp_path / "run", "toy"), ["tracking.experiment=remote"])
        assert raymt.info("models:/toy/1").id == raymt.info(run).id


def test_registering_uses_only_the_search_that_databricks_has(client, registered, monkeypatch):
    client.create_model_version("toy", str(registered.folder / "model"))
    search_versions = MlflowClient.search_model_versions

    def search_by_name(self, filter_string, page_token=None):
        if not re.fullmatch(r"name = '[^']+'", filter_string):
            raise mlflow.MlflowException.invalid_parameter_value("Unsupported filter query")
        page = search_versions(self, filter_string, max_results=1, page_token=page_token)
        results = [ModelVersionSearch(x.name, x.version, 0, run_id=x.run_id) for x in page]
        return PagedList(results, page.token)

    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, "search_model_versions", search_by_name)
        raymt.train(registered.folder / "config.yaml", ["tracking.register=toy@next"])
    assert str(client.get_model_version_by_alias("toy", "next").version) == "1"
    assert len(client.search_model_versions("name = 'toy'")) == 2


def test_every_call_takes_an_address(client, registered, corpus, tmp_path):
    address, data = "models:/toy@live", corpus / "test.{lang}"
    assert raymt.info(address).id == raymt.info(registered).id
    assert raymt.Translator(address).translate("one two six", "en", "de") == "eins zwei sechs"
    result = raymt.evaluate(address, data, directions="en-de", against="models:/toy/1", beam=1)
    assert result.directions[0].bleu == result.directions[0].against.bleu > 90
    assert not raymt.diff(address, registered).affected
    assert raymt.info(raymt.export(address, "en", "de", "export")).id == result.model
    assert raymt.info(raymt.merge([address, registered], "merged")).id == result.model
    assert raymt.probe(address, data=data).model == result.model
    tree = toy.brief(corpus, tmp_path / "added", base=address, languages=["en", "cs"])
    assert raymt.plan(tree).action == "add-language"
    assert raymt.check_data(tree).corpora[0].languages["en"]["vocabulary"] == "base"
    shutil.rmtree(tmp_path / "cache")
    done = toy.cli("translate", address, "--from", "de", "--to", "en", stdin="eins zwei sechs")
    assert done.stdout == "one two six\n"
    assert "Downloading models:/toy/1" in done.stderr and "%|" not in done.stderr


def test_repeating_a_command_adds_no_version_and_undoes_no_rollback(client, corpus, tmp_path, said):
    tree = tracked(corpus, tmp_path / "run", "toy@live")
    first = raymt.info(raymt.train(tree)).id
    raymt.train(tree, ["train.steps=7"])
    assert raymt.info("models:/toy@live").id == raymt.info(tmp_path / "run").id != first
    client.set_registered_model_alias("toy", "live", "1")
    raymt.train(tree, ["train.steps=7"])
    assert "models:/toy@live was taken off version 2" in said.text
    assert raymt.info("models:/toy@live").id == first
    versions = client.search_model_versions("name = 'toy'")
    run = client.get_run(versions[0].run_id)
    assert (len(versions), len(run.outputs.model_outputs)) == (2, 2)
    assert run.data.tags["version"] == "models:/toy/2"


def test_a_model_can_be_logged_without_being_registered(client, corpus, tmp_path, capsys):
    run = raymt.train(tracked(corpus, tmp_path / "run"))
    (address,) = re.findall(r"The model is in MLflow as (\S+)", capsys.readouterr().err)
    assert raymt.info(address).id == raymt.info(run).id
    assert not client.search_registered_models()


def test_later_runs_keep_and_link_their_bases_version(client, registered, corpus, tmp_path):
    changes = {"languages": ["en", "cs"], "train": {"checkpoint_every": 2}}
    tree = tracked(corpus, tmp_path / "added", "toy", base="models:/toy@live", **changes)
    toy.interrupt(tree, after=3, job=raymt.add_language)
    changes = {"base": str(registered.folder), "languages": ["en", "de"]}
    raymt.finetune(tracked(corpus, tmp_path / "tuned", "toy@live", **changes))
    shutil.rmtree(corpus / "cache/models")
    added = raymt.add_language(tree)
    assert not raymt.diff("models:/toy/1", added).affected
    assert "Base: `models:/toy/1`" in (added.folder / "model/README.md").read_text()
    base = client.get_model_version("toy", "1")
    for number, kind in (("2", "fine-tuning"), ("3", "incremental")):
        version = client.get_model_version("toy", number)
        run = client.get_run(version.run_id)
        for tags in (version.tags, run.data.tags):
            assert (tags["kind"], tags["base_version"]) == (kind, "models:/toy/1")
        assert [one.model_id for one in run.inputs.model_inputs] == [base.tags["logged_model"]]


def test_a_study_builds_on_a_registered_model(client, registered, corpus, tmp_path, monkeypatch):
    toy.train_studies_in_this_process(monkeypatch)
    changes = {"languages": ["en", "de"], "data": {"test": ["test.{lang}"]}, "decode": {"beam": 1}}
    tree = toy.brief(corpus, tmp_path / "study", base="models:/toy@live", **changes)
    study = raymt.study(
        tree
        | {
            "runs": {"tuned": {}},
            "report": {"tables": [{"runs": ["tuned"], "directions": ["en-de"]}]},
        }
    )
    assert study.runs[0]["action"] == "finetune"


@pytest.mark.parametrize("name", ["a/b", "toy@latest", "toy@v2", "toy@", "it's", ""])
def test_a_name_that_cannot_be_registered_is_refused_before_training(corpus, tmp_path, name):
    with pytest.raises(RaymtError, match=r"tracking\.register"):
        raymt.train(tracked(corpus, tmp_path / "run", name))
    assert not any(tmp_path.iterdir())


def test_a_model_that_missed_the_registry_is_kept_and_sent_later(client, corpus, tmp_path):
    tree = tracked(corpus, tmp_path / "run", "toy")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(RaymtError, match="could not be registered") as error:
            raymt.train(tree, [f"tracking.uri={uri}"])
    assert "hunter2" not in str(error.value)
    cut_off = mock.patch.object(MlflowClient, "log_model_artifacts", side_effect=ConnectionError)
    with cut_off, pytest.raises(RaymtError, match="Repeat the command"):
        raymt.train(tree)
    assert not client.search_model_versions()
    assert raymt.info(raymt.train(tree)).id == raymt.info("models:/toy/1").id
    assert (
        len(client.search_logged_models([client.get_experiment_by_name("raymt").experiment_id]))
        == 1
    )


@contextmanager
def serving(command, **variables):
    """Run a server on a free port, which is the command's last word, and yield its address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = subprocess.Popen([*command, str(port)], env=os.environ | {"PATH": PATH} | variables)

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        until(listening, process=server)
        yield f"http://127.0.0.1:{port}"
    finally:
        kill_tree(server)


@pytest.mark.slow
def test_mlflow_serves_a_model_from_a_servers_registry(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    copy = shutil.copytree(trained.folder, tmp_path / "run")
    with serving([FILES / "mlflow-server.sh", tmp_path / "server", "--port"]) as store:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
        raymt.train(copy / "config.yaml", [f"output={copy}", "tracking.register=toy@live"])
        shutil.rmtree(copy)
        assert not raymt.diff("models:/toy@live", trained).affected
        command = "mlflow models serve -m models:/toy@live --env-manager local --port".split()
        with serving(command, TMPDIR=str(tmp_path)) as url:
            row = {"text": "one two six", "source": "en", "target": "fr"}
            good, bad = (
                httpx.post(f"{url}/invocations", json=body, timeout=120, trust_env=False)
                for body in (
                    {"dataframe_records": [row], "params": {"beam": 2}},
                    {"dataframe_records": [row | {"target": "xx"}]},
                )
            )
    assert good.json() == {"predictions": ["un deux six"]}
    assert bad.status_code == 400
    assert "Unknown language 'xx'" in bad.json()["message"]
