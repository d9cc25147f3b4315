"""Users' files are never lost, damaged files are found, and what cannot work is refused."""

import dataclasses
import json
import os
import signal
import sqlite3
import subprocess
import sys
import typing
from contextlib import closing

import pytest
import toy
from clusters import need_namespaces, until, with_own_disk

import raymt
from raymt import RaymtError
from raymt.config.schema import Config, Corpus
from raymt.data import cache

TWO = {"languages": ["en", "de"], "decode": {"beam": 1}}


def translate_command(trained, *options):
    return toy.command("translate", trained.folder, "--from=en", "--to=de", *options)


def test_output_to_an_open_file_is_appended(trained, tmp_path):
    (path := tmp_path / "all.txt").write_text("earlier\n")
    with path.open("a") as file:
        command = translate_command(trained, "-o", "/dev/stdout")
        subprocess.run(command, input=b"one two three\n", stdout=file, check=True)
        command = translate_command(trained, "-i", path)
        done = subprocess.run(command, stdout=file, stderr=subprocess.PIPE, timeout=120)
    assert b"both the input and the output" in done.stderr
    assert path.read_text() == "earlier\neins zwei drei\n"


def test_sigterm_removes_a_partial_output(trained, tmp_path):
    (path := tmp_path / "out.de").write_text("earlier\n")
    command = translate_command(trained, "-o", path)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        until(lambda: list(tmp_path.glob("*.partial")), process=process)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 130
        assert b"Traceback" not in process.stderr.read()
    assert toy.files_of(tmp_path) == {"out.de": b"earlier\n"}


def test_a_users_files_in_a_run_are_never_deleted(corpus, trained, tmp_path):
    raymt.train(tree := toy.brief(corpus, tmp_path / "run", **TWO))
    others = ["why.txt", "modules/mine.safetensors"]
    names = [f"{place}/{name}" for place in ("model", "checkpoints/step-000006") for name in others]
    for name in names:
        (tmp_path / "run" / name).write_text(name)
    os.mkfifo(pipe := tmp_path / "run/model/pipe")
    raymt.train(tree, ["train.steps=9", "train.checkpoint_every=1"])
    files = toy.files_of(tmp_path / "run")
    assert [files[name] for name in names[:2]] == [name.encode() for name in names[:2]]
    assert pipe.is_fifo()
    (kept,) = (tmp_path / "run/checkpoints").glob("kept-from-step-000006*")
    assert toy.files_of(kept) == dict(zip(others, map(str.encode, names[2:]), strict=True))

    (mine := tmp_path / "en-de.reference2").write_text("mine")
    with pytest.raises(RaymtError, match=r"en-de\.reference2 belongs to another test set"):
        raymt.evaluate(trained, directions="en-US>de", beam=1, save=tmp_path)
    assert mine.read_text() == "mine"


def test_a_model_folder_that_was_moved_and_linked_stays(corpus, tmp_path):
    raymt.train(tree := toy.brief(corpus, tmp_path / "run", **TWO))
    (model := tmp_path / "run/model").rename(moved := tmp_path / "moved")
    model.symlink_to(moved)
    before = toy.files_of(moved)
    for steps in (7, 8):
        raymt.train(tree, [f"train.steps={steps}"])
    assert toy.files_of(moved) == before != toy.files_of(model)


def test_damaged_made_pairs_are_made_anew(corpus, tmp_path, said):
    data = {"train": [{"path": "valid.{lang}", "fraction": 0.5}]}
    train = {"steps": 8, "back_translate_every": 4}
    tree = toy.brief(corpus, tmp_path, data=data, train=train, **TWO)
    toy.interrupt(tree, after=6)
    tokens = tmp_path / "made/step-000004/0/target/tokens"
    tokens.write_bytes(bytes(len(whole := tokens.read_bytes())))
    raymt.train(tree)
    assert "step-000004 are damaged" in said.text
    assert tokens.read_bytes() == whole


@pytest.mark.parametrize(
    "file",
    ["tokens/*/tokens", "pairs/*/rows", "text/*/de.txt", "vocabularies/*/*.model", "held*/*/sets*"],
)
def test_a_damaged_cache_entry_is_made_anew(corpus, tmp_path, monkeypatch, said, file):
    monkeypatch.setattr(cache, "STORED_FROM", 0)
    rows = list(raymt.read_corpus(corpus / "train.{lang}", "en,de"))[:100]
    table = toy.save(rows, tmp_path / "train.json")
    data = {"train": [str(table)], "cache": str(tmp_path / "cache"), "hold_out": 2}
    tree = toy.brief(corpus, tmp_path / "run", data=data, **TWO)
    raymt.plan(tree)
    sound = toy.files_of(tmp_path / "cache")
    for path in tmp_path.glob(f"cache/*/{file}"):
        path.write_bytes(bytes(path.stat().st_size))
    assert toy.files_of(tmp_path / "cache") != sound
    raymt.plan(tree)
    assert "is damaged, so it is made anew" in said.text
    assert toy.files_of(tmp_path / "cache") == sound


def test_cache_entries_are_synced_before_they_get_their_name(corpus, tmp_path, monkeypatch):
    synced = {}
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.update({os.fstat(fd).st_ino: os.readlink(f"/dev/fd/{fd}")})
    )
    raymt.plan(toy.brief(corpus, tmp_path / "run", data={"cache": str(tmp_path / "cache")}))
    files = list(tmp_path.glob("cache/*/*/*/*"))
    assert len(files) > 10
    assert all("partial" in synced[path.stat().st_ino] for path in files)


@pytest.mark.parametrize("key", ["output", "base", "data.root", "data.cache", "data.train.0.path"])
def test_an_address_is_not_taken_for_a_folder(corpus, tmp_path, monkeypatch, key):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RaymtError, match="address that starts with hdfs://"):
        raymt.train(toy.brief(corpus, "run"), [f"{key}=hdfs://host/run"])
    assert list(tmp_path.iterdir()) == []


def test_no_command_writes_to_an_address(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (
        lambda: raymt.export(trained, "en", "de", "gs://bucket/x"),
        lambda: raymt.merge([trained, trained], "gs://bucket/x"),
        lambda: raymt.evaluate(trained, save="gs://bucket/x"),
        lambda: raymt.visualize(trained, "gs://bucket/x.png"),
        lambda: raymt.Translator("gs://bucket/x"),
    ):
        with pytest.raises(RaymtError, match="gs://"):
            call()
    done = subprocess.run(translate_command(trained, "-o", "gs://b/x"), capture_output=True)
    assert b"gs://" in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_any_legal_path_is_tracked_into(corpus, tmp_path, said):
    folder = tmp_path / "what?x=1 #%41"
    raymt.train(toy.brief(corpus, folder / "run", tracking={"enabled": True}, **TWO))
    assert all(record.levelname == "INFO" for record in said.records)
    assert list(tmp_path.iterdir()) == [folder]
    assert list(folder.glob("mlartifacts/**/config.yaml"))
    with closing(sqlite3.connect(folder / "mlflow.db")) as store:
        assert store.execute("SELECT status FROM runs").fetchall() == [("FINISHED",)]


FILLING = """
import json, os, shutil, sys
from pathlib import Path
import raymt
from raymt.errors import describe

disk, tree, model, said = Path(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3], []
calls = [lambda: raymt.train(tree, progress=False)] * 100
for number, call in enumerate([lambda: raymt.export(model, "en", "de", disk / "export"), *calls]):
    for path in disk.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    free = 4096 * int(number**1.6)
    (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - free))
    try:
        call()
        break
    except (OSError, raymt.RaymtError) as error:
        said.append(describe(error) if isinstance(error, OSError) else str(error))
print(json.dumps(said))
"""


def test_a_full_disk_is_named_at_each_stage_of_a_run(corpus, trained, tmp_path):
    need_namespaces()
    (disk := tmp_path / "disk").mkdir()
    data = {"cache": str(disk / "cache"), "train": ["valid.{lang}"]}
    tree = toy.brief(corpus, disk / "run", data=data, train={"steps": 1}, **TWO)
    program = [sys.executable, "-c", FILLING, disk, json.dumps(tree), trained.folder]
    done = subprocess.run([*with_own_disk(disk, "8m"), *program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    said = json.loads(done.stdout)
    assert all(f"disk mounted at {disk} is full, so {disk}/" in message for message in said), said
    for place in ("export", "cache/", "run/vocabularies", "run/checkpoints", "run/.chosen"):
        assert any(f"{disk}/{place}" in message for message in said), (place, said)


def test_a_setting_that_cannot_act_is_warned_of(corpus, trained, tmp_path, said):
    tree = toy.config(corpus, tmp_path, base=str(trained.folder), train={"steps": 1}, **TWO)
    idle = ["data.vocab_size=900", "train.pivot_share=0.2", "cluster.scratch=elsewhere"]
    for call in (raymt.plan, raymt.check_data, raymt.finetune):
        said.clear()
        call(tree, idle)
        warned = [line.split()[0] for line in said.messages if "has no effect" in line]
        assert warned == [setting.split("=")[0] for setting in idle]
    said.clear()
    raymt.plan(trained.folder / "config.yaml")  # which lists every setting
    assert "no effect" not in said.text
    raymt.probe(trained, target="de")
    assert "The target has no effect" in said.text


def numeric_settings():
    sections = typing.get_type_hints(Config) | {"data.train.0": Corpus}
    for section, kind in sections.items():
        for name, hint in (
            typing.get_type_hints(kind).items() if dataclasses.is_dataclass(kind) else ()
        ):
            if {hint, *typing.get_args(hint)} & {int, float}:
                yield f"{section}.{name}"


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("key", list(numeric_settings()))
def test_any_number_works_or_is_refused(corpus, tmp_path, key):
    data = {"train": [{"path": "valid.{lang}"}, "test.{lang}"]}
    tree = toy.brief(corpus, tmp_path, data=data, train={"steps": 2}, **TWO)
    refused = 0
    for number, value in enumerate(["1e308", "-1e308", "1e-320", str(2**53), "1e30", "nan"]):
        call = raymt.plan if key == "train.steps" else raymt.train
        try:
            call(tree, [f"{key}={value}", f"output={tmp_path / str(number)}"], progress=False)
        except RaymtError:
            refused += 1
    assert refused >= 2
