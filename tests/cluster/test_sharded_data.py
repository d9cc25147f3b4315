"""Preparing data as Ray tasks, with shards so small that the toy corpus counts as large."""

import shutil
import signal
import sys

import pytest
import toy
from clusters import ADDRESS, ended, new_cluster

import raymt
from raymt import RaymtError
from raymt.cluster import data_pool
from raymt.cluster.ray_startup import ray_is_running
from raymt.data import shards
from raymt.data.sides import LineReader

pytestmark = pytest.mark.slow

# `raymt data prepare`, in which tasks wait until both nodes have had one, the first task's worker
# dies, and the driver is killed once it has saved a number of shards.
PROGRAM = """
import itertools, os, pathlib, signal, sys, time
import numpy, ray
from raymt.cli.main import main
from raymt.cluster import data_pool
from raymt.data import shards

notes, last = pathlib.Path(sys.argv.pop(1)), int(sys.argv.pop(1))

def task(job, shard):
    if not (notes / "died").exists():
        (notes / "died").touch()
        os._exit(1)
    (notes / f"node-{ray.get_runtime_context().get_node_id()}").touch()
    while len(list(notes.glob("node-*"))) < 2:
        time.sleep(0.05)
    return shards.run_job(job, shard)

def save(*arguments, count=itertools.count(), savez=numpy.savez, **arrays):
    if next(count) == last:
        os.kill(os.getpid(), signal.SIGKILL)
    savez(*arguments, **arrays)

shards.SHARD, data_pool.START_FROM, data_pool.SEND_FROM = 1000, 0, 0
data_pool.run_job, numpy.savez = task, save
main()
"""


def settings(root, cache):
    data = {"cache": str(cache), "clean": ["overlap", "script", "duplicates"], "hold_out": 20}
    return toy.config(root, cache.parent / "run", languages=["en", "uk"], data=data)


@pytest.fixture(scope="module")
def expected(corpus, tmp_path_factory):
    """The cache that one process makes, with each text in one shard."""
    cache = tmp_path_factory.mktemp("alone") / "cache"
    raymt.prepare_data(settings(corpus, cache))
    return toy.files_of(cache)


def test_two_nodes_with_no_shared_disk_or_gpu_give_the_same_bytes_despite_kills(
    corpus, expected, tmp_path
):
    with new_cluster() as cluster:
        cluster.start_head()
        cluster.start_second()
        disk = cluster.local_disk  # which only the head sees
        for file in (*corpus.glob("*.en"), *corpus.glob("*.uk")):
            shutil.copy(file, disk)
        config = toy.save(settings(disk, disk / "cache"), disk / "config.yaml")
        command = "data", "prepare", config, f"cluster.address={ADDRESS}", "cluster.device=cuda"
        program = sys.executable, "-c", PROGRAM, tmp_path
        ended(cluster.start(*program, 3, *command), -signal.SIGKILL)
        assert "Took 3 finished shard(s)" in cluster.run(*program, -1, *command)
        files = toy.files_of(disk / "cache")
    assert {name: files[name] for name in files if ".partial-" not in name} == expected


def test_a_private_ray_is_started_once_and_then_stopped(
    corpus, expected, tmp_path, monkeypatch, said
):
    monkeypatch.setattr(shards, "SHARD", 1000)
    monkeypatch.setattr(data_pool, "cores", lambda: 2)
    for name in ("START_FROM", "SEND_FROM"):
        monkeypatch.setattr(data_pool, name, 0)
    raymt.plan(settings(corpus, tmp_path / "cache"), ["cluster.address=refused://if-used"])
    assert said.text.count("Starting Ray") == 1
    assert not ray_is_running()
    assert toy.files_of(tmp_path / "cache") == expected


def test_few_shards_are_read_ahead_and_a_failure_is_explained(monkeypatch):
    monkeypatch.setattr(data_pool, "cores", lambda: 1)
    pieces = iter(["one"] * 1000)
    with data_pool.data_pool() as pool:
        results = pool.map(shards.Job(LineReader(None), shards.measure), pieces)
        assert next(results)["size"] == 6
        assert len(list(pieces)) > 990
        with pytest.raises(RaymtError, match=r"Ray could not prepare a shard \(.*TypeError"):
            list(pool.map(shards.Job(LineReader(None), int), iter(["one"])))
