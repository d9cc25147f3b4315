"""Training from Python on a Ray that the caller has started. The tests share one such Ray."""

from unittest import mock

import pytest
import toy
from clusters import sharded_config

import raymt
from raymt import RaymtError
from raymt.cluster.attempt import Failure
from raymt.cluster.checks.preflight import checked_cluster
from raymt.cluster.ray_startup import connected_ray

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def ray():
    with connected_ray(None, cpus=2):
        yield


@pytest.mark.parametrize("architecture", ["shared", "pairwise", "cpg"])
def test_every_architecture_trains_on_ray(corpus, tmp_path, architecture):
    changes = {
        "model": {"architecture": architecture},
        "train": {"steps": 400},
        "cluster": {"workers": 2},
    }
    run = raymt.train(toy.config(corpus, tmp_path, **changes))
    assert len(toy.events(run, "started")[0]["workers"]) == 2
    assert min(row["bleu"] for row in run.scores) > 80


def test_a_workers_refusal_reaches_the_user(corpus, tmp_path):
    with pytest.raises(RaymtError, match=r"lower train\.learning_rate"):
        raymt.train(sharded_config(corpus, tmp_path, 2), ["train.learning_rate=1e30"])


def test_restarts_can_be_turned_off(corpus, tmp_path, monkeypatch):
    attempt = mock.Mock(return_value=Failure("Worker 1 died."))
    monkeypatch.setattr("raymt.cluster.restarts.run_attempt", attempt)
    with pytest.raises(RaymtError, match=r"Worker 1 died.*cluster\.restarts is 0"):
        raymt.train(sharded_config(corpus, tmp_path, 2), ["cluster.restarts=0"])
    assert attempt.call_count == 1


@pytest.mark.parametrize(("precision", "warning_count"), [("bf16", 1), ("auto", 0)])
def test_a_node_without_native_bf16_is_reported(
    corpus, tmp_path, monkeypatch, said, precision: str, warning_count: int
) -> None:
    monkeypatch.setattr("raymt.cluster.resources._check_native_bf16", lambda: "has no native bf16")
    config = toy.load_config(toy.config(corpus, tmp_path, train={"precision": precision}))
    with checked_cluster(config):
        assert said.text.count("has no native bf16 (1 of 1 nodes)") == warning_count
