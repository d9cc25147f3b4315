"""Faults on one machine's private Ray. test_cluster.py has those that need a cluster."""

import json
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import toy
from clusters import alive, ended, need_namespaces, until, with_own_disk, workers_of

import raymt


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    return subprocess.Popen(toy.command(*arguments), **pipes, **options)


@pytest.mark.slow
def test_a_driver_killed_during_a_save_leaves_no_worker_and_resumes(corpus, tmp_path):
    run = tmp_path / "run"
    changes = {"train": {"steps": 40, "checkpoint_every": 2}, "model": {"feed_forward": 4096}}
    tree = toy.brief(corpus, run, cluster={"workers": 2, "replicas": "never"}, **changes)
    driver = start("train", toy.save(tree, tmp_path / "config.yaml"))
    writer = psutil.Process(workers_of(run, 0, process=driver)[0])

    def caught_saving():
        writer.suspend()
        until(lambda: writer.status() == psutil.STATUS_STOPPED)
        return list(run.glob("checkpoints/.partial*/modules")) or writer.resume()

    until(caught_saving, process=driver)
    # Ray's two idle agents take a minute or two to give up.
    family = psutil.Process(driver.pid).children(recursive=True)
    children = [
        child.pid for child in family if not re.search(r"ray::\w+(Agen|A$|Env)", child.name())
    ]
    driver.kill()
    writer.kill()
    until(lambda: not any(map(alive, children)), 60)
    resumed = raymt.train(tree, ["cluster.workers=1"])
    assert toy.events(run, "resumed")
    assert toy.events(run, "warning") == list(run.glob("checkpoints/.partial*")) == []
    whole = raymt.train(tree, ["cluster.workers=1", f"output={tmp_path / 'whole'}"])
    assert toy.modules_of(resumed) == toy.modules_of(whole)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_full_disk_stops_the_run_and_spares_its_checkpoints(corpus, tmp_path, workers):
    """There is room for two checkpoints, and not for the third that would replace one."""
    need_namespaces()
    (disk := tmp_path / "disk").mkdir()
    train, cluster = {"steps": 8, "checkpoint_every": 2}, {"workers": workers, "replicas": "never"}
    tree = toy.brief(corpus, tmp_path / "whole", train=train, cluster=cluster)
    whole = raymt.train(tree, ["cluster.workers=1"])
    size = sum(map(len, toy.files_of(whole.folder / "checkpoints/step-000008").values()))
    command = toy.command("train", toy.save(tree, tmp_path / "c.yaml"), f"output={disk / 'run'}")
    rescue = ["sh", "-c", f'"$@"; code=$?; cp -r "{disk}/run" "{tmp_path}"; exit $code', "-"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    small = with_own_disk(disk, int(2.8 * size))
    last = ended(subprocess.Popen([*small, *rescue, *command], **pipes), 2).splitlines()[-1]
    assert "Cannot save step 6" in last
    assert "is full, so" in last
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == ["step-000002", "step-000004"]
    resumed = raymt.train(tree, ["cluster.workers=1", f"output={tmp_path / 'run'}"])
    assert toy.modules_of(resumed) == toy.modules_of(whole)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_running_out_of_memory_names_the_worker_and_the_setting(corpus, tmp_path, workers):
    """The weights are small, and one activation needs about 10 GB."""
    model, train = {"width": 2, "heads": 1, "feed_forward": 2_000_000}, {"batch_tokens": 4000}
    changes = {"model": model, "train": train, "cluster": {"workers": workers}}
    tree = toy.brief(corpus, tmp_path / "run", languages=["en", "de"], **changes)
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))}
    messages = ended(start("train", toy.save(tree, tmp_path / "c.yaml"), **limit), 2)
    assert " ran out of memory. Lower cluster.pack_tokens" in messages.splitlines()[-1]
    assert messages.splitlines()[-1].startswith("Error: Worker ")
    assert "Restarting" not in messages


@pytest.mark.slow
def test_a_short_soak(tmp_path):
    command = [sys.executable, "-m", "benchmarks.soak", "--kills", "3", "--output", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    assert json.loads((tmp_path / "soak.json").read_text())["same_weights"]
    assert (tmp_path / "soak.png").exists()
    assert (tmp_path / "mlflow.db").exists()
