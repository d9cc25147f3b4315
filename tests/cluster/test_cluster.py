"""Jobs on a real head with a second node, and the faults that happen to them there.

The tests share both nodes. Any order works, but Ray is slow to give a killed node up, so the test
that needs the head alone comes first, and the one that kills the second node comes last.
"""

import os
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest
import toy
from clusters import (
    ADDRESS,
    FILES,
    JOBS,
    alive,
    ended,
    new_cluster,
    refusal,
    until,
    workers_of,
)

import raymt
from raymt.storage.run_folder import RunFolder

pytestmark = pytest.mark.slow

ENDLESS = [f"train.{key}=100000" for key in ("steps", "checkpoint_every", "validate_every")]
NOTHING_IS_HELD = f"""
import ray
ray.init("{ADDRESS}")
assert {{group["state"] for group in ray.util.placement_group_table().values()}} == {{"REMOVED"}}
"""


@pytest.fixture(scope="module")
def head():
    with new_cluster() as cluster:
        cluster.start_head()
        yield cluster


@pytest.fixture
def two_nodes(head):
    head.start_second()
    return head


def settings(corpus, output, workers=2):
    train = {"steps": 240, "checkpoint_every": 20, "validate_every": 60, "valid_lines": 8}
    changes = {"model": {"dropout": 0.1}, "decode": {"beam": 1}, "train": train}
    cluster = {"workers": workers, "replicas": "never"}
    return toy.config(corpus, output, cluster=cluster, **changes)


@pytest.fixture(scope="module")
def undisturbed(corpus, tmp_path_factory):
    return raymt.train(settings(corpus, tmp_path_factory.mktemp("whole") / "run", workers=1))


@pytest.fixture
def config(corpus, tmp_path):
    (tmp_path / "laptop").mkdir()
    return toy.save(settings(corpus, tmp_path / "run"), tmp_path / "laptop" / "config.yaml")


def assert_same(run, undisturbed):
    """Compare the weights, the validation losses, the best scores and the final choice."""
    assert toy.modules_of(run) == toy.modules_of(undisturbed)
    for name, keys in [("validated", ("loss", "best")), ("chosen", ("steps", "target_tokens"))]:
        ours, theirs = (
            {event["step"]: [event[key] for key in keys] for event in toy.events(folder, name)}
            for folder in (run, undisturbed)
        )
        assert ours == theirs


def test_too_few_cpus_or_gpus_are_refused_unless_a_node_arrives_in_time(head, config, tmp_path):
    head.kill_second()
    messages = ended(head.raymt("train", config, "cluster.wait=1"), 2)
    assert "needs 2 workers of 1 CPU each. After 1 s the cluster has room for 1" in messages
    messages = ended(head.raymt("train", config, "cluster.wait=1", "cluster.device=cuda"), 2)
    assert "0 GPU in all" in messages
    assert not (tmp_path / "run").exists()

    driver = head.raymt("train", config, "cluster.wait=200", "train.steps=5")
    assert "Waiting up to 200 s" in driver.stdout.readline()
    head.start_second()
    ended(driver)


def test_a_study_runs_as_one_job(two_nodes, corpus, tmp_path):
    (laptop := tmp_path / "laptop").mkdir()
    runs = {"modular": {}, "cpg": {"model": {"architecture": "cpg"}}}
    tree = toy.config(corpus, "runs", train={"steps": 6}, decode={"beam": 1}, runs=runs, parallel=2)
    toy.save(tree, laptop / "study.yaml")
    two_nodes.submit(laptop, "study", "study.yaml", f"output={tmp_path / 'runs'}")
    assert "Against modular" in (tmp_path / "runs/study.md").read_text()
    for name in runs:
        assert toy.events(tmp_path / "runs" / name, "started")[0]["workers"][0]["node"]


def test_the_laptops_configs_run_as_jobs_across_two_nodes(two_nodes, corpus, tmp_path, undisturbed):
    laptop, run = tmp_path / "laptop", tmp_path / "run"
    laptop.mkdir()
    relative = {"data": {"root": "data", "cache": None}, "tracking": {"enabled": True}}
    toy.save(toy.overlay(settings(corpus, "runs/joint"), relative), laptop / "joint.yaml")
    assert "temporary copy" in two_nodes.submit(laptop, "train", "joint.yaml", expect=1)
    lost_data = two_nodes.submit(laptop, "train", "joint.yaml", f"output={run}", expect=1)
    assert "git-ignored" in lost_data

    flags, root = ["--runtime-env", FILES / "runtime-env.yaml"], f"data.root={corpus}"
    two_nodes.submit(laptop, "train", "joint.yaml", f"output={run}", root, flags=flags)
    assert len({share["node"] for share in toy.events(run, "started")[0]["workers"]}) == 2
    assert_same(run, undisturbed)
    assert (tmp_path / "mlflow.db").exists()

    for action, languages in [("add-language", ["en", "cs"]), ("finetune", ["en", "de"])]:
        changes = {"base": str(run), "train": {"steps": 5}, "cluster": {"workers": 2}}
        tree = toy.config(corpus, "runs/later", languages=languages, **changes)
        toy.save(tree, laptop / "later.yaml")
        two_nodes.submit(laptop, action, "later.yaml", f"output={tmp_path / action}")
        assert bool(raymt.diff(run, tmp_path / action)["affected"]) == (action == "finetune")


@pytest.mark.parametrize("key", ["output", "data.cache"])
def test_a_folder_that_a_node_cannot_see_is_refused(two_nodes, config, key):
    local = two_nodes.local_disk
    messages = ended(two_nodes.raymt("train", config, f"{key}={local / 'x'}"), 2)
    assert f"cannot use {local / 'x'}, where `{key}` lies" in messages
    assert "Tokenising" not in messages
    assert list(local.iterdir()) == []


def test_doctor_checks_the_workers_and_what_their_nodes_see(two_nodes, config):
    local = two_nodes.local_disk
    changes = [f"output={local / 'x'}", "cluster.pack_tokens=0"]
    messages = ended(two_nodes.raymt("doctor", config, *changes), 1)
    lines = {line.split()[1]: line for line in messages.splitlines() if line.split()[1:]}
    assert "Failed: output." in messages
    assert f"cannot use {local / 'x'}" in lines["output"]
    assert "among 2 workers gave the right values" in lines["collective"]
    assert lines["open_files"].endswith("and 1 more.)")
    assert lines["data"].endswith("see it too: 1.")
    assert list(local.iterdir()) == []


def raymt_processes(cluster):
    """Name raymt's processes by pid: actors by their class, and a job's driver by its command."""
    names = ("ray::Supervisor", "ray::RayTrainWorker", "ray::TrainController", "raymt train")
    names += ("ray::PlacementGroupCleaner",)
    nodes = map(psutil.Process, (cluster.head.pid, cluster.second.pid))
    found = {}
    for process in [child for node in nodes for child in node.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            command = " ".join(process.cmdline())
            if name := next((name for name in names if name in command), None):
                found[process.pid] = name
    return found


@pytest.fixture
def own_processes(two_nodes):
    """Return a function that names the processes that this test has started on the nodes."""
    before = raymt_processes(two_nodes)
    return lambda: {name for pid, name in raymt_processes(two_nodes).items() if pid not in before}


def assert_none_stays(processes):
    with suppress(AssertionError):
        until(lambda: not processes(), 60)
    assert processes() == set()


def test_ray_job_stop_saves_and_leaves_no_process(two_nodes, own_processes, config, tmp_path):
    run, flags = tmp_path / "run", ["--no-wait", "--submission-id", "stopped"]
    two_nodes.submit(config.parent, "train", "config.yaml", *ENDLESS, flags=flags)
    workers_of(run, 0, after_saving=False)
    assert len(own_processes()) == 4
    assert "Another run is writing" in ended(two_nodes.raymt("train", config, *ENDLESS), 2)
    two_nodes.run("ray", "job", "stop", "--address", JOBS, "stopped")
    assert_none_stays(own_processes)
    assert RunFolder(run).saved_steps() == [toy.events(run, "stopped")[0]["step"]]


def test_workers_save_after_their_driver_is_killed(
    two_nodes, own_processes, config, tmp_path, undisturbed
):
    """One is held up, as by a long save, so the next driver has to wait for them."""
    run = tmp_path / "run"
    driver = two_nodes.raymt("train", config)
    workers = workers_of(run, 0, process=driver)
    os.kill(workers[1], signal.SIGSTOP)
    driver.kill()
    driver = two_nodes.raymt("train", config, "cluster.workers=1")
    assert "Waiting for the workers of a stopped job" in driver.stdout.readline()
    os.kill(workers[1], signal.SIGCONT)
    assert "Changed: cluster.workers was 2 and is now 1" in ended(driver)
    assert toy.events(run, "resumed")[0]["step"] == toy.events(run, "stopped")[0]["step"]
    assert_same(run, undisturbed)
    assert_none_stays(own_processes)
    two_nodes.run(sys.executable, "-c", NOTHING_IS_HELD)


def test_a_death_and_then_a_stall_with_no_progress_end_the_run(two_nodes, config, tmp_path):
    """Each failure names its worker, and the stalled worker is ended too."""
    run = tmp_path / "run"
    driver = two_nodes.raymt("train", config, "cluster.timeout=10", "cluster.restarts=1", *ENDLESS)
    killed = workers_of(run, 0, after_saving=False, process=driver)[1]
    os.kill(killed, signal.SIGKILL)
    workers = workers_of(run, 1, after_saving=False, process=driver)
    # The timeout holds once training is under way, and a heartbeat has said so.
    steps = len(toy.events(run, "step"))
    until(lambda: len(toy.events(run, "step")) > steps, process=driver)
    time.sleep(3)
    os.kill(workers[1], signal.SIGSTOP)
    last = refusal(driver)
    (restart,) = toy.events(run, "restarting")
    assert restart["message"].startswith(f"Worker 1 (process {killed} ")
    assert f"Worker 1 (process {workers[1]} " in last
    assert "stalled for 10 s" in last
    assert "cluster.timeout" in last
    assert "failure 2 since the last checkpoint" in last
    until(lambda: not any(map(alive, workers)), 60)


def test_a_lost_worker_and_a_lost_node_each_cost_a_restart(
    two_nodes, config, tmp_path, undisturbed
):
    """There are more failures than restarts, but they are counted since the last progress."""
    run, changes = tmp_path / "run", ["cluster.min_workers=1", "cluster.wait=10"]
    driver = two_nodes.raymt("train", config, "cluster.restarts=1", *changes)
    os.kill(workers_of(run, 0, process=driver)[0], signal.SIGKILL)
    workers_of(run, 1, process=driver)
    two_nodes.kill_second()
    messages = ended(driver)
    assert "Worker 0 (process" in messages
    assert "Restarting from the last checkpoint" in messages
    assert [event["failures"] for event in toy.events(run, "restarting")] == [1, 1]
    assert [len(event["workers"]) for event in toy.events(run, "started")] == [2, 2, 1]
    assert_same(run, undisturbed)
