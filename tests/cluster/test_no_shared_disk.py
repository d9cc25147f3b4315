"""A job on two nodes that share no disk, with its text and its output in a bucket."""

import json
import sys

import pytest
import s3
import toy
from clusters import JOBS, ended, new_cluster, refusal, until

import raymt

pytestmark = pytest.mark.slow

PORT = 9000
FILL = """
import s3fs, socket, sys, time
while socket.socket().connect_ex(("127.0.0.1", int(sys.argv[1]))):
    time.sleep(0.2)
client = s3fs.S3FileSystem()
client.mkdir("bucket")
client.put(sys.argv[2:], "bucket/text/")
"""
LIST_WHEN_FREE = """
import s3fs, sys, time
client, run = s3fs.S3FileSystem(use_listings_cache=False), sys.argv[1]
while not client.cat_file(max(client.ls(f"{run}/.lease"))).endswith(b"free"):
    time.sleep(0.2)
print(client.find(run), client.cat_file(f"{run}/events.jsonl").decode())
"""


@pytest.fixture(scope="module")
def cluster(corpus):
    """Two nodes, each with a mirror that the other cannot see, and a bucket with the corpus."""
    with new_cluster() as cluster:
        cluster.environment |= s3.environment(PORT) | {"XDG_CACHE_HOME": str(cluster.local_disk)}
        quiet = f'exec moto_server -H 127.0.0.1 -p {PORT} >"$HOME/s3.log" 2>&1'
        cluster.start("sh", "-c", quiet)
        cluster.start_head()
        cluster.start_second(disk="256m")
        cluster.run(sys.executable, "-c", FILL, PORT, *corpus.glob("*.??"))
        yield cluster


def settings(corpus):
    """Return a run with all that workers pass each other: starts, checkpoints, synthetic data."""
    train = {"steps": 120, "checkpoint_every": 20, "validate_every": 40, "valid_lines": 8}
    train |= {"directions": toy.ENGLISH_CENTRED, "bridge": "pivot", "pivot_share": 0.75}
    cluster = {"workers": 2, "min_workers": 1, "replicas": "never", "wait": 10}
    data = {"root": "s3://bucket/text", "cache": None}
    changes = {"model": {"dropout": 0.1}, "decode": {"beam": 1}, "train": train}
    return toy.config(corpus, "s3://bucket/runs/a", cluster=cluster, data=data, **changes)


def test_a_node_that_sees_another_store_is_named_at_once(cluster, corpus, tmp_path):
    config = toy.save(settings(corpus), tmp_path / "config.yaml")
    elsewhere = {"env_vars": {"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}}
    program = f"""
import ray
from raymt.cli.main import main
ray.init("auto", runtime_env={elsewhere}, log_to_driver=False)
main()
"""
    driver = cluster.start(sys.executable, "-c", program, "train", config)
    assert "cannot use s3://bucket/runs/a, where `output` lies: The store of" in refusal(driver)


def test_the_workers_save_when_their_driver_is_killed(cluster, corpus, tmp_path):
    endless = [f"train.{key}=100000" for key in ("steps", "checkpoint_every", "validate_every")]
    command = "train", toy.save(settings(corpus), tmp_path / "c.yaml"), "output=s3://bucket/runs/b"
    driver = cluster.raymt(*command, *endless, "cluster.workers=1")
    run = cluster.local_disk / "raymt-buckets/s3/bucket/runs/b"
    until(lambda: toy.events(run, "step"), process=driver)
    driver.kill()
    step = until(lambda: toy.events(run, "stopped"))[0]["step"]
    listing = cluster.run(sys.executable, "-c", LIST_WHEN_FREE, "bucket/runs/b")
    assert f"checkpoints/step-{step:06}/checkpoint.json" in listing
    assert '"event": "stopped"' in listing


def test_a_job_loses_a_node_and_ends_on_the_weights_of_one_worker(cluster, corpus, tmp_path):
    (laptop := tmp_path / "laptop").mkdir()
    toy.save(tree := settings(corpus), laptop / "config.yaml")
    job = ["ray", "job", "submit", "--address", JOBS, "--working-dir", ".", "--"]
    submitted = cluster.start(*job, "raymt", "train", "config.yaml", cwd=laptop)
    run = cluster.local_disk / "raymt-buckets/s3/bucket/runs/a"  # the head's mirror
    until(lambda: any(x["step"] >= 40 for x in toy.events(run, "saved")), process=submitted)
    cluster.kill_second()
    assert "The model is in s3://bucket/runs/a/model" in ended(submitted)

    first, *_, last = toy.events(run, "started")
    assert len({share["node"] for share in first["workers"]}) == 2
    assert len(last["workers"]) == 1
    assert toy.events(run, "made")[0]["time"] < last["time"]
    assert 40 <= toy.events(run, "resumed")[-1]["step"] < 120
    places = f"output={tmp_path / 'alone'}", f"data.root={corpus}", "cluster.workers=1"
    elsewhere = ["env", f"XDG_CACHE_HOME={tmp_path / 'empty'}"]
    shown = cluster.run(*elsewhere, "sh", "-c", "raymt info s3://bucket/runs/a --json 2>/dev/null")
    assert json.loads(shown)["id"] == raymt.info(raymt.train(tree, places)).id
