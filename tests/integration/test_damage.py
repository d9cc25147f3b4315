"""Bad updates, damaged checkpoints and wrong addresses are caught before they do harm."""

import json
import shutil
import socket

import numpy as np
import pytest
import ranks
import toy

import raymt
from raymt import RaymtError
from raymt.storage.run_folder import RunFolder
from raymt.training import step as step_module


def spoil_one_batch(world, plan):
    """Only rank 1 meets the bad loss, in the step before a save."""
    original = step_module.Step._run_decoder

    def learn(step, pack, states):
        grad = original(step, pack, states)
        if step.number == 3 and world.rank == 1:
            step.losses[pack] = float("nan")
        return grad

    step_module.Step._run_decoder = learn
    return ranks.train(world, plan)


def test_all_workers_skip_a_bad_update_together(corpus, tmp_path):
    def plan(name, steps):
        train = {"steps": steps, "decay": "none", "checkpoint_every": 1}
        return toy.plan_of(toy.brief(corpus, tmp_path / name, train=train, cluster=never))

    never = {"replicas": "never"}
    before = ranks.train(ranks.alone(), plan("three", 3))
    for share in ranks.on_ranks(2, spoil_one_batch, plan("four", 4)):
        assert share
        assert all(np.array_equal(weights, before[name]) for name, weights in share.items())
    assert "step 4 is skipped" in toy.events(tmp_path / "four", "warning")[0]["message"]
    assert RunFolder(tmp_path / "four").saved_steps() == [3, 4]


@pytest.mark.parametrize("every", [1, 2])
def test_diverged_weights_never_replace_the_checkpoints(corpus, tmp_path, monkeypatch, every):
    """The fifth update leaves weights that are finite, but far too large."""
    sound = step_module.learning_rate
    monkeypatch.setattr(
        step_module, "learning_rate", lambda s, n, _: 1e30 if n == 4 else sound(s, n)
    )
    with pytest.raises(RaymtError, match=r"en-de.* not finite, under the weights of step 5"):
        raymt.train(toy.brief(corpus, tmp_path, train={"steps": 20, "checkpoint_every": every}))
    assert RunFolder(tmp_path).saved_steps() == [4 - every, 4]


def test_a_changed_record_marks_a_checkpoint_as_damaged(corpus, tmp_path):
    tree = toy.brief(corpus, tmp_path, train={"checkpoint_every": 2})
    before = toy.modules_of(raymt.train(tree))
    shutil.rmtree(tmp_path / "model")
    path = tmp_path / "checkpoints/step-000006/checkpoint.json"
    record = json.loads(path.read_text())
    record["progress"]["since_best"] = 99
    toy.save(record, path)
    assert toy.modules_of(raymt.train(tree)) == before
    assert "not what its hash says" in toy.events(tmp_path, "warning")[0]["message"]


def test_a_cluster_that_is_not_there_is_refused(corpus, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"cluster.address=127.0.0.1:{closed.getsockname()[1]}"
        path = toy.save(toy.brief(corpus, tmp_path / "run"), tmp_path / "c.yaml")
        assert "Cannot join the Ray cluster" in toy.cli("train", path, address, expect=2).stderr
    jobs = address.replace("=", "=http://")
    assert "Use `ray job submit`" in toy.cli("train", path, jobs, expect=2).stderr


@pytest.mark.parametrize(
    "override",
    [
        "tracking.uri=me:hunter2@host:5000",
        "tracking.url=http://me:hunter2@host",
        "http://me:hunter2@host",
        "tracking.enabled=http://me:hunter2@host",
        'tracking.uri="http://me:hunter2@host',
    ],
)
def test_no_refusal_repeats_a_password(corpus, tmp_path, override):
    with pytest.raises(RaymtError) as refusal:
        raymt.train(toy.brief(corpus, tmp_path, tracking={"enabled": True}), [override])
    assert "hunter2" not in str(refusal.value)
