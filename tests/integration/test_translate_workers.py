"""What `translate --workers` does before it needs Ray: its checks, and pinning the weights."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import toy
from mlflow import MlflowClient

from raymt.cli.parallel import driver
from raymt.cli.parallel.pinning import pin
from raymt.cli.parallel.worker import Translated
from raymt.cli.translate import translate
from raymt.environment import JOB_COPY
from raymt.errors import RaymtError

STORED = Path(__file__).parents[1] / "stored" / "format-2"
MODEL = STORED / "modular"


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Call the command in a folder with an input file. Starting Ray is an error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(driver, "connected_ray", lambda *_: pytest.fail("Ray was started"))
    monkeypatch.setattr(driver, "ray_is_running", lambda: False)
    Path("in").write_text("one two three\n")
    usual = {"model": MODEL, "source": "en", "target": "de", "workers": 2, "device": "cpu"}
    usual |= {"input_file": Path("in"), "output_file": Path("out")}
    return lambda **changes: translate(**usual | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"workers": 0}, "--workers must be from 1"),
        ({"wait": float("nan")}, "--wait must be 0 seconds or more"),
        ({"device": "cuda:1"}, "must be auto, cpu or cuda"),
        ({"device": "cuda", "workers": 99}, r"Each of 99 worker\(s\) needs a GPU"),
        ({"file_format": "html"}, "a document is translated whole"),
        ({"target": "xx"}, "xx"),
        ({"glossary": "missing.csv"}, "Cannot read the glossary"),
        ({"encoding": "utf-32"}, "line 1 is not valid"),
        ({"output_file": Path("in")}, "both the input and the output"),
        ({"output_file": Path(f".{JOB_COPY}out")}, "deleted after the job"),
    ],
)
def test_bad_input_is_refused_before_ray_starts(command, tmp_path, changes, message):
    with pytest.raises(RaymtError, match=message):
        command(**changes)
    assert toy.files_of(tmp_path) == {"in": b"one two three\n"}


def test_an_empty_input_gives_an_empty_output(command):
    Path("in").write_text("")
    command()
    assert Path("out").read_text() == ""


def test_each_option_that_changes_the_text_is_part_of_what_resumes(command, monkeypatch):
    def one_chunk(model, options, workers, groups, before):
        for chunk in driver._numbered(groups, before):
            yield chunk, Translated(["done"], 0, [])
            raise KeyboardInterrupt

    for name, term in (("a.csv", "eins"), ("b.csv", "ein"), ("moved.csv", "eins")):
        Path(name).write_text(f"en,de\none,{term}\n")
    monkeypatch.setattr(driver, "_translated", one_chunk)
    with pytest.raises(KeyboardInterrupt):
        command(glossary="a.csv")
    changes = {
        "MODEL": {"model": STORED / "lstm"},
        "--from": {"source": "de", "target": "en"},
        "--via": {"via": "de"},
        "--beam": {"beam": 2},
        "--length-penalty": {"length_penalty": 0.1},
        "--no-repeat": {"no_repeat": 3},
        "--split": {"split": "none"},
        "--protect": {"protect": "none", "glossary": None},
        "--glossary": {"glossary": "b.csv"},
        "--pattern": {"pattern": ["x+"]},
        "--n-best": {"n_best": 2},
    }
    for flag, change in changes.items():
        with pytest.raises(RaymtError, match=f"with another .*{flag}"):
            command(**{"glossary": "a.csv"} | change)
    command(model=MODEL / "model", source="en-US", glossary="moved.csv", workers=1)
    assert Path("out").read_text() == "done\n"


def test_workers_keep_to_the_drivers_checkpoint_while_the_run_trains_on(corpus, tmp_path):
    def scores(model):
        return model.open("cpu").n_best(["one two"], "en", "de", 1, beam=1)

    train = {"steps": 20, "checkpoint_every": 2}
    tree = toy.brief(corpus, run := tmp_path / "run", languages=["en", "de"], train=train)
    toy.interrupt(tree, after=2)
    model, _kept = pin(str(run))
    first = scores(model)
    elsewhere = dataclasses.replace(model, folder=str(tmp_path / "not on this node"))

    toy.interrupt(tree, after=4)
    assert scores(pin(str(run))[0]) != first
    assert scores(elsewhere) == first

    shutil.rmtree(run / "checkpoints" / "step-000002")
    assert scores(model) == first
    with pytest.raises(RaymtError, match=r"cannot open .*run\. It has other weights"):
        scores(elsewhere)


def test_workers_keep_to_the_drivers_version_when_an_alias_moves(trained, tmp_path, monkeypatch):
    shutil.copy(trained.folder.parent / "mlflow.db", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    client.create_registered_model("toy")
    for folder in (trained.folder, MODEL):
        client.create_model_version("toy", str(folder / "model"))
    client.set_registered_model_alias("toy", "live", "1")
    model = dataclasses.replace(pin("models:/toy@live")[0], folder=str(tmp_path / "elsewhere"))
    client.set_registered_model_alias("toy", "live", "2")
    monkeypatch.chdir(tmp_path / "cache")  # as a worker starts in another directory
    assert model.exact_name == "models:/toy/1"
    assert model.open("cpu").languages == ["en", "de", "fr"]
