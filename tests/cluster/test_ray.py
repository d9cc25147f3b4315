"""Training on the private Ray that raymt starts for several workers on one machine."""

import os
import signal
import subprocess
import time

import psutil
import pytest
import toy
from clusters import sharded_config

import raymt


def assert_sharded_and_equal_to_one_worker(config, run, scratch):
    alone = raymt.train(
        config, ["cluster.workers=1", "tracking.enabled=false", f"output={scratch}"]
    )
    assert toy.modules_of(run) == toy.modules_of(alone)

    # Each actor reports the tensors that it really holds.
    sizes, plan = raymt.info(alone)["modules"], raymt.plan(config)
    held = toy.events(run, "started")[0]["workers"]
    assert sorted(name for share in held for name in share["modules"]) == sorted(sizes)
    for share, planned in zip(held, plan["workers"], strict=True):
        assert share["modules"] == planned["modules"]
        assert share["parameters"] == pytest.approx(sum(sizes.values()) / len(held), rel=0.1)
    sent = [event["bytes_per_step"] for event in toy.events(run, "step")]
    assert sum(sent) / len(sent) == pytest.approx(plan["traffic"], rel=0.15)


@pytest.mark.xdist_group("two_workers")
def test_two_workers_hold_their_share_and_agree_bit_for_bit(two_workers, tmp_path):
    run = two_workers / "run"
    assert len(toy.events(run, "started")[0]["workers"]) == 2
    assert_sharded_and_equal_to_one_worker(two_workers / "config.yaml", run, tmp_path)


@pytest.mark.slow
def test_four_workers_hold_their_share_and_agree_bit_for_bit(corpus, tmp_path):
    run = tmp_path / "run"
    config = toy.save(sharded_config(corpus, run, 4), tmp_path / "config.yaml")
    toy.cli("train", config)
    assert len(toy.events(run, "started")[0]["workers"]) == 4
    assert_sharded_and_equal_to_one_worker(config, run, tmp_path / "alone")


def test_ctrl_c_saves_and_the_run_resumes_on_fewer_workers(corpus, tmp_path):
    run = tmp_path / "run"
    path = toy.save(sharded_config(corpus, run, 2, steps=150), tmp_path / "config.yaml")
    driver = subprocess.Popen(
        toy.command("train", path), stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    while not (
        (run / "events.jsonl").exists() and '"event": "step"' in (run / "events.jsonl").read_text()
    ):
        assert driver.poll() is None, driver.stderr.read()
        time.sleep(0.05)
    children = psutil.Process(driver.pid).children(recursive=True)
    os.killpg(driver.pid, signal.SIGINT)  # as a terminal does
    messages = driver.communicate(timeout=120)[1]
    assert driver.returncode == 130
    assert "Repeat the command to resume" in messages
    assert "Traceback" not in messages
    _, alive = psutil.wait_procs(children, timeout=15)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []

    resumed = raymt.train(path, ["cluster.workers=1"])
    assert toy.events(run, "resumed")[0]["step"] == toy.events(run, "stopped")[0]["step"] < 150
    assert toy.modules_of(resumed) == toy.modules_of(
        raymt.train(sharded_config(corpus, tmp_path / "whole", 1, 150))
    )
